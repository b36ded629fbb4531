"""Finds the rows of totals that spreadsheets put under their data."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from netapix import notices
from netapix.errors import counted, listing
from netapix.formats.tables.cells import BoolArray, Floats
from netapix.formats.tables.table import Table

_TOTAL = "(sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt|итого|всего|合计|合計|総計)"
_IS_TOTAL = rf"(?i)^(grand )?{_TOTAL}\s*:?$"
_IS_MEAN = r"(?i)^(average|mean)\s*:?$"
_MENTIONS_TOTAL = rf"(?i)(^|\s){_TOTAL}\s*:?$|^total\s"
MIN_ROWS = 6  # of a table that is searched
LAST_ROWS = 3  # among which a summary needs no sum to prove it
MAX_COLUMNS = 50  # that are added up


def drop_totals(table: Table, among: BoolArray | None = None) -> Table:
    """The table without its rows of totals, or without those of them that are `among` some rows."""
    is_total = find_totals(table)
    if among is not None:
        is_total &= among
    if is_total.any():
        lines = table.lines[is_total].tolist()
        notices.note(f"{table.source}: left out {counted(len(lines), 'row')} of totals, on line {listing(lines)}")
    return table.filter(~is_total)


def find_totals(table: Table) -> BoolArray:
    """The rows that add up those above them, or that come last and hold only a word like Total and numbers."""
    is_total = np.zeros(len(table), bool)
    if not table.is_sheet or len(table) < MIN_ROWS:
        return is_total
    numeric = [cells for cells in table.cells.values() if cells.is_numeric][:MAX_COLUMNS]
    if not numeric:
        return is_total
    decimal = "," if any(cells.proven_decimals == {","} for cells in numeric) else "."
    parsed = {cells: cells.to_numbers(decimal).values for cells in numeric if cells.declared_kind != "number"}

    def columns() -> Iterator[Floats]:
        """One at a time where they need no parsing, since a large table's would fill the memory."""
        return (parsed[cells] if cells in parsed else cells.to_numbers(decimal).values for cells in numeric)

    mentions_total = _rows_matching(table, _MENTIONS_TOTAL)
    for row in _summary_rows(table, _IS_TOTAL):
        is_total[row] = _could_be_summary(columns(), row)
    for row in _summary_rows(table, _IS_MEAN):
        is_total[row] = any(_is_mean(column, row) for column in columns())

    last_data_row = len(table) - 1 - int(is_total[::-1].argmin())
    section_start = 0
    for row in sorted({*np.flatnonzero(mentions_total)[:1000].tolist(), last_data_row, len(table) - 1}):
        spans = (start + np.flatnonzero(~is_total[start:row]) for start in {section_start, 0})
        if any(_adds_up(columns(), above, row, mentions_total[row]) for above in spans):
            is_total[row] = True
            section_start = row + 1
    return is_total


def is_summary_label(cell: object) -> bool:
    """Whether a cell is a word like Total or Average."""
    return isinstance(cell, str) and any(re.match(pattern, cell.strip()) for pattern in (_IS_TOTAL, _IS_MEAN))


def _rows_matching(table: Table, pattern: str) -> BoolArray:
    matches = np.zeros(len(table), bool)
    for cells in table.cells.values():
        if cells.declared_kind is None:
            matches |= cells.matches(lambda texts: texts.str.contains(pattern) & (texts.str.len_chars() < 40))
    return matches


def _summary_rows(table: Table, pattern: str) -> list[int]:
    """The last rows that have such a word and no other words. A word that also occurs earlier is a category."""
    rows = np.flatnonzero(_rows_matching(table, pattern)).tolist()
    if not rows or rows[0] < len(table) - LAST_ROWS:
        return []
    word_columns = [cells for cells in table.cells.values() if not cells.is_numeric]
    return [row for row in rows if sum(cells.cell(row) not in ("", "-") for cells in word_columns) <= 1]


def _could_be_summary(columns: Iterable[Floats], row: int) -> bool:
    """False if a row's numbers all look like any other row's. The word Total is then its category."""
    has_numbers = False
    for column in columns:
        if np.isnan(column[row]):
            continue
        has_numbers = True
        is_largest = abs(column[row]) > np.nanmax(abs(column[:-LAST_ROWS]), initial=0)
        is_sum = np.isclose(np.nansum(column[:row]), column[row], rtol=1e-3)
        if is_largest or is_sum or _is_mean(column, row):
            return True
    return not has_numbers


def _is_mean(column: Floats, row: int) -> bool:
    above = column[: len(column) - LAST_ROWS]
    above = above[~np.isnan(above)]
    return len(above) > 0 and bool(column[row] % 1) and abs(column[row] - above.mean()) <= above.std()


def _adds_up(columns: Iterable[Floats], above: NDArray[np.intp], row: int, is_named: bool) -> bool:
    """Without a word to say so, most of the row's numbers must be sums, and of enough terms to be no coincidence."""
    filled = sums = 0
    for column in columns:
        if np.isnan(column[row]):
            continue
        filled += 1
        terms = np.nan_to_num(column[above])
        if np.count_nonzero(terms) < (2 if is_named else 5):
            continue
        counts_rows = terms[-1] + 1 == column[row]  # 1 + 2 = 3
        is_sum = abs(terms.sum() - column[row]) <= 1e-3 * abs(column[row])
        sums += bool(is_sum and abs(column[row]) > abs(terms).max() and not counts_rows)
    return sums > 0 and (is_named or 2 * sums >= filled)
