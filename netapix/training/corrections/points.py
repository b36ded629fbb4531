"""A table's rows as points, between which the corrections measure distances."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.nn.layers.corrections import expand_keys
from netapix.streams import block_slices

MIN_ROWS = 200
MAX_ROWS = 50_000  # that a model stores
MAX_STORED_OUTPUTS = 2**21  # of those rows together
MAX_COLUMNS = 200  # with more, all rows are about equally far apart
MAX_DIMENSIONS = 48  # a wider row is projected at random, which keeps its distances to about a tenth
BLOCK_VALUES = 2**18  # distances at a time, which then stay in the cache


class Points(NamedTuple):
    """Rows of a table: their numbers as standardised ranks, and their categories' indices."""

    ranks: Array
    categories: Array
    cardinalities: tuple[int, ...]
    rank_matrix: Array  # gives the ranks from a `[table]`'s numeric outputs

    @property
    def column_count(self) -> int:
        return self.ranks.shape[1] + len(self.cardinalities)

    def squared_differences(self, rows: Array, others: Array) -> Array:
        """[row, other, column], between each of the `rows` and its own list of `others`. Unequal categories give 1."""
        numbers = np.square(self.ranks[rows, None] - self.ranks[others])
        return np.concatenate([numbers, self.categories[rows, None] != self.categories[others]], axis=2)

    def basis(self, column_weights: Array) -> Array:
        """A vector for each number and each category, in which distances are the weighted sums of those differences."""
        number_count = self.ranks.shape[1]
        category_weights = np.repeat(column_weights[number_count:] / 2, self.cardinalities)  # two one-hot values differ
        lengths = np.sqrt(np.concatenate([column_weights[:number_count], category_weights]))
        if len(lengths) <= MAX_DIMENSIONS:
            return np.diag(lengths).astype(np.float32)
        signs = np.random.default_rng(0).choice([-1, 1], (len(lengths), MAX_DIMENSIONS))
        return (lengths[:, None] * signs / np.sqrt(MAX_DIMENSIONS)).astype(np.float32)

    def project(self, basis: Array) -> Array:
        number_count = self.ranks.shape[1]
        keys = self.ranks @ basis[:number_count]
        starts = number_count + np.cumsum([0, *self.cardinalities])
        for start, indices in zip(starts, self.categories.T, strict=False):
            keys += basis[start + indices]
        return keys

    def projection(self, basis: Array) -> Array:
        """The matrix that does the work of `project` on a `[table]`'s output."""
        number_count = self.ranks.shape[1]
        return np.vstack([self.rank_matrix @ basis[:number_count], basis[number_count:]])


def choose_rows(row_count: int, output_count: int, max_probes: int) -> tuple[Array, Array]:
    """The rows to store, and the *probes*: those that a correction is fitted and judged on."""
    order = np.random.default_rng(0).permutation(row_count)
    stored_count = min(MAX_ROWS, max(MIN_ROWS, MAX_STORED_OUTPUTS // output_count))
    return np.sort(order[:stored_count]), order[:max_probes]


def squared_distances(keys: Array, rows: Array, stored: Array, groups: Array) -> Iterator[Array]:
    """Yield 1 + the squared distances as [row, stored row], in blocks of rows. They are infinite within a group."""
    squared_norms = np.square(keys[rows]).sum(axis=1, keepdims=True)
    queries = np.hstack([keys[rows], squared_norms, np.ones_like(squared_norms)])
    references = expand_keys(keys[stored])
    stored_groups = groups[stored]
    for block in block_slices(len(rows), len(stored), BLOCK_VALUES):
        distances = queries[block] @ references
        distances[groups[rows[block], None] == stored_groups] = np.inf
        yield distances
