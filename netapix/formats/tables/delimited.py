"""Reads a text table: CSV and its relatives, as spreadsheets and scripts write them."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix import limits, notices
from netapix.errors import DataError
from netapix.formats.tables import LayoutHints, quoting
from netapix.formats.tables.blocks import KEPT_BLOCKS, Block, BlockStore, split_blocks
from netapix.formats.tables.cells import BoolArray, Cells, Factorized, PlainNumberCells, RepeatedCells, factorize
from netapix.formats.tables.frames import require_threads
from netapix.formats.tables.layout import Layout, guess_layout, guess_separator, head_rows
from netapix.formats.tables.parsing import is_number
from netapix.formats.tables.table import ParseWarnings, Table, by_name

_LINE_WITH_RETURN = r"(?m)^[^\r\n]*\r[^\n]*"
_LOOKS_GROUPED = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE][-+]?[0-9]+)?$"


def from_text(path: Path, text: str, hints: LayoutHints) -> Table:
    require_threads()
    text = _with_newlines(text)
    separator = guess_separator(text, hints)
    if "\r" in text:
        text = _split_at_returns(text, separator)
    layout = guess_layout(path, head_rows(text, separator, hints.expected), hints)
    blocks, parse_warnings = _well_quoted_blocks(path, text, separator, layout)
    del text  # the blocks hold a copy
    table = _Reader(path, layout).read(blocks, separator)
    return dataclasses.replace(table, parse_warnings=parse_warnings)


def _with_newlines(text: str) -> str:
    """With each line ending in a newline. A lone return ends lines only in a file whose first line it ends."""
    if "\r" not in text:
        return text
    text = text.replace("\r\n", "\n").replace("\r\n", "\n")  # twice, as Python's csv writes \r\r\n on Windows
    first_ending = re.search(r"[\r\n]", text)
    return text.replace("\r", "\n") if first_ending and first_ending[0] == "\r" else text


def _split_at_returns(text: str, separator: str) -> str:
    """Files that were joined may end their lines in different ways. A lone return between whole rows is an ending."""
    plain_rows = head_rows(re.sub(_LINE_WITH_RETURN, "", text), separator, ())
    width = max((len(row.cells) for row in plain_rows), default=0)

    def split(line: re.Match[str]) -> str:
        pieces = filter(None, re.sub(r'"[^"]*"', "x", line[0]).split("\r"))
        are_rows = width > 1 and all(piece.count(separator) == width - 1 for piece in pieces)
        return line[0].replace("\r", "\n") if are_rows else line[0]

    return re.sub(_LINE_WITH_RETURN, split, text)


def _well_quoted_blocks(path: Path, text: str, separator: str, layout: Layout) -> tuple[list[Block], ParseWarnings]:
    """The rows below the header, with a warning for those whose quotes can be read in two ways."""
    first_line = layout.first_row.last_line + 1 if layout.has_header else layout.first_row.line
    start = 0
    for _ in range(first_line - 1):
        start = text.find("\n", start) + 1 or len(text)
    blocks = list(split_blocks(text, start, separator, first_line, layout.width))
    if not all(block.is_well_quoted() for block in blocks):
        return _repaired_blocks(path, text[start:], separator, first_line, layout.width), {}
    multiline = _multiline_records(blocks)
    if not multiline:
        return blocks, {}
    body = text[start:]
    if not quoting.every_line_is_a_row(body, separator, layout.width):
        return blocks, {}

    # The file reads both ways, and only prose shows that its writer quotes line breaks.
    lines = [line for record in multiline for line in record.lines]
    first_span = f"{path}: lines {multiline[0].lines[0]} to {multiline[0].lines[-1]}"
    if any(quoting.is_wrapped_prose(record.text, separator) for record in multiline):
        notices.note(f"{first_span} are one row, since quotes enclose them")
        return blocks, {"quotes join this line and the next into one row, although each could be a row": lines}
    notices.note(f"{first_span} are each read as a row, although quotes enclose them")
    requoted = quoting.requote(path, body, separator, first_line, one_line_rows=True)
    blocks = list(split_blocks(requoted, 0, separator, first_line, layout.width))
    return blocks, {"this line is read as a row of its own, although quotes join it to another": lines}


def _repaired_blocks(path: Path, body: str, separator: str, first_line: int, width: int) -> list[Block]:
    """The rows of a text whose quotes break RFC 4180: they are escaped with backslashes, or else stray."""
    if '\\"' in body:
        blocks = list(split_blocks(quoting.without_backslashes(body), 0, separator, first_line, width))
        if all(block.is_well_quoted() for block in blocks):
            return blocks
    one_line_rows = quoting.every_line_is_a_row(body, separator, width)
    requoted = quoting.requote(path, body, separator, first_line, one_line_rows)
    return list(split_blocks(requoted, 0, separator, first_line, width))


class _MultilineRecord(NamedTuple):
    block: Block
    position: int  # in the block

    @property
    def text(self) -> str:
        return self.block.record(self.position)

    @property
    def lines(self) -> range:
        records = self.block.records
        return range(records.lines[self.position], records.last_lines[self.position] + 1)


def _multiline_records(blocks: list[Block]) -> list[_MultilineRecord]:
    return [
        _MultilineRecord(block, position)
        for block in blocks
        for position in np.flatnonzero(block.records.last_lines > block.records.lines).tolist()
    ]


def _is_repetitive(text: pl.Series) -> bool:
    return 4 * text.n_unique() < len(text)


def _compact(values: NDArray[np.float64]) -> NDArray[Any]:
    """In the narrowest type that keeps every bit."""
    for dtype in (np.int16, np.float32):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(dtype)
        if narrow.astype(np.float64).tobytes() == values.tobytes():
            return narrow
    return values.copy()  # so that Polars' buffer is freed


class _PlainNumbers:
    """Collects a column for as long as it holds nothing but plain numbers with one decimal mark."""

    def __init__(self) -> None:
        self.pieces: list[NDArray[Any]] = []
        self.marks: set[str] = set()
        self.is_proven = False

    def extend(self, cells: pl.Series, numbers: pl.Series, filled_count: int) -> bool:
        """Add a block's cells, which `numbers` has read with a point. False if the column is no longer plain."""
        if numbers.count() < filled_count and cells.str.contains(",", literal=True).any():
            self.marks.add(",")
            numbers = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        if "." not in self.marks and cells.str.contains(".", literal=True).any():
            self.marks.add(".")
        values = numbers.to_numpy()
        if np.count_nonzero(abs(values) < limits.LARGEST_FLOAT) < filled_count or len(self.marks) > 1:
            return False
        self.pieces.append(_compact(values))
        if self.marks and not self.is_proven:
            proves_mark = cells.str.contains("[.,]") & ~cells.str.contains(_LOOKS_GROUPED)
            self.is_proven = bool(proves_mark.any())
        return True


class _Reader:
    """Parses the blocks. Of a large file's numbers it keeps the values, and parses their text again on demand."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._blocks = BlockStore()
        self._layout = layout
        self._is_row: list[BoolArray] = []  # for each block's records
        self._texts: dict[int, pl.Series] = {}
        self._text_pieces: dict[int, list[pl.Series]] = {}  # until all blocks are read
        self._repeated: dict[int, list[Factorized]] = {}
        self._numbers = {index: _PlainNumbers() for index in range(layout.width)}

    def read(self, blocks: list[Block], separator: str) -> Table:
        """It empties the list of `blocks` as it goes, to free their memory."""
        width = self._layout.width
        is_small = len(blocks) <= KEPT_BLOCKS
        records = []
        is_filled = np.zeros(width, bool)
        while blocks:
            block = blocks.pop(0)
            frame = self._rows_of(block)
            self._blocks.append(block)
            records.append(block.records)
            if not is_filled.all():
                is_filled |= frame.select((pl.all() != "").any()).row(0)
            self._collect_numbers(frame)
            if len(records) == 1:
                self._choose_text_storage(frame, is_small)
            self._collect_text(frame)
        if not any(is_row.any() for is_row in self._is_row):
            raise DataError(f"{self._path}: this table has a header but no rows")
        self._texts = {index: pl.concat(pieces) for index, pieces in self._text_pieces.items()}
        self._text_pieces.clear()
        self._load_text([index for index in range(width) if index not in self._numbers])

        all_lines = np.concatenate([part.lines for part in records])
        is_row = np.concatenate(self._is_row)
        lines = all_lines[is_row].astype(np.int64)
        names = self._layout.names(is_filled.tolist())
        indices = {name: index for index, name in names.items()}
        return Table(
            self._path,
            by_name(self._path, [(name, self._cells(index)) for index, name in names.items()]),
            lines,
            self._path.parent,
            separator,
            is_sheet=True,
            blank_lines=self._blank_lines(all_lines, np.concatenate([part.widths for part in records]), is_row),
            load_text=lambda wanted: self._load_text([indices[name] for name in wanted]),
        )

    def _rows_of(self, block: Block) -> pl.DataFrame:
        """A block's cells, without blank rows and comments."""
        self._check_records(block)
        frame = block.parse(self._layout.width)
        is_row = frame.select(pl.any_horizontal(pl.all() != "")).to_series().to_numpy()
        first_cells = frame.to_series(0)
        if self._layout.width > 1:
            is_comment = first_cells.str.contains("^(#|sep=)").to_numpy() & (block.records.widths == 1)
        else:
            # Every line of a single column is a row, an empty "" too. Only among numbers can one be a remark.
            is_row = is_row | np.array([block.record(index) == '""' for index in range(len(frame))])
            among_numbers = 2 * sum(map(is_number, first_cells.head(20))) > len(first_cells.head(20))
            is_comment = first_cells.str.starts_with("# ").to_numpy() & among_numbers
        self._is_row.append(is_row & ~is_comment)
        return frame if self._is_row[-1].all() else frame.filter(self._is_row[-1])

    def _check_records(self, block: Block) -> None:
        """Raises for a row with more cells than the first has, or with a quote that swallows other rows."""
        records = block.records
        width = self._layout.width
        spans_lines = records.last_lines > records.lines

        def cells_of(index: int) -> list[str]:
            return next(quoting.split_rows(block.record(index), block.separator)).cells

        if spans_lines.any():
            ordinary = np.flatnonzero(~spans_lines & (records.widths == width))
            neighbour = cells_of(ordinary[0]) if len(ordinary) else self._layout.first_row.cells
            for index in np.flatnonzero(spans_lines).tolist():
                row = quoting.Row(records.lines[index], records.last_lines[index], cells_of(index))
                quoting.check_swallowed_rows(self._path, row, neighbour, block.separator)
        for index in np.flatnonzero(records.widths > width).tolist():
            has_empty_ending = block.record(index).endswith(block.separator * (records.widths[index] - width))
            if not has_empty_ending and any(cells_of(index)[width:]):
                raise DataError(
                    f"{self._path}, line {records.lines[index]}: this row has {records.widths[index]} cells, "
                    f"but line {self._layout.first_row.line} has {width}"
                )

    def _collect_numbers(self, frame: pl.DataFrame) -> None:
        if not self._numbers:
            return
        text = frame.select(str(index) for index in self._numbers)
        values = text.cast(pl.Float64, strict=False)
        filled_counts = text.select((pl.all() != "").sum()).row(0)
        for position, (index, column) in enumerate(list(self._numbers.items())):
            if not column.extend(text.to_series(position), values.to_series(position), filled_counts[position]):
                del self._numbers[index]

    def _choose_text_storage(self, first_frame: pl.DataFrame, is_small: bool) -> None:
        """A small file keeps all its text. A large one keeps none for its numbers, and repeated texts only once."""
        for index in range(self._layout.width):
            if not is_small and index in self._numbers:
                continue
            if not is_small and _is_repetitive(first_frame.to_series(index)):
                self._repeated[index] = []
            else:
                self._text_pieces[index] = []

    def _collect_text(self, frame: pl.DataFrame) -> None:
        for index, pieces in self._text_pieces.items():
            pieces.append(frame.to_series(index))
        for index, factorized in self._repeated.items():
            factorized.append(factorize(frame.to_series(index)))

    def _cells(self, index: int) -> Cells:
        if index in self._repeated:
            return RepeatedCells(self._repeated[index])
        if index not in self._numbers:
            return Cells(self._texts[index])
        column = self._numbers[index]
        decimal = next(iter(column.marks), None)
        return PlainNumberCells(column.pieces, decimal, column.is_proven, functools.partial(self._text, index))

    def _text(self, index: int) -> pl.Series:
        self._load_text([index])
        return self._texts[index]

    def _load_text(self, indices: Collection[int]) -> None:
        missing = [
            index for index in dict.fromkeys(indices) if index not in self._texts and index not in self._repeated
        ]
        if not missing:
            return
        pieces: dict[int, list[pl.Series]] = {index: [] for index in missing}
        for block, is_row in zip(self._blocks, self._is_row, strict=True):
            frame = block.parse(self._layout.width, missing).filter(is_row)
            for index in missing:
                pieces[index].append(frame[str(index)])
        self._texts |= {index: pl.concat(column) for index, column in pieces.items()}

    def _blank_lines(self, all_lines: np.ndarray, widths: np.ndarray, is_row: BoolArray) -> tuple[int, ...]:
        """The lines above the last row that could have been rows without any value."""
        is_blank = ~is_row & (widths >= self._layout.width) & (all_lines < all_lines[is_row][-1])
        return tuple(all_lines[is_blank].tolist())
