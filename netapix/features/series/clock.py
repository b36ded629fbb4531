"""The regular steps of a series, and their calendar. Times are seconds since 1970, or a time column's own numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.errors import counted
from netapix.features.table.date import DAY

HOUR = 3600
WEEK = 7 * DAY
YEAR = 365.25 * DAY
FEATURES = {"hour": 26, "weekday": 7, "season": 4, "month": 12, "date": 372, "holiday": 504}  # with their widths


def _days(times: Array) -> Array:
    return np.floor(times / DAY).astype("datetime64[D]")


@dataclass(frozen=True)
class Clock:
    unit: str = "number"  # or second, month, or workday for a daily series that leaves some weekdays out
    step: float = 1.0  # in that unit
    weekdays: str = "1111111"  # from Monday on, those that count as workdays

    @staticmethod
    def of(runs: Sequence[Array], dated: bool) -> "Clock":
        """From each series' times, in order and without repeats."""
        gaps = np.concatenate([np.diff(run) for run in runs])
        times = np.concatenate(runs)
        found, counts = np.unique(gaps, return_counts=True)
        middle = float(np.quantile(gaps, 0.5, method="lower"))
        step = float(found[counts.argmax()]) if dated and counts.max() > len(gaps) / 3 else middle
        if not dated:
            return Clock("number", float(f"{step:.9g}"))
        if (
            (months := round(middle / (YEAR / 12)))
            and abs(middle - months * YEAR / 12) < 4 * DAY
            and not (step % WEEK == 0 and counts.max() > 0.9 * len(gaps))
        ):
            return Clock("month", months)
        present = np.bincount((_days(times).astype(int) + 3) % 7, minlength=7) > 0
        if step == DAY and len(times) >= 30 and not present.all():
            return Clock("workday", 1, "".join("1" if day else "0" for day in present))
        return Clock("second", step)

    @property
    def seconds(self) -> float:
        """About how long a step is; 0 without dates."""
        return self.step * {"number": 0, "second": 1, "month": YEAR / 12, "workday": DAY}[self.unit]

    def slots(self, times: Array, origin: float) -> Array:
        """How many steps after the `origin` each time lies."""
        if self.unit == "workday":
            return np.busday_count(_days(np.array(origin)), _days(times), self.weekdays)
        if self.unit == "month":
            months = _days(times).astype("datetime64[M]") - _days(np.array(origin)).astype("datetime64[M]")
            return np.rint(months.astype(int) / self.step).astype(np.int64)
        return np.rint((times - origin) / self.step).astype(np.int64)

    def after(self, time: float, steps: Array) -> Array:
        day = _days(np.array(time))
        if self.unit == "workday":
            return time + DAY * (np.busday_offset(day, steps, "backward", self.weekdays) - day).astype(int)
        if self.unit == "month":  # the last day of a month stays the last
            month = day.astype("datetime64[M]")
            months = month + (steps * self.step).astype(int)
            last = (months + 1).astype("datetime64[D]") - 1
            same = months.astype("datetime64[D]") + (day - month)
            return time + DAY * (
                (last if (day + 1).astype("datetime64[M]") > month else np.minimum(same, last)) - day
            ).astype(int)
        return time + steps * self.step

    def in_words(self, time: float) -> str:
        if self.unit == "number":
            return f"{time:.12g}"
        text = str(np.datetime64(round(time), "s")).replace("T", " ")
        return text.removesuffix(" 00:00:00") if self.seconds >= DAY else text

    def __str__(self) -> str:
        if self.unit != "second":
            return f"{self.step:g}" if self.unit == "number" else counted(int(self.step), self.unit)
        name, length = next(
            (
                (name, own)
                for name, own in (("week", WEEK), ("day", DAY), ("hour", HOUR), ("minute", 60))
                if self.step % own == 0
            ),
            ("second", 1),
        )
        return f"{self.step / length:g} {name}" + ("" if self.step == length else "s")

    def seasons(self) -> list[int]:
        """The lags, in steps, after which a series like this often repeats."""
        if self.unit == "workday":
            return [self.weekdays.count("1")]
        lags = [length / self.seconds for length in (DAY, WEEK, YEAR) if self.seconds]
        return [round(lag) for lag in lags if 1.5 < lag < 340]

    def features_for(self, span: float, rows: int) -> tuple[str, ...]:
        """Those that so many seconds of data show often enough to learn from."""
        step = self.seconds
        wanted = {
            "hour": step < DAY and span >= 3 * DAY,
            "weekday": step < WEEK and span >= 3 * WEEK,
            "season": step < YEAR / 12 and span >= 1.5 * YEAR,
            "month": step < YEAR / 2 and span >= 3 * YEAR,
            "date": HOUR <= step <= DAY and span >= 3 * YEAR and rows <= 100_000,
        }
        wanted["holiday"] = wanted["date"]
        return tuple(name for name in FEATURES if step and wanted[name])


def calendar(times: Array, features: Sequence[str]) -> Array:
    """[time, value]. `holiday` has the likes of the fourth Thursday of November, and the last Monday of May."""
    parts = [np.empty((len(times), 0), np.float32)]
    days = _days(times if features else 0 * times)
    months = days.astype("datetime64[M]")
    month = months.astype(int) % 12
    day = (days - months).astype(int)
    weekday = (days.astype(int) + 3) % 7

    def one_hot(places: Array, count: int) -> Array:
        return np.asarray(places[:, None] == np.arange(count), np.float32)

    def waves(turns: Array, *rates: int) -> Array:
        return np.stack([wave(2 * np.pi * rate * turns) for rate in rates for wave in (np.sin, np.cos)], axis=1)

    for name in features:
        if name == "hour":
            parts += one_hot(times % DAY // HOUR, 24), waves(times / DAY, 1)
        elif name == "season":
            parts.append(waves(times / YEAR, 1, 2))
        elif name == "holiday":
            is_last = (days + 7).astype("datetime64[M]") > months
            first = 6 * (7 * month + weekday)
            parts.append(
                one_hot(first + day // 7, FEATURES[name]) + one_hot(np.where(is_last, first + 5, -1), FEATURES[name])
            )
        else:
            parts.append(one_hot({"weekday": weekday, "month": month, "date": 31 * month + day}[name], FEATURES[name]))
    return np.hstack(parts, dtype=np.float32)
