"""Losses and penalties. Each gives one number: a mean over the batch."""

import math

import numpy as np

from netapix.autograd.operands import Allocator, cast_like, checked, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends import replay
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, DataError, ShapeError


def one_hot(labels: Operand, classes: int) -> Tensor:
    """A new last axis, with a 1 at each class number."""
    labels = checked(labels, "the labels")
    return labels.reshape(*labels.shape, 1).binary(np.arange(whole(classes, "classes")), "equal")


def softmax_cross_entropy(
    logits: Operand, labels: Operand, *, smoothing: float = 0.0, weights: Operand | None = None
) -> Tensor:
    """-Σ t·ln(softmax(logits)). `labels` holds a class number, or a row of probabilities t, for each sample.

    `weights`, here and in the other losses, multiplies each sample's loss.
    """
    rows = _rows(checked(logits, "the logits"))
    if (labels.size if isinstance(labels, Tensor) else np.size(labels)) == len(rows) != rows.size:
        classes = rows.shape[1]
        if replay.state.tape is None:
            numbers = np.asarray(labels)
            if numbers.dtype.kind not in "biuf" or not np.isin(numbers, np.arange(classes)).all():
                raise DataError(f"labels must be whole numbers from 0 to {classes - 1}")
            labels = numbers.reshape(-1, 1) == np.arange(classes)
        else:
            labels = one_hot(rows.operand(labels).reshape(-1), classes)
    return mean_loss(Loss("entropy", smoothing), rows, labels, weights)


def binary_cross_entropy(
    logits: Operand, targets: Operand, *, smoothing: float = 0.0, weights: Operand | None = None
) -> Tensor:
    """The mean of -t·ln(p) - (1 - t)·ln(1 - p), where p = logistic(logits)."""
    return mean_loss(Loss("binary", smoothing), logits, targets, weights)


def mse(outputs: Operand, targets: Operand, *, weights: Operand | None = None) -> Tensor:
    """The mean of (y - t)²."""
    return mean_loss(Loss("msqe"), outputs, targets, weights)


def mae(outputs: Operand, targets: Operand, *, weights: Operand | None = None) -> Tensor:
    """The mean of |y - t|."""
    return mean_loss(Loss("mae"), outputs, targets, weights)


def dice(probabilities: Operand, targets: Operand, axis: int = -1) -> Tensor:
    """1 - the mean over the classes of (2·Σ p·t + 1) / (Σ p + Σ t + 1). The classes lie along `axis`.

    The sums run over the whole batch, so a rare class counts as much as a common one.
    """
    p = checked(probabilities, "the probabilities")
    t = cast_like(p, targets, "the targets", p.shape)
    others = tuple(own for own in range(p.ndim) if own != axis % p.ndim)
    return 1 - ((2 * (p * t).sum(others) + 1) / (p.sum(others) + t.sum(others) + 1)).mean()


def reconstruction(decoded: Operand, original: Operand, weight: float = 1.0) -> Tensor:
    """weight·½‖decoded - original‖²"""
    decoded = _rows(checked(decoded, "the decoded values"))
    return mean_loss(Loss("msqe"), decoded, original, None, weight * decoded.shape[1] / 2)


def mean_loss(loss: Loss, outputs: Operand, targets: Operand, weights: Operand | None, factor: float = 1.0) -> Tensor:
    outputs = checked(outputs, "the outputs")
    targets = cast_like(outputs, targets, "the targets")
    y = _rows(outputs)
    if targets.size != y.size or (outputs.ndim > 1 and targets.shape[:1] != y.shape[:1] and len(y) > 1):
        raise ShapeError(f"targets of shape {targets.shape} do not fit outputs of shape {outputs.shape}")
    if not 0 <= loss.smoothing < 1:
        raise ConfigError(f"smoothing must be at least 0 and below 1, not {loss.smoothing}")
    t = targets.reshape(y.shape)
    row_weights = None if weights is None else cast_like(y, weights, "the weights", (len(y),)).buffer
    allocator = Allocator(y, y, t)
    scale = factor / len(y)
    values = y.buffer
    wanted = t.buffer
    result = allocator.empty(())
    allocator.backend.loss(loss, values, wanted, row_weights, scale, result)

    def backward(upstream: Array) -> list[Array | None]:
        dy, dt = allocator.gradients()
        if dy is not None:
            allocator.backend.loss_backward(loss, values, wanted, row_weights, scale, upstream, dy)
        if dt is not None and loss.kind in ("msqe", "mae"):  # these are symmetric
            allocator.backend.loss_backward(loss, wanted, values, row_weights, scale, upstream, dt)
        elif dt is not None:
            factors = [upstream] if row_weights is None else [upstream, row_weights.reshape(-1, 1)]
            slope = scale * _target_slope(loss, Tensor.wrap(values, allocator.backend))
            dt = math.prod((Tensor.wrap(factor, allocator.backend) for factor in factors), start=slope).buffer
        return [dy, dt]

    return derive("loss", result, [y, t], backward, fresh=True)


def _target_slope(loss: Loss, logits: Tensor) -> Tensor:
    """The entropies are linear in their targets."""
    if loss.kind == "binary":
        return logits * ((loss.smoothing - 1) / logits.shape[1])
    shifted = logits - logits.max(1, keepdims=True)
    return (shifted.exp().sum(1, keepdims=True).log() - shifted) * (1 - loss.smoothing)


def sparsity(x: Operand, rho: float, weight: float = 1.0) -> Tensor:
    """weight·Σ KL(rho ‖ a unit's mean over the batch), for units between 0 and 1."""
    x = _rows(checked(x, "the input"))
    if not 0 < rho < 1:
        raise ConfigError(f"rho must lie between 0 and 1, not {rho}")
    mean = x.mean(0)
    # The value stays clear of 0 and 1, and the gradient still reaches a unit that is stuck there.
    mean = mean.detach().clip(1e-6, 1 - 1e-6) + (mean - mean.detach())
    return weight * (rho * (rho / mean).log() + (1 - rho) * ((1 - rho) / (1 - mean)).log()).sum()


def _rows(x: Tensor) -> Tensor:
    """A vector is one sample."""
    return x.flatten() if x.ndim > 1 else x.reshape(1, -1)
