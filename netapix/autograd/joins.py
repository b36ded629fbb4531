"""Ops that combine several tensors, and the slice that splits one."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from netapix.autograd import primitives
from netapix.autograd.activations import activate
from netapix.autograd.operands import as_float_tensor, cast_like, checked_int, split_activation
from netapix.autograd.tensor import Operand, Tensor, as_tensor, promote, record_op, shape_errors
from netapix.backends.types import Array, View
from netapix.errors import ShapeError


def _promote_all(operands: Sequence[Operand]) -> list[Tensor]:
    """The operands as tensors of one precision. Arrays and numbers go to the device of the first tensor."""
    first_tensor = as_tensor(next((operand for operand in operands if isinstance(operand, Tensor)), operands[0]))
    return promote(*map(first_tensor.coerce, operands))


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    if len(tensors) == 0:
        raise ShapeError("there is nothing to concatenate")
    inputs = _promote_all(tensors)
    backend = inputs[0].backend
    shapes = [x.shape for x in inputs]
    needs_input_grad = [x.requires_grad for x in inputs]
    with shape_errors("concatenate"):
        axis = normalize_axis_index(axis, inputs[0].ndim)
        other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        if len(other_axes) > 1:
            raise ValueError(f"only axis {axis} may differ among the shapes {', '.join(map(str, shapes))}")

    *starts, total_length = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    output = backend.empty((*shapes[0][:axis], total_length, *shapes[0][axis + 1 :]), inputs[0].dtype)
    strides = View.contiguous(output.shape).strides
    views = [View(start * strides[axis], strides) for start in starts]
    for x, view in zip(inputs, views, strict=True):
        primitives.write_view(backend, x.buffer, view, output)

    def backward(grad_output: Array) -> list[Array | None]:
        return [
            primitives.read_view(backend, grad_output, view, shape) if is_needed else None
            for view, shape, is_needed in zip(views, shapes, needs_input_grad, strict=True)
        ]

    return record_op("concatenate", output, inputs, backward, axis=axis)


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    inputs = [as_tensor(tensor) for tensor in tensors]
    with shape_errors("stack"):
        # NumPy checks the axis and inserts it, on a dummy that takes no memory.
        shapes = [np.expand_dims(np.broadcast_to(0, x.shape), axis).shape for x in inputs]
    return concatenate([x.reshape(shape) for x, shape in zip(inputs, shapes, strict=True)], axis)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition holds, and else `b`, with broadcasting."""
    a, b, condition = _promote_all([a, b, condition])
    return a.apply_mask(condition) + b.apply_mask(~condition)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair, with broadcasting. Equal values share the gradient."""
    a, b = _promote_all([a, b])
    return a.binary(b, "maximum")


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair."""
    a, b = _promote_all([a, b])
    return a.binary(b, "minimum")


def add(a: Operand, b: Operand, activation: str = "linear") -> Tensor:
    """activation(a + b), with broadcasting. It takes one pass if the activation can be fused."""
    a = as_float_tensor(a, "the first input")
    b = cast_like(a, b, "the second input")
    fused_activation, unfused_activation = split_activation(activation)
    if fused_activation == "linear":  # there is none, or one that cannot be fused and so takes a second pass
        return activate(a + b, unfused_activation)
    backend = a.backend
    shapes = (a.shape, b.shape)
    with shape_errors("add"):
        output = primitives.binary(backend, a.buffer, b.buffer, "add", fused_activation)

    def backward(grad_output: Array) -> list[Array]:
        grad_sum = primitives.unary_backward(backend, output, grad_output, fused_activation)
        return [primitives.sum_to(backend, grad_sum, shape) for shape in shapes]

    return record_op("binary", output, [a, b], backward, function="add", activation=fused_activation)


def multiply(a: Operand, b: Operand) -> Tensor:
    """a ⊙ b, with broadcasting."""
    a = as_float_tensor(a, "the first input")
    return a * cast_like(a, b, "the second input")


def concat(parts: Sequence[Operand]) -> Tensor:
    """Join along the last axis: the values of vectors, the channels of images."""
    if len(parts) == 0:
        raise ShapeError("there is nothing to concatenate")
    first = as_float_tensor(parts[0], "an input")  # unlike in `concatenate`, its precision decides for all
    return concatenate([cast_like(first, part, "an input") for part in parts], -1)


def take_slice(x: Operand, start: int, size: int) -> Tensor:
    """x[..., start : start + size]"""
    x = as_float_tensor(x, "the input")
    start = checked_int(start, "start", 0)
    size = checked_int(size, "size")
    if x.ndim == 0 or start + size > x.shape[-1]:
        raise ShapeError(f"{size} values from {start} on do not fit the last axis of shape {x.shape}")
    return x[..., start : start + size]


def outer(a: Operand, b: Operand) -> Tensor:
    """Each sample's outer product, flattened. With m values in a sample of `a`, a[i]·b[j] is at index j·m + i."""
    a = as_float_tensor(a, "the first input").flatten()
    b = cast_like(a, b, "the second input").flatten()
    if len(a) != len(b):
        raise ShapeError(f"the inputs have {len(a)} and {len(b)} samples")
    return (a[:, None, :] * b[:, :, None]).flatten()
