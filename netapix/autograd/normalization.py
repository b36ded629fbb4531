"""Normalisation of each channel, which is the last axis."""

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd.activations import activate
from netapix.autograd.operands import Buffers, beside, checked, fusable
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import NORM_EPSILON, Array
from netapix.errors import ShapeError


def batch_norm(
    x: Operand, gain: Operand, bias: Operand, running_mean: Operand, running_variance: Operand,
    activation: str = "linear", *, training: bool = True,
) -> Tensor:  # fmt: skip
    """gain·(x - mean) / √(variance + 1e-5) + bias

    Training uses the batch's own figures, and moves the running tensors a tenth of the way to them. A batch with one
    value a channel has no variance, so it uses the running figures, as inference does.
    """
    gain = checked(gain, "the gain", 1)
    x, (fused, after) = beside(gain, x, "the input"), fusable(activation)
    if x.shape[-1:] != gain.shape:
        raise ShapeError(f"a gain of shape {gain.shape} does not fit an input of shape {x.shape}")
    bias = beside(gain, bias, "the bias", gain.shape)
    running = [beside(gain, figure, "a running figure", gain.shape).data for figure in (running_mean, running_variance)]
    make, rows = Buffers(x, x), (-1, gain.size)
    values, measured = x.data.reshape(rows), training and x.size > gain.size
    mean, variance = running
    if measured:
        mean, variance = make.new(gain.shape), make.new(gain.shape)
        make.backend.moments(values, mean, variance, running[0], running[1])
    layer = mean, variance, gain.data, bias.data
    y = make.new(x.shape)
    make.backend.normalize(values, *layer, fused, y.reshape(rows))

    def backward(dy: Array) -> list[Array | None]:
        (dx,), dgain, dbias = make.gradients(), make.new(mean.shape), make.new(mean.shape)
        flat_dx = None if dx is None else dx.reshape(rows)
        make.backend.normalize_backward(values, *layer, dy.reshape(rows), fused, measured, flat_dx, dgain, dbias)
        return [dx, dgain, dbias]

    return activate(derive(y, make.backend, [x, gain, bias], backward, fresh=True), after)


def normalize(x: Operand, mean: ArrayLike, std: ArrayLike, activation: str = "linear") -> Tensor:
    """(x - mean) / std, with fixed figures: one for each channel, or one for all."""
    x = checked(x, "the input")
    try:
        centre, spread = (np.broadcast_to(np.asarray(figure, x.dtype), x.shape[-1:]) for figure in (mean, std))
    except ValueError:
        raise ShapeError(f"mean and std must have one value, or one for each channel of shape {x.shape}") from None
    unit_variance = np.full_like(centre, 1 - NORM_EPSILON)
    return batch_norm(
        x, x._operand(1 / spread), np.zeros_like(centre), centre, unit_variance, activation, training=False
    )
