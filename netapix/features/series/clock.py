"""`Clock`: the frequency of a series. Times are seconds since 1970, or the numbers in a time column without dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.errors import ConfigError, format_list, pluralize
from netapix.features.series.calendar import WEEK, YEAR, choose_features, to_dates
from netapix.features.table.date import DAY, HOUR, weekday_of

MONTH = YEAR / 12
# `workday` is for a daily series that leaves some weekdays out, `weekslot` for one that keeps to opening hours, and
# `monthday` for one that has a few fixed days in each month.
UNITS = ("number", "second", "month", "workday", "weekslot", "monthday")
LAST_DAY = 31  # stands for the last day of any month
MIN_ROWS_FOR_WORKDAYS = 30  # in fewer, a weekday may be absent by chance
MIN_SLOT_REPEATS = 3  # rows in a slot, on average, for the empty slots to be no chance
MAX_OPEN_SHARE = 0.9  # of the week; a series that fills more of it has no opening hours
MAX_RARE_SLOT_SHARE = 0.25
MAX_MONTHDAYS = 3
MAX_SEASON = 340  # steps; it is below 365, so a daily series gets no yearly season
MONTH_TOLERANCE = 4 * DAY  # an interval this close to a whole number of months is taken as monthly
COMMON_MODE_DIVISOR = 3  # the commonest interval is the step if it makes up over one in this many; else the median is
MIN_SHORTEST_SHARE = 0.1  # of the intervals, for the shortest to be the step rather than a stray row
MIN_WEEKLY_SHARE = 0.9  # whole weeks are not taken for months if over this share of the intervals are the same
_ONE_DAY = np.timedelta64(1, "D")
_ONE_MONTH = np.timedelta64(1, "M")
_NAMED_SECONDS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60}
# The words of `step=`, each with its unit and its length in that.
_STEP_WORDS = {
    **{name: ("second", seconds) for name, seconds in {"second": 1, **_NAMED_SECONDS}.items()},
    "workday": ("workday", 1), "month": ("month", 1), "quarter": ("month", 3), "year": ("month", 12),
}  # fmt: skip
_PANDAS_ALIASES = {
    "s": "second", "min": "minute", "h": "hour", "H": "hour", "d": "day", "D": "day", "B": "workday", "w": "week",
    "W": "week", "M": "month", "MS": "month", "mo": "month", "Q": "quarter", "QS": "quarter", "Y": "year", "YS": "year",
}  # fmt: skip


@dataclass(frozen=True)
class Clock:
    """The regular distance between the steps of a series, like a pandas frequency."""

    unit: str = "number"  # one of UNITS
    step: float = 1.0  # in that unit
    weekdays: str = "1111111"  # NumPy's weekmask: from Monday on, the days that count as workdays
    slots: tuple[float, ...] = ()  # sorted: the seconds into a week for `weekslot`, or the days for `monthday`

    def validate(self) -> None:
        has_slots = self.unit in ("weekslot", "monthday")
        if self.unit not in UNITS or self.step <= 0 or has_slots != bool(self.slots):
            raise ValueError("its 'clock' is malformed")

    @staticmethod
    def parse(text: str, dated: bool) -> "Clock":
        """The frequency that `step=` names, such as `15 minutes` or `quarter`. Without dates it is a number."""
        match = re.fullmatch(r"([0-9]*\.?[0-9]+)?\s*([A-Za-z]*)", text.strip())
        count = float(match[1] or 1) if match else 0
        word = match[2] if match else ""
        if not dated:
            if word or not count:
                raise ConfigError(f"step={text}: the times are numbers and not dates, so the step is a number too")
            return Clock("number", count)

        word = _PANDAS_ALIASES.get(word, word.lower().removesuffix("s"))
        unit, length = _STEP_WORDS.get(word, ("second", 0))
        step = float(count * length)
        is_valid = {"second": step > 0, "month": step > 0 and step.is_integer(), "workday": step == 1}[unit]
        if not is_valid:
            raise ConfigError(f"step={text}: write it like `2 hours`, with {format_list(list(_STEP_WORDS), 10)}")
        return Clock(unit, step, "1111100") if unit == "workday" else Clock(unit, step)

    @staticmethod
    def infer(times_by_series: Sequence[Array], dated: bool) -> "Clock":
        """Infer the frequency from each series' times, which are sorted and unique."""
        intervals = np.concatenate([np.diff(times) for times in times_by_series])
        if dated:
            intervals = intervals.round(6)  # seconds since 1970 hold no finer fraction
        median = float(np.quantile(intervals, 0.5, method="lower"))
        if not dated:
            step = _step_between_gaps(intervals) or median
            return Clock("number", float(f"{step:.9g}"))  # without the rounding error of the differences

        distinct_intervals, counts = np.unique(intervals, return_counts=True)
        mode = float(distinct_intervals[counts.argmax()])
        is_mode_common = counts.max() > len(intervals) / COMMON_MODE_DIVISOR
        step = _step_between_gaps(intervals) or (mode if is_mode_common else median)

        months = round(median / MONTH)
        is_near_months = months and abs(median - months * MONTH) < MONTH_TOLERANCE
        # Four weeks are near a month too.
        is_exact_weeks = step % WEEK == 0 and counts.max() > MIN_WEEKLY_SHARE * len(intervals)
        if is_near_months and not is_exact_weeks:
            return Clock("month", _step_between_gaps(np.rint(intervals / MONTH)) or float(months))

        all_times = np.concatenate(times_by_series)
        has_weekday = np.bincount(weekday_of(to_dates(all_times).astype(int)), minlength=7) > 0
        is_some_days = step < WEEK and step % DAY == 0
        if is_some_days and len(all_times) >= MIN_ROWS_FOR_WORKDAYS and not has_weekday.all():
            weekmask = "".join("1" if occurs else "0" for occurs in has_weekday)
            return Clock("workday", step=1.0, weekdays=weekmask)
        if WEEK < step < MONTH and len(distinct_intervals) > 1:
            return _monthday_clock(all_times) or Clock("second", step)
        return _weekslot_clock(np.unique(all_times), step) or Clock("second", step)

    @property
    def seconds(self) -> float:
        """The approximate length of a step; 0 without dates."""
        if self.unit == "monthday":
            return MONTH / len(self.slots)
        return self.step * {"number": 0, "second": 1, "weekslot": 1, "month": MONTH, "workday": DAY}[self.unit]

    @property
    def steps_per_year(self) -> float:
        """0 without dates."""
        if self.unit in ("workday", "weekslot"):
            return (len(self.slots) or self.weekdays.count("1")) * YEAR / WEEK
        return self.seconds and YEAR / self.seconds

    @property
    def counts_elapsed_time(self) -> bool:
        """True if its steps take no notice of summer time. Other steps follow the local calendar."""
        return self.unit == "second" and self.step < DAY

    def step_indices(self, times: Array, origin: float) -> Array:
        """Each time's index on the grid of steps that starts at `origin`, rounded to the nearest step."""
        if self.slots:
            return self._slot_numbers(times) - self._slot_numbers(np.array(origin))
        if self.unit == "workday":
            return np.busday_count(to_dates(origin), to_dates(times), self.weekdays)
        if self.unit == "month":
            months = to_dates(times).astype("datetime64[M]") - to_dates(origin).astype("datetime64[M]")
            return np.rint(months.astype(int) / self.step).astype(np.int64)
        return np.rint((times - origin) / self.step).astype(np.int64)

    def times_after(self, time: Array | float, steps: Array, month_day: int | None = None) -> Array:
        """The time that lies n steps after `time`, for each n in `steps`. The two broadcast.

        Steps of months fall on `month_day`, or else on the day of `time`, where a month's last day stays the last.
        """
        date = to_dates(time)
        if self.unit == "weekslot":
            weeks, seconds = self._slots_after(time, steps)
            return weeks * WEEK + seconds
        if self.unit == "monthday":
            months, days = self._slots_after(time, steps)
            dates = _day_in_month(months.astype("datetime64[M]"), days.astype(int))
        elif self.unit == "workday":
            dates = np.busday_offset(date, steps, "backward", self.weekdays)
        elif self.unit == "month":
            months = date.astype("datetime64[M]") + (steps * self.step).astype(int) * _ONE_MONTH
            dates = _day_in_month(months, np.array(month_day or _month_days(date)))
        else:
            return time + steps * self.step
        return time + DAY * (dates - date).astype(int)

    def _slots_after(self, time: Array | float, steps: Array) -> tuple[Array, Array]:
        """The week or month since 1970, and the slot in it, that lie n steps after `time`."""
        cycles, slot_indices = np.divmod(self._slot_numbers(np.asarray(time)) + steps, len(self.slots))
        return cycles, np.array(self.slots)[slot_indices]

    def _slot_numbers(self, times: Array) -> Array:
        """The number of slots from 1970 to the one that each time falls into."""
        if self.unit == "weekslot":
            cycles, positions = np.divmod(times, WEEK)
        else:
            cycles = to_dates(times).astype("datetime64[M]")
            positions = _month_days(to_dates(times))
        return cycles.astype(np.int64) * len(self.slots) + np.searchsorted(self.slots, positions, "right") - 1

    def format_time(self, time: float) -> str:
        """A time as text. Midnight is left out if the steps are days or longer."""
        if self.unit == "number":
            return f"{time:.12g}"
        if self.unit == "second" and self.step % 1:
            return str(np.datetime64(round(1e6 * time), "us")).replace("T", " ").removesuffix("000")
        text = str(np.datetime64(round(time), "s")).replace("T", " ")
        return text.removesuffix(" 00:00:00") if self.seconds >= DAY else text

    def to_axis(self, times: Array) -> Array:
        """Times as a plot takes them: numbers, or datetime64."""
        return times if self.unit == "number" else np.rint(1000 * times).astype("datetime64[ms]")

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.step:g}"
        if self.unit == "monthday":
            return f"1/{len(self.slots)} of a month"
        if self.unit == "weekslot":
            return f"{Clock('second', self.step)}, at the {len(self.slots)} times of the week that have rows"
        if self.unit != "second":
            return pluralize(int(self.step), self.unit)
        name = next((name for name, seconds in _NAMED_SECONDS.items() if self.step % seconds == 0), "second")
        count = self.step / _NAMED_SECONDS.get(name, 1)
        return f"{count:g} {name}" + ("" if count == 1 else "s")

    def seasons(self) -> list[int]:
        """The likely seasonal periods, in steps: a day, a week and a year, where each spans 2 to MAX_SEASON steps."""
        if self.unit == "workday":  # only the working week
            return [self.weekdays.count("1")]
        if self.unit == "weekslot":
            slots_by_day = np.unique(np.array(self.slots) // DAY, return_counts=True)[1].tolist()
            daily_periods = slots_by_day[:1] if len(set(slots_by_day)) == 1 else []
            return [period for period in sorted({*daily_periods, len(self.slots)}) if 1 < period < MAX_SEASON]
        if not self.seconds:
            return []
        periods = [seconds / self.seconds for seconds in (DAY, WEEK, YEAR)]
        return [round(period) for period in periods if 1.5 < period < MAX_SEASON]

    def features_for(self, span: float, row_count: int) -> tuple[str, ...]:
        """The calendar features that can be learnt from data that covers `span` seconds."""
        return choose_features(self.seconds, span, row_count)


def _step_between_gaps(intervals: Array) -> float | None:
    """The shortest interval, if it is common and all are multiples of it, as in sales whose days of 0 are left out."""
    shortest = float(intervals.min())
    is_common = (intervals == shortest).mean() >= MIN_SHORTEST_SHARE
    return shortest if shortest and is_common and not (intervals % shortest).any() else None


def usual_month_day(times: Array) -> int:
    """The day of the month that a series goes on with. The 28th of February may be a 28th, a 30th or a last day."""
    dates = to_dates(times)
    days = _month_days(dates)
    if days[-1] < LAST_DAY or (days == LAST_DAY).all():
        return int(days[-1])
    return int((dates - dates.astype("datetime64[M]")).astype(int).max()) + 1


def _month_days(dates: Array) -> Array:
    """Each date's day of the month, or `LAST_DAY`."""
    months = dates.astype("datetime64[M]")
    is_last = (dates + _ONE_DAY).astype("datetime64[M]") > months
    return np.where(is_last, LAST_DAY, (dates - months).astype(int) + 1)


def _day_in_month(months: Array, days: Array) -> Array:
    """The date of that day in each month, or the month's last if it is too short."""
    last_days = (months + _ONE_MONTH).astype("datetime64[D]") - _ONE_DAY
    return np.minimum(months.astype("datetime64[D]") + (days - 1) * _ONE_DAY, last_days)


def _monthday_clock(times: Array) -> Clock | None:
    """The clock of times that keep to a few days of the month, such as the 1st and the 15th."""
    days = np.unique(_month_days(to_dates(times)))
    if 1 < len(days) <= MAX_MONTHDAYS and len(times) >= MIN_SLOT_REPEATS * len(days):
        return Clock("monthday", slots=tuple(days.astype(float).tolist()))
    return None


def _weekslot_clock(times: Array, step: float) -> Clock | None:
    """The clock of sorted, unique times that leave the same hours out of every day or week."""
    if not 1 <= step < DAY:
        return None
    slots, counts = np.unique(times % WEEK, return_counts=True)
    if np.quantile(counts, MAX_RARE_SLOT_SHARE) < counts.max() / MIN_SLOT_REPEATS:  # the pattern is not every week's
        return None
    if len(times) < MIN_SLOT_REPEATS * len(slots):  # too few weeks to tell: perhaps each day has the same hours
        times_of_day = np.unique(times % DAY)
        if len(times) < MIN_SLOT_REPEATS * len(times_of_day) or times[-1] - times[0] > 2 * MIN_SLOT_REPEATS * WEEK:
            return None
        days = np.unique(slots // DAY) if times[-1] - times[0] > WEEK else np.arange(7)
        slots = (DAY * days[:, None] + times_of_day).ravel()
    has_closed_hours = len(slots) * step < MAX_OPEN_SHARE * WEEK
    return Clock("weekslot", step, slots=tuple(slots.tolist())) if has_closed_hours else None
