"""`ForecastMetrics`: how far forecasts are off, and where most."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from netapix.backends.types import Array
from netapix.errors import format_list, pluralize
from netapix.features.metrics import History, Metrics, PlotContext, TextTable, bootstrap_interval, format_contrast
from netapix.features.numbers import ERROR_DISPLAYS, describe_mean_error, pooling_qualifier
from netapix.features.series.backtest import Backtest
from netapix.features.series.breakdown import COVERAGE, MASE, Breakdown, format_tables

MAX_COVERAGE_SHORTFALL = 0.15  # below the share that a band is meant to hold, before a warning
MIN_VALUES_TO_JUDGE_COVERAGE = 50


class ForecastMetrics(Metrics):
    """MAE and RMSE, as means over the forecasts. With a `backtest`, also MASE, coverage and their breakdowns.

    Its arrays are [sample, step, target], with NaN where there is no truth. Results are cached, so every `update`
    comes first.
    """

    main = "mae"
    greater_is_better = False
    displays: ClassVar = ERROR_DISPLAYS | {"mase": MASE, "coverage": COVERAGE}
    details = ("by_step", "by_series", "by_target")

    def __init__(self, columns: tuple[str, ...], levels: Sequence[float], backtest: Backtest | None = None) -> None:
        """`levels` are those of the quantiles, and `backtest` describes all the samples that `update` will get."""
        self._columns = columns
        self._levels = levels
        self._optional_backtest = backtest
        self._history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        """`outputs` has the quantiles after the forecast, except for a baseline's."""
        truth = targets.reshape(len(targets), -1, len(self._columns)).astype(np.float64)
        self._history.append(truth=truth, outputs=outputs.reshape(len(truth), -1, *truth.shape[1:]))

    @property
    def _backtest(self) -> Backtest:
        assert self._optional_backtest
        return self._optional_backtest

    @functools.cached_property
    def _breakdown(self) -> Breakdown:
        return Breakdown(self._backtest, self._history["truth"], self._history["outputs"])

    @functools.cached_property
    def _errors(self) -> Array:
        return abs(self._history["outputs"][:, 0] - self._history["truth"])

    @functools.cached_property
    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {
            "mae": np.nanmean(self._errors, axis=(1, 2)).mean(),
            "rmse": math.sqrt(np.nanmean(self._errors**2, axis=(1, 2)).mean()),
        }
        if self._optional_backtest is None:
            return values
        overall = self._breakdown.metrics()
        return values | {"mase": overall["mase"], "coverage": overall["coverage"]} | self._breakdown.to_json()

    def compute(self) -> dict[str, Any]:
        return self._values

    def interval(self) -> list[float] | None:
        """The MAE's 95% confidence interval, by a block bootstrap, since neighbouring errors are correlated."""
        errors = np.nanmean(self._errors, axis=(1, 2))
        return bootstrap_interval(errors, in_time_order=True) if len(errors) > 1 else None

    def describe(self, value: float) -> str:
        return describe_mean_error(value)

    @property
    def qualifier(self) -> str:
        return pooling_qualifier(self._columns)

    def warnings(self, baseline_name: str) -> list[str]:
        """That the model is no better than the naive forecast, or that its band is too narrow."""
        overall = self._breakdown.metrics()
        warnings = []
        name = "mae" if overall["mase"] is None else "mase"
        if overall[name] > 0 and overall[name] >= overall[f"baseline_{name}"]:
            display = self.displays[name]
            warnings.append(
                f"the model does not beat the naive forecast, which repeats {baseline_name}: its {display.title} is "
                f"{display.format(overall[name])}, against {display.format(overall[f'baseline_{name}'])}"
            )
        if overall["coverage"] is not None and np.isfinite(self._errors).sum() >= MIN_VALUES_TO_JUDGE_COVERAGE:
            intended = self._levels[-1] - self._levels[0]
            if overall["coverage"] < intended - MAX_COVERAGE_SHORTFALL:
                warnings.append(f"the band holds {overall['coverage']:.0%} of the truths, and not {intended:.0%}")
        return warnings

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        return format_tables(values)

    # Mistakes

    @functools.cached_property
    def _scaled_errors(self) -> Array:
        """The errors in their series' own units, with -1 for no truth. A series without such units gets the least."""
        scales = self._backtest.mase_scales
        is_unknown = np.isnan(scales)
        scales = np.where(is_unknown, 1 if is_unknown.all() else np.nanmin(scales), scales)
        return np.nan_to_num(self._errors / scales[self._backtest.series_indices, None], nan=-1)

    def sample_errors(self) -> Array:
        """Each forecast's largest error."""
        return self._scaled_errors.max(axis=(1, 2))

    def worst(self, count: int) -> list[int]:
        """The indices of the worst forecasts. Of those that overlap and miss the same value, only one is listed."""
        errors = self.sample_errors()
        indices: dict[tuple[int, ...], int] = {}
        for index in np.argsort(-errors, kind="stable").tolist():
            if len(indices) == count or errors[index] <= 0:
                break
            step, target = self._worst_value(index)
            value = self._backtest.series_indices[index], self._backtest.starts[index] + step, target
            indices.setdefault(value, index)
        return list(indices.values())

    def _worst_value(self, index: int) -> tuple[int, int]:
        """The step and the target of a forecast's largest error."""
        return divmod(int(self._scaled_errors[index].argmax()), len(self._columns))

    def mistake(self, index: int) -> dict[str, Any]:
        """A forecast's worst value. Only `error` is about the whole forecast, and is its mean."""
        step, target = self._worst_value(index)
        timeline = self._backtest.timelines[self._backtest.series_indices[index]]
        (time,) = timeline.format_times(self._backtest.starts[[index]] + step)
        return {
            "truth": float(self._history["truth"][index, step, target]),
            "prediction": float(self._history["outputs"][index, 0, step, target]),
            "error": float(np.nanmean(self._errors[index])),
            "series": timeline.ids,
            "target": self._columns[target],
            "step": step + 1,
            "time": time,
        }

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        subject = mistake["target"]
        if mistake["series"]:
            subject += f" of {format_list(list(mistake['series'].values()))}"
        if self._backtest.series.horizon > 1:
            subject += f" at {mistake['time']}, {pluralize(mistake['step'], 'step')} ahead"
        return f"{subject}: {format_contrast(mistake['prediction'], mistake['truth'])}"

    def plot(self, context: PlotContext, path: Path) -> None:
        """Plot a few series with their forecasts, and the error by step."""
        from netapix.features.series.panels import backtest_panels
        from netapix.plotting import forecasts

        panels = backtest_panels(self._backtest, self._history["outputs"], self._breakdown.mase_by_pair())
        values = self._values
        name = "mae" if values["mase"] is None or len(panels) == 1 else "mase"
        display = self.displays[name]
        by_step = {
            label: np.array([entry[field] for entry in values["by_step"]], float)
            for label, field in (("forecast", name), (context.baseline_name, f"baseline_{name}"))
        }
        title = (
            f"The {display.title} is {display.format(values[name])}, "
            f"and the naive forecast's {display.format(context.baseline.compute()[name])}"
        )
        if values["coverage"] is not None:
            title += f"; {values['coverage']:.0%} within the band"
        forecasts.backtest(panels, self._levels, by_step, display.title, title, path)
