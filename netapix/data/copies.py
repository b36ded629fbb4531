"""Finds the samples that repeat another's input, since validating on a copy of a training sample rewards memory."""

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples

MAX_CHANCE_MATCHES = 0.01  # an input that is expected to recur more often than this does so by coincidence
MAX_CHANCE_WIDTH = 256  # wider inputs, such as images, never match by coincidence


def find_originals(samples: Samples, digests: Array, max_copies: int) -> Array:
    """For each sample, the index of the first one that it is a copy of, or else its own.

    Some equal inputs are no copies: those with so few possible values that they meet by chance, and those that occur
    more than `max_copies` times. New data will repeat these too, so it is fair to train and validate on both.
    """
    _, first_indices, inverse, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    is_copied = (counts > 1) & (counts <= max_copies)
    if is_copied.any() and samples.width <= MAX_CHANCE_WIDTH:
        is_copied &= _expected_matches(samples)[first_indices] <= MAX_CHANCE_MATCHES
    return np.where(is_copied[inverse], first_indices[inverse], np.arange(len(digests)))


def _expected_matches(samples: Samples) -> Array:
    """How many other samples would equal each one, if the columns were independent of each other."""
    count = len(samples)
    expected = np.full(count, float(count))
    for values in samples.inputs.values():
        for column in values.T:
            _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
            expected *= (counts / count)[inverse]
    return expected
