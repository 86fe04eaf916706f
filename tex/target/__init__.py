"""Targets, and the printers that write their source."""

from tex.target.target import Target, cuda

__all__ = ["Target", "cuda"]
