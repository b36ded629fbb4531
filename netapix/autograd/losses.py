"""Losses and penalties. Each gives one number: a mean over the batch."""

import numpy as np

from netapix.autograd.operands import Buffers, beside, checked
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, DataError, ShapeError


def softmax_cross_entropy(
    logits: Operand, labels: Operand, *, smoothing: float = 0.0, weights: Operand | None = None
) -> Tensor:
    """-Σ t·ln(softmax(logits)). `labels` holds a class number, or a row of probabilities t, for each sample.

    `weights`, here and in the other losses, multiplies each sample's loss.
    """
    rows = _rows(checked(logits, "the logits"))
    if (labels.size if isinstance(labels, Tensor) else np.size(labels)) == len(rows) != rows.size:
        numbers, classes = np.asarray(labels).ravel(), rows.shape[1]
        if numbers.dtype.kind not in "biuf" or not np.isin(numbers, np.arange(classes)).all():
            raise DataError(f"labels must be whole numbers from 0 to {classes - 1}")
        labels = numbers[:, None] == np.arange(classes)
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


def reconstruction(decoded: Operand, original: Operand, weight: float = 1.0) -> Tensor:
    """weight·½‖decoded - original‖²"""
    decoded = _rows(checked(decoded, "the decoded values"))
    return mean_loss(Loss("msqe"), decoded, original, None, weight * decoded.shape[1] / 2)


def mean_loss(loss: Loss, outputs: Operand, targets: Operand, weights: Operand | None, factor: float = 1.0) -> Tensor:
    outputs = checked(outputs, "the outputs")
    targets = beside(outputs, targets, "the targets")
    y = _rows(outputs)
    if targets.size != y.size or (outputs.ndim > 1 and targets.shape[:1] != y.shape[:1] and len(y) > 1):
        raise ShapeError(f"targets of shape {targets.shape} do not fit outputs of shape {outputs.shape}")
    if not 0 <= loss.smoothing < 1:
        raise ConfigError(f"smoothing must be at least 0 and below 1, not {loss.smoothing}")
    t = targets.reshape(y.shape)
    row_weights = None if weights is None else beside(y, weights, "the weights", (len(y),)).data
    make, scale, values, wanted = Buffers(y, y, t), factor / len(y), y.data, t.data
    result = make.new(())
    make.backend.loss(loss, values, wanted, row_weights, scale, result)

    def backward(upstream: Array) -> list[Array | None]:
        dy, dt = make.gradients()
        if dy is not None:
            make.backend.loss_backward(loss, values, wanted, row_weights, scale, upstream, dy)
        if dt is not None and loss.kind in ("msqe", "mae"):  # these are symmetric
            make.backend.loss_backward(loss, wanted, values, row_weights, scale, upstream, dt)
        elif dt is not None:
            dt[...] = (
                upstream
                * scale
                * _target_slope(make, loss, values)
                * (1 if row_weights is None else row_weights[:, None])
            )
        return [dy, dt]

    return derive(result, make.backend, [y, t], backward, fresh=True)


def _target_slope(make: Buffers, loss: Loss, logits: Array) -> Array:
    """The entropies are linear in their targets. Only a program can ask for this gradient, so it is never replayed."""
    if loss.kind == "binary":
        return -logits * (1 - loss.smoothing) / logits.shape[1]
    xp, shifted = make.backend.xp, logits - logits.max(axis=1, keepdims=True)
    return (xp.log(xp.exp(shifted).sum(axis=1, keepdims=True)) - shifted) * (1 - loss.smoothing)


def sparsity(x: Operand, rho: float, weight: float = 1.0) -> Tensor:
    """weight·Σ KL(rho ‖ a unit's mean over the batch), for units between 0 and 1."""
    x = _rows(checked(x, "the input"))
    if not 0 < rho < 1:
        raise ConfigError(f"rho must lie between 0 and 1, not {rho}")
    make, values = Buffers(x), x.data
    result = make.new(())
    make.backend.sparsity(values, rho, weight, result)

    def backward(upstream: Array) -> list[Array]:
        dx = make.new(values.shape)
        make.backend.sparsity_backward(values, rho, weight, upstream, dx)
        return [dx]

    return derive(result, make.backend, [x], backward, fresh=True)


def _rows(x: Tensor) -> Tensor:
    """A vector is one sample."""
    return x.flatten() if x.ndim > 1 else x.reshape(1, -1)
