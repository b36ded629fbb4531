"""The cells of one column. Text is parsed on request; values that came with a type are never parsed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.errors import DataError
from netapix.formats.tables import parsing

Floats = NDArray[np.float64]
BoolArray = NDArray[np.bool_]

SAMPLE_SIZE = 1000  # cells by which a column's kind is guessed


class Parsed(NamedTuple):
    values: Floats  # NaN where a cell is missing or invalid
    invalid: BoolArray


class Distinct(NamedTuple):
    """A column's different cells."""

    indices: NDArray[Any]  # for each row, into the lists below
    texts: list[str]
    codes: list[str | None]  # the one spelling of each that is a number


class Factorized(NamedTuple):
    texts: pl.Series  # the different cells, in the order in which they first occur
    indices: NDArray[Any]  # for each row, into those


def factorize(text: pl.Series) -> Factorized:
    if len(text) <= 1:  # as in most requests, where a query would cost more than the answer
        return Factorized(text, np.zeros(len(text), np.uint8))
    texts = text.unique(maintain_order=True)
    indices = text.replace_strict(texts, np.arange(len(texts)), return_dtype=pl.Int64)
    return Factorized(texts, indices.to_numpy().astype(np.min_scalar_type(len(texts))))


class Cells:
    """A column of text, in which the empty string is a missing value."""

    declared_kind: str | None = None  # of column, if the file or frame stores a type that says so
    has_text = True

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
        """One cell, for a message."""
        return self.text[row]

    def filter(self, rows: BoolArray) -> Self:
        cells = self._filter(rows)
        cells.declared_kind = self.declared_kind  # a frame may have declared it for this column alone
        return cells

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._text.filter(rows))

    @functools.cached_property
    def is_numeric(self) -> bool:
        """True if most of the cells that have a value are numbers."""
        filled_rows = np.flatnonzero(self.matches(lambda texts: texts != ""))
        counts = parsing.count_numbers(self.take(filled_rows[:SAMPLE_SIZE]))
        return 2 * counts.numbers > counts.filled

    @functools.cached_property
    def proven_decimals(self) -> frozenset[str]:
        """The decimal marks that some cell can only be read with. `1,234` proves neither."""
        return _proven_decimals(self.unique)

    @functools.cached_property
    def may_swap_day_and_month(self) -> bool:
        """Whether any cell starts like 01/02, so that `day_first` could matter."""
        return bool(self.unique.str.contains(r"^[0-9]{1,2}[-/][0-9]").any())

    def has_mark(self, mark: str) -> bool:
        """Whether any cell is written with this point or comma."""
        return bool(self.unique.str.contains(mark, literal=True).any())

    def to_numbers(self, decimal: str) -> Parsed:
        return self._parse(functools.partial(parsing.to_numbers, decimal=decimal))

    def to_seconds(self, day_first: bool) -> Parsed:
        return self._parse(functools.partial(parsing.to_seconds, day_first=day_first))

    def to_durations(self) -> Parsed:
        return self._parse(parsing.to_durations)

    def to_booleans(self) -> Parsed:
        return self._parse(parsing.to_booleans)

    @functools.cached_property
    def _factorized(self) -> Factorized:
        return factorize(self.text)

    @property
    def unique(self) -> pl.Series:
        return self._factorized.texts

    def matches(self, test: Callable[[pl.Series], pl.Series]) -> BoolArray:
        """For each row, whether its text passes. Each different cell is tested once."""
        return test(self.unique).to_numpy()[self._factorized.indices]

    def take(self, rows: NDArray[np.intp]) -> pl.Series:
        """These rows' text."""
        return self.unique.gather(self._factorized.indices[rows])

    def distinct(self, decimal: str) -> Distinct:
        texts, indices = self._factorized
        return Distinct(indices.astype(np.intp), texts.to_list(), parsing.to_codes(texts, decimal))

    def _parse(self, parse: Callable[[pl.Series], pl.Series]) -> Parsed:
        """Each different cell is parsed once."""
        texts, indices = self._factorized
        values = parse(texts).cast(pl.Float64)
        if not values.has_nulls():
            return _valid(values.to_numpy()[indices])
        invalid = values.is_null() & ~parsing.is_missing(texts)
        return Parsed(values.to_numpy()[indices], invalid.to_numpy()[indices])


def _proven_decimals(text: pl.Series) -> frozenset[str]:
    counts = parsing.count_numbers(text.filter(text.str.contains("[.,]")).unique())
    proofs = {".": counts.only_with_point, ",": counts.only_with_comma}
    return frozenset(mark for mark, count in proofs.items() if count)


def _valid(values: Floats) -> Parsed:
    return Parsed(values, np.zeros(len(values), bool))


class CategoryCells(Cells):
    declared_kind = "category"


class RepeatedCells(Cells):
    """A large file's column of few different texts. A row takes a byte or two, where a string takes sixteen."""

    def __init__(self, pieces: Sequence[Factorized]) -> None:
        texts, merged = factorize(pl.concat(piece.texts for piece in pieces))
        by_piece = np.split(merged, np.cumsum([len(piece.texts) for piece in pieces])[:-1])
        indices = [renumbered[piece.indices] for renumbered, piece in zip(by_piece, pieces, strict=True)]
        self._factorized = Factorized(texts, np.concatenate(indices))

    @property
    def text(self) -> pl.Series:
        return self._factorized.texts.gather(self._factorized.indices)

    def cell(self, row: int) -> str:
        return self._factorized.texts[int(self._factorized.indices[row])]

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)([factorize(self.text.filter(rows))])


class NumberCells(Cells):
    """Numbers that came typed. Their text is made only for ids, codes and messages."""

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
        return _valid(self._values.cast(pl.Float64).to_numpy())

    def distinct(self, decimal: str) -> Distinct:
        distinct = super().distinct(".")
        return distinct._replace(texts=[code or text for text, code in zip(*distinct[1:], strict=True)])


class MixedCells(Cells):
    """Text in some rows and typed numbers in others, as a sheet or JSON can have."""

    def __init__(self, text: pl.Series, numbers: Floats) -> None:
        super().__init__(text)
        self._numbers = numbers
        self._is_typed = ~np.isnan(numbers)

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)(self._text.filter(rows), self._numbers[rows])

    @functools.cached_property
    def proven_decimals(self) -> frozenset[str]:
        return _proven_decimals(self._text.filter(~self._is_typed))

    def has_mark(self, mark: str) -> bool:
        return bool(self._text.filter(~self._is_typed).str.contains(mark, literal=True).any())

    def to_numbers(self, decimal: str) -> Parsed:
        parsed = super().to_numbers(decimal)
        return Parsed(np.where(self._is_typed, self._numbers, parsed.values), parsed.invalid & ~self._is_typed)

    def distinct(self, decimal: str) -> Distinct:
        written = Cells(self._text.filter(~self._is_typed)).distinct(decimal)
        typed = Cells(self._text.filter(self._is_typed)).distinct(".")
        indices = np.empty(len(self._text), np.int64)
        indices[~self._is_typed] = written.indices
        indices[self._is_typed] = len(written.texts) + typed.indices
        typed_texts = [code or text for text, code in zip(typed.texts, typed.codes, strict=True)]
        return Distinct(indices, written.texts + typed_texts, written.codes + typed.codes)


class DateCells(Cells):
    """Dates or times that came typed. Like written ones, they count by their own zone's clock."""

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
        return _valid((times.dt.epoch("ms") / 1000).to_numpy())


class PlainNumberCells(Cells):
    """A text file's column of nothing but plain numbers and empty cells. Its larger text is read on demand."""

    declared_kind = "number"
    is_numeric = True

    def __init__(
        self, pieces: Sequence[NDArray[Any]], decimal: str | None, is_proven: bool, load_text: Callable[[], pl.Series]
    ) -> None:
        """`decimal` is the mark in its cells, if any has one."""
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
        if self._decimal in (None, decimal):
            return _valid(np.concatenate(self._pieces, dtype=np.float64))
        return super().to_numbers(decimal)


class ObjectCells(Cells):
    """Values that are neither text nor numbers, such as lists and images. Asking for their text is an error."""

    declared_kind = "object"
    has_text = False
    is_numeric = False
    proven_decimals = frozenset()

    def __init__(self, objects: Sequence[Any], refusal: str) -> None:
        self._objects = objects
        self._refusal = refusal

    @property
    def text(self) -> pl.Series:
        raise DataError(self._refusal)

    @functools.cached_property
    def objects(self) -> Sequence[Any]:
        return self._objects.to_list() if isinstance(self._objects, pl.Series) else self._objects

    def cell(self, row: int) -> str:
        return str(self.objects[row])

    def _filter(self, rows: BoolArray) -> Self:
        return type(self)([self.objects[row] for row in np.flatnonzero(rows).tolist()], self._refusal)


class UnreadableCells(ObjectCells):
    """A column that is an error for whoever reads it, and harmless to a model that does not."""

    def __init__(self, refusal: str) -> None:
        super().__init__((), refusal)

    @property
    def objects(self) -> Sequence[Any]:
        raise DataError(self._refusal)

    def cell(self, row: int) -> str:
        return ""

    def _filter(self, rows: BoolArray) -> Self:
        return self
