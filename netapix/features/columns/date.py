"""Dates and times, as the moment itself and its place in the year, the week and the day."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.features.columns.base import Column, Options

if TYPE_CHECKING:
    from netapix.formats.table import Parsed, Table


DAY = 86_400


@dataclass(frozen=True)
class Date(Column):
    kind: ClassVar[str] = "date"
    key: ClassVar[str] = "dates"

    day_first: bool | None = None  # None if training saw no date that tells, so that each later table must
    timed: bool = False  # it has a time of day

    @classmethod
    def of(cls, table: "Table", name: str, options: Options) -> Column:
        order, parsed = _reading(table, name, options.day_first, "set day_first=1 or day_first=0")
        return cls(name, order, bool((parsed.values[~np.isnan(parsed.values)] % DAY).any()))

    @property
    def width(self) -> int:
        return 3 + self.timed

    def read(self, table: "Table") -> Array:
        _, parsed = _reading(table, self.name, self.day_first, "write it like 2024-01-31, as in training")
        seconds = self._checked(table, parsed, "is not a date{}")
        days = np.floor(np.nan_to_num(seconds) / DAY)
        dates = days.astype("datetime64[D]")
        parts = [
            (dates - dates.astype("datetime64[Y]")).astype(float),
            (days + 3) % 7,
            np.nan_to_num(seconds) % DAY / 3600,
        ]
        return np.stack([seconds, *parts[: self.width - 1]], axis=1) + 0 * seconds[:, None]


def _reading(table: "Table", name: str, day_first: bool | None, advice: str) -> tuple[bool | None, "Parsed"]:
    """The order that reads the most cells, or None if it makes no difference; and the seconds."""
    from netapix.formats import cells

    if day_first is not None:
        return day_first, table.parsed(name, partial(cells.seconds, day_first=day_first))
    by_month, by_day = (table.parsed(name, partial(cells.seconds, day_first=order)) for order in (False, True))
    if len(by_day.wrong) != len(by_month.wrong):
        return (True, by_day) if len(by_day.wrong) < len(by_month.wrong) else (False, by_month)
    if (differs := abs(by_day.values - by_month.values) > 0).any():
        raise table.mistake(name, int(differs.argmax()), f"may have the day or the month first; {advice}")
    return None, by_month
