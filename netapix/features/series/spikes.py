"""Cuts *spikes* off a history: lone values far from the others, such as bulk orders.

A network answers wildly to what it has never seen. Arrays are [sample, step, target], over whole seasons.
"""

import numpy as np

from netapix.backends.types import Array

TAIL_SHARE = 0.1  # of the values, on either side of the usual range
MARGIN = 1.0  # times that range, by which a spike lies beyond it
MIN_STEPS = 20


def without_spikes(history: Array, is_observed: Array, period: int, min_scales: Array) -> Array:
    """The history with each spike moved in to the limit. `min_scales` is the least that a target can rise from 0."""
    counts = is_observed.sum(axis=1, keepdims=True)
    low, high = _usual_range(history, is_observed, counts)
    margin = np.where((low == 0) & (high == 0), np.minimum(min_scales, 1), MARGIN * (high - low))
    is_spike = _are_lone(history > high + margin, is_observed, period)
    is_spike |= _are_lone(history < low - margin, is_observed, period)
    return np.where(is_spike & (counts >= MIN_STEPS), history.clip(low - margin, high + margin), history)


def _usual_range(history: Array, is_observed: Array, counts: Array) -> tuple[Array, Array]:
    """The quantiles of the two tails. Where most values are alike, as in rare sales, only the extremes lie outside."""
    ordered = np.sort(np.where(is_observed, history, history.max(axis=1, keepdims=True)), axis=1)

    def at(ranks: Array) -> Array:
        return np.take_along_axis(ordered, ranks.clip(0, history.shape[1] - 1), axis=1)

    tail = (TAIL_SHARE * counts).astype(int)
    tail = np.where(at(tail) == at(counts // 2), 1, tail)
    return at(tail), at(counts - 1 - tail)


def _are_lone(is_far: Array, is_observed: Array, period: int) -> Array:
    """Which of the far values are neither next to another, as at a new level, nor possibly a part of the season."""
    is_seen = is_far & is_observed
    padded = np.pad(is_seen, [(0, 0), (1, 1), (0, 0)])
    has_neighbour = is_observed & (padded[:, :-2] | padded[:, 2:])

    by_phase = (len(is_far), -1, period, is_far.shape[2])
    other_far_counts = is_seen.reshape(by_phase).sum(axis=1) - 1
    other_counts = is_observed.reshape(by_phase).sum(axis=1) - 1
    is_seasonal = np.tile(2 * other_far_counts >= other_counts, (1, is_far.shape[1] // period, 1))
    is_lone = is_far & ~has_neighbour & ~is_seasonal

    # A filled step goes with the observed one that it repeats.
    sources = np.maximum.accumulate(np.where(is_observed, np.arange(is_far.shape[1])[:, None], 0), axis=1)
    return np.take_along_axis(is_lone, sources, axis=1)
