"""Cuts the rows of a delimited text into blocks of about a megabyte, which Polars parses one at a time.

Polars does not say on which line a row starts, or how many cells it had. NumPy finds both from the bytes.
"""

import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix.formats.atomic import reporting_errors_as, scratch_file
from netapix.machine import cache_folder

BLOCK_SIZE = 2**20  # characters; parsing takes some twenty times as much memory
COLUMN_SIZE = 2**12  # the fewest characters per column in a block, since each column costs Polars a call
MAX_BLOCKS_IN_MEMORY = 8  # later ones are spilled to disk; a file within this limit keeps all its columns' text
_QUOTE = ord('"')
_NEWLINE = ord("\n")


class Records(NamedTuple):
    """The extent of each record of a block, blank ones included. A record spans lines if a quoted cell does."""

    stops: NDArray[np.uint32]  # the offset of its closing newline in the block
    lines: NDArray[np.int32]  # the line of the file on which it starts
    last_lines: NDArray[np.int32]
    widths: NDArray[np.int32]  # its number of cells


@dataclass(frozen=True)
class CsvBlock:
    """Consecutive whole records of a delimited text, unparsed."""

    content: bytes  # UTF-8, ending in a newline
    separator: str
    first_line: int

    def _offsets_of(self, byte: int) -> NDArray[np.intp]:
        return np.flatnonzero(np.frombuffer(self.content, np.uint8) == byte)

    def is_well_quoted(self) -> bool:
        """True if each quote opens a cell, closes one, or is doubled within one, as in RFC 4180."""
        if b'"' not in self.content:
            return True
        content = np.frombuffer(self.content, np.uint8)
        quotes = self._offsets_of(_QUOTE)
        before_opening = content[quotes[::2] - 1]  # at offset 0 this wraps to the final newline
        after_closing = content[quotes[1::2] + 1]
        allowed = [_QUOTE, _NEWLINE, ord(self.separator)]
        return len(quotes) % 2 == 0 and bool(np.isin(np.append(before_opening, after_closing), allowed).all())

    @functools.cached_property
    def records(self) -> Records:
        quotes = self._offsets_of(_QUOTE)
        newlines = self._offsets_of(_NEWLINE)
        separators = self._offsets_of(ord(self.separator))
        # A byte is outside quotes if an even number of them precede it.
        if len(quotes):
            separators = separators[np.searchsorted(quotes, separators) % 2 == 0]
        closing_newlines = np.flatnonzero(np.searchsorted(quotes, newlines) % 2 == 0)
        stops = newlines[closing_newlines]
        last_lines = self.first_line + closing_newlines
        return Records(
            stops=stops.astype(np.uint32),
            lines=np.append(self.first_line, last_lines[:-1] + 1).astype(np.int32),
            last_lines=last_lines.astype(np.int32),
            widths=np.diff(np.searchsorted(separators, stops), prepend=0).astype(np.int32) + 1,
        )

    def record(self, index: int) -> str:
        """The text of one record, without its closing newline."""
        start = self.records.stops[index - 1] + 1 if index else 0
        return self.content[start : self.records.stops[index]].decode()

    def parse(self, width: int, columns: Sequence[int] | None = None) -> pl.DataFrame:
        """A frame with a row of stripped strings for each record. Its columns are named "0", "1" and so on."""
        header = self.separator.join(map(str, range(width))) + "\n"
        frame = pl.read_csv(
            header.encode() + self.content,
            separator=self.separator,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        selected = pl.all() if columns is None else pl.col([str(index) for index in columns])
        return frame.select(selected.fill_null("").str.strip_chars())


class BlockStore:
    """Keeps blocks so that they can be parsed again. All but the first few are spilled to a scratch file."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: list[tuple[CsvBlock, int]] = []  # (block, its size in the scratch file or 0 if in memory)

    def append(self, block: CsvBlock) -> None:
        if len(self._entries) < MAX_BLOCKS_IN_MEMORY:
            self._entries.append((block, 0))
            return
        if self._file is None:
            self._file = scratch_file()
            weakref.finalize(self, self._file.close)
        with reporting_errors_as(cache_folder() or Path(tempfile.gettempdir())):
            self._file.write(block.content)
            self._file.flush()
        self._entries.append((CsvBlock(b"", block.separator, block.first_line), len(block.content)))

    def __iter__(self) -> Iterator[CsvBlock]:
        if self._file:
            self._file.seek(0)
        for block, spilled_size in self._entries:
            if self._file and spilled_size:
                yield CsvBlock(self._file.read(spilled_size), block.separator, block.first_line)
            else:
                yield block


def split_blocks(text: str, start: int, separator: str, first_line: int, width: int) -> Iterator[CsvBlock]:
    """The blocks of `text[start:]`, a table of `width` columns. No block ends within a quoted cell."""
    min_size = max(BLOCK_SIZE, width * COLUMN_SIZE)
    while start < len(text):
        stop = next_line_start(text, start + min_size)
        quote_count = text.count('"', start, stop)
        while quote_count % 2 and stop < len(text):
            next_quote = text.find('"', stop)
            next_stop = len(text) if next_quote < 0 else next_line_start(text, next_quote)
            quote_count += text.count('"', stop, next_stop)
            stop = next_stop

        content = text[start:stop].removesuffix("\n").encode() + b"\n"
        yield CsvBlock(content, separator, first_line)
        first_line += content.count(b"\n")
        start = stop


def next_line_start(text: str, offset: int) -> int:
    """The offset just past the next newline, or the length of the text if there is none."""
    newline = text.find("\n", offset)
    return len(text) if newline < 0 else newline + 1
