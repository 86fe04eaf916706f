"""TVM's home for turning shapes into Python numbers."""

from tex.topi.operands import get_const_int, get_const_tuple

__all__ = ["get_const_int", "get_const_tuple"]
