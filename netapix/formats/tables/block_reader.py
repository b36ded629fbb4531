"""Parses the blocks of a delimited text into a `DataTable`, storing each column in the least memory that it allows.

A *block* is about a megabyte of whole records. A *plain* number has no units and no thousands separators, and its
*mark* is its decimal point or comma. A *record* is a line, or several if a quoted cell spans them, and its *width* is
its number of cells. A block is parsed into a frame of strings, whose columns are named "0", "1" and so on.
"""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from netapix import limits
from netapix.errors import DataError
from netapix.formats.tables import quoting
from netapix.formats.tables.blocks import MAX_BLOCKS_IN_MEMORY, BlockStore, CsvBlock
from netapix.formats.tables.cells import BoolArray, Cells, Factorized, factorize
from netapix.formats.tables.csv_cells import PlainNumberCells, RepeatedCells
from netapix.formats.tables.layout import Layout
from netapix.formats.tables.parsing import is_number
from netapix.formats.tables.table import DataTable, columns_to_dict

# Such as 1,234 or 1.234, whose mark may be a decimal one or a thousands separator.
_MAYBE_THOUSANDS = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}(?:[eE][-+]?[0-9]+)?$"

_MIN_MEAN_REPEATS = 4  # a column with more rows than this per unique text is dictionary-encoded
_NUMERIC_SAMPLE_SIZE = 20  # the cells of a block that decide whether a lone column holds numbers


def _is_repetitive(text: pl.Series) -> bool:
    return _MIN_MEAN_REPEATS * text.n_unique() < len(text)


def _downcast(values: NDArray[np.float64]) -> NDArray[Any]:
    """The values in the narrowest dtype that keeps every bit."""
    for dtype in (np.int16, np.float32):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(dtype)
        if narrow.astype(np.float64).tobytes() == values.tobytes():
            return narrow
    return values.copy()  # so that Polars' buffer is freed


class _NumberCollector:
    """Collects a column for as long as it holds nothing but plain numbers with one decimal mark."""

    def __init__(self) -> None:
        self.pieces: list[NDArray[Any]] = []
        self.marks: set[str] = set()
        self.is_proven = False  # some cell shows that the mark is no thousands separator

    def extend(self, cells: pl.Series, numbers: pl.Series, filled_count: int) -> bool:
        """Add a block's `cells`, given their cast to floats. Returns False unless all non-empty ones are plain."""
        has_failed_casts = numbers.count() < filled_count
        if has_failed_casts and cells.str.contains(",", literal=True).any():
            self.marks.add(",")
            numbers = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        if "." not in self.marks and cells.str.contains(".", literal=True).any():
            self.marks.add(".")
        values = numbers.to_numpy()
        finite_count = np.count_nonzero(abs(values) < limits.LARGEST_FLOAT)
        if finite_count < filled_count or len(self.marks) > 1:
            return False
        self.pieces.append(_downcast(values))
        if self.marks and not self.is_proven:
            proves_mark = cells.str.contains("[.,]") & ~cells.str.contains(_MAYBE_THOUSANDS)
            self.is_proven = bool(proves_mark.any())
        return True


class BlockReader:
    """Parses blocks into columns. For a large file's numeric columns, the text is dropped and reparsed on demand."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self._path = path
        self._blocks = BlockStore()
        self._layout = layout
        self._row_masks: list[BoolArray] = []  # for each block: which records are data, not blanks or comments

        # Each of these is keyed by a column's index.
        self._texts: dict[int, pl.Series] = {}
        self._text_pieces: dict[int, list[pl.Series]] = {}  # until all blocks are read
        self._repeated: dict[int, list[Factorized]] = {}
        self._numbers = {index: _NumberCollector() for index in range(layout.width)}

    def read(self, blocks: list[CsvBlock], separator: str) -> DataTable:
        """The table in these blocks. The list is emptied on the way, to free their memory."""
        width = self._layout.width
        is_small = len(blocks) <= MAX_BLOCKS_IN_MEMORY
        records = []
        is_filled = np.zeros(width, bool)  # for each column, whether any cell has text
        while blocks:
            block = blocks.pop(0)
            frame = self._parse_block(block)
            self._blocks.append(block)
            records.append(block.records)
            if not is_filled.all():
                is_filled |= frame.select((pl.all() != "").any()).row(0)
            self._collect_numbers(frame)
            is_first_block = len(records) == 1
            if is_first_block:
                self._choose_text_storage(frame, is_small)
            self._collect_text(frame)

        if not any(is_row.any() for is_row in self._row_masks):
            raise DataError(f"{self._path}: this table has a header but no rows")
        self._texts = {index: pl.concat(pieces) for index, pieces in self._text_pieces.items()}
        self._text_pieces.clear()
        # In a large file, a column that began with numbers and then turned out to hold text has kept neither.
        self._load_text([index for index in range(width) if index not in self._numbers])

        all_lines = np.concatenate([part.lines for part in records])
        all_widths = np.concatenate([part.widths for part in records])
        is_row = np.concatenate(self._row_masks)
        lines = all_lines[is_row].astype(np.int64)
        names = self._layout.names(is_filled.tolist())
        indices = {name: index for index, name in names.items()}
        columns = [(name, self._build_column(index)) for index, name in names.items()]
        return DataTable(
            source=self._path,
            cells=columns_to_dict(self._path, columns),
            lines=lines,
            folder=self._path.parent,
            separator=separator,
            is_csv_or_workbook=True,
            blank_lines=self._blank_lines(all_lines, all_widths, is_row),
            load_text=lambda names_to_load: self._load_text([indices[name] for name in names_to_load]),
        )

    def _parse_block(self, block: CsvBlock) -> pl.DataFrame:
        """A block's cells, without blank rows and comments. The mask of the kept records joins `_row_masks`."""
        self._check_records(block)
        frame = block.parse(self._layout.width)
        is_row = frame.select(pl.any_horizontal(pl.all() != "")).to_series().to_numpy()
        if self._layout.width == 1:  # there, a quoted empty cell is a row with a missing value, and no blank line
            is_row = is_row | np.array([block.record(index) == '""' for index in range(len(frame))])
        is_row = is_row & ~self._is_comment(block, frame.to_series(0))
        self._row_masks.append(is_row)
        return frame if is_row.all() else frame.filter(is_row)

    def _is_comment(self, block: CsvBlock, first_cells: pl.Series) -> BoolArray:
        """A mask of the records that are comments, or Excel's `sep=` line."""
        if self._layout.width > 1:
            return first_cells.str.contains("^(#|sep=)").to_numpy() & (block.records.widths == 1)
        # In a lone column of text, a cell may well start with "#". So comments count only among numbers.
        sample = first_cells.head(_NUMERIC_SAMPLE_SIZE)
        is_numeric = 2 * sum(map(is_number, sample)) > len(sample)
        return first_cells.str.starts_with("# ").to_numpy() & is_numeric

    def _check_records(self, block: CsvBlock) -> None:
        """Raise for a row with text beyond the first row's width, or with a stray quote that swallows other rows."""
        records = block.records
        width = self._layout.width
        spans_lines = records.last_lines > records.lines

        def cells_of(index: int) -> list[str]:
            return next(quoting.split_rows(block.record(index), block.separator)).cells

        if spans_lines.any():
            ordinary_rows = np.flatnonzero(~spans_lines & (records.widths == width))
            reference_cells = cells_of(ordinary_rows[0]) if len(ordinary_rows) else self._layout.first_row.cells
            for index in np.flatnonzero(spans_lines).tolist():
                row = quoting.TextRow(records.lines[index], records.last_lines[index], cells_of(index))
                quoting.check_swallowed_rows(self._path, row, reference_cells, block.separator)

        for index in np.flatnonzero(records.widths > width).tolist():
            has_empty_ending = block.record(index).endswith(block.separator * (records.widths[index] - width))
            if not has_empty_ending and any(cells_of(index)[width:]):
                raise DataError(
                    f"{self._path}, line {records.lines[index]}: this row has {records.widths[index]} cells, "
                    f"but line {self._layout.first_row.line} has {width}"
                )

    def _collect_numbers(self, frame: pl.DataFrame) -> None:
        """Add a block to each all-numeric column, and stop collecting any column in which it has other text."""
        if not self._numbers:
            return
        texts = frame.select(str(index) for index in self._numbers)
        values = texts.cast(pl.Float64, strict=False)
        filled_counts = texts.select((pl.all() != "").sum()).row(0)
        for position, (index, collector) in enumerate(list(self._numbers.items())):
            is_plain = collector.extend(texts.to_series(position), values.to_series(position), filled_counts[position])
            if not is_plain:
                del self._numbers[index]

    def _choose_text_storage(self, first_frame: pl.DataFrame, is_small: bool) -> None:
        """Decide how each column's text is stored.

        A small file keeps all its text. A large one keeps none for its numbers, and repeated texts only once.
        """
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

    def _build_column(self, index: int) -> Cells:
        if index in self._repeated:
            return RepeatedCells(self._repeated[index])
        if index not in self._numbers:
            return Cells(self._texts[index])
        column = self._numbers[index]
        decimal = next(iter(column.marks), None)
        load_text = functools.partial(self._column_text, index)
        return PlainNumberCells(column.pieces, decimal, column.is_proven, load_text)

    def _column_text(self, index: int) -> pl.Series:
        self._load_text([index])
        return self._texts[index]

    def _load_text(self, indices: Collection[int]) -> None:
        """Parse the text of these columns, unless it is loaded already, in one pass over the blocks."""
        unloaded = [
            index for index in dict.fromkeys(indices) if index not in self._texts and index not in self._repeated
        ]
        if not unloaded:
            return
        pieces: dict[int, list[pl.Series]] = {index: [] for index in unloaded}
        for block, is_row in zip(self._blocks, self._row_masks, strict=True):
            frame = block.parse(self._layout.width, unloaded).filter(is_row)
            for index in unloaded:
                pieces[index].append(frame[str(index)])
        self._texts |= {index: pl.concat(column) for index, column in pieces.items()}

    def _blank_lines(self, all_lines: np.ndarray, widths: np.ndarray, is_row: BoolArray) -> tuple[int, ...]:
        """The lines above the last row that could have been rows without any value."""
        is_blank = ~is_row & (widths >= self._layout.width) & (all_lines < all_lines[is_row][-1])
        return tuple(all_lines[is_blank].tolist())
