"""Builds a `DataTable` from a Polars or pandas frame, a dict of columns, or a list of dicts."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from netapix.errors import DataError
from netapix.formats.tables.cells import BoolArray
from netapix.formats.tables.conversion import to_cells
from netapix.formats.tables.forking import require_polars_threads
from netapix.formats.tables.table import DataTable, columns_to_dict, name_key


def from_frame(frame: Any, source: str | Path = "the frame") -> DataTable:
    """The data as a `DataTable`, which `source` names in messages. A dict with a scalar value is a single row."""
    if isinstance(frame, DataTable):
        return frame
    require_polars_threads()
    labelled_columns = _columns_of(frame, source)
    scalar_labels = [label for label, values in labelled_columns if not _is_column(values)]
    error_prefix = str(source)
    if scalar_labels:
        labelled_columns = [(label, _as_one_cell(values)) for label, values in labelled_columns]
        error_prefix += f", which is one row since '{scalar_labels[0]}' is a single value"

    columns = []
    lengths = set()
    for label, values in labelled_columns:
        name = " ".join(str(label).split())
        if re.fullmatch(r"__index_level_\d+__", name):  # pandas writes its index to Parquet under this name
            continue
        columns.append((name, to_cells(values, f"{error_prefix}: column '{name}'")))
        lengths.add(len(values))
    if len(lengths) != 1 or 0 in lengths:
        raise DataError(f"{source}: it has no rows, or its columns differ in length")

    row_count = lengths.pop()
    cells = columns_to_dict(source, columns)
    absent = _absent_keys(frame, cells) if isinstance(frame, Sequence) else {}
    return DataTable(source, cells, np.arange(row_count), absent=absent)


def to_frame(columns: Mapping[str, Any], like: Any) -> Any:
    """A frame of pandas if `like` is one, and else of Polars."""
    return type(like)(columns) if hasattr(like, "iloc") else pl.DataFrame(columns)


def _columns_of(frame: Any, source: str | Path) -> list[tuple[Any, Any]]:
    """The (label, values) pair of each column."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, pl.DataFrame):
        return list(frame.to_dict().items())
    if isinstance(frame, Sequence):
        if not all(isinstance(row, Mapping) for row in frame):
            raise DataError(f"{source}: some of its rows are dicts, and some are not")
        return _columns_of_rows(frame)
    if not hasattr(frame, "items"):
        raise DataError(f"{source}: a {type(frame).__name__} cannot be read; convert it to a frame of Polars or pandas")
    columns = list(frame.items())
    indexes = [values.index for _, values in columns if hasattr(values, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError(f"{source}: its Series have different indexes, so their rows may not belong together")
    return columns


def _is_column(values: Any) -> bool:
    is_sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return is_sized and not isinstance(values, str | bytes | Mapping)


def _as_one_cell(values: Any) -> Any:
    return values if _is_column(values) and len(values) == 1 else [values]


def _columns_of_rows(rows: Sequence[Mapping[Any, Any]]) -> list[tuple[Any, Any]]:
    """The columns of a list of dicts.

    Keys that differ only in case or spacing are merged into one column, unless some row has several of them.
    """
    spellings: dict[str, list[Any]] = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        spellings.setdefault(name_key(str(name)), []).append(name)
    columns = []
    for names in spellings.values():
        are_distinct = len(names) == 1 or any(len(row.keys() & names) > 1 for row in rows)
        if are_distinct:
            columns += [(name, [row.get(name) for row in rows]) for name in names]
        else:
            columns.append((names[0], [_first_value(row, names) for row in rows]))
    return columns


def _first_value(row: Mapping[Any, Any], names: list[Any]) -> Any:
    return next((row[name] for name in names if name in row), None)


def _absent_keys(rows: Sequence[Mapping[Any, Any]], names: Collection[str]) -> dict[str, BoolArray]:
    """For each column whose key some of the dicts lack, a mask of those rows."""
    rows_by_keys: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(rows):
        rows_by_keys.setdefault(tuple(row), []).append(index)
    column_keys = {name: name_key(name) for name in names}
    absent: dict[str, BoolArray] = defaultdict(lambda: np.zeros(len(rows), bool))
    for keys, indices in rows_by_keys.items():
        present = {name_key(str(key)) for key in keys}
        for name, key in column_keys.items():
            if key not in present:
                absent[name][indices] = True
    return dict(absent)
