"""A model's loss on out-of-fold rows, as a negative log-likelihood, so that one test of a gain suits every loss."""

from dataclasses import dataclass

import numpy as np

from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.features.target import Head

ACTIVATION_BY_LOSS = {"entropy": "softmax", "binary": "logistic", "msqe": "linear", "mae": "linear"}


def is_supported(head: Head) -> bool:
    return head.spec.is_vector and ACTIVATION_BY_LOSS.get(head.loss.kind) == head.activation


@dataclass(frozen=True)
class Likelihood:
    """The targets of some rows. Its methods take the outputs before the last activation, as [row, output]."""

    loss: str
    targets: Array
    weights: Array  # [row, 1], with a mean of 1
    noise: Array  # for numbers, each output's mean loss before any correction

    @staticmethod
    def from_outputs(loss: str, logits: Array, targets: Array, weights: Array | None) -> "Likelihood":
        weights = np.ones((len(targets), 1)) if weights is None else (weights / weights.mean(dtype=float))[:, None]
        errors = abs(logits - targets) ** (1 if loss == "mae" else 2)
        return Likelihood(loss, targets, weights, noise=np.maximum((weights * errors).mean(axis=0), 1e-12))

    def take(self, rows: Array) -> "Likelihood":
        return Likelihood(self.loss, self.targets[rows], self.weights[rows], self.noise)

    def activate(self, logits: Array) -> Array:
        if self.loss == "entropy":
            return np.exp(log_softmax(logits))
        return np.exp(-np.logaddexp(0, -logits)) if self.loss == "binary" else logits

    def ideal_logits(self, error_rate: float) -> Array:
        """The logits that give the targets themselves, with this probability left for a class or a label to differ."""
        if self.loss in ("msqe", "mae"):
            return self.targets
        if self.loss == "entropy":
            return np.log((1 - error_rate) * self.targets + error_rate / self.targets.shape[1])
        probabilities = error_rate + (1 - 2 * error_rate) * self.targets
        return np.log(probabilities / (1 - probabilities))

    def residuals(self, logits: Array) -> Array:
        return self.targets - self.activate(logits)

    def curvatures(self, logits: Array) -> Array:
        """How fast each residual falls as its logit rises, which turns residuals into a Newton step."""
        if self.loss in ("msqe", "mae"):
            return np.ones_like(logits)
        probabilities = self.activate(logits)
        are_mirrored = self.loss == "entropy" and logits.shape[1] == 2  # both logits move, and so have twice the effect
        return (2 if are_mirrored else 1) * probabilities * (1 - probabilities)

    def nats(self, logits: Array) -> Array:
        """Each row's weighted negative log-likelihood, up to a constant. Errors are Gaussian, or Laplacian for mae."""
        match self.loss:
            case "entropy":
                terms = -self.targets * log_softmax(logits)
            case "binary":
                terms = np.logaddexp(0, logits) - self.targets * logits
            case "mae":
                terms = abs(logits - self.targets) / self.noise
            case _:
                terms = np.square(logits - self.targets) / (2 * self.noise)
        return (self.weights * terms).sum(axis=1)

    def gradient(self, logits: Array) -> Array:
        """The gradient of the summed `nats`."""
        errors = -self.residuals(logits)
        if self.loss == "mae":
            errors = np.sign(errors)
        return self.weights * (errors / self.noise if self.loss in ("msqe", "mae") else errors)


def is_significant(gains: Array, groups: Array, cost: float, standard_errors: float) -> bool:
    """True if the sum of the rows' `gains`, in nats, exceeds the `cost` by so many standard errors.

    The rows of one group, such as copies, are one piece of evidence.
    """
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_gains = np.bincount(group_indices, gains) / sizes[group_indices].mean()
    return bool(group_gains.sum() - cost > standard_errors * group_gains.std() * np.sqrt(len(group_gains)))
