"""Reverse-mode automatic differentiation: `Tensor`, the graph, and each op's forward pass beside its backward pass.

`primitives`, `arithmetic`, `rearranging` and `indexing` work on raw buffers, below `Tensor`, whose methods call them.
The other ops take and return tensors.
"""
