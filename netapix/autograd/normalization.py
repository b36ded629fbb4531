"""Batch norm, layer norm and fixed standardisation. The channels are the last axis.

`record_op` makes a result's tensor and attaches its backward function. `owns_gradients` promises that the gradients
are unshared buffers.
"""

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd import versioning
from netapix.autograd.activations import activate
from netapix.autograd.operands import Allocator, as_float_tensor, cast_like, split_activation
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.backends.types import NORM_EPSILON, Array, FusedKernels
from netapix.errors import ShapeError

_INSTANCE_EPSILON = 1e-8  # added to the variance in `level_and_std`


def batch_norm(
    x: Operand, gain: Operand, bias: Operand, running_mean: Operand, running_variance: Operand,
    activation: str = "linear", *, training: bool = True, epsilon: float = NORM_EPSILON,
) -> Tensor:  # fmt: skip
    """gain·(x - mean) / √(variance + epsilon) + bias

    Training uses the batch's statistics, and moves the running ones a tenth of the way to them. A batch with one
    value a channel has no variance, so it uses the running statistics, as inference does.
    """
    gain = as_float_tensor(gain, "the gain", ndim=1)
    x = cast_like(gain, x, "the input")
    # The backward kernel recomputes the activation's input, so the kernels can apply any activation but a softmax.
    fused_activation, unfused_activation = split_activation(activation, saves_output=False)
    if x.shape[-1:] != gain.shape:
        raise ShapeError(f"a gain of shape {gain.shape} does not fit an input of shape {x.shape}")
    bias = cast_like(gain, bias, "the bias", gain.shape)
    running_mean = cast_like(gain, running_mean, "a running figure", gain.shape)
    running_variance = cast_like(gain, running_variance, "a running figure", gain.shape)

    allocator = Allocator(x, inputs=[x])
    shape_2d = (-1, gain.size)
    input_2d = x.buffer.reshape(shape_2d)
    uses_batch_statistics = training and x.size > gain.size
    if uses_batch_statistics:
        mean = allocator.empty(gain.shape)
        variance = allocator.empty(gain.shape)
        versioning.bump_trained_version([running_mean.buffer, running_variance.buffer])  # the kernel writes them
        allocator.backend.batch_statistics(input_2d, mean, variance, running_mean.buffer, running_variance.buffer)
    else:
        mean = running_mean.buffer
        variance = running_variance.buffer

    norm_arguments = (mean, variance, gain.buffer, bias.buffer, epsilon)
    output = allocator.empty(x.shape)
    allocator.backend.normalize(input_2d, *norm_arguments, fused_activation, output.reshape(shape_2d))

    def backward(grad_output: Array) -> list[Array | None]:
        (grad_input,) = allocator.empty_gradients()  # None unless `x` requires a gradient
        grad_gain = allocator.empty(mean.shape)
        grad_bias = allocator.empty(mean.shape)
        grad_input_2d = None if grad_input is None else grad_input.reshape(shape_2d)
        allocator.backend.normalize_backward(
            input_2d, *norm_arguments, grad_output.reshape(shape_2d), fused_activation, uses_batch_statistics,
            grad_input_2d, grad_gain, grad_bias,
        )  # fmt: skip
        return [grad_input, grad_gain, grad_bias, None, None]

    name = "batch_statistics" if uses_batch_statistics else "batch_norm"
    inputs = [x, gain, bias, running_mean, running_variance]
    y = record_op(name, output, inputs, backward, owns_gradients=True, epsilon=epsilon, activation=fused_activation)
    return activate(y, unfused_activation)


def normalize(x: Operand, mean: ArrayLike, std: ArrayLike, activation: str = "linear") -> Tensor:
    """(x - mean) / std, with fixed statistics: one for each channel, or one for all."""
    x = as_float_tensor(x, "the input")
    channel_shape = x.shape[-1:]
    try:
        channel_mean = cast_like(x, mean, "a figure").detach().broadcast_to(channel_shape)
        channel_std = cast_like(x, std, "a figure").detach().broadcast_to(channel_shape)
    except ValueError:
        raise ShapeError(f"mean and std must have one value, or one for each channel of shape {x.shape}") from None

    # This is a batch norm with a gain of 1 / std, whose variance and epsilon add up to 1.
    bias = np.zeros(channel_shape)
    variance = np.full(channel_shape, 1 - NORM_EPSILON)
    return batch_norm(x, 1 / channel_std, bias, channel_mean, variance, activation, training=False)


def layer_norm(x: Operand, gain: Operand, bias: Operand, epsilon: float = NORM_EPSILON) -> Tensor:
    """gain·(x - mean) / √(variance + epsilon) + bias, with the mean and the variance taken along the last axis."""
    x = as_float_tensor(x, "the input")
    gain = cast_like(x, gain, "a gain or a bias", x.shape[-1:])
    bias = cast_like(x, bias, "a gain or a bias", x.shape[-1:])
    if x.backend.fused is not None:
        return _fused_layer_norm(x.backend.fused, x, gain, bias, epsilon)
    centred = x - x.mean(-1, keepdims=True)
    inverse_std = 1 / ((centred * centred).mean(-1, keepdims=True) + epsilon).sqrt()
    return centred * inverse_std * gain + bias


def _fused_layer_norm(kernels: FusedKernels, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Layer norm as one op, for a backend that has kernels for it."""
    allocator = Allocator(x)
    shape = x.shape
    shape_2d = (-1, gain.size)
    input_2d = x.buffer.reshape(shape_2d)
    gain_buffer = gain.buffer
    output = allocator.empty(shape)
    kernels.layer_norm(input_2d, gain_buffer, bias.buffer, epsilon, output.reshape(shape_2d))

    def backward(grad_output: Array) -> list[Array | None]:
        grad_input = allocator.empty(shape)
        grad_gain = allocator.empty(gain_buffer.shape)
        grad_bias = allocator.empty(gain_buffer.shape)
        kernels.layer_norm_backward(
            input_2d, gain_buffer, epsilon, grad_output.reshape(shape_2d),
            grad_input.reshape(shape_2d), grad_gain, grad_bias,
        )  # fmt: skip
        return [grad_input, grad_gain, grad_bias]

    return record_op("layer_norm", output, [x, gain, bias], backward, owns_gradients=True, epsilon=epsilon)


def level_and_std(x: Tensor, level: str) -> tuple[Tensor, Tensor]:
    """The centre and the standard deviation of each channel of each sequence, both as [sample, 1, channel].

    `level` chooses the centre: the `mean`, or the `last` value.
    """
    mean = x.mean(1, keepdims=True)
    centre = mean if level == "mean" else x[:, -1:]
    variance = ((x - mean) ** 2).mean(1, keepdims=True)
    return centre, (variance + _INSTANCE_EPSILON).sqrt()
