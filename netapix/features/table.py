"""The columns of a table, as a network's input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError, counted, listing
from netapix.features.base import Input, measure, rows_of
from netapix.features.columns.base import Column
from netapix.features.columns.category import Category
from netapix.features.columns.date import Date
from netapix.features.columns.number import Boolean, Number
from netapix.features.columns.text import FreeText
from netapix.formats.description import Description, Scaling

if TYPE_CHECKING:
    from netapix.formats.table import Table

KINDS: dict[str, type[Column]] = {
    kind.kind: kind for kind in (Number, Boolean, Date, Category, FreeText)
}  # in the input's order
MOST_MEASURED = 100_000  # rows, which is plenty for a median


def columns_of(facts: Description) -> tuple[Column, ...] | None:
    """Raises ValueError if they are malformed."""
    if facts.kinds is None:
        return None
    try:
        pairs = zip(facts.columns or (), map(dict, facts.kinds), strict=True)
        columns = tuple(KINDS[own.pop("kind")](name, **own) for name, own in pairs)
        if sum(column.width for column in columns) != facts.input_size:
            raise TypeError
    except (KeyError, TypeError):
        raise ValueError("its 'kinds' are malformed") from None
    return columns


def category_sizes(columns: Sequence[Column]) -> tuple[int, ...]:
    return tuple(len(column.values) + 1 for column in columns if isinstance(column, Category))


def number_count(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns if not isinstance(column, Category | FreeText))


def texts_of(columns: Sequence[Column]) -> list[FreeText]:
    return [column for column in columns if isinstance(column, FreeText)]


@dataclass(frozen=True)
class TableInput(Input):
    """With `kinds`, categories follow the numbers, as their places, and gaps stay NaN: both are for a `[table]` layer.
    Texts come last.
    Without, every column is a number, and a gap is taken as the mean.
    """

    kinds: tuple[Column, ...] | None = None
    decimal: str | None = None

    def described(self) -> dict[str, Any]:
        kinds = tuple(column.stored() for column in self.kinds) if self.kinds else None
        return super().described() | {"kinds": kinds, "decimal": self.decimal}

    def measured(self, values: Array, rows: Array) -> Self:
        if not self.kinds:
            return self.replace(scaling=measure(rows_of(values, rows)))
        # Quartiles, since one mistyped value would make a mean and a deviation useless.
        rows, figures = rows[:: max(1, len(rows) // MOST_MEASURED)], []
        for place in range(numbers := number_count(self.kinds)):
            column = values[rows, place]
            column = column[~np.isnan(column)]
            least, low, middle, high, most = (
                np.quantile(column, [0, 0.25, 0.5, 0.75, 1]).tolist() if len(column) else [0.0] * 5
            )
            figures.append((middle, next(spread for spread in (high - low, (most - least) / 2, 1.0) if spread > 1e-30)))
        return self.replace(scaling=Scaling(*zip(*figures, *[(0.0, 1.0)] * (self.spec.size - numbers), strict=True)))

    def encode(self, values: Array) -> Array:
        encoded = super().encode(values)
        return encoded if self.kinds else np.where(np.isnan(encoded), np.float32(0), encoded)

    def places(self) -> dict[str, Array]:
        columns = self.kinds or [Number(name) for name in self.columns or ()]
        ends = itertools.accumulate(column.width for column in columns)
        return {column.name: np.arange(end - column.width, end) for column, end in zip(columns, ends, strict=True)}

    def read(self, table: "Table", otherwise: tuple[str, ...] | None = None) -> Array:
        """A network that knows no names takes the columns that are `otherwise` given, or all, in order."""
        columns = self.kinds or [Number(name) for name in self.columns or otherwise or table.names]
        *starts, width = itertools.accumulate((column.width for column in columns), initial=0)
        if width != self.spec.size:
            raise DataError(
                f"{table.source}: the network takes {self.spec.size} inputs, but there are {len(columns)} columns: "
                f"{listing([column.name for column in columns])}"
            )
        table.usual_decimal = table.usual_decimal or self.decimal
        values, problems = np.empty((len(table), width)), []
        for column, start in zip(columns, starts, strict=True):
            try:
                values[:, start : start + column.width] = column.read(table).reshape(len(table), -1)
            except DataError as error:
                problems.append(str(error))
        if problems:
            raise DataError("\n".join(problems[:30]))
        if not self.kinds and (gaps := np.isnan(values)).any():
            if self.settled and not self.scaling:
                row, place = np.argwhere(gaps)[0]
                raise table.mistake(columns[place].name, row, "is a gap, which this network has no value for")
            notices.note(f"{table.source}: {counted(int(gaps.sum()), 'gap')} count as their columns' means")
        return values
