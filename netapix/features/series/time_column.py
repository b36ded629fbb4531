"""The time column of a series: numbers, dates, or `Time` for periods, patterns, several columns and offsets from UTC.

A *pattern* is as for `strftime`, with `%q` for the quarter and `%s` for the seconds since 1970.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.errors import ConfigError, DataError, format_list
from netapix.features.diagnostics import Diagnostics
from netapix.features.series.calendar import YEAR
from netapix.features.table.column import Column, ColumnOptions
from netapix.features.table.date import HOUR, Date
from netapix.features.table.number import Number

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

# The first that fits is taken, so quarters come before months, and months before weeks.
GUESSED_PATTERNS = (
    "%Y%m%d", "%Y%m", "%G%V", "%Y%q", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d %H", "%Y%m%d %H:%M",
    "%Y%m%d %H:%M:%S", "%YQ%q", "%Y-Q%q", "%Y Q%q", "%Y/Q%q", "Q%q %Y", "Q%q-%Y", "Q%q/%Y", "%Y %q", "%Y %m", "%G %V",
    "%Y %m %d", "%Y %m %d %H", "%Y %m %d %H %M", "%Y-%m-%d %H", "%Y/%m", "%YM%m", "%m/%Y", "%m-%Y", "%m.%Y", "%m %Y",
    "%b %Y", "%B %Y", "%b-%Y", "%B-%Y", "%b-%y", "%Y %b", "%Y %B", "%Y-%b", "%G-W%V", "%GW%V", "%Y.%m",
)  # fmt: skip
_BARE_PERIODS = ("%Y%m", "%G%V", "%Y%q", "%Y %q", "%Y %m", "%G %V", "%Y.%m")
# Where several columns make the time, their names say what each holds.
_DIRECTIVES = {
    "year": "%Y", "yr": "%Y", "quarter": "%q", "qtr": "%q", "month": "%m", "mnth": "%m", "week": "%V", "day": "%d",
    "hour": "%H", "hr": "%H", "minute": "%M",
}  # fmt: skip
_GUESSED_SECONDS = (-170 * YEAR, 130 * YEAR)  # 1800 to 2100; digits beyond that are a count
_TWO_DIGIT_PIVOT = -YEAR  # `%y` reads 68 as 2068, and 69 as 1969
SAMPLE_SIZE = 200  # distinct cells that a pattern is tried on
MIN_PARSED_SHARE = 0.9  # if this share of them fits, the rest are typos
_EPOCH = datetime(1970, 1, 1)
_OFFSET = r":[0-9.]+ ?(Z|UTC|[-+][0-9]{2}:?[0-9]{0,2})$"


@dataclass(frozen=True, kw_only=True)
class Time(Date):
    """Dates that need more than `Date`. A cell that does not fit the `pattern` may still be an ordinary date."""

    kind: ClassVar[str] = "time"

    parts: tuple[str, ...] = ()  # the columns whose cells, with spaces between them, are the time
    pattern: str | None = None
    offsets: tuple[float, ...] = ()  # from UTC, in seconds: those that training saw

    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read the local times as [row, 1], in seconds since 1970."""
        joined = _join_columns(table, self.parts)
        seconds = _parse_column(joined, self.name, self.pattern) if self.pattern else np.full(len(table), np.nan)
        unread = np.flatnonzero(np.isnan(seconds))
        if len(unread):
            as_dates = Diagnostics(len(unread), str)
            seconds[unread] = super().transform(joined.filter(np.isnan(seconds)), as_dates)[:, 0]
            self._reject(table, unread[as_dates.failed], diagnostics)
        return seconds[:, None]

    def _reject(self, table: DataTable, rows: Array, diagnostics: Diagnostics) -> None:
        if not len(rows):
            return
        other_cells = "".join(f"with {name} {table.quote(name, rows[0])} " for name in self.parts[1:])
        form = f" of the form time_format={self.pattern}" if self.pattern else ""
        diagnostics.reject(self.parts[0], rows, f"{other_cells}is not a date{form}")

    def read_offsets(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Each row's offset from UTC in seconds, or NaN if it names none."""
        offsets = _read_offsets(_join_columns(table, self.parts), self.name)
        is_new = ~np.isnan(offsets) & ~np.isin(offsets, self.offsets)
        problem = "another offset from UTC than training had, so the hour of the day may mean something else"
        diagnostics.warn_unlike_training(self.parts[-1], is_new, problem)
        return offsets


def fit_time(table: DataTable, names: Sequence[str], options: ColumnOptions, pattern: str | None = None) -> Column:
    """Fit the time that these columns hold. A `pattern` takes the place of the guess."""
    name = ",".join(names)
    joined = _join_columns(table, names)
    if pattern == "number":
        pattern = None
    elif pattern:
        _check_pattern(pattern)
    else:
        pattern = _guess_pattern(joined, names)
    if not pattern and len(names) == 1 and table[name].is_numeric:
        # No warning of times beyond the training range: a forecast is for those.
        return Number.fit(table, name, options).replace(bounds=None)

    date = Date(name=name, missing_share=0.0, timed="%H" in pattern) if pattern else Date.fit(joined, name, options)
    if not pattern and date.bounds is None:
        raise DataError(
            f"{table.source}: '{name}' holds no times that are known, such as {joined.quote(name, 0)}; "
            "give their form, as in time_format=%d.%m.%Y"
        )
    offsets = np.unique(_read_offsets(joined, name))
    offsets = offsets[~np.isnan(offsets)]
    if not pattern and len(names) == 1 and not offsets.any():
        return date.replace(bounds=None)
    return Time(
        name=name,
        missing_share=date.missing_share,
        day_first=date.day_first,
        timed=date.timed,
        parts=tuple(names),
        pattern=pattern,
        offsets=tuple(offsets.tolist()) if offsets.any() else (),
    )


def format_offset(seconds: float) -> str:
    """An offset from UTC, such as `+01:00`."""
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def _join_columns(table: DataTable, names: Sequence[str]) -> DataTable:
    """A table with one more column, which has these columns' cells with spaces between them."""
    if len(names) == 1:
        return table
    table.prefetch(names)
    # A typed date has its midnight, and a column of floats has `2024.0`.
    first, *others = (table[name].text.str.replace(r"\.0+$| 00:00:00(\.0+)?$", "") for name in names)
    for texts in others:
        first = first + " " + texts
    return table.with_text(",".join(names), first.str.strip_chars())


def _read_offsets(table: DataTable, name: str) -> Array:
    zones = table[name].text.str.extract(_OFFSET).fill_null("")
    offsets = np.full(len(zones), np.nan)
    for zone in filter(None, zones.unique()):
        offsets[(zones == zone).to_numpy()] = _parse_offset(zone)
    return offsets


def _parse_offset(zone: str) -> float:
    digits = re.sub("[^0-9]", "", zone).ljust(4, "0")
    seconds = HOUR * int(digits[:2]) + 60 * int(digits[2:])
    return float(-seconds if zone.startswith("-") else seconds)


def _check_pattern(pattern: str) -> None:
    if not re.search("%[YyGsxc]", pattern):
        raise ConfigError(f"time_format={pattern}: it needs a year, as in %d.%m.%Y, to put the rows in order")
    unknown = set(re.findall("%(.?)", pattern)) - set("aAbBcdfGHIjmMpqsSuUVwWxXyYzZ%")
    if unknown:
        raise ConfigError(f"time_format={pattern}: %{min(unknown)} is no directive of strftime")


def _guess_pattern(table: DataTable, names: Sequence[str]) -> str | None:
    """The first pattern that reads nearly all of a sample of the cells. Ordinary dates and numbers fit none."""
    name = ",".join(names)
    texts = table[name].unique_texts
    texts = texts.filter(texts != "")
    sample = texts.gather_every(1 + len(texts) // SAMPLE_SIZE).to_list()
    named_pattern = _pattern_from_names(table, names)
    for pattern in filter(None, (named_pattern, *GUESSED_PATTERNS)):
        seconds = np.array([_parse(text, pattern) for text in sample])
        seconds = seconds[(_GUESSED_SECONDS[0] < seconds) & (seconds < _GUESSED_SECONDS[1])]
        if len(seconds) <= MIN_PARSED_SHARE * len(sample):
            continue
        if pattern != named_pattern and not _fills_its_years(pattern, seconds):
            continue
        if "%y" in pattern and not _are_two_digit_years_clear(seconds):
            raise table.error(name, 0, "may be of several dates; write its year with four digits")
        return pattern
    return None


def _pattern_from_names(table: DataTable, names: Sequence[str]) -> str | None:
    """The pattern of columns with names like `day`, `month` and `year`, if each has one."""
    directives = [_DIRECTIVES.get(name.lower(), "") for name in names]
    if len(names) == 1 or not all(directives):
        return None
    if "%Y" not in directives:
        raise DataError(f"{table.source}: {format_list(names)} make no time without a column of years")
    pattern = " ".join(directives)
    return pattern.replace("%Y", "%G") if "%V" in pattern else pattern


def _fills_its_years(pattern: str, seconds: Array) -> bool:
    """False if a bare number after the year may count something else than the pattern says, such as half-years."""
    if pattern not in _BARE_PERIODS:
        return True
    months = seconds.astype("datetime64[s]").astype("datetime64[M]").astype(int)
    is_within_one_year = np.ptp(months // 12) == 0
    if is_within_one_year:
        return pattern in ("%Y%m", "%Y %m")
    return bool((months % 12 >= 9).any())


def _are_two_digit_years_clear(seconds: Array) -> bool:
    """False if cells like `Jan-02` go up by years, as days would, or lie on both sides of the century's pivot."""
    is_yearly = len(seconds) > 1 and np.median(abs(np.diff(seconds))) > YEAR / 2
    return not (is_yearly or (seconds.min() < _TWO_DIGIT_PIVOT + YEAR and seconds.max() > _TWO_DIGIT_PIVOT + 98 * YEAR))


def _parse_column(table: DataTable, name: str, pattern: str) -> Array:
    distinct = table[name].distinct(".")
    return np.array([_parse(text, pattern) for text in distinct.texts])[distinct.indices]


def _parse(text: str, pattern: str) -> float:
    """One cell's local time in seconds since 1970, or NaN. A period stands for its first day."""
    if "%q" in pattern:
        for quarter in range(1, 5):
            seconds = _parse(f"{text}|{3 * quarter - 2}", pattern.replace("%q", str(quarter)) + "|%m")
            if not np.isnan(seconds):
                return seconds
        return np.nan
    try:
        return float(text) if pattern == "%s" else _strptime(text, pattern)
    except (ValueError, re.error):
        return np.nan


def _strptime(text: str, pattern: str) -> float:
    text = re.sub(r"^([0-9]{5,})\.0+\b", r"\1", text)  # as a column of floats writes it
    # strptime would take 201011 for the first of January.
    if text.isdigit() and len(text) != len(datetime(2000, 10, 10).strftime(pattern)):
        raise ValueError(text)
    lacks_weekday = re.search("%[UVW]", pattern) and not re.search("%[aAuw]", pattern)
    time = datetime.strptime(f"{text}|1", f"{pattern}|%u") if lacks_weekday else datetime.strptime(text, pattern)
    if "%V" in pattern and re.search(r"53\D*$", text) and time.isocalendar().week == 1:  # a year that has no week 53
        raise ValueError(text)
    return (time.replace(tzinfo=None) - _EPOCH).total_seconds()
