"""CUDA devices: a real GPU through PyCUDA or cuda-bindings, or an emulator that runs the same text on the CPU."""
