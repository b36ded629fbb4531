"""Guesses a table's layout from its first rows: the separator, where titles end, and whether there is a header."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from netapix import notices
from netapix.errors import DataError
from netapix.formats.tables import SEPARATORS, LayoutHints, quoting
from netapix.formats.tables.parsing import MISSING_WORDS, is_number
from netapix.formats.tables.quoting import Row
from netapix.formats.tables.table import name_key

HEAD_ROWS = 200  # that the layout is judged by
NO_SEPARATOR = "\x1f"  # for a single column, whose cells may hold any of the usual ones


class Layout(NamedTuple):
    first_row: Row  # of the table, below any titles
    has_header: bool
    expected: Collection[str] = ()  # names, of columns that count even if they are empty

    @property
    def width(self) -> int:
        return len(self.first_row.cells)

    def names(self, is_filled: Sequence[bool]) -> dict[int, str]:
        """The columns by their index. An unnamed one is left out if it is empty, or the row index of pandas or R."""
        names = {}
        for index, cell in enumerate(self.first_row.cells):
            numbered = f"column{index + 1}"
            if self.has_header and cell:
                names[index] = " ".join(cell.split())
            elif (is_filled[index] or numbered in self.expected) and not (self.has_header and index == 0):
                names[index] = numbered
        return names


def is_comment(cell: str) -> bool:
    """Whether a row with only this cell is a remark."""
    return cell.startswith(("#", "sep="))


def head_rows(text: str, separator: str, expected: Collection[str], count: int = HEAD_ROWS) -> list[Row]:
    """The first rows that are neither blank nor comments."""

    def is_content(row: Row) -> bool:
        if len(row.cells) == 1 and is_comment(row.cells[0]):
            return row.cells[0] in expected
        return any(row.cells)

    return list(itertools.islice(filter(is_content, quoting.split_rows(text, separator)), count))


def guess_separator(text: str, hints: LayoutHints) -> str:
    """The one under which the expected names appear, and then the one that gives the most rows of one length."""
    if hints.separator:
        return SEPARATORS[hints.separator]
    rows = {separator: head_rows(text, separator, hints.expected, 50) for separator in SEPARATORS.values()}
    wide_rows = {separator: [row for row in rows[separator] if len(row.cells) > 1] for separator in rows}
    matches = {separator: most_matches(wide_rows[separator], hints.expected) for separator in rows}
    agreement = {
        separator: max(Counter(len(row.cells) for row in wide_rows[separator]).values(), default=0)
        for separator in rows
    }
    best = max(rows, key=lambda separator: (matches[separator], agreement[separator]))
    lines = head_rows(text, NO_SEPARATOR, hints.expected, 50)
    if not agreement[best]:
        return NO_SEPARATOR
    is_regular = matches[best] and 2 * agreement[best] > len(rows[best])
    if most_matches(lines[:5], hints.expected) > (matches[best] if is_regular else 0):
        return NO_SEPARATOR
    # A single column of decimal commas would otherwise pass for two under a title.
    are_numbers = all(re.fullmatch(r"[-+]?\d+(,\d+)?", line.cells[0]) for line in lines[1:])
    return NO_SEPARATOR if len(rows[best][0].cells) == 1 and are_numbers else best


def most_matches(rows: Sequence[Row], expected: Collection[str]) -> int:
    """The most expected names that any one row holds."""
    return max(_count_matches(rows, expected), default=0)


def _count_matches(rows: Sequence[Row], expected: Collection[str]) -> list[int]:
    keys = set(map(name_key, expected))
    return [len(keys.intersection(map(name_key, row.cells))) if keys else 0 for row in rows]


def guess_layout(source: object, rows: Sequence[Row], hints: LayoutHints) -> Layout:
    if not rows:
        raise DataError(f"{source}: this table is empty")
    start = _first_row_index(rows)
    matches = _count_matches(rows, hints.expected)
    if hints.header is not False and matches[start] < max(matches):
        named_row = matches.index(max(matches))
        if max(matches) > 1 or (len(rows[named_row].cells) == len(rows[start].cells) and named_row < start + 3):
            start = named_row
    if _has_header(rows[start:], hints):
        return Layout(rows[start], True, hints.expected)
    sample = rows[start].cells
    while start and _is_row_with_gaps(rows[start - 1].cells, sample):
        start -= 1
    if start:
        notices.note(f"{source}: the table starts on line {rows[start].line}, and what is above is taken for titles")
    return Layout(rows[start], False, hints.expected)


def _has_header(rows: Sequence[Row], hints: LayoutHints) -> bool:
    """Whether the first of these rows holds the columns' names."""
    if hints.header is not None:
        return hints.header
    if most_matches(rows[:1], hints.expected):
        return True
    if any(re.fullmatch(r"column[0-9]+", name) for name in hints.expected):
        return False
    return _looks_like_header(rows[0].cells, [row.cells for row in rows[1:]])


def _is_row_with_gaps(cells: list[str], sample: list[str]) -> bool:
    """Whether what passed for a title has most of its numbers and words where a row of the table has them."""
    filled = list(filter(None, cells))
    is_lone_title = len(filled) == 1 and cells[0] and not is_number(cells[0])
    if is_lone_title or len(cells) != len(sample):
        return False
    mismatches = [
        is_number(cell) != is_number(usual)
        for cell, usual in zip(cells, sample, strict=True)
        if cell.lower() not in MISSING_WORDS and usual.lower() not in MISSING_WORDS
    ]
    return 3 * sum(mismatches) <= len(mismatches)  # a column of codes may have both


def _first_row_index(rows: Sequence[Row]) -> int:
    """Titles fill fewer cells than the table's rows do, and a header may leave one empty."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    counts = Counter(filled[len(filled) // 2 :])
    usual = max(counts, key=lambda count: (counts[count], count))
    start = next(index for index, count in enumerate(filled) if count >= min(usual, max(2, usual - 1)))
    rows_of_words = itertools.takewhile(
        lambda index: not any(map(is_number, rows[index].cells)), range(start, len(rows))
    )
    return max(rows_of_words, key=filled.__getitem__, default=start)


def _looks_like_header(first: list[str], below: list[list[str]]) -> bool:
    if not below:
        return not all(map(is_number, filter(None, first)))
    columns = [list(filter(None, column)) for column in itertools.zip_longest(*below, fillvalue="")]
    pairs = list(zip(first, columns, strict=False))
    for cell, column in pairs:
        if not is_number(cell) and cell.lower() not in MISSING_WORDS and _mostly_numbers(column):
            return True
    if len(first) > 2 and first == [str(number) for number in range(len(first))]:  # pandas numbers unnamed columns
        return True
    # In a column of a few words that recur, a name is the one that does not.
    recurs = []
    for cell, column in pairs:
        counts = Counter(column)
        has_few_words = len(column) >= max(20, 5 * len(counts)) and min(counts.values()) > 1
        if cell and has_few_words and not _mostly_numbers(column):
            recurs.append(cell in counts)
    if recurs:
        return 2 * sum(recurs) <= len(recurs)
    return not any(map(is_number, first))


def _mostly_numbers(cells: list[str]) -> bool:
    sample = cells[:9]
    return 2 * sum(map(is_number, sample)) > len(sample)
