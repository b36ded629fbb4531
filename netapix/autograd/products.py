"""The dense and the convolutional op, with their bias, activation and pooling fused in."""

from typing import Any

from netapix.autograd.activations import activate
from netapix.autograd.operands import Allocator, cast_like, checked, fusable, tracked, whole
from netapix.autograd.pooling import max_pool, one_row
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.autograd.windows import Padding, along_a_row, sides, slide
from netapix.backends.types import Array, Window
from netapix.errors import ShapeError

LARGEST_FUSED_POOL = 4  # the fused kernels unroll a pool's window


def connected(x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear") -> Tensor:
    """activation(x·weight + bias), with each sample flattened. `weight` is [input, output]."""
    weight = checked(weight, "a connected layer's weights", 2)
    x = cast_like(weight, x, "the input").flatten()
    inputs, outputs = weight.shape
    if x.shape[1] != inputs:
        raise ShapeError(f"weights of shape {weight.shape} need {inputs} values a sample, not {x.shape[1]}")
    bias = None if bias is None else cast_like(weight, bias, "the bias", (outputs,))
    fused, after = fusable(activation, tracked(x, weight, bias))
    allocator = Allocator(x, x, weight, bias)
    values = x.buffer
    w = weight.buffer
    y = allocator.empty((len(x), outputs))
    allocator.backend.dense(values, w, None if bias is None else bias.buffer, fused, y)

    def backward(dy: Array) -> list[Array | None]:
        dx, dw, db = gradients = allocator.gradients()
        allocator.backend.dense_backward(values, w, y, dy, fused, dx, dw, db)
        return gradients

    return activate(derive("connected", y, [x, weight, bias], backward, fresh=True, activation=fused), after)


def connected_channels(x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear") -> Tensor:
    """`connected` along the last axis: each pixel or position goes through the same weights."""
    x = checked(x, "the input")
    return connected(x.reshape(-1, *x.shape[-1:]), weight, bias, activation).reshape(*x.shape[:-1], -1)


def convolve(
    x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear",
    *, stride: int = 1, padding: Padding = 0, pool: int = 1, groups: int = 1, dilation: int = 1,
) -> Tensor:  # fmt: skip
    """Cross-correlate images with `weight`, which is [filter, row, column, channel], then activate.

    `padding` is as in a config. With `groups`, each filter sees only its group's share of the channels.
    `pool` is the same as `max_pool(..., pool)` on the result, only faster.
    Along sequences, `weight` is [filter, tap, channel].
    """
    if (weight := checked(weight, "a convolution's weights")).ndim == 3 == (x := checked(x, "images")).ndim:
        row = along_a_row(padding, weight.shape[1], whole(dilation, "dilation"))
        slid = convolve(
            one_row(x), one_row(weight), bias, activation, stride=stride, padding=row, groups=groups, dilation=dilation
        )
        slid = slid.reshape(len(slid), *slid.shape[2:])
        return max_pool(slid, pool) if whole(pool, "pool") > 1 else slid
    weight = checked(weight, "a convolution's weights", 4)
    x = checked(cast_like(weight, x, "images"), "images", 4)
    fused, after = fusable(activation)
    if whole(pool, "pool") > 1 and (after != "linear" or pool > LARGEST_FUSED_POOL):
        return max_pool(
            convolve(x, weight, bias, activation, stride=stride, padding=padding, groups=groups, dilation=dilation),
            pool,
        )
    batch, height, width, channels = x.shape
    filters, tall, wide, depth = weight.shape
    if filters % whole(groups, "groups"):
        raise ShapeError(f"{filters} filters do not divide into {groups} groups")
    if channels != groups * depth:
        raise ShapeError(
            f"weights of shape {weight.shape} need images of {groups * depth} channels, not shape {x.shape}"
        )
    window = Window(tall, wide, whole(stride, "stride"), dilation=whole(dilation, "dilation"))
    window, rows, columns = slide(height, width, window, padding)
    _, rows, columns = slide(rows, columns, Window(pool, pool, pool), 0)
    bias = None if bias is None else cast_like(weight, bias, "the bias", (filters,))
    allocator = Allocator(x, x, weight, bias)
    values = x.buffer
    w = weight.buffer
    y = allocator.empty((batch, rows, columns, filters))
    winners = allocator.empty(y.shape) if pool > 1 and tracked(x, weight, bias) else None
    allocator.backend.convolve(values, w, None if bias is None else bias.buffer, window, fused, pool, y, winners)

    def backward(dy: Array) -> list[Array | None]:
        dx, dw, db = gradients = allocator.gradients()
        allocator.backend.convolve_backward(values, w, y, winners, dy, window, fused, pool, dx, dw, db)
        return gradients

    settings: dict[str, Any] = {"window": window, "padding": sides(padding, window), "pool": pool, "activation": fused}
    return activate(derive("convolve", y, [x, weight, bias], backward, fresh=True, **settings), after)
