"""Dates and times, as the moment itself and its place in the year, the week and the day."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.task.columns.base import Column, Options

if TYPE_CHECKING:
    from netapix.formats.table import Table


DAY = 86_400


@dataclass(frozen=True)
class Date(Column):
    kind: ClassVar[str] = "date"
    key: ClassVar[str] = "dates"

    day_first: bool = False
    timed: bool = False  # it has a time of day

    @classmethod
    def of(cls, table: "Table", name: str, options: Options) -> Column:
        from netapix.formats import cells

        orders = (False, True) if options.day_first is None else (options.day_first,)
        readings = {order: table.parsed(name, partial(cells.seconds, day_first=order)) for order in orders}
        order = min(orders, key=lambda order: len(readings[order].wrong))
        values = readings[order].values
        for other in readings.values():
            if len(other.wrong) == len(readings[order].wrong) and (differs := abs(other.values - values) > 0).any():
                problem = "may have the day or the month first; set day_first=1 or day_first=0"
                raise table.mistake(name, int(differs.argmax()), problem)
        return cls(name, order, bool((values[~np.isnan(values)] % DAY).any()))

    @property
    def width(self) -> int:
        return 3 + self.timed

    def read(self, table: "Table") -> Array:
        from netapix.formats import cells

        parsed = table.parsed(self.name, lambda column: cells.seconds(column, self.day_first))
        seconds = self._checked(table, parsed, "is not a date{}")
        days = np.floor(np.nan_to_num(seconds) / DAY)
        dates = days.astype("datetime64[D]")
        parts = [
            (dates - dates.astype("datetime64[Y]")).astype(float),
            (days + 3) % 7,
            np.nan_to_num(seconds) % DAY / 3600,
        ]
        return np.stack([seconds, *parts[: self.width - 1]], axis=1) + 0 * seconds[:, None]
