"""The tuned CPU backend. Three ideas carry it:

- `tile`: every product, whatever the layer, runs on one register tile that finds its operands through tables.
- `plan`: tiling and fusion are decided in plain Python, once per shape, as lists of calls to small numba kernels.
- `team`: threads run those lists in native code, and hand work over through memory.

`simd` is the vector language of the kernels; `lowering` and `compiler` turn them into cached machine code.
The other modules each hold a family of kernels beside the plans that use them.
"""
