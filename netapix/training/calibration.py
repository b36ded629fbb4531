"""Temperature scaling: the one factor on a classifier's logits that minimises the validation loss."""

from collections.abc import Sequence

import numpy as np

from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import ConfigError
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.nn.layers.linear import Connected
from netapix.training.ranks import Ranks

FACTOR_RANGE = 0.2, 3.0  # bounded, since the best factor is infinite if all samples are classified correctly
NEWTON_STEPS = 8


class Calibrator:
    """Calibrates a classifier through its last layer. An ensemble over folds has one in each of its `members`.

    Training with `class_weights` adds their logarithms to the logits, so those are taken off again.
    """

    def __init__(self, model: Model, members: Sequence[Vertex], class_weights: Array | None, config_name: str) -> None:
        graph = model.network.graph
        heads = members or [graph.head()]
        layers = [graph.layers[head] for head in heads]
        are_trained_dense = all(isinstance(layer, Connected) and not layer.frozen for layer in layers)
        if model.loss.kind != "entropy" or not model.task.classes or not are_trained_dense:
            raise ConfigError(
                f"{config_name}: calibrate=1 needs classes, the entropy loss, and a last [connected] that trains"
            )
        roles = {slot: role for head in heads for role, slot in head.slots.items()}
        self._roles = {name: roles[slot] for name, slot in model.slots.items() if slot in roles}
        self._tilt = None
        if class_weights is not None and "bias" in self._roles.values():
            self._tilt = np.log(class_weights)

    def logits(self, probabilities: Array, is_calibrated: bool) -> Array:
        """The logits that the factor applies to, from a batch of the network's outputs."""
        logits = np.log(np.maximum(probabilities, 1e-37), dtype=np.float64)
        return logits if self._tilt is None or is_calibrated else logits - self._tilt

    def apply(self, weights: dict[str, Array], factor: float) -> None:
        """Fold the calibration into these weights, in place."""
        for name, role in self._roles.items():
            if role == "bias" and self._tilt is not None:
                weights[name] -= self._tilt
            weights[name] *= factor


def fit_logit_scale(logits: Array, targets: Array, weights: Array, ranks: Ranks) -> tuple[float, float]:
    """The best factor, which is 1 / temperature, and the mean loss with it. `logits` and `targets` are [sample, class].

    The cross-entropy is convex in the factor, so Newton's method finds it. Sums are taken over all MPI `ranks`.
    """
    factor = 1.0
    for _ in range(NEWTON_STEPS):
        probabilities = np.exp(log_softmax(factor * logits))
        expected_logits = (probabilities * logits).sum(axis=1)
        gradient = (weights * (expected_logits - (targets * logits).sum(axis=1))).sum()
        curvature = (weights * ((probabilities * logits**2).sum(axis=1) - expected_logits**2)).sum()
        gradient, curvature = ranks.all_reduce(np.array([gradient, curvature]))
        step = np.clip(gradient / max(curvature, 1e-12), -factor, factor / 2)  # at most doubles or halves it
        factor = float(np.clip(factor - step, *FACTOR_RANGE))
    loss = -(weights * (targets * log_softmax(factor * logits)).sum(axis=1)).sum()
    loss, total_weight = ranks.all_reduce(np.array([loss, weights.sum()]))
    return factor, loss / total_weight
