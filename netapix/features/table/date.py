"""Dates and times, as the moment itself and its place in the year, the week and the day."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.findings import Findings
from netapix.features.table.column import Column, ColumnOptions, RangedColumn

if TYPE_CHECKING:
    from netapix.formats.tables.cells import Cells, Parsed
    from netapix.formats.tables.table import Table

DAY = 86_400  # seconds
SHEET_EPOCH = -25_568 * DAY  # 1899-12-31, from which version 2 counted a sheet's durations and times of day


@dataclass(frozen=True, kw_only=True)
class Date(RangedColumn):
    kind: ClassVar[str] = "date"
    key: ClassVar[str] = "dates"

    day_first: bool | None = None  # None if training saw no date that tells
    timed: bool = False  # it has a time of day

    @classmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        day_first = _guess_order(table, name) if options.day_first is None else options.day_first
        seconds = table[name].to_seconds(bool(day_first)).values
        timed = bool((seconds[~np.isnan(seconds)] % DAY).any())
        return cls(name=name, day_first=day_first, timed=timed, **cls.measure(seconds))

    @property
    def width(self) -> int:
        return 3 + self.timed

    def widened(self, other: Column) -> Self:
        """In the order of day and month that the other table proves, or is said to have."""
        column = super().widened(other)
        if isinstance(other, Date) and other.day_first is not None:
            return column.replace(day_first=other.day_first)
        return column

    def transform(self, table: Table, findings: Findings) -> Array:
        seconds = self._read_seconds(table, findings)
        self.warn_of_outliers(seconds, findings)
        days = np.floor(np.nan_to_num(seconds) / DAY)
        dates = days.astype("datetime64[D]")
        day_of_year = (dates - dates.astype("datetime64[Y]")).astype(float)
        weekday = (days + 3) % 7
        hour = np.nan_to_num(seconds) % DAY / 3600
        values = np.stack([seconds, day_of_year, weekday, hour][: self.width], axis=1)
        values[np.isnan(seconds)] = np.nan
        return values

    def _read_seconds(self, table: Table, findings: Findings) -> Array:
        cells = table[self.name]
        if self.day_first is not None or not cells.may_swap_day_and_month:
            parsed = cells.to_seconds(bool(self.day_first))
            if parsed.invalid.any() and self._was_duration:
                parsed = _with_durations(cells, parsed)
            elif parsed.invalid.any():
                self._warn_of_swapped_order(cells, parsed, findings)
            findings.reject(self.name, parsed.invalid, "is not a date")
            return parsed.values
        by_month = cells.to_seconds(day_first=False)
        by_day = cells.to_seconds(day_first=True)
        findings.reject(self.name, by_month.invalid & by_day.invalid, "is not a date")
        is_ambiguous = abs(by_month.values - by_day.values) > 0
        proves_day_first = (by_month.invalid & ~by_day.invalid).any()
        proves_month_first = (by_day.invalid & ~by_month.invalid).any()
        if proves_day_first == proves_month_first:
            problem = "may have the day or the month first; write it like 2024-01-31, as in training"
            findings.reject(self.name, is_ambiguous, problem)
        else:
            first = "day" if proves_day_first else "month"
            findings.warn(self.name, is_ambiguous, f"a date that is read with the {first} first, as other rows have it")
        return np.where(by_month.invalid | (is_ambiguous & proves_day_first), by_day.values, by_month.values)

    @property
    def _was_duration(self) -> bool:
        """Version 2 took a sheet's durations and times of day for dates."""
        return self.is_legacy and self.bounds is not None and abs(sum(self.bounds) / 2 - SHEET_EPOCH) < 366 * DAY

    def _warn_of_swapped_order(self, cells: Cells, parsed: Parsed, findings: Findings) -> None:
        """Cells that are dates only in the other order cast doubt on those that both orders read."""
        swapped = cells.to_seconds(not self.day_first)
        if (parsed.invalid & ~swapped.invalid).any():
            problem = "a date that is read as in training, although other rows have day and month the other way round"
            findings.warn(self.name, abs(parsed.values - swapped.values) > 0, problem)


def _with_durations(cells: Cells, dates: Parsed) -> Parsed:
    """With each cell that is no date read as a duration since `SHEET_EPOCH`."""
    seconds = cells.to_durations()
    values = np.where(dates.invalid, SHEET_EPOCH + seconds.values, dates.values)
    return dates._replace(values=values, invalid=dates.invalid & seconds.invalid)


def _guess_order(table: Table, name: str) -> bool | None:
    """Whether the day comes first, by which order reads more cells. None if it makes no difference."""
    if not table[name].may_swap_day_and_month:
        return None
    by_month = table[name].to_seconds(day_first=False)
    by_day = table[name].to_seconds(day_first=True)
    if by_day.invalid.sum() != by_month.invalid.sum():
        return bool(by_day.invalid.sum() < by_month.invalid.sum())
    is_ambiguous = abs(by_day.values - by_month.values) > 0
    if is_ambiguous.any():
        problem = "may have the day or the month first; set day_first=1 or day_first=0"
        raise table.error(name, int(is_ambiguous.argmax()), problem)
    return None
