"""Tables as spreadsheets export them: any usual separator, title rows, blank rows and either decimal mark."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netapix.errors import DataError, listing, suggestion
from netapix.formats.text import read_text

_SEPARATORS = "\t;,|"
# Digits in groups of three, or ungrouped; then the decimal mark.
_STYLES = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group} '’]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, group in ((".", ","), (",", "."))
}
_TIDY = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "} | dict.fromkeys("$€£¥")
)


def _bare(cell: str) -> str:
    return cell.translate(_TIDY).removesuffix("%").strip()


def _marks(cell: str) -> str:
    """The decimal marks under which a cell is a number."""
    return "".join(mark for mark, style in _STYLES.items() if style.fullmatch(_bare(cell)))


def _proven_marks(cells: Sequence[str]) -> set[str]:
    return {marks for cell in set(cells) if len(marks := _marks(cell)) == 1}


@dataclass
class Table:
    path: Path
    separator: str
    names: list[str]
    columns: list[tuple[str, ...]]
    lines: list[int]  # of each row in the file

    def resolve(self, name: str) -> str:
        """A column's name as the table spells it."""
        if name in self.names:
            return name
        alike = [own for own in self.names if own.casefold().split() == name.casefold().split()]
        if len(alike) != 1:
            raise DataError(f"{self.path}: there is no column '{name}'; {suggestion(name, self.names)}")
        return alike[0]

    def cells(self, name: str) -> tuple[str, ...]:
        return self.columns[self.names.index(self.resolve(name))]

    def is_numeric(self, name: str) -> bool:
        """Whether most cells are numbers; the others are then mistakes."""
        cells = [cell for cell in self.cells(name)[:1000] if cell]
        return 2 * sum(bool(_marks(cell)) for cell in cells) > len(cells)

    def labels(self, name: str) -> list[str]:
        """A column of classes. The numbers 1, 1.0 and 1,0 are one class."""
        if self.is_numeric(name):
            return [f"{value:.12g}" for value in self.numbers([name])[:, 0] + 0.0]
        if "" in (cells := self.cells(name)):
            raise self._mistake(name, cells.index(""), "is empty")
        return list(cells)

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """[row, column]"""
        values = np.stack([self._numbers(name) for name in names], axis=1)
        for row, column in np.argwhere(~(np.abs(values) < 3e38))[:1]:
            raise self._mistake(names[column], row, "is not a finite number")
        return values

    @cached_property
    def _table_marks(self) -> set[str]:
        return {mark for cells in self.columns for mark in _proven_marks(cells[:1000])}

    def _numbers(self, name: str) -> NDArray[np.float64]:
        cells = self.cells(name)
        if "," not in self._table_marks and "_" not in "".join(cells):
            try:
                return np.array(cells, np.float64)
            except ValueError:
                pass
        # "1,234" can be read both ways. Its column decides, or else the table, or else the separator.
        marks = _proven_marks(cells) or self._table_marks
        with_comma = next((row for row, cell in enumerate(cells) if "," in cell and _marks(cell)), None)
        if len(marks) != 1 and with_comma is not None and (marks or self.separator != ";"):
            raise self._mistake(
                name, with_comma, "has a comma that may mark decimals or thousands; export plain numbers"
            )
        mark = next(iter(marks)) if len(marks) == 1 else "." if with_comma is None else ","
        plain = str.maketrans(dict.fromkeys(".,'’ ") | {mark: "."})
        for row, cell in enumerate(cells):
            if mark not in _marks(cell):
                advice = "" if self.is_numeric(name) else "; leave the column out (--ignore, or ignore= in [config])"
                raise self._mistake(
                    name, row, f"is not a number{advice}" if cell else "is empty; fill it in or remove the row"
                )
        return np.array([float(_bare(cell).translate(plain)) / (100 if cell.endswith("%") else 1) for cell in cells])

    def _mistake(self, name: str, row: int, problem: str) -> DataError:
        cell = self.cells(name)[row]
        return DataError(
            f"{self.path}, line {self.lines[row]}, column '{name}': {repr(cell[:40]) if cell else 'the cell'} {problem}"
        )


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are neither blank nor comments, with their line numbers."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (len(cells) == 1 and cells[0].startswith(("#", "sep="))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from None


def _separator(path: Path, text: str) -> str:
    """The one that gives the most rows of one length. Decimal commas split rows evenly too, but not the header."""

    def agreement(separator: str) -> int:
        lengths = Counter(len(cells) for _, cells in itertools.islice(_rows(path, text[: 2**16], separator), 50))
        return max((count for length, count in lengths.items() if length > 1), default=0)

    best = max(_SEPARATORS, key=agreement)
    first = next(_rows(path, text[: 2**16], best), (0, []))[1]
    # A single column of decimal commas would otherwise pass for two under a title.
    if (
        best == ","
        and len(first) == 1
        and re.fullmatch(
            r"[^\r\n]*[\r\n]+(?:\s*[-+]?\d+(?:,\d+)?[ \t]*(?:[\r\n]+|$))+", text[: 2**10].rpartition("\n")[0]
        )
    ):
        return ";"
    return best


def _first_row(rows: list[list[str]]) -> int:
    """Where the table starts. Titles fill fewer cells than its rows do, and a header may leave one empty."""
    filled = [sum(map(bool, cells)) for cells in rows]
    usual = max(Counter(filled[len(filled) // 2 :]).items(), key=lambda item: item[::-1])[0]
    start = next(index for index, count in enumerate(filled) if count >= min(usual, max(2, usual - 1)))
    texts = list(itertools.takewhile(lambda index: not any(map(_marks, rows[index])), range(start, len(rows))))
    return max(texts, key=filled.__getitem__, default=start)


def _is_header(cells: list[str], below: list[str]) -> bool:
    """A row of values has text only where the next row has text too. pandas numbers columns that have no names."""
    pairs = itertools.zip_longest(cells, below, fillvalue="")
    text_over_number = any(cell and not _marks(cell) and (_marks(under) or not below) for cell, under in pairs)
    numbered = len(cells) > 2 and cells == [str(number) for number in range(len(cells))]
    return text_over_number or numbered or not any(map(_marks, cells))


def read(path: Path) -> Table:
    text = read_text(path)
    separator = _separator(path, text)
    if not (rows := list(_rows(path, text, separator))):
        raise DataError(f"{path}: this table is empty")
    rows = rows[_first_row([cells for _, cells in rows[:200]]) :]
    top, header = rows[0]
    named = _is_header(header, rows[1][1] if len(rows) > 1 else [])
    if not (body := rows[named:]):
        raise DataError(f"{path}: this table has a header but no rows")
    for line, cells in body:
        if any(cells[len(header) :]):
            raise DataError(f"{path}, line {line}: this row has {len(cells)} cells, but line {top} has {len(header)}")
        cells[len(header) :] = [""] * (len(header) - len(cells))

    names = [" ".join(name.split()) for name in header] if named else [""] * len(header)
    columns = enumerate(zip(names, zip(*(cells for _, cells in body), strict=True), strict=True), 1)
    # A first column without a name is the row index that pandas and R write.
    kept = [
        (name or f"column{number}", cells)
        for number, (name, cells) in columns
        if name or (any(cells) and not (named and number == 1))
    ]
    if twice := [name for name, count in Counter(name for name, _ in kept).items() if count > 1]:
        raise DataError(f"{path}, line {top}: several columns are called {listing(twice)}")
    return Table(path, separator, [name for name, _ in kept], [cells for _, cells in kept], [line for line, _ in body])
