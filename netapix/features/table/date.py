"""A column of dates, encoded as the timestamp, the day of the year, the weekday and, if there are times, the hour."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.diagnostics import Diagnostics
from netapix.features.table.column import Column, ColumnOptions, RangedColumn

if TYPE_CHECKING:
    from netapix.formats.tables.cells import Cells, Parsed
    from netapix.formats.tables.table import DataTable

HOUR = 3600  # seconds
DAY = 24 * HOUR
SHEET_EPOCH = -25_568 * DAY  # 1899-12-31; format version 2 read a spreadsheet's durations as times since then


def weekday_of(days: Array) -> Array:
    """0 for Monday to 6 for Sunday, from the days since 1970-01-01, which was a Thursday."""
    return (days + 3) % 7


@dataclass(frozen=True, kw_only=True)
class Date(RangedColumn):
    kind: ClassVar[str] = "date"
    key: ClassVar[str] = "dates"  # the key of [config] that lists such columns

    day_first: bool | None = None  # None if no training date shows the order of day and month
    timed: bool = False  # True if any training date has a time of day

    @classmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        day_first = _guess_order(table, name) if options.day_first is None else options.day_first
        seconds = table[name].to_seconds(bool(day_first)).values
        timed = bool((seconds[~np.isnan(seconds)] % DAY).any())
        return cls(name=name, day_first=day_first, timed=timed, **cls.fit_statistics(seconds))

    @property
    def width(self) -> int:
        """The values that one cell becomes: seconds, day of the year, weekday and, if `timed`, the hour."""
        return 3 + self.timed

    def merge(self, other: Column) -> Self:
        """Return a copy that also accepts `other`'s range of dates, and takes its order of day and month, if known."""
        column = super().merge(other)
        if isinstance(other, Date) and other.day_first is not None:
            return column.replace(day_first=other.day_first)
        return column

    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read the column as [row, width]: seconds since 1970, day of the year, weekday and, if `timed`, the hour."""
        seconds = self._read_seconds(table, diagnostics)
        self.warn_of_outliers(seconds, diagnostics)
        days = np.floor(np.nan_to_num(seconds) / DAY)
        dates = days.astype("datetime64[D]")
        day_of_year = (dates - dates.astype("datetime64[Y]")).astype(float)
        weekday = weekday_of(days)
        hour = np.nan_to_num(seconds) % DAY / HOUR
        values = np.stack([seconds, day_of_year, weekday, hour][: self.width], axis=1)
        values[np.isnan(seconds)] = np.nan
        return values

    def form_field(self) -> dict[str, Any]:
        return super().form_field() | {"hint": "YYYY-MM-DD HH:MM" if self.timed else "YYYY-MM-DD"}

    def _read_seconds(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Each cell as seconds since 1970, or NaN. A cell that is not a date is rejected in `diagnostics`."""
        cells = table[self.name]
        if self.day_first is None and cells.may_swap_day_and_month:
            return self._read_in_unknown_order(cells, diagnostics)
        parsed = cells.to_seconds(bool(self.day_first))
        if parsed.invalid.any():
            if self._was_duration:
                parsed = _with_durations(cells, parsed)
            else:
                self._warn_of_swapped_order(cells, parsed, diagnostics)
        diagnostics.reject(self.name, parsed.invalid, "is not a date")
        return parsed.values

    def _read_in_unknown_order(self, cells: Cells, diagnostics: Diagnostics) -> Array:
        """Read dates like 01/02/2024, where training did not show the order. Rows like 31/01/2024 decide it."""
        month_first = cells.to_seconds(day_first=False)
        day_first = cells.to_seconds(day_first=True)
        diagnostics.reject(self.name, month_first.invalid & day_first.invalid, "is not a date")
        is_ambiguous = abs(month_first.values - day_first.values) > 0
        proves_day_first = (month_first.invalid & ~day_first.invalid).any()
        proves_month_first = (day_first.invalid & ~month_first.invalid).any()
        if proves_day_first == proves_month_first:
            # No row proves an order, or rows prove both.
            problem = "may have the day or the month first; write it like 2024-01-31, as in training"
            diagnostics.reject(self.name, is_ambiguous, problem)
        else:
            first = "day" if proves_day_first else "month"
            diagnostics.warn(
                self.name, is_ambiguous, f"a date that is read with the {first} first, as other rows have it"
            )
        is_day_first = month_first.invalid | (is_ambiguous & proves_day_first)
        return np.where(is_day_first, day_first.values, month_first.values)

    @property
    def _was_duration(self) -> bool:
        """True if format version 2 fitted this on a sheet's durations or times of day, which it took for dates."""
        if not self.is_legacy or self.bounds is None:
            return False
        centre = sum(self.bounds) / 2  # of the training values, in seconds since 1970
        return abs(centre - SHEET_EPOCH) < 366 * DAY

    def _warn_of_swapped_order(self, cells: Cells, parsed: Parsed, diagnostics: Diagnostics) -> None:
        """Warn of the ambiguous dates, if some other cells are dates only with day and month swapped."""
        swapped = cells.to_seconds(not self.day_first)
        if (parsed.invalid & ~swapped.invalid).any():
            problem = "a date that is read as in training, although other rows have day and month the other way round"
            diagnostics.warn(self.name, abs(parsed.values - swapped.values) > 0, problem)


def _with_durations(cells: Cells, dates: Parsed) -> Parsed:
    """Return `dates` with each cell that is no date read as a duration since `SHEET_EPOCH`."""
    seconds = cells.to_durations()
    values = np.where(dates.invalid, SHEET_EPOCH + seconds.values, dates.values)
    return dates._replace(values=values, invalid=dates.invalid & seconds.invalid)


def _guess_order(table: DataTable, name: str) -> bool | None:
    """Whether the day comes first, by which order reads more cells. None if it makes no difference.

    It raises if both orders read equally many cells, but give different dates.
    """
    if not table[name].may_swap_day_and_month:
        return None
    month_first = table[name].to_seconds(day_first=False)
    day_first = table[name].to_seconds(day_first=True)
    if day_first.invalid.sum() != month_first.invalid.sum():
        return bool(day_first.invalid.sum() < month_first.invalid.sum())
    is_ambiguous = abs(day_first.values - month_first.values) > 0
    if is_ambiguous.any():
        problem = "may have the day or the month first; set day_first=1 or day_first=0"
        raise table.error(name, int(is_ambiguous.argmax()), problem)
    return None
