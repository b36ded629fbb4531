"""Decimal marks. `1,234` and `1.234` can be read both ways, so a column's mark is part of the schema.

A cell *proves* a mark if it can be read in only one way, as `1,5` proves the comma. A *text file* is a delimited one,
such as a CSV. Only its table has a `separator`; a table from a frame, a workbook or a request has None.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from netapix import notices
from netapix.errors import format_list
from netapix.formats.tables import OTHER_MARK

if TYPE_CHECKING:
    from netapix.formats.tables.cells import Cells
    from netapix.formats.tables.table import DataTable

MARK_NAMES = {".": "point", ",": "comma"}
# Spreadsheets separate cells with semicolons where the comma is taken for decimals.
_MARK_BY_SEPARATOR = {";": ",", ",": "."}


class NumberFormat(NamedTuple):
    """How a column's numbers were written in the training data. None means unknown."""

    decimal: str | None = None
    grouped: bool | None = None  # True if some had a thousands separator

    @classmethod
    def from_table(cls, table: DataTable, columns: Sequence[str]) -> NumberFormat:
        """The common format of some columns of a training table, after `infer_decimals`."""
        decimal = table.decimals.get(columns[0])
        if decimal is None:
            return cls()
        return cls(decimal, any(table[name].has_mark(OTHER_MARK[decimal]) for name in columns))


def validate_mark(decimal: str | None) -> None:
    """Raise ValueError unless a stored decimal mark is one, or is unknown."""
    if decimal not in (None, *MARK_NAMES):
        raise ValueError("its 'decimal' is malformed")


def infer_decimals(table: DataTable, columns: Collection[str], decimal: str | None = None) -> DataTable:
    """Return a training table with a decimal mark for each of the `columns`: the config's `decimal`, or else inferred.

    A column may get none. Its points are then decimal points, and a cell with an ambiguous comma is rejected.
    """
    if decimal:
        return dataclasses.replace(table, decimals=dict.fromkeys(columns, decimal))
    numeric_columns = [name for name in columns if table[name].is_numeric]
    table_marks = _proven_marks(table, numeric_columns) or _marks_from_context(table, numeric_columns)
    decimals = {}
    for name in columns:
        marks = _candidate_marks(table[name], table_marks, is_text_file=bool(table.separator))
        if len(marks) == 1:
            (decimals[name],) = marks
    _note_points_as_thousands(table, [name for name in numeric_columns if decimals.get(name) == ","])
    return dataclasses.replace(table, decimals=decimals)


def _candidate_marks(cells: Cells, table_marks: frozenset[str], is_text_file: bool) -> frozenset[str]:
    """The marks that a column may have. The first of these that applies decides:

    1. the marks that its own cells prove;
    2. outside a text file, the point, if the column has a type of its own or `table_marks` is empty;
    3. `table_marks`, which the rest of the table suggests.
    """
    if cells.is_numeric and cells.proven_decimals:
        return cells.proven_decimals
    is_typed = bool(cells.declared_kind)  # typed numbers are written out with a point
    if not is_text_file and (is_typed or not table_marks):
        return frozenset(["."])
    return table_marks


def _note_points_as_thousands(table: DataTable, comma_columns: Iterable[str]) -> None:
    """Tell the user of columns that have points, and were given the decimal comma with no proof of their own."""
    unproven = [name for name in comma_columns if not table[name].proven_decimals]
    with_points = [name for name in unproven if table[name].has_mark(".")]
    if with_points:
        notices.note(
            f"{table.source}: other columns have decimal commas, "
            f"so the points in {format_list(with_points)} are read as thousands; "
            "set decimal=point if they are not"
        )


def _proven_marks(table: DataTable, names: Iterable[str]) -> frozenset[str]:
    """The decimal marks that any cell of these columns proves."""
    return frozenset().union(*(table[name].proven_decimals for name in names))


def _marks_from_context(table: DataTable, used: Collection[str]) -> frozenset[str]:
    """The marks that the unused columns or the separator suggest, in a text file that is not comma-separated."""
    if table.separator in (None, ","):
        return frozenset()
    unused = [name for name, cells in table.cells.items() if name not in used and cells.is_numeric]
    return _proven_marks(table, unused) or _marks_from_separator(table, used)


def _marks_from_separator(table: DataTable, names: Iterable[str]) -> frozenset[str]:
    """The decimal mark that is usual with the file's separator, if one of these columns has it."""
    mark = _MARK_BY_SEPARATOR.get(table.separator or "")
    if mark and any(table[name].has_mark(mark) for name in names):
        return frozenset([mark])
    return frozenset()


def apply_decimals(table: DataTable, schema: Mapping[str, NumberFormat]) -> DataTable:
    """Return `table` with each column's decimal mark from training, unless a text file's cells prove another.

    One program wrote all of a file, so one column's proof holds for the others that had the same mark in training. The
    rows of a frame or a request may come from anywhere, so they always keep the schema's marks.
    """
    decimals = {name: number_format.decimal for name, number_format in schema.items() if number_format.decimal}
    if not table.separator:
        return dataclasses.replace(table, decimals=decimals)
    for training_mark in {number_format.decimal for number_format in schema.values()}:
        names = [name for name in schema if schema[name].decimal == training_mark]
        # In a column that had thousands separators, the mere presence of a mark says nothing.
        ungrouped = [name for name in names if not schema[name].grouped]
        table_marks = _proven_marks(table, names) or _marks_from_separator(table, ungrouped)
        for name in names:
            marks = table[name].proven_decimals or table_marks
            if len(marks) == 1:
                (decimals[name],) = marks
    return dataclasses.replace(table, decimals=decimals)
