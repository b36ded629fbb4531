"""The language that kernels are written in, and its way to machine code."""
