"""Temperature scaling: the one factor on a classifier's logits that minimises the validation loss."""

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


def head_weight_names(model: Model, members: list[Vertex], config_name: str) -> list[str]:
    """The names of the weights that scale the logits: the last layer's matrix and bias.

    An ensemble over folds has several such layers, one for each network, which are its `members`.
    """
    graph = model.network.graph
    heads = members or [graph.head()]
    layers = [graph.layers[head] for head in heads]
    are_trained_dense = all(isinstance(layer, Connected) and not layer.frozen for layer in layers)
    if model.loss.kind != "entropy" or not model.task.classes or not are_trained_dense:
        raise ConfigError(
            f"{config_name}: calibrate=1 needs classes, the entropy loss, and a last [connected] that trains"
        )
    slots = {slot for head in heads for slot in head.slots.values()}
    return [name for name, slot in model.slots.items() if slot in slots]


def fit_logit_scale(probabilities: Array, targets: Array, ranks: Ranks) -> tuple[float, float]:
    """The best factor, which is 1 / temperature, and the mean loss with it. The arrays are [sample, class].

    The cross-entropy is convex in the factor, so Newton's method finds it. Sums are taken over all MPI `ranks`.
    """
    logits = np.log(np.maximum(probabilities, 1e-37), dtype=np.float64)
    factor = 1.0
    for _ in range(NEWTON_STEPS):
        scaled_probabilities = np.exp(log_softmax(factor * logits))
        expected_logits = (scaled_probabilities * logits).sum(axis=1)
        gradient = expected_logits.sum() - (targets * logits).sum()
        curvature = (scaled_probabilities * logits**2).sum() - (expected_logits**2).sum()
        gradient, curvature = ranks.all_reduce(np.array([gradient, curvature]))
        step = np.clip(gradient / max(curvature, 1e-12), -factor, factor / 2)  # at most doubles or halves it
        factor = float(np.clip(factor - step, *FACTOR_RANGE))
    loss = -(targets * log_softmax(factor * logits)).sum()
    loss, count = ranks.all_reduce(np.array([loss, len(logits)]))
    return factor, loss / count
