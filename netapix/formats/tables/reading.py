"""Reads a table file of any format: delimited text, Parquet, `.xlsx` or JSON Lines."""

import dataclasses
import gzip
import json
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from netapix.errors import DataError
from netapix.formats.tables import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES, LayoutHints, table_suffix
from netapix.formats.tables.delimited import from_text
from netapix.formats.tables.forking import require_polars_threads
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.table import DataTable
from netapix.formats.text import decode, split_lines


def read_table(path: Path, hints: LayoutHints | None = None) -> DataTable:
    """The table in a file, whose suffix tells its format."""
    hints = hints or LayoutHints()
    if path.stat().st_size == 0 and path.is_file():
        raise DataError(f"{path}: this file is empty")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _from_parquet(path)
    if path.suffix.lower() == ".xlsx":
        from netapix.formats.tables.workbook import from_workbook

        return from_workbook(path, hints)
    if table_suffix(path) in JSON_LINES_SUFFIXES:
        return _from_json_lines(path, _read_text(path))
    return from_text(path, _read_text(path), hints)


def _read_text(path: Path) -> str:
    """The decoded text of a file that may be gzipped."""
    if path.suffix.lower() != ".gz":
        return decode(path.read_bytes(), path)
    try:
        return decode(gzip.decompress(path.read_bytes()), path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: this is no gzip file that can be read ({error})") from None


def _from_parquet(path: Path) -> DataTable:
    require_polars_threads()
    try:
        frame = pl.read_parquet(path, glob=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(f"{path}: this is no Parquet file that can be read ({str(error).splitlines()[0]})") from None
    return dataclasses.replace(from_frame(frame, path), folder=path.parent)


def _from_json_lines(path: Path, text: str) -> DataTable:
    """The table in a JSON Lines text.

    Polars' own reader gives a column one type, which would turn a number into text because of another row.
    """
    rows_by_line = {}
    for line, content in enumerate(split_lines(text), 1):
        if not content.strip():
            continue
        try:
            rows_by_line[line] = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}, line {line}: this is not JSON ({getattr(error, 'msg', error)})") from None
        if not isinstance(rows_by_line[line], dict):
            raise DataError(f'{path}, line {line}: each line must be an object, like {{"column": value}}')
    if not rows_by_line:
        raise DataError(f"{path}: this table is empty")
    table = from_frame(list(rows_by_line.values()), path)
    return dataclasses.replace(table, lines=np.array(list(rows_by_line)), folder=path.parent)
