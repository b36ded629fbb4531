"""Finds the samples that repeat another's input, since validating on a copy of a training sample rewards memory."""

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples

MAX_COPY_SHARE = 0.05  # an input that makes up more of the data is a common case, and no accident of copying
MIN_EXCESS = 1.5  # how many times more often than by chance inputs must recur, to count as copied
UNIQUE_COUNT_MARGIN = 5  # samples; a smaller shortfall is chance
MAX_CHANCE_WIDTH = 256  # wider inputs, such as images, never recur by chance


def find_originals(samples: Samples, digests: Array) -> Array:
    """For each sample, the index of the first one that it is a copy of, or else its own.

    Inputs with few possible values also recur by chance. New data will repeat those too, so they are no copies.
    """
    _, first_indices, inverse, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    own_indices = np.arange(len(digests))
    is_uncommon = counts[inverse] <= max(2, MAX_COPY_SHARE * len(digests))
    matches = counts[inverse][is_uncommon] - 1
    if not matches.any():
        return own_indices
    if samples.width <= MAX_CHANCE_WIDTH and not _exceed_chance(matches, expected_matches(samples)[is_uncommon]):
        return own_indices
    return np.where(is_uncommon, first_indices[inverse], own_indices)


def _exceed_chance(matches: Array, expected: Array) -> bool:
    """True if samples have clearly more `matches` than `expected`, or if clearly fewer of them have none.

    The second shows a table that was copied whole, even if most of its rows also match by chance.
    """
    expected_unique_count = np.exp(-expected).sum()  # by Poisson's distribution
    has_too_few_unique = expected_unique_count > MIN_EXCESS * (matches == 0).sum() + UNIQUE_COUNT_MARGIN
    return bool(matches.sum() > MIN_EXCESS * expected.sum() or has_too_few_unique)


def expected_matches(samples: Samples) -> Array:
    """How many other samples would equal each one, if the columns were independent of each other."""
    other_count = len(samples) - 1
    expected = np.full(len(samples), float(other_count))
    for values in samples.inputs.values():
        for column in values.T:
            _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
            expected *= (counts[inverse] - 1) / other_count
    return expected
