"""Guesses a table's layout from its first rows: the separator, where titles end, and whether there is a header.

The *expected* names are column names that the config or a trained model mentions. *Titles* are lines above the table.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from netapix import notices
from netapix.errors import DataError
from netapix.formats.tables import SEPARATORS, LayoutHints, quoting
from netapix.formats.tables.parsing import MISSING_WORDS, is_number
from netapix.formats.tables.quoting import TextRow
from netapix.formats.tables.table import name_key

HEAD_ROWS = 200  # the layout is guessed from this many first rows
SEPARATOR_ROWS = 50  # the separator is guessed from this many first rows
SINGLE_COLUMN_HEADER_ROWS = 5  # the name of a single column is looked for in this many first lines
NUMERIC_SAMPLE_CELLS = 9  # a column counts as numeric if most of this many first cells are
MAX_HEADER_OFFSET = 2  # rows by which a header with one expected name may lie below the guessed first row
MIN_CATEGORY_CELLS = 20  # a column counts as categorical from this many filled cells,
MIN_CATEGORY_REPEATS = 5  # if its values occur at least this often on average
NO_SEPARATOR = "\x1f"  # for a single column, whose cells may hold any of the usual ones


class Layout(NamedTuple):
    """Where a table starts in its file, and whether its first row is a header."""

    first_row: TextRow  # of the table, below any titles
    has_header: bool
    expected: Collection[str] = ()  # the names of columns that are kept even if they are empty

    @property
    def width(self) -> int:
        return len(self.first_row.cells)

    def names(self, is_filled: Sequence[bool]) -> dict[int, str]:
        """The column names by index. An unnamed column is dropped if it is empty, or the row index of pandas or R."""
        names = {}
        for index, cell in enumerate(self.first_row.cells):
            default_name = f"column{index + 1}"
            is_row_index = self.has_header and index == 0
            if self.has_header and cell:
                names[index] = " ".join(cell.split())
            elif (is_filled[index] or default_name in self.expected) and not is_row_index:
                names[index] = default_name
        return names


def is_comment(cell: str) -> bool:
    """True if a row with only this cell is a comment."""
    return cell.startswith(("#", "sep="))


def head_rows(text: str, separator: str, expected: Collection[str], count: int = HEAD_ROWS) -> list[TextRow]:
    """The first rows that are neither blank nor comments."""

    def is_content(row: TextRow) -> bool:
        if len(row.cells) == 1 and is_comment(row.cells[0]):
            return row.cells[0] in expected
        return any(row.cells)

    return list(itertools.islice(filter(is_content, quoting.split_rows(text, separator)), count))


class _SeparatorScore(NamedTuple):
    """How well a separator splits the first rows. Scores compare field by field."""

    name_matches: int  # the most expected names in one row
    regular_rows: int  # the most rows that have the same number of cells, if that is more than one


def _score_separator(rows: Sequence[TextRow], expected: Collection[str]) -> _SeparatorScore:
    split_rows = [row for row in rows if len(row.cells) > 1]
    width_counts = Counter(len(row.cells) for row in split_rows)
    return _SeparatorScore(max_name_matches(split_rows, expected), max(width_counts.values(), default=0))


def guess_separator(text: str, hints: LayoutHints) -> str:
    """The separator under which the expected names appear, or else the one that gives the most rows of one width."""
    if hints.separator:
        return SEPARATORS[hints.separator]
    rows = {separator: head_rows(text, separator, hints.expected, SEPARATOR_ROWS) for separator in SEPARATORS.values()}
    scores = {separator: _score_separator(rows[separator], hints.expected) for separator in rows}
    best = max(scores, key=lambda separator: scores[separator])
    score = scores[best]
    if not score.regular_rows:
        return NO_SEPARATOR

    # The table is a single column if a whole line is an expected name, unless the separator reliably finds as many.
    lines = head_rows(text, NO_SEPARATOR, hints.expected, SEPARATOR_ROWS)
    is_regular = 2 * score.regular_rows > len(rows[best])
    reliable_matches = score.name_matches if is_regular else 0
    if max_name_matches(lines[:SINGLE_COLUMN_HEADER_ROWS], hints.expected) > reliable_matches:
        return NO_SEPARATOR

    # A single column of decimal commas would otherwise pass for two under a title.
    are_numbers = all(re.fullmatch(r"[-+]?\d+(,\d+)?", line.cells[0]) for line in lines[1:])
    starts_with_one_cell = len(rows[best][0].cells) == 1
    return NO_SEPARATOR if starts_with_one_cell and are_numbers else best


def max_name_matches(rows: Sequence[TextRow], expected: Collection[str]) -> int:
    """The most expected names that any one row holds."""
    return max(_count_name_matches(rows, expected), default=0)


def _count_name_matches(rows: Sequence[TextRow], expected: Collection[str]) -> list[int]:
    keys = set(map(name_key, expected))
    return [len(keys.intersection(map(name_key, row.cells))) if keys else 0 for row in rows]


def guess_layout(source: Path, rows: Sequence[TextRow], hints: LayoutHints) -> Layout:
    """Where the table starts and whether it has a header, from the file's first rows."""
    if not rows:
        raise DataError(f"{source}: this table is empty")
    start = _first_row_index(rows)
    matches = _count_name_matches(rows, hints.expected)
    # A row with more of the expected names is the header, if it has several or lies just below with the same width.
    if hints.header is not False and matches[start] < max(matches):
        named_row = matches.index(max(matches))
        has_table_width = len(rows[named_row].cells) == len(rows[start].cells)
        if max(matches) > 1 or (has_table_width and named_row <= start + MAX_HEADER_OFFSET):
            start = named_row
    if _has_header(rows[start:], hints):
        return Layout(rows[start], has_header=True, expected=hints.expected)

    sample = rows[start].cells
    while start and _is_sparse_data_row(rows[start - 1].cells, sample):
        start -= 1
    if start:
        notices.note(f"{source}: the table starts on line {rows[start].line}, and what is above is taken for titles")
    return Layout(rows[start], has_header=False, expected=hints.expected)


def _has_header(rows: Sequence[TextRow], hints: LayoutHints) -> bool:
    """True if the first of these rows holds the column names."""
    if hints.header is not None:
        return hints.header
    if max_name_matches(rows[:1], hints.expected):
        return True
    expects_default_names = any(re.fullmatch(r"column[0-9]+", name) for name in hints.expected)
    if expects_default_names:  # the columns of a table without a header get such names
        return False
    return _looks_like_header(rows[0].cells, [row.cells for row in rows[1:]])


def _is_sparse_data_row(cells: list[str], sample: list[str]) -> bool:
    """True if a supposed title is a row with missing values: its types mostly match a `sample` row's."""
    filled = list(filter(None, cells))
    is_lone_title = len(filled) == 1 and cells[0] and not is_number(cells[0])
    if is_lone_title or len(cells) != len(sample):
        return False
    mismatches = [
        is_number(cell) != is_number(sample_cell)
        for cell, sample_cell in zip(cells, sample, strict=True)
        if cell.lower() not in MISSING_WORDS and sample_cell.lower() not in MISSING_WORDS
    ]
    # Up to a third may differ, since a column of codes can mix numbers and words.
    return 3 * sum(mismatches) <= len(mismatches)


def _first_row_index(rows: Sequence[TextRow]) -> int:
    """The index of the table's first row, found by the filled cells: titles have fewer than the table's rows."""
    filled_counts = [sum(map(bool, row.cells)) for row in rows]
    frequencies = Counter(filled_counts[len(rows) // 2 :])  # the lower half is past any titles
    typical_count = max(frequencies, key=lambda count: (frequencies[count], count))
    # A header may leave one cell empty, but with two columns it would then look like a title.
    min_count = typical_count - 1 if typical_count > 2 else typical_count
    start = next(index for index, count in enumerate(filled_counts) if count >= min_count)

    # Of the rows from there to the first with a number, the fullest is the header. The earliest wins a tie.
    first_numeric_row = start
    while first_numeric_row < len(rows) and not any(map(is_number, rows[first_numeric_row].cells)):
        first_numeric_row += 1
    fullest = max(range(start, first_numeric_row), key=lambda index: filled_counts[index], default=start)
    # A header that leaves only an index column unnamed gives way to a fuller row only if numbers follow that at once.
    first_cell, *other_cells = rows[start].cells
    leaves_index_unnamed = not first_cell and all(other_cells) and len(other_cells) == typical_count - 1
    is_right_above_numbers = fullest + 1 == first_numeric_row < len(rows)
    return start if leaves_index_unnamed and not is_right_above_numbers else fullest


def _looks_like_header(first: list[str], below: list[list[str]]) -> bool:
    """True if the cells of the `first` row differ in kind from the cells `below` them."""
    if not below:
        return not all(is_number(cell) for cell in first if cell)
    columns = [list(filter(None, column)) for column in itertools.zip_longest(*below, fillvalue="")]
    cells_with_columns = list(zip(first, columns, strict=False))

    for cell, column in cells_with_columns:
        is_word = not is_number(cell) and cell.lower() not in MISSING_WORDS
        if is_word and _mostly_numbers(column):
            return True
    is_pandas_default_header = len(first) > 2 and first == [str(number) for number in range(len(first))]
    if is_pandas_default_header:
        return True

    # A categorical column's name does not recur among its values. The categorical columns vote on that.
    recurs_by_column = []
    for cell, column in cells_with_columns:
        counts = Counter(column)
        min_cells = max(MIN_CATEGORY_CELLS, MIN_CATEGORY_REPEATS * len(counts))
        is_categorical = len(column) >= min_cells and min(counts.values()) > 1
        if cell and is_categorical and not _mostly_numbers(column):
            recurs_by_column.append(cell in counts)
    if recurs_by_column:
        return 2 * sum(recurs_by_column) <= len(recurs_by_column)
    return not any(map(is_number, first))


def _mostly_numbers(cells: list[str]) -> bool:
    sample = cells[:NUMERIC_SAMPLE_CELLS]
    return 2 * sum(map(is_number, sample)) > len(sample)
