"""Handles quotes as real CSV files have them. Polars reads only RFC 4180's, so any others are rewritten first.

A cell is quoted if it starts and ends with a quote. Any other quote is an ordinary character, as in `5" pipe`.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from netapix.errors import DataError
from netapix.formats.tables.parsing import MISSING_WORDS, is_number

# What may stand between a cell's quotes.
_BODY = r'(?:[^"]++|"")*+'
_ONE_LINE_BODY = r'(?:[^"\n]++|"")*+'
_BACKSLASH_BODY = r'(?:[^"\\]++|\\.)*+'

# For telling rows that a stray quote has swallowed from a text of several lines.
_MIN_ROW_SHARE = 0.95  # of the cell's lines, which must have as many cells as a row
_MAX_UNLIKE_ROWS = 10  # more such lines are taken for rows even if they do not resemble the reference row


class TextRow(NamedTuple):
    """One row of a file, split into its cells' texts."""

    line: int  # on which it starts
    last_line: int
    cells: list[str]


@functools.cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    """Matches one cell. The groups are its content if quoted, its content if not, and what ends it."""
    delimiter = re.escape(separator)
    quoted = rf' *"({_BODY}|{_BACKSLASH_BODY})"[ \r]*(?=[{delimiter}\n]|\Z)'
    return re.compile(rf"(?:{quoted}|([^{delimiter}\n]*))([{delimiter}\n]|\Z)", re.DOTALL)


def split_rows(text: str, separator: str) -> Iterator[TextRow]:
    """The rows of a text, parsed lazily in Python. That is quick enough for the few that show a file's layout."""
    line = 1
    last_line = 1
    cells = []
    for match in _cell_pattern(separator).finditer(text):
        quoted, unquoted, terminator = match.groups()
        if quoted is None:
            cells.append(unquoted.strip())
        else:
            cells.append(quoted.replace('""', '"').strip())
            last_line += quoted.count("\n")
        if terminator != separator:
            yield TextRow(line, last_line, cells)
            last_line += 1
            line = last_line
            cells = []


def convert_backslash_escapes(text: str) -> str:
    """The text with each `\\"`, as MySQL and many loggers write a quote, turned into `""`."""
    return re.sub(r'\\(["\\])', lambda match: '""' if match[1] == '"' else "\\", text)


def requote(source: Path, text: str, separator: str, first_line: int, one_line_rows: bool) -> str:
    """The same cells on the same lines, quoted by RFC 4180. With `one_line_rows`, no quote holds a line break.

    Without it, a quote that opens a cell and is never closed raises `DataError`.
    """
    delimiter = re.escape(separator)
    body = _ONE_LINE_BODY if one_line_rows else _BODY
    quoted = rf' *+("{body}")[ \r]*+(?=[{delimiter}\n]|\Z)'
    with_stray_quote = rf'[^{delimiter}\n"]*+"[^{delimiter}\n]*+'

    def replace(match: re.Match[str]) -> str:
        well_quoted_cell = match[1]
        if well_quoted_cell:
            return well_quoted_cell
        cell = match[0].strip(" ")
        if not one_line_rows and cell.startswith('"') and cell.count('"') == 1:
            line = first_line + text.count("\n", 0, match.start())
            raise DataError(f"{source}, line {line}: a quote opens here and is left open; close it, or write it twice")
        return '"' + cell.replace('"', '""') + '"'

    return re.sub(rf"(?<![^{delimiter}\n])(?:{quoted}|{with_stray_quote})", replace, text)


def every_line_is_a_row(text: str, separator: str, width: int) -> bool:
    """True if each line has `width` cells when quotes are ignored, so that no cell needs to span lines."""
    lines = (match[0] for match in re.finditer(r"[^\n]+", text))
    return width > 1 and all(line.count(separator) == width - 1 or line.isspace() for line in lines)


def is_wrapped_prose(record: str, separator: str) -> bool:
    """True if a record's lines are clearly one quoted text, although each has as many separators as a row."""
    pieces = record.split('"')
    unquoted = "".join(pieces[::2])
    quoted = "".join(pieces[1::2])
    has_words = " " in quoted and not quoted.startswith((separator, "\n"))  # a cell of one quote is a ditto mark
    if separator not in ",;" or not has_words:
        return False
    # In prose, a comma or a semicolon is followed by a space, or ends a line.
    precedes_space = f"{separator} " in quoted and f"{separator} " not in unquoted
    ends_a_line = f"{separator}\n" in quoted and not record.rstrip().endswith(separator)  # as after "Dear Bob"
    return precedes_space or ends_a_line or _lines_differ_in_types(record, separator)


def _lines_differ_in_types(record: str, separator: str) -> bool:
    """True if, with its quotes ignored, one of a record's lines has a word where another has a number."""
    rows = [line.split(separator) for line in record.replace('"', "").split("\n") if line.strip()]
    for column in zip(*rows, strict=True):
        cells = [cell.strip() for cell in column if cell.strip().lower() not in MISSING_WORDS]
        if len(set(map(is_number, cells))) > 1:
            return True
    return False


def check_swallowed_rows(source: Path, row: TextRow, reference_cells: list[str], separator: str) -> None:
    """Raise if a multi-line cell is really several rows, which a stray quote has swallowed.

    Nearly all its lines must have as many cells as an ordinary row, `reference_cells`. Unless there are many, one must
    also resemble that row: by numbers in the same columns or, if the row has no number, by sharing a cell's text.
    """
    reference_types = list(map(is_number, reference_cells))
    for cell in row.cells:
        inner_lines = [line.split(separator) for line in cell.split("\n")[1:] if line]
        rows = [cells for cells in inner_lines if len(cells) == len(reference_cells) > 1]
        # A stray quote swallows only whole rows, except the one that it ends in. Prose has other lines among them.
        are_nearly_all_rows = len(rows) >= _MIN_ROW_SHARE * len(inner_lines) - 1
        are_mostly_rows = 2 * len(rows) > len(inner_lines)
        if not (are_nearly_all_rows and are_mostly_rows):
            continue
        if any(reference_types):
            are_alike = any(list(map(is_number, cells)) == reference_types for cells in rows)
        else:
            are_alike = any(set(cells) & set(reference_cells) for cells in rows)
        if are_alike or len(rows) > _MAX_UNLIKE_ROWS:
            raise DataError(
                f"{source}, line {row.line}: a quote opens here and swallows the {len(inner_lines):,} lines after it; "
                "close it, or write it twice"
            )
