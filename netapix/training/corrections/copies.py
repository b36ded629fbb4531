"""Fits a `[copies]`: where a table repeats rows with their targets, a new row that repeats one gets its target too.

It changes no other row's answer. So it can do harm only where rows also match by chance: those with common values are
not stored, and equal rows whose targets differ rule it out.
"""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.data.copies import expected_matches
from netapix.data.samples import Samples
from netapix.features.table.input import TableInput
from netapix.nn.layers.corrections import MISSING_CELL, RELATIVE_TOLERANCE, Copies, expand_keys
from netapix.training.corrections.likelihood import Likelihood, is_significant
from netapix.training.corrections.points import choose_rows

MIN_COPIED = 10  # held-out rows that have a copy
MIN_COPIED_SHARE = 0.01
MAX_CONFLICT_SHARE = 0.002  # of the copied rows, that equal a row with another target
MAX_CHANCE_MATCHES = 0.002  # that a stored row is expected to have
DIMENSIONS = 16
PROJECTION_STD = 2  # over the root of the number of columns; keys are then too short for float32 to blur them


class CopyMemory(NamedTuple):
    cells: Array  # of distinct rows, as the network gets them
    outputs: Array  # each one's target, as logits or as numbers

    def to_layer(self, table_input: TableInput) -> tuple[Copies, dict[str, Array]]:
        """The layer, and its weights by role."""
        row_count, column_count = self.cells.shape
        projection = np.random.default_rng(0).normal(0, PROJECTION_STD / column_count**0.5, (column_count, DIMENSIONS))
        tolerances = np.full(column_count, RELATIVE_TOLERANCE)
        if table_input.scaling and table_input.dtype == np.float32:  # an export rounds a value before it centres it
            mean, std = table_input.scaling.arrays
            tolerances *= 1 + abs(mean) / std
        weights = {"projection": projection, "keys": expand_keys(np.sin(self.cells) @ projection)}
        weights |= {"cells": self.cells, "tolerances": tolerances, "outputs": self.outputs}
        return Copies(rows=row_count, features=column_count, dimensions=DIMENSIONS), weights


def fit_memory(
    samples: Samples, table_input: TableInput, likelihood: Likelihood, held_out: Array, logits: Array
) -> CopyMemory | None:
    """The memory, if the encoded `samples` have copies, on which the `logits` of the `held_out` ones are worse."""
    cells = np.nan_to_num(samples.first_input, nan=MISSING_CELL)
    distinct_cells, first_rows, row_ids = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    row_ids = row_ids.ravel()
    groups = np.arange(len(cells)) if samples.groups is None else samples.groups  # new data has none of these groups
    is_copied = _varies_within(groups[:, None], row_ids, first_rows)
    if is_copied.mean() < MIN_COPIED_SHARE:
        return None

    has_known_categories = (cells[:, table_input.number_count :] > 0).all(axis=1)  # index 0 stands for many
    is_distinctive = has_known_categories & (expected_matches(samples) < MAX_CHANCE_MATCHES)
    is_copied &= is_distinctive
    is_disputed = is_copied & _varies_within(likelihood.targets, row_ids, first_rows)
    is_judged = is_copied[held_out]
    if is_judged.sum() < MIN_COPIED or is_disputed.sum() > MAX_CONFLICT_SHARE * is_copied.sum():
        return None

    outputs = likelihood.ideal_logits(error_rate=(is_disputed.sum() + 1) / (is_copied.sum() + 2))  # Laplace's rule
    rows = held_out[is_judged]
    judged = likelihood.take(rows)
    gains = judged.nats(logits[is_judged]) - judged.nats(outputs[rows])
    if not is_significant(gains, row_ids[rows], cost=0, standard_errors=2):
        return None
    storable_ids = np.flatnonzero((is_distinctive & ~is_disputed)[first_rows])
    stored, _ = choose_rows(len(storable_ids), outputs.shape[1], max_probes=0)
    stored_ids = storable_ids[stored]
    return CopyMemory(distinct_cells[stored_ids], outputs[first_rows[stored_ids]])


def _varies_within(values: Array, row_ids: Array, first_rows: Array) -> Array:
    """A mask of the rows that share their id with a row of other `values`."""
    differs_from_first = (values != values[first_rows[row_ids]]).any(axis=1)
    return np.bincount(row_ids, differs_from_first)[row_ids] > 0
