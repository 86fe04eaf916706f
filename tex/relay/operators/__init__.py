"""The rules of Relay's operators. Importing the package enters them all in the table."""

from tex.relay.operator import operators_in
from tex.relay.operators import arithmetic, convolutions, images, layers, movement, pooling, reductions

__all__ = ["arithmetic", "convolutions", "images", "layers", "movement", "operators_in", "pooling", "reductions"]
