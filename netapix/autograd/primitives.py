"""The primitive kernels as functions that allocate their results. They work on buffers, and know no gradients."""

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


def unary(backend: Backend, x: Array, function: str) -> Array:
    out = backend.empty(x.shape, x.dtype)
    if out.size:
        backend.unary(x, function, out)
    return out


def unary_backward(backend: Backend, saved: Array, dy: Array, function: str) -> Array:
    dx = backend.empty(dy.shape, dy.dtype)
    if dx.size:
        backend.unary_backward(saved, dy, function, dx)
    return dx


def binary(backend: Backend, a: Array, b: Array, function: str, activation: str = "linear") -> Array:
    out = backend.empty(a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape), a.dtype)
    if out.size:
        backend.binary(a, b, function, activation, out)
    return out


def reduce(backend: Backend, x: Array, function: str, axes: Sequence[int], scale: float = 1) -> Array:
    """The axes stay, with a length of 1. Each run of neighbouring ones takes one kernel."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    if x.size == 0:
        return zeros(backend, shape, x)
    longer = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    runs = [list(run) for reduced, run in itertools.groupby(longer, lambda axis: axis in axes) if reduced]
    before = x.shape
    for run in reversed(runs):
        outer = math.prod(before[: run[0]])
        length = math.prod(before[axis] for axis in run)
        out = backend.empty((outer, x.size // outer // length), x.dtype)
        backend.reduce(x.reshape(outer, length, -1), function, scale if run is runs[0] else 1, out)
        x = out
    return x.reshape(shape)


def sum_to(backend: Backend, gradient: Array, shape: Shape) -> Array:
    """The gradient of broadcasting from `shape`."""
    if gradient.shape == shape:
        return gradient
    lengths = (1,) * (gradient.ndim - len(shape)) + shape
    return reduce(backend, gradient, "add", [axis for axis, length in enumerate(lengths) if length == 1]).reshape(shape)


def extract(backend: Backend, x: Array, view: View, shape: Shape) -> Array:
    """A view as a buffer. It shares the memory of `x` where its values lie there in order."""
    size = math.prod(shape)
    whole = View.whole(shape)
    if size and all(length == 1 or a == b for length, a, b in zip(shape, view.strides, whole.strides, strict=True)):
        return x.reshape(-1)[view.offset : view.offset + size].reshape(shape)
    out = backend.empty(shape, x.dtype)
    if size:
        backend.copy(x, view, shape, whole, out)
    return out


def insert(backend: Backend, x: Array, view: View, out: Array) -> Array:
    if x.size:
        backend.copy(x, View.whole(x.shape), x.shape, view, out)
    return out


def broadcast(backend: Backend, x: Array, shape: Shape) -> Array:
    return extract(backend, x, View.whole(x.shape, shape), shape)


def transpose(backend: Backend, x: Array, order: Sequence[int]) -> Array:
    strides = View.whole(x.shape).strides
    return extract(backend, x, View(0, tuple(strides[axis] for axis in order)), tuple(x.shape[axis] for axis in order))


def matmul(backend: Backend, a: Array, b: Array, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    rows, depth = a.shape[:-3:-1] if transpose_a else a.shape[-2:]
    other_depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    if depth != other_depth:
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not line up")
    shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns
    if not (a.size and b.size):
        return zeros(backend, shape, a)
    out = backend.empty(shape, a.dtype)
    backend.matmul(a, b, transpose_a, transpose_b, out)
    return out


def _around(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def take(backend: Backend, x: Array, indices: Array, axis: int) -> Array:
    outer, _, inner = _around(x.shape, axis)
    out = backend.empty((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    if out.size:
        backend.take(x.reshape(_around(x.shape, axis)), indices.reshape(-1), out.reshape(outer, -1, inner))
    return out


def scatter_add(backend: Backend, dy: Array, indices: Array, axis: int, shape: Shape) -> Array:
    if dy.size == 0:
        return zeros(backend, shape, dy)
    outer, _, inner = _around(shape, axis)
    dx = backend.empty(shape, dy.dtype)
    backend.scatter_add(dy.reshape(outer, -1, inner), indices.reshape(-1), dx.reshape(outer, -1, inner))
    return dx
