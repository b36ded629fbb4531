"""Compact forms of a text file's columns, to save memory on large files. A *mark* is a decimal point or comma.

Their base class, `Cells`, is a column of text that is parsed on request. These override where its values come from.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.formats.tables.cells import BoolArray, Cells, Factorized, Parsed, all_valid, factorize


class RepeatedCells(Cells):
    """A dictionary-encoded column of few unique texts. A row takes a byte or two; a string takes sixteen."""

    def __init__(self, pieces: Sequence[Factorized]) -> None:
        """Merge consecutive pieces of a column, each of which has its own dictionary."""
        texts, merged_indices = factorize(pl.concat(piece.texts for piece in pieces))
        piece_ends = np.cumsum([len(piece.texts) for piece in pieces])
        remappings = np.split(merged_indices, piece_ends[:-1])
        indices = [remapping[piece.indices] for remapping, piece in zip(remappings, pieces, strict=True)]
        self._factorized = Factorized(texts, np.concatenate(indices))

    @property
    def text(self) -> pl.Series:
        return self._factorized.texts.gather(self._factorized.indices)

    def cell(self, row: int) -> str:
        return self._factorized.texts[int(self._factorized.indices[row])]

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)([factorize(self.text.filter(rows))])


class PlainNumberCells(Cells):
    """A column of only numbers without units or grouping, and empty cells. Its text is loaded on demand."""

    declared_kind = "number"  # so its kind need not be guessed from the text
    is_numeric = True

    def __init__(
        self, pieces: Sequence[NDArray[Any]], decimal: str | None, is_proven: bool, load_text: Callable[[], pl.Series]
    ) -> None:
        """`decimal` is the mark in its cells, if any; `is_proven` says it cannot be a thousands separator."""
        self._pieces = pieces  # left apart, since joining them would hold a large file's numbers twice
        self._decimal = decimal
        self._load_text = load_text
        self.proven_decimals = frozenset([decimal] if decimal and is_proven else [])

    @functools.cached_property
    def text(self) -> pl.Series:
        return self._load_text()

    def _filter(self, rows: BoolArray) -> Self:
        is_proven = bool(self.proven_decimals)
        values = np.concatenate(self._pieces)[rows]
        return type(self)([values], self._decimal, is_proven, lambda: self.text.filter(rows))

    def has_mark(self, mark: str) -> bool:
        return mark == self._decimal

    def to_numbers(self, decimal: str) -> Parsed:
        """The stored numbers, unless another mark is asked for: then the text is loaded and parsed with that mark."""
        if self._decimal in (None, decimal):
            return all_valid(np.concatenate(self._pieces, dtype=np.float64))
        return super().to_numbers(decimal)
