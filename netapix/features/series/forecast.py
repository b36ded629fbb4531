"""Forecasting: the next steps of a series as the target, and its metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.base import InputFeature
from netapix.features.decimals import NumberFormat
from netapix.features.metrics import History, Metrics, PlotContext, bootstrap_interval, format_value
from netapix.features.numbers import ERROR_DISPLAYS, describe_mean_error, pooling_qualifier
from netapix.features.series.input import SeriesInput
from netapix.features.target import (
    Baseline,
    Head,
    PredictionView,
    Target,
    format_grouped,
    format_number,
    prediction_header,
)

MAX_PRINTED_STEPS = 24


@dataclass(frozen=True, kw_only=True)
class Forecast(Target):
    """The next steps of a series, as [step, column] flattened. NaN marks a step that has no value."""

    kind: ClassVar[str] = "forecast"
    is_selectable: ClassVar[bool] = False  # the config key `time=` chooses it, and `task=` cannot

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return {}  # its columns are read with the input

    def validate(self) -> None:
        super().validate()
        if not self.columns or self.spec.size % len(self.columns):
            raise ValueError("its forecast does not fit its shapes")

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, InputFeature]) -> Self:
        """Reuse the input window's scaling of the target columns, so that a network can copy their level over."""
        scaling = inputs[SeriesInput.kind].scaling  # its first values are those of the target columns
        horizon = self.spec.size // len(self.columns)
        return self.replace(scaling=scaling and scaling.head(len(self.columns)).tile(horizon))

    def loss(self, outputs: Tensor, targets: Tensor, head: Head, weights: Tensor | None) -> Tensor:
        """The loss with both the output and the target set to 0 where the target is missing."""
        is_present = targets.binary(targets, "equal")  # NaN is not equal to itself
        outputs = outputs.flatten().binary(is_present, "mask")
        return super().loss(outputs, targets.binary(is_present, "mask"), head, weights)

    def metrics(self) -> Metrics:
        return ForecastMetrics(self.columns)

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """The seasonal naive forecast, which a model must beat. `source` is the model's input."""
        assert isinstance(source, SeriesInput)
        season = source.series.season
        name = "the last value" if season == 1 else f"the value {season} steps before"
        return Baseline(name, source.series.naive_forecast)

    def _steps(self, output: Array) -> Array:
        """One prediction as [step, column]."""
        return output.reshape(-1, len(self.columns))

    def to_json(self, output: Array) -> dict[str, Any]:
        steps = self._steps(output)
        return {"forecast": (steps[:, 0] if steps.shape[1] == 1 else steps).tolist()}

    def to_text(self, output: Array, file: Path) -> str:
        parts = []
        for name, values in zip(self.columns, self._steps(output).T, strict=True):
            numbers = [format_number(value) for value in values]
            parts.append(f"{name} {format_list(numbers, MAX_PRINTED_STEPS)}")
        return "; ".join(parts)

    def to_view(self, output: Array) -> PredictionView:
        """A row for each step. The caller adds the time column."""
        return PredictionView(table=[self.columns, *(list(map(format_grouped, step)) for step in self._steps(output))])

    def csv_header(self) -> list[str]:
        return ["time", *prediction_header(self.columns, len(self.columns))]

    def csv_rows(self, output: Array) -> list[list[object]]:
        """A row for each step. The caller adds the time column."""
        return [[step] for step in self._steps(output)]


class ForecastMetrics(Metrics):
    """MAE and RMSE over all steps and columns that have a value.

    The truth and the prediction in a mistake, and in the plot, are those of the first column's first step.
    """

    main = "mae"  # the metric that gets a confidence interval
    greater_is_better = False
    displays: ClassVar = ERROR_DISPLAYS

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns = columns
        self.history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        errors = outputs.astype(np.float64) - targets
        self.history.append(
            absolute=np.nanmean(abs(errors), axis=1),
            squared=np.nanmean(np.square(errors), axis=1),
            truth=targets[:, 0],
            prediction=outputs[:, 0],
        )

    def compute(self) -> dict[str, Any]:
        return {"mae": self.history["absolute"].mean(), "rmse": math.sqrt(self.history["squared"].mean())}

    def interval(self) -> list[float]:
        """The MAE's 95% confidence interval, by a block bootstrap, since neighbouring errors are correlated."""
        return bootstrap_interval(self.history["absolute"], in_time_order=True)

    def describe(self, value: float) -> str:
        return describe_mean_error(value)

    @property
    def qualifier(self) -> str:
        return pooling_qualifier(self._columns)

    def sample_errors(self) -> Array:
        return self.history["absolute"]

    def mistake(self, index: int) -> dict[str, Any]:
        return {
            "truth": float(self.history["truth"][index]),
            "prediction": float(self.history["prediction"][index]),
            "error": float(self.history["absolute"][index]),
        }

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        """The error over the whole forecast, by which mistakes are ranked, and then its first value."""
        text = f"off by {format_value(mistake['error'])} on average"
        if math.isnan(mistake["truth"]):
            return text
        return f"{text}; for the first {self._columns[0]} it {super().format_mistake(mistake)}"

    def plot(self, context: PlotContext, path: Path) -> None:
        """Plot the first series with the model's forecast and the naive one."""
        from netapix.plotting import charts

        naive = context.baseline
        assert isinstance(naive, ForecastMetrics) and context.series is not None and context.times is not None
        rows = context.series == context.series[0]
        forecasts = {
            "forecast": self.history["prediction"][rows],
            context.baseline_name: naive.history["prediction"][rows],
        }
        error = format_value(self.compute()["mae"])
        naive_error = format_value(naive.compute()["mae"])
        title = f"Mean error {error}, where the naive forecast has {naive_error}"
        charts.forecasts(context.times[rows], self.history["truth"][rows], forecasts, self._columns[0], title, path)
