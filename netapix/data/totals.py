"""Finds the rows of totals that spreadsheets put under their data."""

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.formats.table import Table

WORDS = (
    r"(?i)(^|\s)(sub-?)?(totals?|totale|totaal|sum|summe|suma|gesamt|average|"
    r"mean|итого|всего|合计|合計|総計)\s*:?$|^total\s"
)
LAST = 3  # rows at the end, where a word is proof enough


def rows_of_totals(table: Table) -> Array:
    """A mask of the rows that add up those above them, or that come last and say that they do."""
    found, named = np.zeros(len(table), bool), np.zeros(len(table), bool)
    if len(table) < 6:
        return found
    columns = []
    for name in table.names:
        if not table.is_numeric(name):
            column = table.text(name)
            says = column.str.contains(WORDS) & (column.str.len_chars() < 40)
            named |= says.to_numpy()
            if says.sum() <= LAST and says.tail(LAST).sum() == says.sum():  # else it is a category
                found |= says.to_numpy()
            continue
        try:
            columns.append(table.numbers(name).values)
        except DataError:
            continue  # it is reported if it is needed
    last = len(table) - 1 - int(found[::-1].argmin())
    start = 0
    for row in sorted({*np.flatnonzero(named)[:1000].tolist(), last, len(table) - 1}):
        rows = (np.flatnonzero(~found[begin:row]) + begin for begin in {start, 0})
        if any(_adds_up(columns, above, row, named[row]) for above in rows):
            found[row], start = True, row + 1
    return found


def _adds_up(columns: list[Array], above: Array, row: int, named: bool) -> bool:
    """Without a word to say so, most of the row's numbers must be sums, and of enough terms to be no coincidence."""
    filled = [column for column in columns[:50] if not np.isnan(column[row])]
    sums = 0
    for column in filled:
        terms = np.nan_to_num(column[above])
        sums += bool(
            np.count_nonzero(terms) >= (2 if named else 5)
            and abs(terms.sum() - column[row]) <= 1e-3 * abs(column[row]) > 0
            and abs(column[row]) > abs(terms).max()
        )
    return sums > 0 and (named or 2 * sums >= len(filled))
