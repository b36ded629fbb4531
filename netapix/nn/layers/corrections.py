"""Layers that correct a trained network's logits, or numbers, by its errors on held-out rows.

A run with `lookup=1` or `neighbours=1` fits them once it has stopped, and appends them to `best.npw`.
"""

from dataclasses import KW_ONLY
from typing import ClassVar

import numpy as np

from netapix.autograd.joins import concatenate
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.nn.keys import Integer, IntegerList, key
from netapix.nn.layer import Context, Layer, activation_key, layer
from netapix.nn.weights import Weight
from netapix.spec import Spec

MAX_SQUARED_DISTANCE = 2500  # a farther row's weight would become denormal, which is slow
COPY_SQUARED_RADIUS = 0.002  # well above what float32 loses
RELATIVE_TOLERANCE = 1e-6  # within which two cells are equal
MISSING_CELL = -12345.0  # stands for NaN, which equals nothing


def expand_keys(points: Array) -> Array:
    """The matrix whose product with a query [q, |q|², 1] is 1 + the squared distance from q to each of the `points`."""
    squared_norms = np.square(points, dtype=np.float64).sum(axis=1)
    return np.vstack([-2 * points.T, np.ones(len(points)), 1 + squared_norms]).astype(np.float32, order="C")


@layer
class Correction(Layer):
    """The base of layers that take the values to correct, and then the row."""

    arity: ClassVar[tuple[int, float]] = 2, 2

    def output_spec(self, *inputs: Spec) -> Spec:
        if not all(x.is_vector for x in inputs):
            raise ShapeError("it takes two vectors: the values to correct, and the row")
        return inputs[0]


@layer
class Lookup(Correction):
    """Adds an effect for each listed value that a column of the row has. `lookup=1` writes it into `best.npw`."""

    section: ClassVar[str] = "lookup"

    activation: str = activation_key()
    _: KW_ONLY
    columns: tuple[int, ...] = key(IntegerList(minimum=0), "The index of each column that has effects.", (0,))
    counts: tuple[int, ...] = key(IntegerList(), "The number of each one's values.", (1,))

    def output_spec(self, *inputs: Spec) -> Spec:
        if len(self.columns) != len(self.counts) or max(self.columns) >= inputs[1].size:
            raise ShapeError(f"its columns and counts do not fit a row of {inputs[1].size} values")
        return super().output_spec(*inputs)

    def weights(self, x: Spec) -> dict[str, Weight]:
        count = sum(self.counts)
        return {
            "values": Weight((count,), trained=False),
            "radii": Weight((count,), trained=False),  # within which a value matches, however it was rounded
            "effects": Weight((count, x.size), trained=False),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        logits, row = inputs
        values, radii, effects = context.weights.values()
        cells = row.take(np.repeat(self.columns, self.counts), axis=1)
        matches = (cells - values).abs().lt(radii)
        return logits + matches @ effects

    def activation_count(self, x: Spec, output: Spec) -> int:
        return max(sum(self.counts), output.size)

    def detail(self) -> str:
        return f"{sum(self.counts):,} values"


@layer
class _StoredRows(Correction):
    """The base of corrections that project the row, and measure its distance to stored ones."""

    activation: str = activation_key()
    _: KW_ONLY
    rows: int = key(Integer(), "The number of stored rows.", 1)
    features: int = key(Integer(), "The size of its second input.", 1)
    dimensions: int = key(Integer(), "The size of a projected row.", 1)

    def output_spec(self, *inputs: Spec) -> Spec:
        if inputs[1].size != self.features:
            raise ShapeError(f"it has features={self.features}, but gets {inputs[1].size}")
        return super().output_spec(*inputs)

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {
            "projection": Weight((self.features, self.dimensions), trained=False),
            "keys": Weight((self.dimensions + 2, self.rows), trained=False),  # see `expand_keys`
        }

    def _squared_distances(self, context: Context, encoded_row: Tensor) -> Tensor:
        """1 + the squared distance to each stored row."""
        query = encoded_row @ context.weights["projection"]
        squared_norms = (query * query).sum(1, keepdims=True)
        ones = 0 * squared_norms + 1  # of whatever size the batch has
        return concatenate([query, squared_norms, ones], axis=1) @ context.weights["keys"]

    def flops(self, x: Spec, output: Spec) -> int:
        return 2 * (self.features * self.dimensions + self.rows * (self.dimensions + output.size + 3))

    def activation_count(self, x: Spec, output: Spec) -> int:
        return 2 * self.rows

    def detail(self) -> str:
        return f"{self.rows:,} rows"


class Neighbours(_StoredRows):
    """Adds Σ w·residual / (1 + Σ w·mass) over stored rows, with w = exp(-√(1 + squared distance)).

    Its row comes from a `[table]`. `neighbours=1` writes it into `best.npw`.
    """

    section: ClassVar[str] = "neighbours"

    def weights(self, x: Spec) -> dict[str, Weight]:
        return super().weights(x) | {
            "residuals": Weight((self.rows, x.size), trained=False),
            "masses": Weight((self.rows, 1), trained=False),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        logits, encoded_row = inputs
        distances = self._squared_distances(context, encoded_row).clip(None, MAX_SQUARED_DISTANCE).sqrt()
        similarities = (-distances).exp()
        return logits + (similarities @ context.weights["residuals"]) / (1 + similarities @ context.weights["masses"])


class Copies(_StoredRows):
    """Replaces its first input by the output of the stored row that equals the row in every cell, if there is one.

    `neighbours=1` writes it into `best.npw`.
    """

    section: ClassVar[str] = "copies"

    def weights(self, x: Spec) -> dict[str, Weight]:
        return super().weights(x) | {
            "cells": Weight((self.rows, self.features), trained=False),
            "tolerances": Weight((self.features,), trained=False),
            "outputs": Weight((self.rows, x.size), trained=False),
        }

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        logits, row = inputs
        is_present = row.eq(row)  # NaN is not equal to itself
        cells = row.apply_mask(is_present) + MISSING_CELL * (1 - is_present)
        # One product finds the candidate, as a hash would, and only its cells are compared.
        is_candidate = self._squared_distances(context, cells.sin()).lt(1 + COPY_SQUARED_RADIUS)
        differences = (is_candidate @ context.weights["cells"] - cells).abs()
        tolerances = context.weights["tolerances"] + RELATIVE_TOLERANCE * cells.abs()
        is_different = tolerances.lt(differences)
        is_copy = is_candidate.sum(1, keepdims=True).eq(1) * is_different.sum(1, keepdims=True).eq(0)
        return (1 - is_copy) * logits + is_copy * (is_candidate @ context.weights["outputs"])
