"""Each family of kernels, beside the plans that tile it and divide it among threads.

A `@Kernel` is compiled by numba, and works on raw pointers. Sizes and strides count floats. `load(p, n)` and
`store(p, v, n)` touch at most `n` lanes, so a loop passes the number of values that remain, and needs no tail.
A `@planner` is plain Python that runs once for each shape, and lists the kernel calls of each thread. The `work` that
it gives a phase is a rough count of vector instructions, which decides only how many threads take part.
"""
