"""A text table's rows in blocks of about a megabyte, which Polars parses one at a time.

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

from netapix.formats.files import blamed_on, scratch_file
from netapix.machine import cache_folder

BLOCK_SIZE = 2**20  # characters; parsing takes some twenty times as much memory
COLUMN_SIZE = 2**12  # characters that a block has at least for each column, since each costs Polars a call
KEPT_BLOCKS = 8  # that stay in memory; a file with no more also keeps the text of its numbers
_QUOTE = ord('"')
_NEWLINE = ord("\n")


class Records(NamedTuple):
    """The rows of a block, blank ones included."""

    stops: NDArray[np.uint32]  # as offsets into the block
    lines: NDArray[np.int32]
    last_lines: NDArray[np.int32]
    widths: NDArray[np.int32]  # in cells


@dataclass(frozen=True)
class Block:
    content: bytes  # UTF-8, ending in a newline
    separator: str
    first_line: int

    def _find(self, byte: int) -> NDArray[np.intp]:
        return np.flatnonzero(np.frombuffer(self.content, np.uint8) == byte)

    def is_well_quoted(self) -> bool:
        """Whether each quote opens a cell, closes one, or is doubled within one."""
        if b'"' not in self.content:
            return True
        content = np.frombuffer(self.content, np.uint8)
        quotes = self._find(_QUOTE)
        before_opening = content[quotes[::2] - 1]  # the very first byte gets the last, a newline
        after_closing = content[quotes[1::2] + 1]
        allowed = [_QUOTE, _NEWLINE, ord(self.separator)]
        return len(quotes) % 2 == 0 and bool(np.isin(np.append(before_opening, after_closing), allowed).all())

    @functools.cached_property
    def records(self) -> Records:
        quotes = self._find(_QUOTE)
        newlines = self._find(_NEWLINE)
        separators = self._find(ord(self.separator))
        if len(quotes):
            separators = separators[np.searchsorted(quotes, separators) % 2 == 0]
        ending = np.flatnonzero(np.searchsorted(quotes, newlines) % 2 == 0)
        stops = newlines[ending]
        last_lines = self.first_line + ending
        return Records(
            stops=stops.astype(np.uint32),
            lines=np.append(self.first_line, last_lines[:-1] + 1).astype(np.int32),
            last_lines=last_lines.astype(np.int32),
            widths=np.diff(np.searchsorted(separators, stops), prepend=0).astype(np.int32) + 1,
        )

    def record(self, index: int) -> str:
        start = self.records.stops[index - 1] + 1 if index else 0
        return self.content[start : self.records.stops[index]].decode()

    def parse(self, width: int, columns: Sequence[int] | None = None) -> pl.DataFrame:
        """A row of stripped strings for each record. Columns are named by their index."""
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
    """Blocks that have been parsed, and may be needed again. All but the first few wait in a scratch file."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: list[tuple[Block, int]] = []  # each with the size of its content, if that is in the file

    def append(self, block: Block) -> None:
        if len(self._entries) < KEPT_BLOCKS:
            self._entries.append((block, 0))
            return
        if self._file is None:
            self._file = scratch_file()
            weakref.finalize(self, self._file.close)
        with blamed_on(cache_folder() or Path(tempfile.gettempdir())):
            self._file.write(block.content)
            self._file.flush()
        self._entries.append((Block(b"", block.separator, block.first_line), len(block.content)))

    def __iter__(self) -> Iterator[Block]:
        if self._file:
            self._file.seek(0)
        for block, size in self._entries:
            yield Block(self._file.read(size), block.separator, block.first_line) if self._file and size else block


def split_blocks(text: str, start: int, separator: str, first_line: int, width: int) -> Iterator[Block]:
    """From an offset on. No block ends within a quote."""
    size = max(BLOCK_SIZE, width * COLUMN_SIZE)
    while start < len(text):
        stop = text.find("\n", start + size) + 1 or len(text)
        quotes = text.count('"', start, stop)
        while quotes % 2 and stop < len(text):
            next_quote = text.find('"', stop)
            next_stop = len(text) if next_quote < 0 else text.find("\n", next_quote) + 1 or len(text)
            quotes += text.count('"', stop, next_stop)
            stop = next_stop
        content = text[start:stop].removesuffix("\n").encode() + b"\n"
        yield Block(content, separator, first_line)
        first_line += content.count(b"\n")
        start = stop
