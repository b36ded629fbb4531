"""Ops that join and split the paths of a network."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from netapix.autograd import primitives
from netapix.autograd.activations import activate
from netapix.autograd.operands import cast_like, checked, fusable, whole
from netapix.autograd.tensor import Operand, Tensor, alike, as_tensor, derive, shape_errors
from netapix.backends.types import Array, View
from netapix.errors import ShapeError


def _tensors(operands: Sequence[Operand]) -> list[Tensor]:
    """Arrays among them follow the first tensor."""
    lead = as_tensor(next((operand for operand in operands if isinstance(operand, Tensor)), operands[0]))
    return alike(*map(lead.operand, operands))


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    if not len(tensors):
        raise ShapeError("there is nothing to concatenate")
    parts = _tensors(tensors)
    backend = parts[0].backend
    shapes = [part.shape for part in parts]
    wanted = [part.requires_grad for part in parts]
    with shape_errors("concatenate"):
        axis = normalize_axis_index(axis, parts[0].ndim)
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise ValueError(f"only axis {axis} may differ among the shapes {', '.join(map(str, shapes))}")
    *starts, total = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    y = backend.empty((*shapes[0][:axis], total, *shapes[0][axis + 1 :]), parts[0].dtype)
    strides = View.whole(y.shape).strides
    views = [View(start * strides[axis], strides) for start in starts]
    for part, view in zip(parts, views, strict=True):
        primitives.insert(backend, part.buffer, view, y)

    def backward(dy: Array) -> list[Array | None]:
        pieces = zip(views, shapes, wanted, strict=True)
        return [primitives.extract(backend, dy, view, shape) if want else None for view, shape, want in pieces]

    return derive("concatenate", y, parts, backward, axis=axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [as_tensor(tensor) for tensor in tensors]
    with shape_errors("stack"):
        shapes = [np.expand_dims(np.broadcast_to(0, part.shape), axis).shape for part in parts]
    return concatenate([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)], axis)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and else `b`, with broadcasting."""
    a, b, condition = _tensors([a, b, condition])
    return a.binary(condition, "mask") + b.binary(~condition, "mask")


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair, with broadcasting. Equal values share the gradient."""
    a, b = _tensors([a, b])
    return a.binary(b, "maximum")


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair."""
    a, b = _tensors([a, b])
    return a.binary(b, "minimum")


def add(a: Operand, b: Operand, activation: str = "linear") -> Tensor:
    """activation(a + b), with broadcasting, in one pass."""
    a = checked(a, "the first input")
    b = cast_like(a, b, "the second input")
    fused, after = fusable(activation)
    if fused == "linear":
        return activate(a + b, after)
    backend = a.backend
    shapes = (a.shape, b.shape)
    with shape_errors("add"):
        y = primitives.binary(backend, a.buffer, b.buffer, "add", fused)

    def backward(dy: Array) -> list[Array]:
        dz = primitives.unary_backward(backend, y, dy, fused)
        return [primitives.sum_to(backend, dz, shape) for shape in shapes]

    return derive("binary", y, [a, b], backward, function="add", activation=fused)


def multiply(a: Operand, b: Operand) -> Tensor:
    """a ⊙ b, with broadcasting."""
    a = checked(a, "the first input")
    return a * cast_like(a, b, "the second input")


def concat(parts: Sequence[Operand]) -> Tensor:
    """Join along the last axis: the values of vectors, the channels of images."""
    first = checked(parts[0], "an input")
    return concatenate([cast_like(first, part, "an input") for part in parts], -1)


def take_slice(x: Operand, start: int, size: int) -> Tensor:
    """x[..., start : start + size]"""
    x = checked(x, "the input")
    start = whole(start, "start", 0)
    size = whole(size, "size")
    if x.ndim == 0 or start + size > x.shape[-1]:
        raise ShapeError(f"{size} values from {start} on do not fit the last axis of shape {x.shape}")
    return x[..., start : start + size]


def outer(a: Operand, b: Operand) -> Tensor:
    """Each sample's products a[i]·b[j], at j·len(a) + i."""
    a = checked(a, "the first input").flatten()
    b = cast_like(a, b, "the second input").flatten()
    if len(a) != len(b):
        raise ShapeError(f"the inputs have {len(a)} and {len(b)} samples")
    return (a[:, None, :] * b[:, :, None]).flatten()
