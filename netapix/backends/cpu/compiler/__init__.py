"""The vector intrinsics that kernels are written in, and their compilation to machine code."""
