"""Converts one column of typed values (a Polars or pandas Series, an array or a list) into `Cells`."""

import datetime
import decimal
import enum
import numbers
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl

from netapix.formats.tables.cells import Cells
from netapix.formats.tables.typed_cells import (
    CategoryCells,
    DateCells,
    MixedCells,
    NumberCells,
    ObjectCells,
    UnreadableCells,
)

_MAX_YEARS = 100_000  # from 1970
_TICKS_PER_DAY = {"D": 1, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}
_SCALAR_TYPES = (str, numbers.Number, np.generic, datetime.date, datetime.time, datetime.timedelta, os.PathLike)


def to_cells(values: Any, title: str) -> Cells:
    """The cells of a column from any library, which `title` names in messages.

    A pandas column goes through NumPy or Python objects, since Polars' own conversion needs PyArrow.
    """
    if isinstance(values, pl.Series):
        return _from_series(values, title)
    if isinstance(values, np.ma.MaskedArray):
        values = list(values)  # with `masked` for each missing value
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM" and np.ndim(values) == 1:
        return _from_series(pl.Series(_with_polars_dtype(np.asarray(values))), title)

    # A 0-dimensional array counts as its scalar.
    scalars = (value[()] if isinstance(value, np.ndarray) and not value.ndim else value for value in values)
    cells = _from_objects([None if is_missing(value) else value for value in scalars], title)
    if getattr(dtype, "name", None) == "category" and not isinstance(cells, ObjectCells):
        cells.declared_kind = "category"
    return cells


def _with_polars_dtype(array: np.ndarray) -> np.ndarray:
    """The array in a dtype that Polars takes: times in microseconds, and float16 as float32."""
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
        if _has_date_beyond_calendar(series):  # databases store "infinity" as such a date
            return UnreadableCells(f"{title} holds a date that is over {_MAX_YEARS:,} years away; make it a gap")
        return DateCells(series)
    if dtype == pl.Object:
        return to_cells(series.to_list(), title)
    if dtype.is_nested() or dtype == pl.Binary:
        return ObjectCells(series, _unsupported_type_message(title, str(dtype)))  # type: ignore[arg-type]
    text = _normalize_text(series.cast(pl.String))
    return CategoryCells(text) if dtype in (pl.Categorical, pl.Enum) else Cells(text)


def _has_date_beyond_calendar(series: pl.Series) -> bool:
    """True if a column of dates or times has one that Polars could not write out, and would panic at."""
    ticks_per_day = _TICKS_PER_DAY[getattr(series.dtype, "time_unit", "D")]
    years = series.to_physical().cast(pl.Float64) / (365.25 * ticks_per_day)
    return bool((years.abs() > _MAX_YEARS).any())


def _from_objects(values: list[Any], title: str) -> Cells:
    """The cells of a list of Python values, in which None is a missing value.

    All floats or all ints give `NumberCells`, objects with no text form `ObjectCells`, and any other list with numbers
    `MixedCells`. The rest is text.
    """
    types = set(map(type, values)) - {type(None)}
    if types <= {float}:
        return NumberCells(pl.Series(values, dtype=pl.Float64))
    if types == {int} and all(abs(value or 0) < 2**63 for value in values):
        return NumberCells(pl.Series(values, dtype=pl.Int64))
    for value_type in types:
        if not _prints_as_value(value_type):
            return ObjectCells(values, _unsupported_type_message(title, value_type.__name__))

    if any(issubclass(value_type, datetime.timedelta | np.timedelta64) for value_type in types):
        values = [_duration_in_seconds(value) for value in values]
    try:
        text = _normalize_text(pl.Series([None if value is None else str(value) for value in values], dtype=pl.String))
    except UnicodeError:
        return ObjectCells(values, f"{title} holds half of a surrogate pair, which is no text")
    if types == {str}:
        return Cells(text)

    typed_numbers = np.array([_to_float(value) for value in values])
    if np.isnan(typed_numbers).all():
        return Cells(text)  # dates and booleans print unambiguously, so their text is enough
    cells = MixedCells(text, typed_numbers)
    are_all_numbers = np.count_nonzero(~np.isnan(typed_numbers)) == (text != "").sum()
    if are_all_numbers:
        cells.declared_kind = "number"
    return cells


def _prints_as_value(value_type: type) -> bool:
    """True for a type whose printed form is its value, as for an interval, a period, an enum or a UUID."""
    if issubclass(value_type, bytes):
        return False
    has_own_str = value_type.__str__ is not object.__str__ and not issubclass(value_type, Collection)
    return has_own_str or issubclass(value_type, (*_SCALAR_TYPES, enum.Enum))


def _duration_in_seconds(value: Any) -> Any:
    """A timedelta in seconds, or as text if it counts months or years. Other values pass through."""
    if isinstance(value, np.timedelta64):
        has_fixed_length = np.datetime_data(value.dtype)[0] not in ("Y", "M")
        return value / np.timedelta64(1, "s") if has_fixed_length else str(value)
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _to_float(value: Any) -> float:
    """A number as a float, and NaN for anything else."""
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
    return isinstance(value, _SCALAR_TYPES) and value != value


def _normalize_text(text: pl.Series) -> pl.Series:
    return text.fill_null("").str.strip_chars().str.normalize("NFC")


def _unsupported_type_message(title: str, type_name: str) -> str:
    return f"{title} holds values of type {type_name}, which are no numbers, dates or texts; convert or ignore it"
