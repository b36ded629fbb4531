"""Guesses the *keys* of a table of time series: the columns that tell one series from another."""

import itertools

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.timelines import split_series
from netapix.formats.tables.table import DataTable

MAX_CANDIDATES = 8
MAX_KEYS = 4
MIN_SERIES_LENGTH = 5  # rows, on average
MAX_REMAINING_SHARE = 0.02  # of the rows that shared a time; reading then names the few that are left
# Where only a few rows share a time, any column might happen to part them. Then each series must be nearly unbroken.
MIN_SHARE_FOR_SPARSE_SERIES = 0.4
MIN_DENSITY = 0.8


def guess_keys(table: DataTable, times: Array, candidates: list[str]) -> tuple[str, ...]:
    """The fewest columns that part the different rows which share a time, or none."""
    if not _repeated_time_count(table, times, ()):
        return ()
    table.prefetch(table.names)
    texts = (cells.text for cells in table.cells.values() if cells.has_text)
    copy_count = len(table) - len(set(zip(*texts, strict=True)))
    clash_count = _repeated_time_count(table, times, ()) - copy_count
    if clash_count <= 0:
        return ()

    max_series = len(table) / MIN_SERIES_LENGTH
    names = [name for name in candidates if table[name].has_text and 1 < len(table[name].unique_texts) <= max_series]
    names.sort(key=lambda name: table[name].is_numeric)  # columns of words come first
    may_be_sparse = clash_count >= MIN_SHARE_FOR_SPARSE_SERIES * len(table)
    nearly_enough: tuple[str, ...] = ()
    for key_count in range(1, MAX_KEYS + 1):
        for keys in itertools.combinations(names[:MAX_CANDIDATES], key_count):
            remaining = _repeated_time_count(table, times, keys) - copy_count
            if remaining > MAX_REMAINING_SHARE * clash_count:
                continue
            # A further key must part the rest into real series, and not by chance.
            if not _are_series(table, times, keys, may_be_sparse and not nearly_enough):
                continue
            if remaining <= 0:
                return keys
            nearly_enough = nearly_enough or keys
        if nearly_enough and key_count > len(nearly_enough):
            break
    return nearly_enough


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
