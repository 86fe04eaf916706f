"""A CUDA device without a GPU: the very text that a GPU would get is compiled as C++, and runs on the CPU.

The headers supply CUDA's vocabulary to each program, whose inline PTX becomes calls. The C files are the machine that
those call. It is compiled once, runs the blocks, and carries out the instructions.
"""
