"""Fits a `[copies]`: where a table repeats rows with their targets, a new row that repeats one gets its target too.

It changes no other row's answer. So it can do harm only where rows also match by chance, which shows in the training
data as matches whose targets differ.
"""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.nn.layers.corrections import COPY_SQUARED_RADIUS, Copies
from netapix.training.corrections.likelihood import Likelihood, is_significant
from netapix.training.corrections.points import MIN_ROWS, Points, choose_rows, squared_distances

MAX_PROBES = 2000  # rows that are searched for their copies
MIN_COPIED = 10  # of those
MIN_COPIED_SHARE = 0.02
MAX_CONFLICT_SHARE = 0.002  # of the copied probes, that match a row with another target
TOTAL_WEIGHT = 100  # of the columns, so that a copy's numbers agree to some hundredths of their spread


class CopyMemory(NamedTuple):
    basis: Array
    keys: Array  # of the stored rows
    outputs: Array  # for each, its target as logits, or as numbers

    def to_layer(self, points: Points) -> tuple[Copies, dict[str, Array]]:
        """The layer, and its weights by role."""
        sizes, weights = points.to_layer_fields(self.basis, self.keys)
        return Copies(**sizes), weights | {"outputs": self.outputs}


def fit_memory(points: Points, logits: Array, likelihood: Likelihood, groups: Array) -> CopyMemory | None:
    """The memory, if rows of different `groups` are copies, and their held-out `logits` are worse than it would be."""
    if len(logits) < MIN_ROWS:
        return None
    row_count, output_count = logits.shape
    stored, probes = choose_rows(row_count, output_count, MAX_PROBES)
    basis = points.basis(np.full(points.column_count, TOTAL_WEIGHT / points.column_count))
    keys = points.project(basis)
    _, target_ids = np.unique(likelihood.targets, axis=0, return_inverse=True)
    target_ids = target_ids.ravel()

    copied = []
    conflict_count = 0
    for rows, distances in squared_distances(keys, probes, stored, groups):
        matches = distances < 1 + COPY_SQUARED_RADIUS
        is_copied = matches.any(axis=1)
        differs = target_ids[rows[is_copied], None] != target_ids[stored]
        conflict_count += (matches[is_copied] & differs).any(axis=1).sum()
        copied.append(rows[is_copied])
    rows = np.concatenate(copied)
    if len(rows) < max(MIN_COPIED, MIN_COPIED_SHARE * len(probes)) or conflict_count > MAX_CONFLICT_SHARE * len(rows):
        return None

    outputs = likelihood.ideal_logits(error_rate=(conflict_count + 1) / (len(rows) + 2))  # Laplace's rule
    copied_likelihood = likelihood.take(rows)
    gains = copied_likelihood.nats(logits[rows]) - copied_likelihood.nats(outputs[rows])
    if not is_significant(gains, rows, cost=0, standard_errors=2):
        return None
    return CopyMemory(basis, keys[stored], outputs[stored])
