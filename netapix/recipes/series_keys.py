"""Guesses the *keys* of a table of time series: the columns that tell one series from another."""

import calendar
import itertools

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.timelines import split_series
from netapix.features.table.guessing import provisional_numbers
from netapix.formats.tables.table import DataTable

MAX_CANDIDATES = 8
MAX_KEYS = 4
MIN_SERIES_LENGTH = 5  # rows, on average
MAX_REMAINING_SHARE = 0.02  # of the rows that shared a time; reading then names the few that are left
# Where only a few rows share a time, any column might happen to part them. Then each series must be nearly unbroken.
MIN_SHARE_FOR_SPARSE_SERIES = 0.4
MIN_DENSITY = 0.8
MIN_REGULAR_SHARE = 0.8  # of a series' intervals that are about its usual one
_CALENDAR_WORDS = {
    word.lower() for word in (*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr)
}


def guess_keys(table: DataTable, times: Array, candidates: list[str]) -> tuple[str, ...]:
    """The fewest columns that part the different rows which share a time, into the fewest series; or none."""
    repeat_count = _repeated_time_count(table, times, ())
    copy_count = _copy_count(table) if repeat_count else 0
    clash_count = repeat_count - copy_count
    if clash_count <= 0:
        return ()

    names = _possible_keys(table, candidates)
    may_be_sparse = clash_count >= MIN_SHARE_FOR_SPARSE_SERIES * len(table)
    nearly_enough: tuple[str, ...] = ()
    for key_count in range(1, MAX_KEYS + 1):
        ranks = {}
        for keys in itertools.combinations(names, key_count):
            remaining = max(0, _repeated_time_count(table, times, keys) - copy_count)
            # A further key must part the rest into real series, and not by chance.
            is_close = remaining <= MAX_REMAINING_SHARE * clash_count
            if is_close and _are_series(table, times, keys, may_be_sparse and not nearly_enough):
                ranks[keys] = remaining, len(list(split_series(table, times, keys)))
        best = min(ranks, key=ranks.__getitem__, default=())
        if best and ranks[best][0] == 0:
            return best
        if nearly_enough:
            break
        nearly_enough = best
    return nearly_enough


def find_unforced_key(table: DataTable, times: Array, candidates: list[str]) -> str | None:
    """A column of words that may name series which share no time: they take turns, or follow one another.

    It may as well name shifts or eras of one series, so only the user can tell.
    """
    usual_interval = np.median(np.diff(np.unique(times[~np.isnan(times)])))
    for name in _possible_keys(table, candidates):
        if table[name].is_numeric or set(table[name].unique_texts.str.to_lowercase()) <= _CALENDAR_WORDS:
            continue
        all_times = sorted((series.times for series in split_series(table, times, [name])), key=np.min)
        if min(map(len, all_times)) < MIN_SERIES_LENGTH:
            continue
        intervals = np.concatenate([np.diff(series_times) for series_times in all_times])
        is_regular = np.isclose(intervals, np.median(intervals), rtol=0.1).mean() >= MIN_REGULAR_SHARE
        take_turns = is_regular and np.median(intervals) > 1.5 * usual_interval
        follow_on = all(earlier[-1] < later[0] for earlier, later in itertools.pairwise(all_times))
        if take_turns or follow_on:
            return name
    return None


def _possible_keys(table: DataTable, candidates: list[str]) -> list[str]:
    """The columns of recurring values, likeliest first: words, then whole numbers, then fractions."""
    max_series = len(table) / MIN_SERIES_LENGTH
    names = [name for name in candidates if table[name].has_text and 1 < len(table[name].unique_texts) <= max_series]
    words = [name for name in names if not table[name].is_numeric]
    numbers = [name for name in names if name not in words]
    numbers.sort(key=lambda name: bool((provisional_numbers(table, name) % 1 > 0).any()))
    return (words + numbers)[:MAX_CANDIDATES]


def _copy_count(table: DataTable) -> int:
    table.prefetch(table.names)
    texts = (cells.text for cells in table.cells.values() if cells.has_text)
    return len(table) - len(set(zip(*texts, strict=True)))


def _repeated_time_count(table: DataTable, times: Array, keys: tuple[str, ...]) -> int:
    """The number of rows that have the time of an earlier row of their series."""
    return sum(int((np.diff(series.times) == 0).sum()) for series in split_series(table, times, keys))


def _are_series(table: DataTable, times: Array, keys: tuple[str, ...], may_be_sparse: bool) -> bool:
    """True if the groups are long, and, unless they `may_be_sparse`, have most of the times that they span."""
    all_times = np.unique(times[~np.isnan(times)])
    positions = [np.searchsorted(all_times, np.unique(series.times)) for series in split_series(table, times, keys)]
    lengths = list(map(len, positions))
    density = sum(lengths) / sum(np.ptp(series) + 1 for series in positions)
    return bool(np.median(lengths) >= MIN_SERIES_LENGTH and (may_be_sparse or density >= MIN_DENSITY))
