"""`tex.compare`: kernels and plain callables timed in turn, and the limits of the machine that they ran on."""
