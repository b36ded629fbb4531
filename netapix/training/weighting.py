"""How much each sample counts in the loss: by its own weight, and by its class's under `balance=1`."""

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples


def balanced_class_weights(samples: Samples, training_rows: Array, class_count: int) -> Array:
    """Each class's weight, as by scikit-learn's `class_weight="balanced"`."""
    assert samples.labels is not None
    sample_weights = None if samples.weights is None else samples.weights[training_rows]
    totals = np.bincount(samples.labels[training_rows], sample_weights, minlength=class_count)
    return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, 1))


def training_weights(samples: Samples, class_weights: Array | None) -> Array | None:
    """Each sample's weight in the training loss, or None if all count alike."""
    if class_weights is None:
        return samples.weights
    weights = class_weights.astype(np.float32)[samples.labels]
    return weights if samples.weights is None else weights * samples.weights
