"""Einstein strings, such as `out[I, J] +=! a[I, K] * b[K, J]`. `program.py` is the way in."""
