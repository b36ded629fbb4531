"""Calendar features of a time: one-hot encodings and sinusoids. Times are seconds since 1970."""

from collections.abc import Sequence

import numpy as np

from netapix.backends.types import Array
from netapix.features.table.date import DAY, HOUR, weekday_of

WEEK = 7 * DAY
YEAR = 365.25 * DAY
WEEKDAY_OCCURRENCES = 6  # of a weekday in its month: the 1st to the 5th, and "the last"
FEATURE_WIDTHS = {
    "hour": 24 + 2,  # one-hot, and a sine and a cosine
    "weekday": 7,
    "season": 2 * 2,  # a sine and a cosine for each of two yearly harmonics
    "month": 12,
    "date": 12 * 31,
    "holiday": 12 * 7 * WEEKDAY_OCCURRENCES,
}
NARROW_FEATURES = ("hour", "weekday", "season", "month")  # which can be afforded for every step of a horizon
MIN_CYCLES = 3  # a feature's cycle must repeat this often in the data,
MIN_SEASON_CYCLES = 1.5  # except for the smooth `season`
MAX_ROWS_FOR_DATES = 100_000  # `date` and `holiday` are wide, and would take too much memory for more rows


def to_dates(times: Array | float) -> Array:
    """The day of each time, as datetime64[D]."""
    return np.floor(np.asarray(times) / DAY).astype("datetime64[D]")


def choose_features(step: float, span: float, row_count: int) -> tuple[str, ...]:
    """The features that vary between steps, and repeat often enough to learn. `step` and `span` are in seconds."""
    if not step:  # the rows have no known spacing in time
        return ()
    can_learn_dates = HOUR <= step <= DAY and span >= MIN_CYCLES * YEAR and row_count <= MAX_ROWS_FOR_DATES
    is_useful = {
        "hour": step < DAY and span >= MIN_CYCLES * DAY,
        "weekday": step < WEEK and span >= MIN_CYCLES * WEEK,
        "season": step < YEAR / 12 and span >= MIN_SEASON_CYCLES * YEAR,
        "month": step < YEAR / 2 and span >= MIN_CYCLES * YEAR,
        "date": can_learn_dates,
        "holiday": can_learn_dates,
    }
    return tuple(name for name in FEATURE_WIDTHS if is_useful[name])


def calendar_features(times: Array, names: Sequence[str]) -> Array:
    """The named features side by side, as [time, value]."""
    if not names:
        return np.empty((len(times), 0), np.float32)
    return np.hstack([_encode(name, times) for name in names], dtype=np.float32)


def _encode(name: str, times: Array) -> Array:
    """One calendar feature as [time, value]. `times` are in seconds since 1970."""
    if name == "hour":
        return np.hstack([_one_hot(times % DAY // HOUR, 24), _sinusoids(times / DAY, harmonics=1)])
    if name == "season":
        return _sinusoids(times / YEAR, harmonics=2)

    width = FEATURE_WIDTHS[name]
    dates = to_dates(times)
    months = dates.astype("datetime64[M]")
    month = months.astype(int) % 12
    day = (dates - months).astype(int)
    weekday = weekday_of(dates.astype(int))
    if name == "holiday":  # days like the fourth Thursday of November, or the last Monday of May
        first_column = WEEKDAY_OCCURRENCES * (7 * month + weekday)  # the columns are [month, weekday, occurrence]
        occurrence = day // 7
        is_last = (dates + np.timedelta64(7, "D")).astype("datetime64[M]") > months
        last_column = np.where(is_last, first_column + WEEKDAY_OCCURRENCES - 1, -1)  # -1 matches no column
        return _one_hot(first_column + occurrence, width) + _one_hot(last_column, width)
    indices = {"weekday": weekday, "month": month, "date": 31 * month + day}
    return _one_hot(indices[name], width)


def _one_hot(indices: Array, width: int) -> Array:
    return np.asarray(indices[:, None] == np.arange(width), np.float32)


def _sinusoids(cycles: Array, harmonics: int) -> Array:
    """The sine and the cosine of each harmonic, as [time, 2 * harmonics]."""
    columns = []
    for harmonic in range(1, harmonics + 1):
        angle = 2 * np.pi * harmonic * cycles
        columns += [np.sin(angle), np.cos(angle)]
    return np.stack(columns, axis=1)
