"""Scheduling and checking the operations of `te.hybrid.script`. Whatever builds computes what plain Python does."""
