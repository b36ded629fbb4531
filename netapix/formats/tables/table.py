"""A table of named columns, whatever file or frame they came from."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.errors import DataError, suggestion
from netapix.formats.tables.cells import BoolArray, Cells
from netapix.formats.tables.typed_cells import UnreadableCells

ParseWarnings = Mapping[str, Sequence[int]]  # each warning's text, and the lines that it applies to

_MAX_NAME_PIECES = 8  # a column's name may hold up to seven commas
_MAX_QUOTED_CHARACTERS = 40


def name_key(name: str) -> str:
    """A column's name with its case and spacing normalized, so that its spellings compare equal."""
    return " ".join(name.casefold().split())


@dataclass(frozen=True, eq=False)
class DataTable:
    """Named columns of equal length, with what is needed to point to a cell in a message."""

    source: str | Path  # its file, or a name for it in messages
    cells: Mapping[str, Cells]
    lines: NDArray[np.int64]  # each row's number in its file or frame
    folder: Path | None = Path()  # the base of relative paths in cells; None where no path may be read
    separator: str | None = None  # of a text file
    is_csv_or_workbook: bool = False  # people edit those, so they may have rows of totals
    blank_lines: tuple[int, ...] = ()  # the numbers of the blank lines between its rows
    parse_warnings: ParseWarnings = field(default_factory=dict)
    absent: Mapping[str, BoolArray] = field(default_factory=dict)  # by column, the rows whose dict lacks that key
    decimals: Mapping[str, str] = field(default_factory=dict)  # by column, the decimal mark to read it with
    load_text: Callable[[Collection[str]], None] | None = None  # loads these columns' text in one pass over the file
    files: Sequence[str] | None = None  # by line, if each row is a file of its own

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, name: str) -> Cells:
        return self.cells[self.resolve(name)]

    @property
    def names(self) -> list[str]:
        return list(self.cells)

    def filter(self, rows: BoolArray) -> Self:
        """The table with only the rows that a boolean mask selects."""
        if rows.all():
            return self
        cells = {name: column.filter(rows) for name, column in self.cells.items()}
        absent = {name: mask[rows] for name, mask in self.absent.items()}
        return dataclasses.replace(self, cells=cells, absent=absent, lines=self.lines[rows])

    def with_text(self, name: str, text: pl.Series) -> Self:
        """The table with one more column."""
        return dataclasses.replace(self, cells={**self.cells, name: Cells(text)})

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        """The table with other names for some columns. Their text is then loaded column by column."""
        cells = {new_names.get(name, name): column for name, column in self.cells.items()}
        return dataclasses.replace(self, cells=cells, load_text=None)

    def has_column(self, name: str) -> bool:
        return name_key(name) in self._names_by_key

    def prefetch(self, names: Iterable[str]) -> None:
        """Load these columns' text ahead of its use, so that a large file is passed over only once."""
        if self.load_text:
            self.load_text([self.resolve(name) for name in names])

    @functools.cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.cells:
            names.setdefault(name_key(name), []).append(name)
        return names

    def resolve(self, name: str) -> str:
        """A column's name as the table spells it."""
        if name in self.cells:
            return name
        matches = self._names_by_key.get(name_key(name), [])
        if len(matches) != 1:
            raise DataError(f"{self.source}: there is no column '{name}'; {suggestion(name, self.cells)}")
        return matches[0]

    def resolve_list(self, text: str | None) -> tuple[str, ...]:
        """The columns in a comma-separated list of names. A name may itself hold commas: the longest match wins."""
        pieces = (text or "").split(",")
        names = []
        while pieces:
            count = min(len(pieces), _MAX_NAME_PIECES)
            while count > 1 and ",".join(pieces[:count]).strip() not in self.cells:
                count -= 1
            names.append(",".join(pieces[:count]).strip())
            del pieces[:count]
        return tuple(dict.fromkeys(self.resolve(name) for name in names if name))

    def position(self, row: int) -> str:
        """Where a row is, for a message: `line 12`, `row 12`, or its file."""
        if self.files:
            return self.files[self.lines[row]]
        return f"{'line' if self.is_csv_or_workbook else 'row'} {self.lines[row]}"

    def row_namer(self) -> Callable[[int], str]:
        """A function that names a row, as `data.csv:12` or by its file, and that keeps no cell alive."""
        source = self.source
        lines = self.lines
        files = self.files
        return lambda row: files[lines[row]] if files else f"{source}:{lines[row]}"

    def quote(self, name: str, row: int) -> str:
        """A cell's text in quotes, for a message."""
        cell = self[name].cell(int(row))
        return repr(cell[:_MAX_QUOTED_CHARACTERS]) if cell else "the cell"

    def error(self, name: str, row: int, problem: str) -> DataError:
        """An error about one cell, which says where it is and what it holds."""
        return DataError(f"{self.source}, {self.position(row)}, column '{name}': {self.quote(name, row)} {problem}")


def columns_to_dict(source: str | Path, columns: Collection[tuple[str, Cells]]) -> dict[str, Cells]:
    """The columns as a dict. A name that occurs twice is an error only for whoever reads that column."""
    cells = dict(columns)
    for name, occurrences in Counter(name for name, _ in columns).items():
        if occurrences > 1:
            cells[name] = UnreadableCells(f"{source}: several columns are called {name}")
    return cells
