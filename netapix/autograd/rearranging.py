"""The forward and backward passes of `Tensor`'s methods that only move values, on raw buffers.

Each op returns its output and its backward function, as those in `arithmetic` do.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from netapix.autograd import primitives
from netapix.autograd.graph import Backward
from netapix.autograd.indexing import BasicIndex
from netapix.backends import replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape


def transpose(backend: Backend, x: Array, order: Sequence[int]) -> tuple[Array, Backward]:
    inverse_order = np.argsort(order).tolist()

    def backward(grad_output: Array) -> list[Array]:
        return [primitives.transpose(backend, grad_output, inverse_order)]

    return primitives.transpose(backend, x, order), backward


def broadcast(backend: Backend, x: Array, shape: Shape) -> tuple[Array, Backward]:
    input_shape = x.shape

    def backward(grad_output: Array) -> list[Array]:
        return [primitives.sum_to(backend, grad_output, input_shape)]

    return primitives.broadcast(backend, x, shape), backward


def take(backend: Backend, x: Array, indices: Array, axis: int) -> tuple[Array, Backward]:
    """As `np.take`. The indices count as a second input, which has no gradient."""
    input_shape = x.shape

    def backward(grad_output: Array) -> list[Array | None]:
        return [primitives.scatter_add(backend, grad_output, indices, axis, input_shape), None]

    return primitives.take(backend, x, indices, axis), backward


def strided_slice(backend: Backend, x: Array, index: BasicIndex) -> tuple[Array, Backward]:
    """x[index], with as many axes as `x` has."""
    input_shape = x.shape
    view = index.view(input_shape)

    def backward(grad_output: Array) -> list[Array]:
        grad_input = primitives.zeros(backend, input_shape, like=grad_output)
        return [primitives.write_view(backend, grad_output, view, grad_input)]

    return primitives.read_view(backend, x, view, index.lengths), backward


def transfer(source: Backend, x: Array, target: Backend, dtype: DTypeLike) -> tuple[Array, Backward | None]:
    """`x` on the `target` backend, as `dtype`. Integers have no backward function."""
    input_dtype = x.dtype

    def backward(grad_output: Array) -> list[Array]:
        return [_copy_through_host(target, grad_output, source, input_dtype)]

    output = _copy_through_host(source, x, target, dtype)
    return output, None if dtype == np.int32 else backward


def _copy_through_host(source: Backend, x: Array, target: Backend, dtype: DTypeLike) -> Array:
    if source.xp is target.xp and x.dtype == dtype:
        return x
    replay.refuse_while_recording("moves a tensor to another device or precision")
    return target.from_numpy(source.to_numpy(x).astype(dtype, copy=False))
