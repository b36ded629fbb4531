"""Ops that join and split the paths of a network."""

import itertools
from collections.abc import Sequence

from netapix.autograd.activations import activate
from netapix.autograd.operands import Buffers, beside, checked, fusable, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import Array
from netapix.errors import ShapeError


def add(a: Operand, b: Operand, activation: str = "linear") -> Tensor:
    """activation(a + b), for equal shapes, in one pass."""
    a = checked(a, "the first input")
    b, (fused, after), make = beside(a, b, "the second input", a.shape), fusable(activation), Buffers(a)
    y = make.new(a.shape)
    make.backend.add(a.data, b.data, fused, y)
    saved = None if fused == "linear" else y

    def backward(dy: Array) -> list[Array]:
        if saved is None:
            return [dy, dy]
        dz = make.new(dy.shape)
        make.backend.activate_backward(saved, dy, fused, dz)
        return [dz, dz]

    return activate(derive(y, make.backend, [a, b], backward), after)


def multiply(a: Operand, b: Operand) -> Tensor:
    """a ⊙ b, for equal shapes."""
    a = checked(a, "the first input")
    b, make = beside(a, b, "the second input", a.shape), Buffers(a)
    left, right = a.data, b.data

    def times(first: Array, second: Array) -> Array:
        out = make.new(first.shape)
        make.backend.multiply(first, second, out)
        return out

    return derive(times(left, right), make.backend, [a, b], lambda dy: [times(dy, right), times(dy, left)], fresh=True)


def concat(parts: Sequence[Operand]) -> Tensor:
    """Join along the last axis: the values of vectors, the channels of images."""
    first = checked(parts[0], "an input")
    tensors = [beside(first, part, "an input") for part in parts]
    shapes = [tensor.shape for tensor in tensors]
    if any(not shape or shape[:-1] != first.shape[:-1] for shape in shapes):
        raise ShapeError(f"only the last axis may differ among the shapes {', '.join(map(str, shapes))}")
    widths, make = [shape[-1] for shape in shapes], Buffers(first, *tensors)
    *starts, total = itertools.accumulate(widths, initial=0)
    y = make.new((*first.shape[:-1], total))
    for tensor, start, width in zip(tensors, starts, widths, strict=True):
        make.backend.copy_columns(tensor.data.reshape(-1, width), 0, width, start, y.reshape(-1, total))

    def backward(dy: Array) -> list[Array | None]:
        gradients = make.gradients()
        for dx, start, width in zip(gradients, starts, widths, strict=True):
            if dx is not None:
                make.backend.copy_columns(dy.reshape(-1, total), start, width, 0, dx.reshape(-1, width))
        return gradients

    return derive(y, make.backend, tensors, backward, fresh=True)


def take_slice(x: Operand, start: int, size: int) -> Tensor:
    """x[..., start : start + size]"""
    x, start, size = checked(x, "the input"), whole(start, "start", 0), whole(size, "size")
    if x.ndim == 0 or start + size > x.shape[-1]:
        raise ShapeError(f"{size} values from {start} on do not fit the last axis of shape {x.shape}")
    make, shape = Buffers(x), x.shape
    y = make.new((*shape[:-1], size))
    make.backend.copy_columns(x.data.reshape(-1, shape[-1]), start, size, 0, y.reshape(-1, size))

    def backward(dy: Array) -> list[Array]:
        dx = make.new(shape)
        make.backend.fill(0, dx)
        make.backend.copy_columns(dy.reshape(-1, size), 0, size, start, dx.reshape(-1, shape[-1]))
        return [dx]

    return derive(y, make.backend, [x], backward, fresh=True)


def outer(a: Operand, b: Operand) -> Tensor:
    """Each sample's products a[i]·b[j], at j·len(a) + i."""
    a = checked(a, "the first input").flatten()
    b, make = beside(a, b, "the second input").flatten(), Buffers(a)
    if len(a) != len(b):
        raise ShapeError(f"the inputs have {len(a)} and {len(b)} samples")
    left, right = a.data, b.data
    y = make.new((len(a), a.shape[1] * b.shape[1]))
    make.backend.outer(left, right, y)

    def backward(dy: Array) -> list[Array]:
        da, db = make.new(left.shape), make.new(right.shape)
        make.backend.outer_backward(left, right, dy, da, db)
        return [da, db]

    return derive(y, make.backend, [a, b], backward, fresh=True)
