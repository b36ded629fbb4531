"""The dense op and the convolution, each with its bias and activation fused in, and the convolution with a max pool."""

from netapix.autograd.activations import activate
from netapix.autograd.operands import (
    Allocator,
    as_float_tensor,
    buffer_or_none,
    cast_like,
    checked_int,
    needs_grad,
    split_activation,
)
from netapix.autograd.pooling import images_as_sequences, max_pool, sequences_as_images
from netapix.autograd.quantization import quantization_of
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.autograd.windows import Padding, padding_sides, sequence_padding, window_geometry
from netapix.backends.types import Array, Window
from netapix.errors import ShapeError

MAX_FUSED_POOL = 4  # the fused kernels unroll a pool's window


def connected(x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear") -> Tensor:
    """activation(x·weight + bias), with each sample flattened. `weight` is [input, output]."""
    weight = as_float_tensor(weight, "a connected layer's weights", ndim=2)
    x = cast_like(weight, x, "the input").flatten()
    in_features, out_features = weight.shape
    if x.shape[1] != in_features:
        raise ShapeError(f"weights of shape {weight.shape} need {in_features} values a sample, not {x.shape[1]}")
    bias = None if bias is None else cast_like(weight, bias, "the bias", (out_features,))
    # A fused activation's derivative must follow from its output, so more of them fuse if no gradient is needed.
    # One of the two results is always "linear".
    fused_activation, unfused_activation = split_activation(activation, saves_output=needs_grad(x, weight, bias))

    inputs = [x, weight, bias]
    allocator = Allocator(x, inputs)
    input_buffer = x.buffer
    weight_buffer = weight.buffer
    output = allocator.empty((len(x), out_features))
    arguments = (input_buffer, weight_buffer, buffer_or_none(bias), fused_activation, output)
    quantization = quantization_of(weight)
    if quantization:
        allocator.backend.quantized_dense(quantization, *arguments)
    else:
        allocator.backend.dense(*arguments)

    def backward(grad_output: Array) -> list[Array | None]:
        grad_input, grad_weight, grad_bias = allocator.empty_gradients()
        allocator.backend.dense_backward(
            input_buffer, weight_buffer, output, grad_output, fused_activation, grad_input, grad_weight, grad_bias
        )
        return [grad_input, grad_weight, grad_bias]

    y = record_op("connected", output, inputs, backward, owns_gradients=True, activation=fused_activation)
    return activate(y, unfused_activation)


def connected_channels(x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear") -> Tensor:
    """`connected` along the last axis: each pixel or position goes through the same weights."""
    x = as_float_tensor(x, "the input")
    y = connected(x.reshape(-1, *x.shape[-1:]), weight, bias, activation)
    return y.reshape(*x.shape[:-1], -1)


def convolve(
    x: Operand, weight: Operand, bias: Operand | None = None, activation: str = "linear",
    *, stride: int = 1, padding: Padding = 0, pool: int = 1, groups: int = 1, dilation: int = 1,
) -> Tensor:  # fmt: skip
    """Cross-correlate images with `weight`, which is [filter, row, column, channel], then activate.

    `padding` is as in a config. With `groups`, each filter sees only its group's share of the channels.
    `pool` is the same as `max_pool(..., pool)` on the result, only faster.
    Along sequences, `weight` is [filter, tap, channel].
    """
    weight = as_float_tensor(weight, "a convolution's weights")
    if weight.ndim == 3:
        x = as_float_tensor(x, "images")
        if x.ndim == 3:  # sequences run as images; any other input fails the checks below
            padding = sequence_padding(padding, weight.shape[1], checked_int(dilation, "dilation"))
            y = convolve(
                sequences_as_images(x), sequences_as_images(weight), bias, activation,
                stride=stride, padding=padding, groups=groups, dilation=dilation,
            )  # fmt: skip
            y = images_as_sequences(y)
            return max_pool(y, pool) if checked_int(pool, "pool") > 1 else y

    weight = as_float_tensor(weight, "a convolution's weights", ndim=4)
    x = as_float_tensor(cast_like(weight, x, "images"), "images", ndim=4)
    fused_activation, unfused_activation = split_activation(activation)
    has_pool = checked_int(pool, "pool") > 1
    is_activation_fused = unfused_activation == "linear"  # nothing is left to apply after the kernel
    can_fuse_pool = is_activation_fused and pool <= MAX_FUSED_POOL
    if has_pool and not can_fuse_pool:
        y = convolve(x, weight, bias, activation, stride=stride, padding=padding, groups=groups, dilation=dilation)
        return max_pool(y, pool)

    out_channels, kernel_height, kernel_width, group_channels = weight.shape
    if out_channels % checked_int(groups, "groups"):
        raise ShapeError(f"{out_channels} filters do not divide into {groups} groups")
    if x.shape[-1] != groups * group_channels:
        raise ShapeError(
            f"weights of shape {weight.shape} need images of {groups * group_channels} channels, not shape {x.shape}"
        )
    window = Window(
        kernel_height, kernel_width, checked_int(stride, "stride"), dilation=checked_int(dilation, "dilation")
    )
    y = _convolve_images(x, weight, bias, window, padding, fused_activation, pool)
    return activate(y, unfused_activation)


def _convolve_images(
    x: Tensor, weight: Tensor, bias: Operand | None, window: Window, padding: Padding, activation: str, pool: int
) -> Tensor:
    """The convolution, the activation and the max pool in one kernel."""
    batch_size, height, width, _ = x.shape
    out_channels = len(weight)
    window, out_height, out_width = window_geometry(height, width, window, padding)
    _, pooled_height, pooled_width = window_geometry(out_height, out_width, Window(pool, pool, stride=pool), padding=0)
    bias = None if bias is None else cast_like(weight, bias, "the bias", (out_channels,))

    inputs = [x, weight, bias]
    allocator = Allocator(x, inputs)
    input_buffer = x.buffer
    weight_buffer = weight.buffer
    output = allocator.empty((batch_size, pooled_height, pooled_width, out_channels))
    argmax = allocator.empty(output.shape) if pool > 1 and needs_grad(*inputs) else None
    arguments = (input_buffer, weight_buffer, buffer_or_none(bias), window, activation, pool, output)
    quantization = quantization_of(weight)
    if quantization and argmax is None:
        allocator.backend.quantized_convolve(quantization, *arguments)
    else:
        allocator.backend.convolve(*arguments, argmax)

    def backward(grad_output: Array) -> list[Array | None]:
        grad_input, grad_weight, grad_bias = allocator.empty_gradients()
        allocator.backend.convolve_backward(
            input_buffer, weight_buffer, output, argmax, grad_output, window, activation, pool,
            grad_input, grad_weight, grad_bias,
        )  # fmt: skip
        return [grad_input, grad_weight, grad_bias]

    return record_op(
        "convolve", output, inputs, backward, owns_gradients=True,
        window=window, padding=padding_sides(padding, window), pool=pool, activation=activation,
    )  # fmt: skip
