"""Gradients of compute graphs, in reverse mode. `backward.py` is the way in."""
