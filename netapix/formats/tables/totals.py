"""Finds the rows of totals and averages that spreadsheets put under their data."""

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from netapix import notices
from netapix.errors import format_list, pluralize
from netapix.formats.tables.cells import BoolArray, Floats
from netapix.formats.tables.table import DataTable

_TOTAL_WORD = "(sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt|итого|всего|合计|合計|総計)"
_TOTAL_LABEL = rf"(?i)^(grand )?{_TOTAL_WORD}\s*:?$"
_MEAN_LABEL = r"(?i)^(average|mean)\s*:?$"
_MENTIONS_TOTAL = rf"(?i)(^|\s){_TOTAL_WORD}\s*:?$|^total\s"
MIN_ROWS = 6  # a smaller table is not searched
FOOTER_ROWS = 3  # among this many last rows, one that is labelled Total need not match the sum exactly
MAX_COLUMNS = 50  # only this many numeric columns are checked
MAX_CANDIDATES = 1000  # rows that mention a total, and are checked for being one
MAX_LABEL_LENGTH = 40  # characters; a cell this long is not a label
ROUNDING = 0.5  # of a mean that is written as a whole number
SUM_TOLERANCE = 1e-3  # relative
MIN_TERMS_WITH_LABEL = 2  # non-zero values that a total must add up
MIN_TERMS_WITHOUT_LABEL = 5


def drop_totals(table: DataTable, among: BoolArray | None = None) -> DataTable:
    """The table without its rows of totals. With the mask `among`, only rows in that mask may be dropped."""
    is_total = find_totals(table)
    if among is not None:
        is_total &= among
    if is_total.any():
        lines = table.lines[is_total].tolist()
        notices.note(f"{table.source}: left out {pluralize(len(lines), 'row')} of totals, on line {format_list(lines)}")
    return table.filter(~is_total)


@np.errstate(over="ignore", invalid="ignore")  # a cell may be infinite, which is refused when it is read
def find_totals(table: DataTable) -> BoolArray:
    """A mask of the rows that sum the rows above, or that come last with numbers and a word like Total or Average."""
    is_total = np.zeros(len(table), bool)
    if not table.is_csv_or_workbook or len(table) < MIN_ROWS:
        return is_total
    numeric_columns = [cells for cells in table.cells.values() if cells.is_numeric][:MAX_COLUMNS]
    if not numeric_columns:
        return is_total
    decimal = "," if any(cells.proven_decimals == {","} for cells in numeric_columns) else "."
    parsed = {cells: cells.to_numbers(decimal).values for cells in numeric_columns if cells.declared_kind != "number"}

    def columns() -> Iterator[Floats]:
        """The numeric columns' values. Typed ones come one at a time, since all would fill the memory."""
        return (parsed[cells] if cells in parsed else cells.to_numbers(decimal).values for cells in numeric_columns)

    for row in _labelled_footer_rows(table, _TOTAL_LABEL):
        is_total[row] = _could_be_summary(columns(), row)
    for row in _labelled_footer_rows(table, _MEAN_LABEL):
        is_total[row] = any(_looks_like_mean(column, row) for column in columns())
    _mark_sum_rows(table, columns, is_total)
    return is_total


def _mark_sum_rows(table: DataTable, columns: Callable[[], Iterator[Floats]], is_total: BoolArray) -> None:
    """Add the rows that sum the rows above to `is_total`, which already marks the labelled footer."""
    mentions_total = _rows_matching(table, _MENTIONS_TOTAL)
    # A total without a label is looked for only in the last row, and in the last above the labelled footer.
    last_data_row = int(np.flatnonzero(~is_total)[-1])
    candidates = {*np.flatnonzero(mentions_total)[:MAX_CANDIDATES].tolist(), last_data_row, len(table) - 1}
    section_start = 0
    for row in sorted(candidates):
        # A total adds up either its section, which starts below the total before it, or all the rows above.
        row_sets = (start + np.flatnonzero(~is_total[start:row]) for start in {section_start, 0})
        if any(_is_sum_of_rows(columns(), above, row, is_labelled=mentions_total[row]) for above in row_sets):
            is_total[row] = True
            section_start = row + 1


def is_summary_label(cell: object) -> bool:
    """True if a cell is a word like Total or Average."""
    return isinstance(cell, str) and any(re.match(pattern, cell.strip()) for pattern in (_TOTAL_LABEL, _MEAN_LABEL))


def _rows_matching(table: DataTable, pattern: str) -> BoolArray:
    """A mask of the rows in which a short text cell matches the pattern."""
    matches = np.zeros(len(table), bool)
    for cells in table.cells.values():
        if cells.declared_kind is None:
            matches |= cells.matches(
                lambda texts: texts.str.contains(pattern) & (texts.str.len_chars() < MAX_LABEL_LENGTH)
            )
    return matches


def _labelled_footer_rows(table: DataTable, pattern: str) -> list[int]:
    """The footer rows whose only word matches the pattern; none if it occurs earlier too, as a category does."""
    rows = np.flatnonzero(_rows_matching(table, pattern)).tolist()
    if not rows or rows[0] < len(table) - FOOTER_ROWS:
        return []
    word_columns = [cells for cells in table.cells.values() if not cells.is_numeric]
    return [row for row in rows if sum(cells.cell(row) not in ("", "-") for cells in word_columns) <= 1]


def _could_be_summary(columns: Iterable[Floats], row: int) -> bool:
    """True if a row has no numbers, or one that is a sum, a mean, or larger in magnitude than all above the footer.

    Otherwise it is an ordinary row, whose category happens to be called Total.
    """
    has_numbers = False
    for column in columns:
        if np.isnan(column[row]):
            continue
        has_numbers = True
        is_largest = abs(column[row]) > np.nanmax(abs(column[:-FOOTER_ROWS]), initial=0)
        is_sum = np.isclose(np.nansum(column[:row]), column[row], rtol=SUM_TOLERANCE)
        if is_largest or is_sum or _looks_like_mean(column, row):
            return True
    return not has_numbers


def _looks_like_mean(column: Floats, row: int) -> bool:
    """True if a row's value is the mean of the rows above, rounded, or a fraction within a standard deviation of it."""
    data = column[: len(column) - FOOTER_ROWS]
    data = data[~np.isnan(data)]
    if not len(data):
        return False
    if column[row] % 1:
        return bool(abs(column[row] - data.mean()) <= data.std())
    # The data may end anywhere in the footer, above other summaries.
    means = [np.nanmean(column[:end]) for end in range(len(column) - FOOTER_ROWS, row + 1)]
    is_rounded_mean = any(abs(column[row] - mean) <= ROUNDING for mean in means)
    return is_rounded_mean and bool(data.std() > ROUNDING)  # else any value would be


def _is_sum_of_rows(columns: Iterable[Floats], above: NDArray[np.intp], row: int, is_labelled: bool) -> bool:
    """True if a row is the sum of the rows `above`.

    Without a label to say so, at least half of its numbers must be sums, and of enough terms to be no coincidence.
    """
    min_terms = MIN_TERMS_WITH_LABEL if is_labelled else MIN_TERMS_WITHOUT_LABEL
    filled_count = 0
    sum_count = 0
    for column in columns:
        value = column[row]
        if np.isnan(value):
            continue
        filled_count += 1
        terms = np.nan_to_num(column[above])
        if np.count_nonzero(terms) < min_terms:
            continue
        is_row_number = terms[-1] + 1 == value  # in a column that counts rows, 3 is the sum of 1 and 2 by accident
        is_sum = abs(terms.sum() - value) <= SUM_TOLERANCE * abs(value)
        exceeds_every_term = abs(value) > abs(terms).max()
        if is_sum and exceeds_every_term and not is_row_number:
            sum_count += 1
    return sum_count > 0 and (is_labelled or 2 * sum_count >= filled_count)
