"""Normalisation of each channel, which is the last axis."""

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd import changes
from netapix.autograd.activations import activate
from netapix.autograd.operands import Allocator, cast_like, checked, fusable
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import NORM_EPSILON, Array
from netapix.errors import ShapeError


def batch_norm(
    x: Operand, gain: Operand, bias: Operand, running_mean: Operand, running_variance: Operand,
    activation: str = "linear", *, training: bool = True, epsilon: float = NORM_EPSILON,
) -> Tensor:  # fmt: skip
    """gain·(x - mean) / √(variance + epsilon) + bias

    Training uses the batch's own figures, and moves the running tensors a tenth of the way to them. A batch with one
    value a channel has no variance, so it uses the running figures, as inference does.
    """
    gain = checked(gain, "the gain", 1)
    x = cast_like(gain, x, "the input")
    fused, after = fusable(activation, backward=False)  # its kernel recomputes the input
    if x.shape[-1:] != gain.shape:
        raise ShapeError(f"a gain of shape {gain.shape} does not fit an input of shape {x.shape}")
    bias = cast_like(gain, bias, "the bias", gain.shape)
    statistics = [
        cast_like(gain, figure, "a running figure", gain.shape) for figure in (running_mean, running_variance)
    ]
    running = [figure.buffer for figure in statistics]
    allocator = Allocator(x, x)
    rows = (-1, gain.size)
    values = x.buffer.reshape(rows)
    measured = training and x.size > gain.size
    mean, variance = running
    if measured:
        mean = allocator.empty(gain.shape)
        variance = allocator.empty(gain.shape)
        changes.note()
        allocator.backend.moments(values, mean, variance, running[0], running[1])
    layer = mean, variance, gain.buffer, bias.buffer, epsilon
    y = allocator.empty(x.shape)
    allocator.backend.normalize(values, *layer, fused, y.reshape(rows))

    def backward(dy: Array) -> list[Array | None]:
        (dx,) = allocator.gradients()
        dgain = allocator.empty(mean.shape)
        dbias = allocator.empty(mean.shape)
        flat_dx = None if dx is None else dx.reshape(rows)
        allocator.backend.normalize_backward(values, *layer, dy.reshape(rows), fused, measured, flat_dx, dgain, dbias)
        return [dx, dgain, dbias, None, None]

    name = "batch_statistics" if measured else "batch_norm"
    inputs = [x, gain, bias, *statistics]
    return activate(derive(name, y, inputs, backward, fresh=True, epsilon=epsilon, activation=fused), after)


def normalize(x: Operand, mean: ArrayLike, std: ArrayLike, activation: str = "linear") -> Tensor:
    """(x - mean) / std, with fixed figures: one for each channel, or one for all."""
    x = checked(x, "the input")
    try:
        centre, spread = (
            cast_like(x, figure, "a figure").detach().broadcast_to(x.shape[-1:]) for figure in (mean, std)
        )
    except ValueError:
        raise ShapeError(f"mean and std must have one value, or one for each channel of shape {x.shape}") from None
    zeros = np.zeros(centre.shape)
    unit_variance = np.full(centre.shape, 1 - NORM_EPSILON)
    return batch_norm(x, 1 / spread, zeros, centre, unit_variance, activation, training=False)


def layer_norm(x: Operand, gain: Operand, bias: Operand, epsilon: float = NORM_EPSILON) -> Tensor:
    """gain·(x - mean) / √(variance + epsilon) + bias, with the mean and the variance taken along the last axis."""
    x = checked(x, "the input")
    gain, bias = (cast_like(x, figure, "a gain or a bias", x.shape[-1:]) for figure in (gain, bias))
    if fused := x.backend.fused:
        allocator = Allocator(x)
        rows = (-1, gain.size)
        shape = x.shape
        gains = gain.buffer
        values = x.buffer.reshape(rows)
        y = allocator.empty(shape)
        fused.layer_norm(values, gains, bias.buffer, epsilon, y.reshape(rows))

        def backward(dy: Array) -> list[Array | None]:
            dx, dgain, dbias = map(allocator.empty, (shape, gains.shape, gains.shape))
            fused.layer_norm_backward(values, gains, epsilon, dy.reshape(rows), dx.reshape(rows), dgain, dbias)
            return [dx, dgain, dbias]

        return derive("layer_norm", y, [x, gain, bias], backward, fresh=True, epsilon=epsilon)
    centred = x - x.mean(-1, keepdims=True)
    return centred * (1 / ((centred * centred).mean(-1, keepdims=True) + epsilon).sqrt()) * gain + bias


def level_and_spread(x: Tensor, centre: str) -> tuple[Tensor, Tensor]:
    """Of each channel of each sequence, as [sample, 1, channel]. The level is its `mean` or its `last` value."""
    mean = x.mean(1, keepdims=True)
    return mean if centre == "mean" else x[:, -1:], (((x - mean) ** 2).mean(1, keepdims=True) + 1e-8).sqrt()
