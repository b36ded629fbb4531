"""The tuned CPU backend, in three parts, each of which imports only those before it.

- `compiler`: a small language of vector intrinsics, compiled through numba and LLVM to cached machine code.
- `runtime`: plans, which are lists of kernel calls made once for each shape, and the threads that run them.
- `kernels`: each family of kernels beside its plans. Every matrix product runs on the microkernel in `tile`.
"""
