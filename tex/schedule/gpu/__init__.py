"""The parts of the loop nest that only a GPU has: kernels, barriers, tensor cores and the copy engine."""
