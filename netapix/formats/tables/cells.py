"""`Cells`: one column of a table as text, which is parsed on request.

Its subclasses for values that came with a type are in `typed_cells.py`, and those for large files in `csv_cells.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.formats.tables import parsing

Floats = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

SAMPLE_SIZE = 1000  # cells by which a column's kind is guessed


class Parsed(NamedTuple):
    """A column parsed to floats. `invalid` marks the cells that are neither a value nor missing."""

    values: Floats  # NaN where a cell is missing or invalid
    invalid: BoolArray


class Distinct(NamedTuple):
    """A column's unique cells, each with its canonical spelling if it is a number."""

    indices: NDArray[Any]  # for each row, into the lists below
    texts: list[str]
    canonical_numbers: list[str | None]  # the canonical spelling, which 1, 1.0 and 1,0 share; None if it is no number

    def canonical_texts(self) -> list[str]:
        """The texts, with each number in its canonical spelling."""
        return [number or text for text, number in zip(self.texts, self.canonical_numbers, strict=True)]


class Factorized(NamedTuple):
    """A dictionary-encoded column, as from `pandas.factorize`: row `i` is `texts[indices[i]]`."""

    texts: pl.Series  # the unique cells, in order of first occurrence
    indices: NDArray[Any]


def factorize(text: pl.Series) -> Factorized:
    if len(text) <= 1:  # as in most requests, where a Polars query would cost more than the prediction
        return Factorized(text, np.zeros(len(text), np.uint8))
    texts = text.unique(maintain_order=True)
    indices = text.replace_strict(texts, np.arange(len(texts)), return_dtype=pl.Int64)
    return Factorized(texts, indices.to_numpy().astype(np.min_scalar_type(len(texts))))


class Cells:
    """A column of text, in which the empty string is a missing value."""

    declared_kind: str | None = None  # the kind of column that the file's or frame's own type implies
    has_text = True  # False for a column of Python objects, such as images

    def __init__(self, text: pl.Series) -> None:
        self._text = text

    @property
    def text(self) -> pl.Series:
        return self._text

    @property
    def objects(self) -> Sequence[Any]:
        """The cells as Python values."""
        return self.text.to_list()

    def cell(self, row: int) -> str:
        """One cell's text, for a message."""
        return self.text[row]

    def filter(self, rows: BoolArray) -> Self:
        """The column with only the rows that a boolean mask selects."""
        cells = self._filter(rows)
        cells.declared_kind = self.declared_kind  # a frame may have declared it for this column alone
        return cells

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._text.filter(rows))

    @functools.cached_property
    def is_numeric(self) -> bool:
        """True if most of the first `SAMPLE_SIZE` non-empty cells are numbers."""
        filled_rows = np.flatnonzero(self.matches(lambda texts: texts != ""))
        counts = parsing.count_numbers(self.take(filled_rows[:SAMPLE_SIZE]))
        return counts.numbers > counts.filled / 2

    @functools.cached_property
    def proven_decimals(self) -> frozenset[str]:
        """The decimal marks, "." or ",", that at least one cell requires. `1,234` is ambiguous, and proves neither."""
        return find_proven_decimals(self.unique_texts)

    @functools.cached_property
    def may_swap_day_and_month(self) -> bool:
        """True if any cell starts like 01/02, so that `day_first` could matter."""
        return bool(self.unique_texts.str.contains(r"^[0-9]{1,2}[-/][0-9]").any())

    def has_mark(self, mark: str) -> bool:
        """True if any cell is written with this point, comma or percent sign."""
        return bool(self.unique_texts.str.contains(mark, literal=True).any())

    def to_numbers(self, decimal: str) -> Parsed:
        return self._parse(functools.partial(parsing.to_numbers, decimal=decimal))

    def to_seconds(self, day_first: bool) -> Parsed:
        """Parse dates into seconds since 1970."""
        return self._parse(functools.partial(parsing.to_seconds, day_first=day_first))

    def to_durations(self) -> Parsed:
        """Parse durations and times of day into seconds."""
        return self._parse(parsing.to_durations)

    def to_booleans(self) -> Parsed:
        return self._parse(parsing.to_booleans)

    @functools.cached_property
    def _factorized(self) -> Factorized:
        return factorize(self.text)

    @property
    def unique_texts(self) -> pl.Series:
        return self._factorized.texts

    def matches(self, predicate: Callable[[pl.Series], pl.Series]) -> BoolArray:
        """A mask of the rows whose text satisfies the predicate. Each unique cell is tested once."""
        return predicate(self.unique_texts).to_numpy()[self._factorized.indices]

    def take(self, rows: NDArray[np.intp]) -> pl.Series:
        """The text of the rows at these indices."""
        return self.unique_texts.gather(self._factorized.indices[rows])

    def distinct(self, decimal: str) -> Distinct:
        texts, indices = self._factorized
        return Distinct(indices.astype(np.intp), texts.to_list(), parsing.to_canonical_numbers(texts, decimal))

    def _parse(self, parse: Callable[[pl.Series], pl.Series]) -> Parsed:
        """Apply a parser that gives null for what it cannot read. Each unique cell is parsed once."""
        texts, indices = self._factorized
        values = parse(texts).cast(pl.Float64)
        if not values.has_nulls():
            return all_valid(values.to_numpy()[indices])
        invalid = values.is_null() & ~parsing.is_missing(texts)
        return Parsed(values.to_numpy()[indices], invalid.to_numpy()[indices])


def find_proven_decimals(text: pl.Series) -> frozenset[str]:
    """The decimal marks that at least one of these cells requires, as `1,5` requires the comma."""
    counts = parsing.count_numbers(text.filter(text.str.contains("[.,]")).unique())
    proofs = {".": counts.only_with_point, ",": counts.only_with_comma}
    return frozenset(mark for mark, count in proofs.items() if count)


def all_valid(values: Floats) -> Parsed:
    return Parsed(values, np.zeros(len(values), bool))
