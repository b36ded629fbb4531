"""`Table`: named columns, each as numbers or as text, whatever file or frame they came from."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.errors import DataError, suggestion
from netapix.formats import cells

Floats = NDArray[np.float64]


class Parsed(NamedTuple):
    values: Floats  # NaN at each gap, and at each cell that is wrong
    wrong: NDArray[np.intp]  # the rows whose cells are neither a value nor a gap


class Table:
    """`plain` has the columns that hold nothing but plain numbers and empty cells. Text is fetched on demand."""

    def __init__(
        self, source: object, names: list[str], lines: NDArray[np.int64], plain: dict[str, Floats],
        fetch: Callable[[list[str]], list[pl.Series]], separator: str | None = None,
    ) -> None:  # fmt: skip
        self.source, self.names, self.lines, self.separator = source, names, lines, separator
        self.decimal: str | None = None  # the mark to go by, whatever the cells suggest
        self.usual_decimal: str | None = None  # the mark to go by where they suggest none
        self.problems: dict[int, str] | None = None  # by row; where it is set, a wrong cell goes here and is no error
        self._plain, self._fetch, self._texts = plain, fetch, dict[str, pl.Series]()
        self._known, self._numbers = set(names), dict[object, Parsed]()

    def __len__(self) -> int:
        return len(self.lines)

    def only(self, rows: NDArray[np.bool_]) -> Table:
        def fetch(names: list[str]) -> list[pl.Series]:
            return [column.filter(rows) for column in self.texts(names)]

        plain = {name: values[rows] for name, values in self._plain.items()}
        table = Table(self.source, self.names, self.lines[rows], plain, fetch, self.separator)
        table.decimal, table.usual_decimal = self.decimal, self.usual_decimal
        return table

    def resolve(self, name: str) -> str:
        """A column's name as the table spells it."""
        if name in self._known:
            return name
        alike = [own for own in self.names if own.casefold().split() == name.casefold().split()]
        if len(alike) != 1:
            raise DataError(f"{self.source}: there is no column '{name}'; {suggestion(name, self.names)}")
        return alike[0]

    def resolve_list(self, listed: str | None) -> tuple[str, ...]:
        """Names with commas between them, and perhaps within them."""
        pieces, names = (listed or "").split(","), []
        while pieces:
            ends = range(min(len(pieces), 8), 1, -1)
            taken = next((end for end in ends if ",".join(pieces[:end]).strip() in self._known), 1)
            names.append(",".join(pieces[:taken]).strip())
            del pieces[:taken]
        return tuple(dict.fromkeys(self.resolve(name) for name in names if name))

    def is_plain(self, name: str) -> bool:
        return self.resolve(name) in self._plain

    def texts(self, names: Sequence[str]) -> list[pl.Series]:
        """Fetching is a pass over the file, so every column that is not plain comes with the first."""
        names = [self.resolve(name) for name in names]
        if any(name not in self._texts for name in names):
            wanted = dict.fromkeys([*names, *(name for name in self.names if name not in self._plain)])
            missing = [name for name in wanted if name not in self._texts]
            self._texts |= dict(zip(missing, self._fetch(missing), strict=True))
        return [self._texts[name] for name in names]

    def text(self, name: str) -> pl.Series:
        return self.texts([name])[0]

    def parsed(self, name: str, parse: Callable[[pl.Series], pl.Series]) -> Parsed:
        """Each different cell is parsed once."""
        column = self.text(name)
        different = column.unique()
        values = parse(different)
        wrong = different.filter(values.is_null() & ~cells.is_gap(different))
        found = column.replace_strict(different, values, return_dtype=pl.Float64).to_numpy()
        return Parsed(found, column.is_in(wrong.implode()).arg_true().to_numpy().astype(np.intp))

    # Numbers

    @functools.cached_property
    def proven_marks(self) -> set[str]:
        """The decimal marks that some cell can only be read with. Free text, which is mostly no number, has no say."""
        marks = {
            mark for name in self.names if name not in self._plain for mark in self._marks(self.text(name).head(1000))
        }
        # A plain number proves the point unless it has exactly three decimals, which might be thousands.
        if "," in marks or self.usual_decimal == ",":
            doubtful = [name for name, values in self._plain.items() if (values[:1000] % 1 > 0).any()]
            return marks | {mark for column in self.texts(doubtful) for mark in self._marks(column.head(1000))}
        if any(
            (abs(1000 * values[:1000] - np.rint(1000 * values[:1000])) > 1e-6).any() for values in self._plain.values()
        ):
            return marks | {"."}
        return marks

    @staticmethod
    def _marks(column: pl.Series) -> set[str]:
        found = cells.census(column.unique())
        if 2 * found.numbers < found.filled:
            return set()
        return {mark for mark, count in ((".", found.only_with_point), (",", found.only_with_comma)) if count}

    def _mark(self, name: str) -> str:
        """`1,234` can be read both ways. Its column decides, or else the table, the model or the separator."""
        column = self.text(name)
        marks = {self.decimal} if self.decimal else self._marks(column) or self.proven_marks
        if not marks and (doubtful := [own for own, values in self._plain.items() if (values[:1000] % 1 > 0).any()]):
            marks = {mark for own in self.texts(doubtful) for mark in self._marks(own.head(1000))}
        if len(marks) == 1 or (not marks and self.usual_decimal):
            return str(next(iter(marks), self.usual_decimal))
        with_comma = column.str.contains(",", literal=True)
        with_comma &= cells.numbers(column, ".").is_not_null() | cells.numbers(column, ",").is_not_null()
        if with_comma.any() and (marks or self.separator != ";") and self._is_mostly_numbers(column):
            problem = "has a comma that may mark decimals or thousands; set decimal=point or decimal=comma"
            raise self.mistake(name, with_comma.arg_true()[0], problem)
        return "," if with_comma.any() else "."

    @staticmethod
    def _is_mostly_numbers(column: pl.Series) -> bool:
        found = cells.census(column.head(1000))
        return 2 * found.numbers > found.filled

    def is_numeric(self, name: str) -> bool:
        return self.is_plain(name) or self._is_mostly_numbers(self.text(name).filter(self.text(name) != ""))

    def numbers(self, name: str) -> Parsed:
        name = self.resolve(name)
        if name in self._plain and not (self.separator and self._has_decimal_commas()):
            return Parsed(self._plain[name], np.empty(0, np.intp))
        if (key := (name, self.decimal, self.usual_decimal)) not in self._numbers:
            mark = self._mark(name)
            self._numbers[key] = self.parsed(name, lambda column: cells.numbers(column, mark))
        return self._numbers[key]

    def _has_decimal_commas(self) -> bool:
        return self.decimal == "," if self.decimal else "," in (self.proven_marks or {self.usual_decimal or "."})

    def labels(self, name: str) -> pl.Series:
        """A column of classes or categories. 1, 1.0 and 1,0 are one; 007, and a long code, stay as written."""
        column = self.text(name)
        if not self._is_mostly_numbers(column):
            return column
        different = column.unique()
        values = cells.numbers(different, self._mark(name)).to_list()
        spelled = [
            cell if value is None or re.fullmatch(r"[-+]?0[0-9]+|[0-9]{13,}", cell) else f"{value + 0.0:.12g}"
            for cell, value in zip(different, values, strict=True)
        ]
        return column.replace(different, pl.Series(spelled))

    def mistake(self, name: str, row: int, problem: str) -> DataError:
        cell, unit = self.text(name)[int(row)], "line" if self.separator else "row"
        shown = repr(cell[:40]) if cell else "the cell"
        return DataError(f"{self.source}, {unit} {self.lines[row]}, column '{name}': {shown} {problem}")

    def refuse(self, name: str, rows: NDArray[np.intp], problem: str) -> None:
        """Raise for these cells, if there are any, or note each in `problems`. `{}` stands for their number."""
        if self.problems is not None:
            for row in rows.tolist():
                self.problems.setdefault(row, str(self.mistake(name, row, problem.format(""))))
        elif len(rows):
            raise self.mistake(
                name, rows[0], problem.format(f" (nor are {len(rows) - 1:,} more)" if len(rows) > 1 else "")
            )
