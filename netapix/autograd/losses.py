"""Loss functions and penalties. Each returns a scalar, which for a loss is the mean over the batch.

Axis 0 is the batch, and the other axes are flattened. Unlike in PyTorch, a 1-D input is one sample.
"""

import numpy as np

from netapix.autograd.operands import Allocator, as_float_tensor, cast_like, checked_int
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.backends import replay
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, DataError, ShapeError

_SYMMETRIC_LOSSES = ("msqe", "mae")  # unchanged when outputs and targets are swapped
_SPARSITY_EPSILON = 1e-6


def one_hot(labels: Operand, classes: int) -> Tensor:
    """A new last axis, with a 1 at each class number."""
    labels = as_float_tensor(labels, "the labels")
    return labels.reshape(*labels.shape, 1).eq(np.arange(checked_int(classes, "classes")))


def softmax_cross_entropy(
    logits: Operand, labels: Operand, *, smoothing: float = 0.0, weights: Operand | None = None
) -> Tensor:
    """-Σ t·ln(softmax(logits)). `labels` holds a class number, or a row of probabilities t, for each sample.

    `weights`, here and wherever a loss takes them, multiplies each sample's loss.
    """
    logits = _as_2d(as_float_tensor(logits, "the logits"))
    sample_count, class_count = logits.shape
    label_count = labels.size if isinstance(labels, Tensor) else np.size(labels)
    if label_count == sample_count and class_count > 1:
        labels = _one_hot_labels(labels, logits)
    return mean_loss(Loss("entropy", smoothing), logits, labels, weights)


def _one_hot_labels(labels: Operand, logits: Tensor) -> Operand:
    """Class indices as one-hot rows. They are validated, unless the step is being recorded and has no values yet."""
    class_count = logits.shape[1]
    if replay.is_recording():
        return one_hot(logits.coerce(labels).reshape(-1), class_count)
    indices = np.asarray(labels)
    if indices.dtype.kind not in "biuf" or not np.isin(indices, np.arange(class_count)).all():
        raise DataError(f"labels must be whole numbers from 0 to {class_count - 1}")
    return indices.reshape(-1, 1) == np.arange(class_count)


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
    probabilities = as_float_tensor(probabilities, "the probabilities")
    targets = cast_like(probabilities, targets, "the targets", probabilities.shape)
    summed_axes = tuple(other for other in range(targets.ndim) if other != axis % targets.ndim)
    numerator = 2 * (probabilities * targets).sum(summed_axes) + 1
    denominator = probabilities.sum(summed_axes) + targets.sum(summed_axes) + 1
    return 1 - (numerator / denominator).mean()


def reconstruction(decoded: Operand, original: Operand, weight: float = 1.0) -> Tensor:
    """weight·½‖decoded - original‖²"""
    decoded = _as_2d(as_float_tensor(decoded, "the decoded values"))
    mean_to_half_sum = decoded.shape[1] / 2
    return mean_loss(Loss("msqe"), decoded, original, weights=None, factor=weight * mean_to_half_sum)


def mean_loss(loss: Loss, outputs: Operand, targets: Operand, weights: Operand | None, factor: float = 1.0) -> Tensor:
    """`factor` times the batch mean of any of the losses that have a kernel, each sample's scaled by its weight."""
    outputs = as_float_tensor(outputs, "the outputs")
    targets = cast_like(outputs, targets, "the targets")
    outputs_2d = _as_2d(outputs)
    sample_count = len(outputs_2d)
    if targets.size != outputs.size or (sample_count > 1 and targets.shape[:1] != (sample_count,)):
        raise ShapeError(f"targets of shape {targets.shape} do not fit outputs of shape {outputs.shape}")
    if not 0 <= loss.smoothing < 1:
        raise ConfigError(f"smoothing must be at least 0 and below 1, not {loss.smoothing}")
    targets_2d = targets.reshape(outputs_2d.shape)
    sample_weights = None if weights is None else cast_like(outputs, weights, "the weights", (sample_count,)).buffer

    allocator = Allocator(outputs_2d, inputs=[outputs_2d, targets_2d])
    backend = allocator.backend
    scale = factor / sample_count
    output_buffer = outputs_2d.buffer
    target_buffer = targets_2d.buffer
    result = allocator.empty(())
    backend.loss(loss, output_buffer, target_buffer, sample_weights, scale, result)

    def backward(grad_loss: Array) -> list[Array | None]:
        grad_outputs, grad_targets = allocator.empty_gradients()
        if grad_outputs is not None:
            backend.loss_backward(loss, output_buffer, target_buffer, sample_weights, scale, grad_loss, grad_outputs)
        if grad_targets is None:
            return [grad_outputs, None]
        if loss.kind in _SYMMETRIC_LOSSES:
            backend.loss_backward(loss, target_buffer, output_buffer, sample_weights, scale, grad_loss, grad_targets)
            return [grad_outputs, grad_targets]

        gradient = scale * _entropy_target_gradient(loss, Tensor.wrap(output_buffer, backend))
        gradient = gradient * Tensor.wrap(grad_loss, backend)
        if sample_weights is not None:
            gradient = gradient * Tensor.wrap(sample_weights.reshape(-1, 1), backend)
        return [grad_outputs, gradient.buffer]

    return record_op("loss", result, [outputs_2d, targets_2d], backward, owns_gradients=True)


def _entropy_target_gradient(loss: Loss, logits: Tensor) -> Tensor:
    """The derivative of a cross-entropy with respect to its targets. It is linear in them, so they are not needed."""
    if loss.kind == "binary":
        return logits * ((loss.smoothing - 1) / logits.shape[1])
    shifted_logits = logits - logits.max(1, keepdims=True)
    log_sum_exp = shifted_logits.exp().sum(1, keepdims=True).log()
    return (log_sum_exp - shifted_logits) * (1 - loss.smoothing)


def sparsity(x: Operand, rho: float, weight: float = 1.0) -> Tensor:
    """weight·Σ KL(rho ‖ a unit's mean over the batch), for units between 0 and 1."""
    x = _as_2d(as_float_tensor(x, "the input"))
    if not 0 < rho < 1:
        raise ConfigError(f"rho must lie between 0 and 1, not {rho}")
    mean = x.mean(0)
    # A straight-through clip: the value stays clear of 0 and 1, and the gradient still reaches a unit stuck there.
    mean = mean.detach().clip(_SPARSITY_EPSILON, 1 - _SPARSITY_EPSILON) + (mean - mean.detach())
    divergence = rho * (rho / mean).log() + (1 - rho) * ((1 - rho) / (1 - mean)).log()
    return weight * divergence.sum()


def _as_2d(x: Tensor) -> Tensor:
    """`x` as [sample, value]. A vector is one sample."""
    return x.flatten() if x.ndim > 1 else x.reshape(1, -1)
