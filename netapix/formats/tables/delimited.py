"""Reads delimited text (CSV and its relatives) as spreadsheets and scripts write it.

This module repairs line endings and quotes, and cuts the text into *blocks* of whole rows, which `block_reader.py` then
parses. A *layout* says where the table starts, whether it has a header, and its `width` in cells.
"""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.formats.tables import LayoutHints, quoting
from netapix.formats.tables.block_reader import BlockReader
from netapix.formats.tables.blocks import CsvBlock, next_line_start, split_blocks
from netapix.formats.tables.forking import require_polars_threads
from netapix.formats.tables.layout import Layout, guess_layout, guess_separator, head_rows
from netapix.formats.tables.table import DataTable, ParseWarnings

_LINE_WITH_CR = r"(?m)^[^\r\n]*\r[^\n]*"


def from_text(path: Path, text: str, hints: LayoutHints) -> DataTable:
    """The table in a file's decoded text."""
    require_polars_threads()  # in a forked process, Polars could hang
    text = _normalize_line_endings(text)
    separator = guess_separator(text, hints)
    if "\r" in text:
        text = _split_at_carriage_returns(text, separator)
    layout = guess_layout(path, head_rows(text, separator, hints.expected), hints)
    blocks, parse_warnings = _split_into_blocks(path, text, separator, layout)
    del text  # the blocks hold a copy
    table = BlockReader(path, layout).read(blocks, separator)
    return dataclasses.replace(table, parse_warnings=parse_warnings)


def _normalize_line_endings(text: str) -> str:
    """The text with LF line endings. A lone CR counts as one only if it ends the first line."""
    if "\r" not in text:
        return text
    text = text.replace("\r\n", "\n").replace("\r\n", "\n")  # twice, as Python's csv writes \r\r\n on Windows
    first_ending = re.search(r"[\r\n]", text)
    if first_ending and first_ending[0] == "\r":
        return text.replace("\r", "\n")
    return text


def _split_at_carriage_returns(text: str, separator: str) -> str:
    """Replace a lone CR with LF where it separates two complete rows, as in joined files with mixed line endings."""
    ordinary_rows = head_rows(re.sub(_LINE_WITH_CR, "", text), separator, expected=())
    width = max((len(row.cells) for row in ordinary_rows), default=0)

    def split_line(match: re.Match[str]) -> str:
        line = match[0]
        without_quoted_cells = re.sub(r'"[^"]*"', "x", line)
        pieces = [piece for piece in without_quoted_cells.split("\r") if piece]
        are_rows = width > 1 and all(piece.count(separator) == width - 1 for piece in pieces)
        return line.replace("\r", "\n") if are_rows else line

    return re.sub(_LINE_WITH_CR, split_line, text)


def _split_into_blocks(path: Path, text: str, separator: str, layout: Layout) -> tuple[list[CsvBlock], ParseWarnings]:
    """The rows below the header as RFC 4180 blocks, and warnings about rows whose quotes are ambiguous."""
    first_line = layout.first_row.last_line + 1 if layout.has_header else layout.first_row.line
    start = 0
    for _ in range(first_line - 1):
        start = next_line_start(text, start)
    blocks = list(split_blocks(text, start, separator, first_line, layout.width))
    if not all(block.is_well_quoted() for block in blocks):
        return _repair_quotes(path, text[start:], separator, first_line, layout.width), {}

    multiline = _multiline_records(blocks)
    if not multiline:
        return blocks, {}
    body = text[start:]
    if not quoting.every_line_is_a_row(body, separator, layout.width):
        return blocks, {}

    # Quotes join several lines, yet each line is a valid row. They stay joined only if a cell looks like wrapped prose.
    # The warnings map a message to the numbers of the lines that it applies to.
    lines = [line for record in multiline for line in record.lines]
    first_span = f"{path}: lines {multiline[0].lines[0]} to {multiline[0].lines[-1]}"
    if any(quoting.is_wrapped_prose(record.text, separator) for record in multiline):
        notices.note(f"{first_span} are one row, since quotes enclose them")
        return blocks, {"quotes join this line and the next into one row, although each could be a row": lines}
    notices.note(f"{first_span} are each read as a row, although quotes enclose them")
    requoted = quoting.requote(path, body, separator, first_line, one_line_rows=True)
    blocks = list(split_blocks(requoted, 0, separator, first_line, layout.width))
    return blocks, {"this line is read as a row of its own, although quotes join it to another": lines}


def _repair_quotes(path: Path, body: str, separator: str, first_line: int, width: int) -> list[CsvBlock]:
    """The blocks of a text whose quotes break RFC 4180: they are escaped with backslashes, or else stray."""
    if '\\"' in body:
        blocks = list(split_blocks(quoting.convert_backslash_escapes(body), 0, separator, first_line, width))
        if all(block.is_well_quoted() for block in blocks):
            return blocks
    one_line_rows = quoting.every_line_is_a_row(body, separator, width)
    requoted = quoting.requote(path, body, separator, first_line, one_line_rows)
    return list(split_blocks(requoted, 0, separator, first_line, width))


class _MultilineRecord(NamedTuple):
    """A record that spans several lines, since a quoted cell holds a line break."""

    block: CsvBlock
    position: int  # in the block

    @property
    def text(self) -> str:
        return self.block.record(self.position)

    @property
    def lines(self) -> range:
        records = self.block.records
        return range(records.lines[self.position], records.last_lines[self.position] + 1)


def _multiline_records(blocks: list[CsvBlock]) -> list[_MultilineRecord]:
    records = []
    for block in blocks:
        is_multiline = block.records.last_lines > block.records.lines
        records += [_MultilineRecord(block, index) for index in np.flatnonzero(is_multiline).tolist()]
    return records
