"""Opens a table: a text with separators, Parquet, a sheet of an `.xlsx`, or a program's frame."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from netapix.errors import DataError, listing, missing_extra
from netapix.formats import delimited
from netapix.formats.table import Table
from netapix.formats.text import read_text


class Layout(NamedTuple):
    """What the user or a model says about a file, in place of a guess."""

    separator: str | None = None  # a word of `delimited.SEPARATORS`
    header: bool | None = None
    expected: Collection[str] = ()  # names that its columns should have


def read(path: Path, layout: Layout | None = None) -> Table:
    layout, suffix = layout or Layout(), path.suffix.lower()
    path.stat()
    if suffix in (".parquet", ".pq"):
        try:
            return from_frame(pl.read_parquet(path, glob=False), path)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise DataError(
                f"{path}: this is no Parquet file that can be read ({str(error).splitlines()[0]})"
            ) from None
    if suffix == ".xlsx":
        table = from_text(path, _sheet_as_text(path), layout._replace(separator="tab"))
        table.usual_decimal = "."
        return table
    return from_text(path, read_text(path), layout)


def _sheet_as_text(path: Path) -> str:
    """The first sheet, so that its titles, blank rows and totals are met as those of any other export."""
    try:
        import fastexcel
    except ImportError:
        raise missing_extra("Reading .xlsx", "fastexcel", "xlsx") from None
    try:
        sheet = fastexcel.read_excel(path).load_sheet(0, header_row=None, skip_rows=0, dtypes="string")
        return sheet.to_polars().write_csv(separator="\t", include_header=False, null_value="")
    except fastexcel.FastExcelError as error:
        raise DataError(f"{path}: this is no workbook that can be read ({str(error).splitlines()[0]})") from None


def from_text(path: Path, text: str, layout: Layout) -> Table:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    head = delimited.head_of(text)
    separator = delimited.SEPARATORS[layout.separator] if layout.separator else delimited.separator_of(path, head)
    literal = '"' in text and delimited.quotes_are_letters(text, separator)
    rows = delimited.top_rows(path, head, separator, literal)
    (top, header), width = rows[0], len(rows[0][1])
    named = (
        delimited.has_header([cells for _, cells in rows], layout.expected) if layout.header is None else layout.header
    )
    chunks = list(delimited.chunks_of(path, text, separator, literal, top + named, width))
    del text

    # Each column is its own array, so that one which proves to be text can be dropped.
    most = sum(chunk.text.count("\n") + 1 for chunk in chunks)
    plain = {place: np.empty(most) for place in range(width)}
    filled = np.zeros(width, bool)
    lines = [np.empty(0, np.int64)]
    count, texts = 0, dict[int, list[pl.Series]]()
    for chunk in chunks:
        cells, own_lines = delimited.split(path, chunk, width, top)
        values = cells.cast(pl.Float64, strict=False).to_numpy().reshape(-1, width)
        empty = (cells == "").to_numpy().reshape(-1, width)
        sound, filled = (empty | (abs(values) < 3e38)).all(axis=0), filled | ~empty.all(axis=0)
        plain = {place: column for place, column in plain.items() if sound[place]}
        for place, column in plain.items():
            column[count : count + len(values)] = values[:, place]
        if chunk is chunks[0]:  # what is text from the start is kept, which mostly saves a second pass
            texts = {place: [] for place in range(width) if place not in plain}
        for place, pieces in texts.items():
            pieces.append(cells.gather_every(width, place))
        lines.append(own_lines)
        count += len(values)
    if count == 0:
        raise DataError(f"{path}: this table has a header but no rows")

    # A first column without a name is the row index that pandas and R write.
    names = [" ".join(name.split()) for name in header] if named else [""] * width
    places = [
        (name or f"column{place + 1}", place)
        for place, name in enumerate(names)
        if name or (filled[place] and not (named and place == 0))
    ]
    _refuse_twins((name for name, _ in places), f"{path}, line {top}")
    place_of = dict(places)

    def fetch(wanted: list[str]) -> list[pl.Series]:
        if missing := {place_of[name]: list[pl.Series]() for name in wanted if place_of[name] not in texts}:
            for chunk in chunks:
                cells, _ = delimited.split(path, chunk, width, top)
                for place, pieces in missing.items():
                    pieces.append(cells.gather_every(width, place))
        return [pl.concat(missing.get(place_of[name]) or texts.pop(place_of[name]), rechunk=True) for name in wanted]

    numbers = {name: plain[place][:count] for name, place in places if place in plain}
    return Table(path, list(place_of), np.concatenate(lines), numbers, fetch, separator)


def _refuse_twins(names: Iterable[str], place: object) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{place}: several columns are called {listing(twice)}")


def from_frame(frame: Any, source: object = "the frame") -> Table:
    """A frame of Polars or pandas, a dict of columns, or a list of dicts."""
    if isinstance(frame, Sequence):
        frame = {
            name: [row.get(name) for row in frame] for name in dict.fromkeys(name for row in frame for name in row)
        }
    pairs = list(frame.to_dict().items() if isinstance(frame, pl.DataFrame) else frame.items())
    pairs = [
        (" ".join(str(name).split()), column)
        for name, column in pairs
        if not re.fullmatch(r"__index_level_\d+__", str(name))
    ]
    _refuse_twins((name for name, _ in pairs), source)
    columns = {name: _series(column) for name, column in pairs}
    if len(lengths := {len(column) for column in columns.values()}) != 1 or 0 in lengths:
        raise DataError(f"{source}: it has no rows, or its columns differ in length")
    numbers = {
        name: column.cast(pl.Float64).to_numpy() for name, column in columns.items() if column.dtype.is_numeric()
    }
    plain = {name: values for name, values in numbers.items() if not (abs(values) > 3e38).any()}

    def fetch(wanted: list[str]) -> list[pl.Series]:
        return [_as_text(columns[name]) for name in wanted]

    table = Table(source, list(columns), np.arange(lengths.pop()), plain, fetch)
    table.usual_decimal = "."
    return table


def _series(column: Any) -> pl.Series:
    """Polars' own way from pandas needs PyArrow, so values go through NumPy or as text."""
    if isinstance(column, pl.Series):
        return column
    if isinstance(column, str | Mapping) or not hasattr(column, "__len__"):
        column = [column]  # a dict of one row
    if isinstance(dtype := getattr(column, "dtype", None), np.dtype) and dtype.kind in "biuf":
        return pl.Series(np.asarray(column))
    if isinstance(column, list) and {type(value) for value in column} - {type(None)} in ({int}, {float}):
        with contextlib.suppress(OverflowError, TypeError):
            return pl.Series(column, dtype=pl.Int64 if int in map(type, column) else pl.Float64)
    gaps = column.isna() if hasattr(column, "isna") else [value is None or value != value for value in column]
    return pl.Series([None if gap else str(value) for value, gap in zip(column, gaps, strict=True)], dtype=pl.String)


def _as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration):
        return pl.Series([("" if value is None else str(value)) for value in column])
    return (
        (column.fill_nan(None) if column.dtype.is_float() else column)
        .cast(pl.String)
        .fill_null("")
        .str.strip_chars()
        .str.normalize("NFC")
    )
