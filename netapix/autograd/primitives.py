"""The backend's primitive kernels, wrapped as functions that allocate their outputs. They know nothing of gradients.

Every buffer is contiguous. A `View` is an offset and strides into one, in elements, as for `torch.as_strided`.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape, View


def zeros(backend: Backend, shape: Shape, like: Array) -> Array:
    out = backend.empty(shape, like.dtype)
    if out.size:
        backend.fill(0, out)
    return out


def constant(backend: Backend, value: float, like: Array) -> Array:
    """A scalar in the precision of `like`."""
    return backend.from_numpy(np.asarray(value, like.dtype))


def unary(backend: Backend, x: Array, function: str) -> Array:
    out = backend.empty(x.shape, x.dtype)
    if out.size:
        backend.unary(x, function, out)
    return out


def unary_backward(backend: Backend, saved: Array, grad_output: Array, function: str) -> Array:
    """The gradient of `unary`. `saved` is its input or its output, as `functions.UNARY` says for the function."""
    grad_input = backend.empty(grad_output.shape, grad_output.dtype)
    if grad_input.size:
        backend.unary_backward(saved, grad_output, function, grad_input)
    return grad_input


def binary(backend: Backend, a: Array, b: Array, function: str, activation: str = "linear") -> Array:
    """activation(function(a, b)), with broadcasting."""
    shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
    out = backend.empty(shape, a.dtype)
    if out.size:
        backend.binary(a, b, function, activation, out)
    return out


def reduce(backend: Backend, x: Array, function: str, axes: Sequence[int], scale: float = 1) -> Array:
    """scale·function(x) over `axes`, as with `keepdims=True`. Each run of adjacent axes takes one kernel call.

    `scale` is 1/n for a mean. It is ignored if every reduced axis has length 1, as no kernel then runs.
    """
    input_shape = x.shape
    output_shape = tuple(1 if axis in axes else length for axis, length in enumerate(input_shape))
    if x.size == 0:
        return zeros(backend, output_shape, x)

    nontrivial_axes = [axis for axis in range(x.ndim) if input_shape[axis] > 1]
    groups = itertools.groupby(nontrivial_axes, lambda axis: axis in axes)
    runs = [list(run) for is_reduced, run in groups if is_reduced]
    for run in reversed(runs):  # from the last, so that the axes before each run still have their input lengths
        outer = math.prod(input_shape[: run[0]])
        length = math.prod(input_shape[axis] for axis in run)
        inner = x.size // outer // length
        out = backend.empty((outer, inner), x.dtype)
        is_last_call = run is runs[0]
        backend.reduce(x.reshape(outer, length, -1), function, scale if is_last_call else 1, out)
        x = out
    return x.reshape(output_shape)


def sum_to(backend: Backend, gradient: Array, shape: Shape) -> Array:
    """Sum a gradient over the axes along which an input of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded_shape = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(padded_shape) if length == 1]
    return reduce(backend, gradient, "add", axes).reshape(shape)


def read_view(backend: Backend, x: Array, view: View, shape: Shape) -> Array:
    """A strided view of `x` as a contiguous buffer. If the view is contiguous already, it is not copied."""
    size = math.prod(shape)
    contiguous = View.contiguous(shape)
    axes = zip(shape, view.strides, contiguous.strides, strict=True)
    if size and all(length == 1 or stride == contiguous_stride for length, stride, contiguous_stride in axes):
        return x.reshape(-1)[view.offset : view.offset + size].reshape(shape)
    out = backend.empty(shape, x.dtype)
    if size:
        backend.copy(x, view, shape, contiguous, out)
    return out


def write_view(backend: Backend, x: Array, view: View, out: Array) -> Array:
    """Copy `x` into a strided view of `out`, and return `out`."""
    if x.size:
        backend.copy(x, View.contiguous(x.shape), x.shape, view, out)
    return out


def broadcast(backend: Backend, x: Array, shape: Shape) -> Array:
    return read_view(backend, x, View.contiguous(x.shape, broadcast_to=shape), shape)


def transpose(backend: Backend, x: Array, order: Sequence[int]) -> Array:
    strides = View.contiguous(x.shape).strides
    view = View(0, tuple(strides[axis] for axis in order))
    shape = tuple(x.shape[axis] for axis in order)
    return read_view(backend, x, view, shape)


def matmul(backend: Backend, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    """[..., m, k] @ [..., k, n], after any transposes. The leading axes broadcast."""
    m, k = _matrix_shape(a, transpose_a)
    b_rows, n = _matrix_shape(b, transpose_b)
    if k != b_rows:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not line up")
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    if a.size == 0 or b.size == 0:
        return zeros(backend, shape, a)
    out = backend.empty(shape, a.dtype)
    backend.matmul(a, b, transpose_a, transpose_b, out)
    return out


def take(backend: Backend, x: Array, indices: Array, axis: int) -> Array:
    """As `np.take`."""
    outer, length, inner = _split_at_axis(x.shape, axis)
    out = backend.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if out.size:
        backend.take(x.reshape(outer, length, inner), indices.reshape(-1), out.reshape(outer, -1, inner))
    return out


def scatter_add(backend: Backend, grad_output: Array, indices: Array, axis: int, shape: Shape) -> Array:
    """The gradient of `take` from an input of `shape`."""
    if grad_output.size == 0:
        return zeros(backend, shape, grad_output)
    outer, _, inner = _split_at_axis(shape, axis)
    grad_input = backend.empty(shape, grad_output.dtype)
    collapsed = (outer, -1, inner)
    backend.scatter_add(grad_output.reshape(collapsed), indices.reshape(-1), grad_input.reshape(collapsed))
    return grad_input


def _matrix_shape(x: Array, is_transposed: bool) -> tuple[int, int]:
    rows, columns = x.shape[-2:]
    return (columns, rows) if is_transposed else (rows, columns)


def _split_at_axis(shape: Shape, axis: int) -> Shape:
    """The size of all the axes before `axis`, its length, and the size of all those after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
