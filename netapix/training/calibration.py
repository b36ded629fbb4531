"""Temperature scaling: the one factor on a classifier's logits under which held-out samples are likeliest."""

import numpy as np

from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import ConfigError
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.nn.layers.linear import Connected
from netapix.training.ranks import Ranks

FACTORS = 0.2, 3.0  # the least and the most; a few samples that are all right would ask for infinity


def last_weights(model: Model, members: list[Vertex], name: str) -> list[str]:
    """The names of the weights that the logits are proportional to."""
    graph = model.network.graph
    heads = members or [graph.head()]
    layers = [graph.layers[head] for head in heads]
    if (
        model.loss.kind != "entropy"
        or not model.task.classes
        or not all(isinstance(own, Connected) and not own.frozen for own in layers)
    ):
        raise ConfigError(f"{name}: calibrate=1 needs classes, the entropy loss, and a last [connected] that trains")
    slots = {slot for head in heads for slot in head.slots.values()}
    return [name for name, slot in model.slots.items() if slot in slots]


def calibrated(probabilities: Array, targets: Array, ranks: Ranks) -> tuple[float, float]:
    """The factor and the mean loss with it, by Newton's method: the loss is convex in the factor."""
    logits = np.log(np.maximum(probabilities, 1e-37), dtype=np.float64)
    factor = 1.0
    for _ in range(8):
        chances = np.exp(log_softmax(factor * logits))
        mean = (chances * logits).sum(axis=1)
        slope, curvature = ranks.add_up(
            np.array([mean.sum() - (targets * logits).sum(), (chances * logits**2).sum() - (mean**2).sum()])
        )
        step = np.clip(slope / max(curvature, 1e-12), -factor, factor / 2)
        factor = float(np.clip(factor - step, *FACTORS))
    loss, count = ranks.add_up(np.array([-(targets * log_softmax(factor * logits)).sum(), len(logits)]))
    return factor, loss / count
