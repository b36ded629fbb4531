"""A text table's rows in blocks of a few megabytes, which Polars parses one at a time.

Polars does not say on which line a row starts, or how many cells it had. NumPy finds both from the bytes.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

BLOCK_SIZE = 2**22  # characters
_QUOTE, _NEWLINE = ord('"'), ord("\n")


class Records(NamedTuple):
    """The rows of a block, blank ones included."""

    starts: NDArray[np.intp]  # as offsets into the block
    stops: NDArray[np.intp]
    lines: NDArray[np.intp]
    last_lines: NDArray[np.intp]
    widths: NDArray[np.intp]  # in cells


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
            starts=np.append(0, stops[:-1] + 1),
            stops=stops,
            lines=np.append(self.first_line, last_lines[:-1] + 1),
            last_lines=last_lines,
            widths=np.diff(np.searchsorted(separators, stops), prepend=0) + 1,
        )

    def record(self, index: int) -> str:
        return self.content[self.records.starts[index] : self.records.stops[index]].decode()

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


def split_blocks(text: str, start: int, separator: str, first_line: int) -> Iterator[Block]:
    """From an offset on. No block ends within a quote."""
    while start < len(text):
        stop = text.find("\n", start + BLOCK_SIZE) + 1 or len(text)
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
