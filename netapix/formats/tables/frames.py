"""Tables from typed values: a frame of Polars or pandas, a dict of columns, or a list of dicts."""

import datetime
import decimal
import enum
import functools
import numbers
import os
import re
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from netapix import machine
from netapix.errors import DataError, UnavailableError
from netapix.formats.tables.cells import (
    BoolArray,
    CategoryCells,
    Cells,
    DateCells,
    MixedCells,
    NumberCells,
    ObjectCells,
)
from netapix.formats.tables.table import Table, by_name, name_key

FORK_TIMEOUT = 2.0  # seconds
_SCALARS = (str, numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta, os.PathLike)


def from_frame(frame: Any, source: object = "the frame") -> Table:
    if isinstance(frame, Table):
        return frame
    require_threads()
    columns = []
    lengths = set()
    labelled_values = _columns_of(frame, source)
    scalar_labels = [label for label, values in labelled_values if not _is_column(values)]
    title = str(source)
    if scalar_labels:
        labelled_values = [(label, _as_one_cell(values)) for label, values in labelled_values]
        title += f", which is one row since '{scalar_labels[0]}' is a single value"
    for label, values in labelled_values:
        name = " ".join(str(label).split())
        if re.fullmatch(r"__index_level_\d+__", name):  # pandas writes its index to Parquet under this name
            continue
        columns.append((name, to_cells(values, f"{title}: column '{name}'")))
        lengths.add(len(values))
    if len(lengths) != 1 or 0 in lengths:
        raise DataError(f"{source}: it has no rows, or its columns differ in length")
    count = lengths.pop()
    cells = by_name(source, columns)
    absent = _absent_keys(frame, cells) if isinstance(frame, Sequence) else {}
    return Table(source, cells, np.arange(count), absent=absent)


def _columns_of(frame: Any, source: object) -> list[tuple[Any, Any]]:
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
    """Keys that differ only in case or spacing are one column, as they are when each row comes alone."""
    spellings: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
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
    """For each column that some rows have no key for, a mask of them."""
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


def to_cells(values: Any, title: str) -> Cells:
    """One column of any library. Polars' own way from pandas needs PyArrow, so that goes through NumPy or Python."""
    if isinstance(values, pl.Series):
        return _from_series(values, title)
    if isinstance(values, np.ma.MaskedArray):
        values = list(values)  # with `masked` for each gap
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM" and np.ndim(values) == 1:
        return _from_series(pl.Series(_with_polars_dtype(np.asarray(values))), title)
    scalars = (value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in values)
    cells = _from_objects([None if is_missing(value) else value for value in scalars], title)
    if getattr(dtype, "name", None) == "category" and not isinstance(cells, ObjectCells):
        cells.declared_kind = "category"
    return cells


def _with_polars_dtype(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "mM":
        return array.astype(f"{array.dtype.kind}8[us]")
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _from_series(series: pl.Series, title: str) -> Cells:
    dtype = series.dtype
    if dtype.is_numeric():
        return NumberCells(series)
    if dtype == pl.Duration:
        return NumberCells(series.dt.total_microseconds() / 1e6)
    if dtype in (pl.Date, pl.Datetime):
        return DateCells(series)
    if dtype == pl.Object:
        return to_cells(series.to_list(), title)
    if dtype.is_nested() or dtype == pl.Binary:
        return ObjectCells(series, _refusal(title, str(dtype)))  # type: ignore[arg-type]
    text = _tidy(series.cast(pl.String))
    return CategoryCells(text) if dtype in (pl.Categorical, pl.Enum) else Cells(text)


def _from_objects(values: list[Any], title: str) -> Cells:
    types = set(map(type, values)) - {type(None)}
    if types <= {float}:
        return NumberCells(pl.Series(values, dtype=pl.Float64))
    if types == {int} and all(abs(value or 0) < 2**63 for value in values):
        return NumberCells(pl.Series(values, dtype=pl.Int64))
    for kind in types:
        if not _has_text(kind):
            return ObjectCells(values, _refusal(title, kind.__name__))
    if any(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in types):
        values = [_duration_in_seconds(value) for value in values]
    try:
        text = _tidy(pl.Series([None if value is None else str(value) for value in values], dtype=pl.String))
    except UnicodeError:
        return ObjectCells(values, f"{title} holds half of a surrogate pair, which is no text")
    typed_numbers = np.array([_to_float(value) for value in values]) if types != {str} else np.array([np.nan])
    if np.isnan(typed_numbers).all():
        return Cells(text)  # a date or a boolean is spelled in a way that has one reading
    cells = MixedCells(text, typed_numbers)
    if np.count_nonzero(~np.isnan(typed_numbers)) == (text != "").sum():
        cells.declared_kind = "number"
    return cells


def _has_text(kind: type) -> bool:
    """True for a type whose printed form is its value, as for an interval, a period, an enum or a UUID."""
    if issubclass(kind, bytes):
        return False
    prints_its_value = kind.__str__ is not object.__str__ and not issubclass(kind, Collection)
    return prints_its_value or issubclass(kind, (*_SCALARS, enum.Enum))


def _duration_in_seconds(value: Any) -> Any:
    if isinstance(value, np.timedelta64):
        has_fixed_length = np.datetime_data(value.dtype)[0] not in ("Y", "M")
        return value / np.timedelta64(1, "s") if has_fixed_length else str(value)
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _to_float(value: Any) -> float:
    """NaN for anything but a number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real | decimal.Decimal):
        return np.nan
    try:
        return float(value)
    except OverflowError:
        return np.inf


def is_missing(value: Any) -> bool:
    """True for None, NaN, NaT, pandas' NA and NumPy's `masked`."""
    if value is None or type(value).__name__ in ("NAType", "MaskedConstant"):
        return True
    return isinstance(value, _SCALARS) and value != value


def _tidy(text: pl.Series) -> pl.Series:
    return text.fill_null("").str.strip_chars().str.normalize("NFC")


def _refusal(title: str, type_name: str) -> str:
    return f"{title} holds values of type {type_name}, which are no numbers, dates or texts; convert or ignore it"


def require_threads() -> None:
    """Raises if this process is a fork of one that had started Polars' threads, which Polars would wait for."""
    if machine.is_forked() and not _polars_responds(os.getpid()):
        raise UnavailableError(
            "tables cannot be read in a process that was forked after its parent had read one; "
            "start workers with multiprocessing.get_context('spawn')"
        )


@functools.cache
def _polars_responds(process: int) -> bool:
    query = pl.LazyFrame({"cell": ["a", "b"]}).select(pl.first().unique().len(), size=pl.first().str.len_bytes().sum())
    probe = threading.Thread(target=query.collect, daemon=True)
    probe.start()
    probe.join(FORK_TIMEOUT)
    return not probe.is_alive()
