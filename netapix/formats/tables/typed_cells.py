"""Columns whose values came with a type, from a frame, a workbook or JSON. Typed values are never parsed.

The base class, `Cells`, infers its properties from text. These classes override the ones that the type decides:
`declared_kind` is the kind of column that the type implies, and `proven_decimals` are the *marks*, decimal point or
comma, that some cell's text requires.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl

from netapix.errors import DataError
from netapix.formats.tables.cells import BoolArray, Cells, Distinct, Floats, Parsed, all_valid, find_proven_decimals


class CategoryCells(Cells):
    """Text from a categorical or enum column of a frame."""

    declared_kind = "category"


class NumberCells(Cells):
    """A column with a numeric dtype. It is converted to text only for ids, categories and messages."""

    declared_kind = "number"
    is_numeric = True
    proven_decimals = frozenset()

    def __init__(self, values: pl.Series) -> None:
        self._values = values

    @functools.cached_property
    def text(self) -> pl.Series:
        values = self._values.fill_nan(None) if self._values.dtype.is_float() else self._values
        return values.cast(pl.String).fill_null("")

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._values.filter(rows))

    def has_mark(self, mark: str) -> bool:
        return False

    def to_numbers(self, decimal: str) -> Parsed:
        return all_valid(self._values.cast(pl.Float64).to_numpy())

    def distinct(self, decimal: str) -> Distinct:
        """The unique numbers in their canonical spelling, such as 1 for 1.0, and each row's index into them."""
        distinct = super().distinct(".")
        return distinct._replace(texts=distinct.canonical_texts())


class MixedCells(Cells):
    """Text in some rows and typed numbers in others, as a sheet or JSON can have.

    `text` has every row, and `numbers` is NaN in the rows that are only text.
    """

    def __init__(self, text: pl.Series, numbers: Floats) -> None:
        super().__init__(text)
        self._numbers = numbers
        self._is_typed = ~np.isnan(numbers)

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._text.filter(rows), self._numbers[rows])

    @functools.cached_property
    def proven_decimals(self) -> frozenset[str]:
        return find_proven_decimals(self._text.filter(~self._is_typed))

    def has_mark(self, mark: str) -> bool:
        return bool(self._text.filter(~self._is_typed).str.contains(mark, literal=True).any())

    def to_numbers(self, decimal: str) -> Parsed:
        parsed = super().to_numbers(decimal)
        return Parsed(np.where(self._is_typed, self._numbers, parsed.values), parsed.invalid & ~self._is_typed)

    def distinct(self, decimal: str) -> Distinct:
        """The unique text cells, followed by the unique typed numbers in their canonical spelling."""
        written = Cells(self._text.filter(~self._is_typed)).distinct(decimal)
        typed = Cells(self._text.filter(self._is_typed)).distinct(".")
        indices = np.empty(len(self._text), np.int64)
        indices[~self._is_typed] = written.indices
        indices[self._is_typed] = len(written.texts) + typed.indices
        return Distinct(
            indices, written.texts + typed.canonical_texts(), written.canonical_numbers + typed.canonical_numbers
        )


class DateCells(Cells):
    """A column with a date or time dtype. As with dates in text, the zone is dropped and the local time kept."""

    declared_kind = "date"
    is_numeric = False
    may_swap_day_and_month = False

    def __init__(self, values: pl.Series) -> None:
        self._values = values

    @functools.cached_property
    def text(self) -> pl.Series:
        return self._values.cast(pl.String).fill_null("")

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._values.filter(rows))

    def to_seconds(self, day_first: bool) -> Parsed:
        times = self._values if self._values.dtype == pl.Date else self._values.dt.replace_time_zone(None)
        return all_valid((times.dt.epoch("ms") / 1000).to_numpy())


class ObjectCells(Cells):
    """Values that are neither text nor numbers, such as lists and images. Asking for their text is an error."""

    declared_kind = "object"
    has_text = False
    is_numeric = False
    proven_decimals = frozenset()

    def __init__(self, objects: Sequence[Any], error_message: str) -> None:
        self._objects = objects
        self._error_message = error_message

    @property
    def text(self) -> pl.Series:
        raise DataError(self._error_message)

    @functools.cached_property
    def objects(self) -> Sequence[Any]:
        return self._objects.to_list() if isinstance(self._objects, pl.Series) else self._objects

    def cell(self, row: int) -> str:
        return str(self.objects[row])

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)([self.objects[row] for row in np.flatnonzero(rows).tolist()], self._error_message)


class UnreadableCells(ObjectCells):
    """A column that raises when it is read, and so is harmless to a model that does not use it."""

    def __init__(self, error_message: str) -> None:
        super().__init__((), error_message)

    @property
    def objects(self) -> Sequence[Any]:
        raise DataError(self._error_message)

    def cell(self, row: int) -> str:
        return ""

    def _filter(self, rows: BoolArray) -> Self:
        return self
