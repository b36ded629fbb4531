"""The metrics of forecasts: overall, by step, by series and by target, each beside the seasonal naive forecast."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.errors import format_list, pluralize
from netapix.features.metrics import (
    Display,
    History,
    Metrics,
    PlotContext,
    TextTable,
    bootstrap_interval,
    format_contrast,
    format_share,
    format_value,
)
from netapix.features.numbers import ERROR_DISPLAYS, describe_mean_error, pooling_qualifier
from netapix.features.series.backtest import Backtest
from netapix.features.series.timelines import in_file_order

MAX_LISTED_STEPS = 24
MAX_LISTED_SERIES = 10
MAX_PLOTTED_TARGETS = 4
MAX_COVERAGE_SHORTFALL = 0.15  # below the share that a band is meant to hold, before a warning
MIN_VALUES_TO_JUDGE_COVERAGE = 50
_STEP, _TARGET = 1, 2  # axes of [sample, step, target]


class ForecastMetrics(Metrics):
    """MAE, RMSE, MASE and coverage over all values that have a truth. Without a `backtest`, only the first two."""

    main = "mae"
    greater_is_better = False
    displays: ClassVar = ERROR_DISPLAYS | {
        "mase": Display(
            "MASE",
            "{:.4f}".format,
            "MASE is each series' mean error over how much it has differed from one season to the next, "
            "so small series count as much as large ones.",
        ),
        "coverage": Display("within the band", format_share, "The band lies between the outer quantiles."),
    }
    details = ("by_step", "by_series", "by_target")

    def __init__(self, columns: tuple[str, ...], levels: Sequence[float], backtest: Backtest | None = None) -> None:
        """`levels` are those of the quantiles, and `backtest` describes all the samples that `update` will get."""
        self._columns = columns
        self._levels = levels
        self._backtest = backtest
        self._history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        """`outputs` has the quantiles after the forecast, except for a baseline's."""
        shape = (len(targets), -1, len(self._columns))
        truth = targets.reshape(shape).astype(np.float64)
        self._history.append(truth=truth, outputs=outputs.reshape(len(truth), -1, *truth.shape[1:]))

    # Arrays of [sample, step, target], with NaN where there is no truth

    @property
    def _truth(self) -> Array:
        return self._history["truth"]

    @property
    def _forecast(self) -> Array:
        return self._history["outputs"][:, 0]

    @property
    def _band(self) -> tuple[Array, Array] | None:
        """The lowest and the highest quantile, if there are two."""
        outputs = self._history["outputs"]
        return (outputs[:, 1], outputs[:, -1]) if outputs.shape[1] > 2 else None

    @functools.cached_property
    def _errors(self) -> Array:
        return abs(self._forecast - self._truth)

    @functools.cached_property
    def _scaled_errors(self) -> Array:
        """The errors in units of their series' `mase_scales`, or as they are if no series has one."""
        backtest = self._backtest
        if backtest is None or np.isnan(backtest.mase_scales).all():
            return self._errors
        return self._errors / backtest.mase_scales[backtest.series_indices, None]

    # Figures

    def compute(self) -> dict[str, Any]:
        """It is called after the last `update`."""
        return self._values

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            "mae": _mean(_mean_by_sample(self._errors)),
            "rmse": math.sqrt(np.nanmean(_mean_by_sample(self._errors**2))),
        }
        backtest = self._backtest
        if backtest is None:
            return values
        sums = self._sums_by_series(backtest)
        everything = slice(None)

        def figures(series: Any = everything, step: Any = everything, target: Any = everything) -> dict[str, Any]:
            part = {name: array[series, step, target] for name, array in sums.items()}
            return _figures(part, backtest.mase_scales[series, target])

        overall = figures()
        values |= {"mase": overall["mase"], "coverage": overall["coverage"]}
        values["by_step"] = [
            {"step": step + 1} | figures(step=slice(step, step + 1)) for step in range(backtest.series.horizon)
        ]
        values["by_series"] = [
            {"series": backtest.timelines[index].ids} | figures(series=slice(index, index + 1))
            for index in in_file_order(backtest.timelines)
            if sums["count"][index].any()
        ]
        values["by_target"] = [
            {"target": name} | figures(target=slice(index, index + 1)) for index, name in enumerate(self._columns)
        ]
        self._baseline_figures = {name: overall[f"baseline_{name}"] for name in ("mae", "mase")}
        return values

    def _sums_by_series(self, backtest: Backtest) -> dict[str, Array]:
        """Sums over each series' samples, as [series, step, target]."""
        truth = self._truth
        terms = {
            "count": ~np.isnan(truth),
            "error": self._errors,
            "baseline_error": abs(backtest.naive.reshape(truth.shape) - truth),
        }
        if self._band:
            lower, upper = self._band
            terms["covered"] = (lower <= truth) & (truth <= upper)
        sums = {name: np.zeros((len(backtest.timelines), *truth.shape[1:])) for name in terms}
        indices, first_samples = np.unique(backtest.series_indices, return_index=True)
        for name, term in terms.items():
            sums[name][indices] = np.add.reduceat(np.nan_to_num(term), first_samples, dtype=float)
        return sums

    def interval(self) -> list[float]:
        """The MAE's 95% confidence interval, by a block bootstrap, since neighbouring errors are correlated."""
        return bootstrap_interval(_mean_by_sample(self._errors), in_time_order=True)

    def describe(self, value: float) -> str:
        return describe_mean_error(value)

    @property
    def qualifier(self) -> str:
        return pooling_qualifier(self._columns)

    def warnings(self, baseline_name: str) -> list[str]:
        """That the model is no better than the naive forecast, or that its band is too narrow."""
        values = self._values
        warnings = []
        name = "mae" if values["mase"] is None else "mase"
        baseline_value = self._baseline_figures[name]
        if values[name] >= baseline_value:
            display = self.displays[name]
            warnings.append(
                f"the model does not beat the naive forecast, which repeats {baseline_name}: its {display.title} is "
                f"{display.format(values[name])}, against {display.format(baseline_value)}"
            )
        if values["coverage"] is not None and np.isfinite(self._truth).sum() >= MIN_VALUES_TO_JUDGE_COVERAGE:
            intended = self._levels[-1] - self._levels[0]
            if values["coverage"] < intended - MAX_COVERAGE_SHORTFALL:
                warnings.append(f"the band holds {values['coverage']:.0%} of the truths, and not {intended:.0%}")
        return warnings

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        steps = [entry for entry in values["by_step"] if entry["mae"] is not None]
        if len(steps) > 1:
            listed = np.unique(np.linspace(0, len(steps) - 1, MAX_LISTED_STEPS).round().astype(int)).tolist()
            yield _table("By step", "step", [(str(steps[index]["step"]), steps[index]) for index in listed])
        all_series = sorted(values["by_series"], key=_lead_over_baseline)
        if len(all_series) > 1:
            behind = sum(entry["mae"] > entry["baseline_mae"] for entry in all_series)
            title = f"By series, worst first: the naive forecast is better in {behind:,} of {len(all_series):,}"
            named = [(_series_name(entry["series"]), entry) for entry in all_series[:MAX_LISTED_SERIES]]
            yield _table(title, ", ".join(all_series[0]["series"]), named)
        if len(self._columns) > 1:
            yield _table("By target", "target", [(entry["target"], entry) for entry in values["by_target"]])

    # Mistakes

    def sample_errors(self) -> Array:
        """Each forecast's largest error, in units of its own series."""
        return np.nan_to_num(self._scaled_errors).max(axis=(_STEP, _TARGET))

    def worst(self, count: int) -> list[int]:
        """Of the forecasts that overlap and miss the same value, only the worst is listed."""
        assert self._backtest
        errors = self.sample_errors()
        indices: dict[tuple[int, ...], int] = {}
        for index in np.argsort(-errors, kind="stable").tolist():
            if len(indices) == count or errors[index] == 0:
                break
            step, target = self._worst_value(index)
            value = self._backtest.series_indices[index], self._backtest.starts[index] + step, target
            indices.setdefault(value, index)
        return list(indices.values())

    def _worst_value(self, index: int) -> tuple[int, int]:
        """The step and the target of a forecast's largest error."""
        return divmod(int(np.nan_to_num(self._scaled_errors[index], nan=-1).argmax()), len(self._columns))

    def mistake(self, index: int) -> dict[str, Any]:
        """`error` is the mean over the whole forecast, and the other fields are about its worst value."""
        assert self._backtest
        step, target = self._worst_value(index)
        timeline = self._backtest.timelines[self._backtest.series_indices[index]]
        (time,) = timeline.format_times(self._backtest.starts[[index]] + step)
        return {
            "truth": float(self._truth[index, step, target]),
            "prediction": float(self._forecast[index, step, target]),
            "error": float(np.nanmean(self._errors[index])),
            "series": timeline.ids,
            "target": self._columns[target],
            "step": step + 1,
            "time": time,
        }

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        subject = mistake["target"]
        if mistake["series"]:
            subject += f" of {_series_name(mistake['series'])}"
        if self._truth.shape[_STEP] > 1:
            subject += f" at {mistake['time']}, {pluralize(mistake['step'], 'step')} ahead"
        return f"{subject}: {format_contrast(mistake['prediction'], mistake['truth'])}"

    # The plot

    def plot(self, context: PlotContext, path: Path) -> None:
        """Plot a typical series and the worst one, or each target of a single series, and the error by step."""
        from netapix.features.series.panels import backtest_panel
        from netapix.plotting import forecasts

        assert self._backtest
        panels = []
        for (series, target), remark in self._plotted_pairs(self._backtest).items():
            panel = backtest_panel(self._backtest, self._history["outputs"], series, target)
            panels.append(panel._replace(title=f"{panel.title}{remark}"))

        values = self._values
        name = "mae" if values["mase"] is None or len(values["by_series"]) == len(self._columns) == 1 else "mase"
        display = self.displays[name]
        by_step = {
            label: np.array([entry[field] for entry in values["by_step"]], float)
            for label, field in (("forecast", name), (context.baseline_name, f"baseline_{name}"))
        }
        title = (
            f"{display.title[0].upper()}{display.title[1:]} {display.format(values[name])}, "
            f"where the naive forecast has {display.format(self._baseline_figures[name])}"
        )
        if values["coverage"] is not None:
            title += f"; {values['coverage']:.0%} within the band"
        forecasts.backtest(panels, self._levels, by_step, display.title, title, path)

    def _plotted_pairs(self, backtest: Backtest) -> dict[tuple[int, int], str]:
        """The series and the target of each panel, with a remark for its title."""
        sums = self._sums_by_series(backtest)
        counts = sums["count"].sum(axis=_STEP)
        scored_pairs = [(series, target) for series, target in np.argwhere(counts).tolist()]
        if len(scored_pairs) <= MAX_PLOTTED_TARGETS:
            return dict.fromkeys(scored_pairs, "")
        mase = np.nan_to_num(sums["error"].sum(axis=_STEP) / np.maximum(counts, 1) / backtest.mase_scales)
        ranked = sorted(scored_pairs, key=mase.__getitem__)
        return {ranked[len(ranked) // 2]: ", a typical one", ranked[-1]: ", the worst"}


def _mean_by_sample(values: Array) -> Array:
    return np.nanmean(values, axis=(_STEP, _TARGET))


def _mean(values: Array) -> float | None:
    """The mean of the values that are not NaN, if there are any."""
    present = values[~np.isnan(values)]
    return float(present.mean()) if len(present) else None


def _figures(sums: Mapping[str, Array], scales: Array) -> dict[str, float | None]:
    """The figures of some `sums` of [series, step, target]. `scales` are MASE's, as [series, target]."""
    counts = sums["count"].sum(axis=_STEP)
    total_count = counts.sum()
    figures = {}
    for prefix in ("", "baseline_"):
        errors = sums[f"{prefix}error"].sum(axis=_STEP)
        figures[f"{prefix}mae"] = float(errors.sum() / total_count) if total_count else None
        figures[f"{prefix}mase"] = _mean(errors / np.where(counts, counts, np.nan) / scales)
    has_coverage = "covered" in sums and total_count
    return figures | {"coverage": float(sums["covered"].sum() / total_count) if has_coverage else None}


def _lead_over_baseline(figures: Mapping[str, Any]) -> float:
    """From -1, where only the naive forecast is exact, to 1, where only the model is."""
    return (figures["baseline_mae"] - figures["mae"]) / (figures["baseline_mae"] + figures["mae"] or 1)


def _series_name(ids: Mapping[str, str]) -> str:
    return format_list(list(ids.values()))


def _table(title: str, heading: str, entries: Sequence[tuple[str, Mapping[str, Any]]]) -> TextTable:
    """A row for each named entry of figures."""
    mase = ForecastMetrics.displays["mase"]
    columns = {
        "mae": Display("mean error", format_value),
        "baseline_mae": Display("naive", format_value),
        "mase": mase,
        "baseline_mase": mase._replace(title="naive"),
    }
    if any(figures["coverage"] is not None for _, figures in entries):
        columns["coverage"] = ForecastMetrics.displays["coverage"]
    rows = [
        [name, *(display.format(figures[field]) for field, display in columns.items())] for name, figures in entries
    ]
    return TextTable(title, [[heading, *(display.title for display in columns.values())], *rows])
