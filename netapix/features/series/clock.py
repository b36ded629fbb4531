"""`Clock`: the frequency of a series. Times are seconds since 1970, or the numbers in a time column without dates."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.errors import pluralize
from netapix.features.series.calendar import WEEK, YEAR, choose_features, to_dates
from netapix.features.table.date import DAY, HOUR, weekday_of

MONTH = YEAR / 12
UNITS = ("number", "second", "month", "workday")  # `workday` is for a daily series that leaves some weekdays out
MIN_ROWS_FOR_WORKDAYS = 30  # in fewer, a weekday may be absent by chance
MAX_SEASON = 340  # steps; it is below 365, so a daily series gets no yearly season
MONTH_TOLERANCE = 4 * DAY  # an interval this close to a whole number of months is taken as monthly
COMMON_MODE_DIVISOR = 3  # the commonest interval is the step if it makes up over one in this many; else the median is
MIN_WEEKLY_SHARE = 0.9  # whole weeks are not taken for months if over this share of the intervals are the same
_ONE_DAY = np.timedelta64(1, "D")
_ONE_MONTH = np.timedelta64(1, "M")
_NAMED_SECONDS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60}


@dataclass(frozen=True)
class Clock:
    """The regular distance between the steps of a series, like a pandas frequency."""

    unit: str = "number"  # one of UNITS
    step: float = 1.0  # in that unit
    weekdays: str = "1111111"  # NumPy's weekmask: from Monday on, the days that count as workdays

    @staticmethod
    def infer(times_by_series: Sequence[Array], dated: bool) -> "Clock":
        """Infer the frequency from each series' times, which are sorted and unique."""
        intervals = np.concatenate([np.diff(times) for times in times_by_series])
        median = float(np.quantile(intervals, 0.5, method="lower"))
        if not dated:
            return Clock("number", float(f"{median:.9g}"))  # without the rounding error of the differences

        distinct_intervals, counts = np.unique(intervals, return_counts=True)
        mode = float(distinct_intervals[counts.argmax()])
        is_mode_common = counts.max() > len(intervals) / COMMON_MODE_DIVISOR
        step = mode if is_mode_common else median

        months = round(median / MONTH)
        is_near_months = months and abs(median - months * MONTH) < MONTH_TOLERANCE
        # Four weeks are near a month too.
        is_exact_weeks = step % WEEK == 0 and counts.max() > MIN_WEEKLY_SHARE * len(intervals)
        if is_near_months and not is_exact_weeks:
            return Clock("month", months)

        all_times = np.concatenate(times_by_series)
        has_weekday = np.bincount(weekday_of(to_dates(all_times).astype(int)), minlength=7) > 0
        if step == DAY and len(all_times) >= MIN_ROWS_FOR_WORKDAYS and not has_weekday.all():
            weekmask = "".join("1" if occurs else "0" for occurs in has_weekday)
            return Clock("workday", step=1, weekdays=weekmask)
        return Clock("second", step)

    @property
    def seconds(self) -> float:
        """The approximate length of a step; 0 without dates."""
        return self.step * {"number": 0, "second": 1, "month": MONTH, "workday": DAY}[self.unit]

    def step_indices(self, times: Array, origin: float) -> Array:
        """Each time's index on the grid of steps that starts at `origin`, rounded to the nearest step."""
        if self.unit == "workday":
            return np.busday_count(to_dates(origin), to_dates(times), self.weekdays)
        if self.unit == "month":
            months = to_dates(times).astype("datetime64[M]") - to_dates(origin).astype("datetime64[M]")
            return np.rint(months.astype(int) / self.step).astype(np.int64)
        return np.rint((times - origin) / self.step).astype(np.int64)

    def times_after(self, time: float, steps: Array) -> Array:
        """The time that lies n steps after `time`, for each n in `steps`."""
        date = to_dates(time)
        if self.unit == "workday":
            dates = np.busday_offset(date, steps, "backward", self.weekdays)
        elif self.unit == "month":
            dates = _add_months(date, (steps * self.step).astype(int))
        else:
            return time + steps * self.step
        return time + DAY * (dates - date).astype(int)

    def format_time(self, time: float) -> str:
        """A time as text. Midnight is left out if the steps are days or longer."""
        if self.unit == "number":
            return f"{time:.12g}"
        text = str(np.datetime64(round(time), "s")).replace("T", " ")
        return text.removesuffix(" 00:00:00") if self.seconds >= DAY else text

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.step:g}"
        if self.unit != "second":
            return pluralize(int(self.step), self.unit)
        name = next((name for name, seconds in _NAMED_SECONDS.items() if self.step % seconds == 0), "second")
        count = self.step / _NAMED_SECONDS.get(name, 1)
        return f"{count:g} {name}" + ("" if count == 1 else "s")

    def seasons(self) -> list[int]:
        """The likely seasonal periods, in steps: a day, a week and a year, where each spans 2 to MAX_SEASON steps."""
        if self.unit == "workday":  # only the working week
            return [self.weekdays.count("1")]
        if not self.seconds:
            return []
        periods = [seconds / self.seconds for seconds in (DAY, WEEK, YEAR)]
        return [round(period) for period in periods if 1.5 < period < MAX_SEASON]

    def features_for(self, span: float, row_count: int) -> tuple[str, ...]:
        """The calendar features that can be learnt from data that covers `span` seconds."""
        return choose_features(self.seconds, span, row_count)


def _add_months(date: Array, counts: Array) -> Array:
    """Add each of `counts` months to `date`, clipping to the month's end. The last day of a month stays the last."""
    month = date.astype("datetime64[M]")
    months = month + counts * _ONE_MONTH
    last_days = (months + _ONE_MONTH).astype("datetime64[D]") - _ONE_DAY
    is_last_day = (date + _ONE_DAY).astype("datetime64[M]") > month
    if is_last_day:
        return last_days
    same_days = months.astype("datetime64[D]") + (date - month)
    return np.minimum(same_days, last_days)
