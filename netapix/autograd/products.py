"""The dense and the convolutional op, with their bias, activation and pooling fused in."""

from typing import Literal

from netapix.autograd.activations import activate
from netapix.autograd.operands import Buffers, beside, checked, fusable, tracked, whole
from netapix.autograd.pooling import max_pool
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import Array, Window
from netapix.errors import ShapeError

LARGEST_FUSED_POOL = 4  # the fused kernels unroll a pool's window


def connected(x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear") -> Tensor:
    """activation(x·weight + bias), with each sample flattened. `weight` is [input, output]."""
    weight = checked(weight, "a connected layer's weights", 2)
    x, (fused, after) = beside(weight, x, "the input").flatten(), fusable(activation)
    inputs, outputs = weight.shape
    if x.shape[1] != inputs:
        raise ShapeError(f"weights of shape {weight.shape} need {inputs} values a sample, not {x.shape[1]}")
    bias = None if bias is None else beside(weight, bias, "the bias", (outputs,))
    make, values, w = Buffers(x, x, weight, bias), x.data, weight.data
    y = make.new((len(x), outputs))
    make.backend.dense(values, w, None if bias is None else bias.data, fused, y)

    def backward(dy: Array) -> list[Array | None]:
        dx, dw, db = gradients = make.gradients()
        make.backend.dense_backward(values, w, y, dy, fused, dx, dw, db)
        return gradients

    return activate(derive(y, make.backend, [x, weight, bias], backward, fresh=True), after)


def transposed(weight: Tensor) -> Tensor:
    """A matrix's transpose through a kernel, so that it can be replayed."""
    make = Buffers(weight)

    def turn(values: Array) -> Array:
        out = make.new(values.shape[::-1])
        make.backend.transpose(values, out)
        return out

    return derive(turn(weight.data), make.backend, [weight], lambda dy: [turn(dy)], fresh=True)


def slide(height: int, width: int, tall: int, wide: int, stride: int, padding: int | str) -> tuple[Window, int, int]:
    """A filter's window on an image, and the rows and columns that it gives. `same` puts an odd zero last."""
    rows, columns = (tall - 1, wide - 1) if padding == "same" else (2 * whole(padding, "padding", 0),) * 2
    if tall > height + rows or wide > width + columns:
        padded = f" padded by {padding}" if padding else ""
        raise ShapeError(f"a {wide}x{tall} window does not fit a {width}x{height} image{padded}")
    window = Window(tall, wide, whole(stride, "stride"), rows // 2, columns // 2)
    return window, (height + rows - tall) // stride + 1, (width + columns - wide) // stride + 1


def convolve(
    x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear",
    *, stride: int = 1, padding: int | Literal["same"] = 0, pool: int = 1,
) -> Tensor:  # fmt: skip
    """Cross-correlate images with `weight`, which is [filter, row, column, channel], then activate.

    `pool` is the same as `max_pool(..., pool)` on the result, only faster.
    """
    weight = checked(weight, "a convolution's weights", 4)
    x, (fused, after) = checked(beside(weight, x, "images"), "images", 4), fusable(activation)
    if whole(pool, "pool") > 1 and (after != "linear" or pool > LARGEST_FUSED_POOL):
        return max_pool(convolve(x, weight, bias, activation, stride=stride, padding=padding), pool)
    (batch, height, width, channels), (filters, tall, wide, depth) = x.shape, weight.shape
    if channels != depth:
        raise ShapeError(f"weights of shape {weight.shape} need images of {depth} channels, not shape {x.shape}")
    window, rows, columns = slide(height, width, tall, wide, stride, padding)
    _, rows, columns = slide(rows, columns, pool, pool, pool, 0)
    bias = None if bias is None else beside(weight, bias, "the bias", (filters,))
    make, values, w = Buffers(x, x, weight, bias), x.data, weight.data
    y = make.new((batch, rows, columns, filters))
    winners = make.new(y.shape) if pool > 1 and tracked(x, weight, bias) else None
    make.backend.convolve(values, w, None if bias is None else bias.data, window, fused, pool, y, winners)

    def backward(dy: Array) -> list[Array | None]:
        dx, dw, db = gradients = make.gradients()
        make.backend.convolve_backward(values, w, y, winners, dy, window, fused, pool, dx, dw, db)
        return gradients

    return activate(derive(y, make.backend, [x, weight, bias], backward, fresh=True), after)
