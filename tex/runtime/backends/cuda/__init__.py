"""CUDA devices: a real GPU, or an emulator that runs the same text on the CPU."""
