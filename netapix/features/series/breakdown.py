"""The errors of a backtest by step, by series and by target, each beside those of the naive forecast."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.metrics import Display, TextTable, format_share
from netapix.features.series.backtest import Backtest
from netapix.features.series.timelines import in_file_order

MASE = Display(
    "MASE",
    "{:.4f}".format,
    "MASE is each series' mean error over how much it has differed from one season to the next, "
    "so small series count as much as large ones.",
)
COVERAGE = Display("within the band", format_share, "The band lies between the outer quantiles.")
MAX_LISTED_STEPS = 24
MAX_LISTED_SERIES = 10
_ALL = slice(None)

Entry = dict[str, Any]


class Breakdown:
    """Sums over each series' samples, as [series, step, target], from which any part's metrics follow."""

    def __init__(self, backtest: Backtest, truth: Array, outputs: Array) -> None:
        """`truth` is [sample, step, target], and `outputs` [sample, forecast and quantiles, step, target]."""
        self._backtest = backtest
        self._counts = self._sum_by_series(~np.isnan(truth))
        self._errors = self._sum_by_series(abs(outputs[:, 0] - truth))
        self._baseline_errors = self._sum_by_series(abs(backtest.naive.reshape(truth.shape) - truth))
        has_band = outputs.shape[1] > 2
        self._covered = self._sum_by_series((outputs[:, 1] <= truth) & (truth <= outputs[:, -1])) if has_band else None

    def _sum_by_series(self, values: Array) -> Array:
        sums = np.zeros((len(self._backtest.timelines), *values.shape[1:]))
        indices, first_samples = np.unique(self._backtest.series_indices, return_index=True)
        sums[indices] = np.add.reduceat(np.nan_to_num(values), first_samples, dtype=float)
        return sums

    def metrics(self, series: slice = _ALL, step: slice = _ALL, target: slice = _ALL) -> Entry:
        """The metrics of one part. Each is None where there is nothing to measure."""
        part = series, step, target
        counts = self._counts[part].sum(axis=1)
        total_count = counts.sum()
        scales = self._backtest.mase_scales[series, target]
        entry: Entry = {}
        for prefix, sums in (("", self._errors), ("baseline_", self._baseline_errors)):
            errors = sums[part].sum(axis=1)
            is_scaled = (counts > 0) & ~np.isnan(scales)
            scaled_errors = errors[is_scaled] / counts[is_scaled] / scales[is_scaled]
            entry[f"{prefix}mae"] = float(errors.sum() / total_count) if total_count else None
            entry[f"{prefix}mase"] = float(scaled_errors.mean()) if is_scaled.any() else None
        entry["coverage"] = None
        if self._covered is not None and total_count:
            entry["coverage"] = float(self._covered[part].sum() / total_count)
        return entry

    def to_json(self) -> dict[str, list[Entry]]:
        series = self._backtest.series
        timelines = self._backtest.timelines
        scored = [index for index in in_file_order(timelines) if self._counts[index].any()]
        return {
            "by_step": [{"step": step + 1} | self.metrics(step=_only(step)) for step in range(series.horizon)],
            "by_series": [{"series": timelines[index].ids} | self.metrics(series=_only(index)) for index in scored],
            "by_target": [
                {"target": name} | self.metrics(target=_only(index)) for index, name in enumerate(series.target_names)
            ],
        }

    def mase_by_pair(self) -> dict[tuple[int, int], float]:
        """The MASE of each scored pair of a series and a target, or 0 where it has none."""
        counts = self._counts.sum(axis=1)
        mase = np.nan_to_num(self._errors.sum(axis=1) / np.maximum(counts, 1) / self._backtest.mase_scales)
        return {(series, target): mase[series, target] for series, target in np.argwhere(counts).tolist()}


def format_tables(lists: Mapping[str, list[Entry]]) -> Iterator[TextTable]:
    """A table for each list of `Breakdown.to_json` that has several entries."""
    steps = [entry for entry in lists["by_step"] if entry["mae"] is not None]
    if len(steps) > 1:
        listed = np.unique(np.linspace(0, len(steps) - 1, MAX_LISTED_STEPS).round().astype(int)).tolist()
        yield _table("By step", "step", [(str(steps[index]["step"]), steps[index]) for index in listed])
    all_series = sorted(lists["by_series"], key=_lead_over_baseline)
    if len(all_series) > 1:
        behind = sum(entry["mae"] > entry["baseline_mae"] for entry in all_series)
        title = f"By series, worst first: the naive forecast is better in {behind:,} of {len(all_series):,}"
        named = [(format_list(list(entry["series"].values())), entry) for entry in all_series[:MAX_LISTED_SERIES]]
        yield _table(title, ", ".join(all_series[0]["series"]), named)
    if len(lists["by_target"]) > 1:
        yield _table("By target", "target", [(entry["target"], entry) for entry in lists["by_target"]])


def _only(index: int) -> slice:
    return slice(index, index + 1)


def _lead_over_baseline(entry: Entry) -> float:
    """In MASE, or else 0."""
    return 0 if entry["mase"] is None else entry["baseline_mase"] - entry["mase"]


def _table(title: str, heading: str, named_entries: Sequence[tuple[str, Entry]]) -> TextTable:
    columns = {
        "mae": Display("mean error"),
        "baseline_mae": Display("naive"),
        "mase": MASE,
        "baseline_mase": MASE._replace(title="naive"),
    }
    if any(entry["coverage"] is not None for _, entry in named_entries):
        columns["coverage"] = COVERAGE
    rows = [[heading, *(display.title for display in columns.values())]]
    for name, entry in named_entries:
        rows.append([name, *(display.format(entry[field]) for field, display in columns.items())])
    return TextTable(title, rows)
