"""`Forecast`: the next steps of a series as the target.

The network's output is [step, 1 + level, column]: for each step the forecast, and then the widths of its quantiles. A
decoded output is [1 + level, step, column], so that it starts with the forecast, which is all that `predict` gives.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import ConfigError, format_list
from netapix.features.base import InputFeature
from netapix.features.decimals import NumberFormat
from netapix.features.metrics import Metrics
from netapix.features.scaling import SampleScaling
from netapix.features.series import quantiles
from netapix.features.series.backtest import Backtest
from netapix.features.series.input import SeriesInput
from netapix.features.series.metrics import ForecastMetrics
from netapix.features.series.shrinkage import choose_shrinkage
from netapix.features.target import (
    Baseline,
    Head,
    HeldOut,
    PredictionView,
    Target,
    format_grouped,
    format_number,
    prediction_header,
)
from netapix.spec import Spec

MAX_PRINTED_STEPS = 24
MAX_SCALED_TARGET = 100  # the first sale after a run of zeros may be any multiple of its scale, and swamp the loss


@dataclass(frozen=True, kw_only=True)
class Forecast(Target):
    """The next steps of a series. The truth is [step, column] flattened, with NaN for a step that has no value."""

    kind: ClassVar[str] = "forecast"
    is_selectable: ClassVar[bool] = False  # the config key `time=` chooses it, and `task=` cannot

    levels: tuple[float, ...] = ()  # of the quantiles, ascending
    factors: tuple[float, ...] = ()  # of their widths, as [level, column]; none before calibration
    shrinkage: tuple[float, ...] = ()  # for each column, the share of the network's correction that is used
    has_prior: bool = False  # the network corrects a classical forecast
    nonnegative: tuple[str, ...] = ()  # the columns that are never forecast below 0
    counts: tuple[str, ...] = ()  # those of them that had no value between 0 and 1
    sample_scaling: SampleScaling | None = None  # in place of `scaling`
    needs_float64: bool = False

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return {}  # its columns are read with the input

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.needs_float64 else super().dtype

    @property
    def answer_spec(self) -> Spec:
        return Spec.of(self.spec.size // (1 + len(self.levels))) if self.levels else self.spec

    @property
    def decoded_spec(self) -> Spec:
        return self.spec

    @property
    def horizon(self) -> int:
        return self.answer_spec.size // len(self.columns)

    @property
    def decodes_by_sample(self) -> bool:
        return bool(self.sample_scaling or self.levels or self.nonnegative)

    @property
    def is_identity(self) -> bool:
        return super().is_identity and not self.decodes_by_sample

    def validate(self) -> None:
        super().validate()
        if not self.columns or self.spec.size % (len(self.columns) * (1 + len(self.levels))):
            raise ValueError("its forecast does not fit its shapes")
        are_levels_valid = list(self.levels) == sorted(set(self.levels)) and all(0 < level < 1 for level in self.levels)
        are_factors_valid = len(self.factors) in (0, len(self.levels) * len(self.columns))
        if not (are_levels_valid and are_factors_valid and min(self.factors, default=1) > 0):
            raise ValueError("its quantiles are malformed")
        if len(self.shrinkage) not in (0, len(self.columns)):
            raise ValueError("its 'shrinkage' is malformed")

    def check_inputs(self, inputs: Mapping[str, InputFeature]) -> None:
        source = inputs.get(SeriesInput.kind)
        if not isinstance(source, SeriesInput) or self.sample_scaling not in (None, source.series.output_scaling):
            raise ValueError("its forecast does not fit its series")

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"target_shape": self.answer_spec.shape, "quantiles": self.levels}

    # Training

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, InputFeature]) -> Self:
        """Take the scaling from the input, be it global or by sample, so that a network can copy a level over."""
        source = inputs[SeriesInput.kind]
        assert isinstance(source, SeriesInput)
        if source.series.is_scaled_by_series:
            return self.replace(sample_scaling=source.series.output_scaling, needs_float64=source.needs_float64)
        column_count = len(self.columns)  # the input's first values are those of the target columns
        return self.replace(
            scaling=source.scaling and source.scaling.head(column_count).tile(self.spec.size // column_count)
        )

    def warm_start(self, previous: Target) -> Target:
        """Keep the warm-start model's calibration, since that model may have learnt the samples that are held out."""
        is_alike = isinstance(previous, Forecast) and (previous.levels, previous.columns) == (self.levels, self.columns)
        return self.with_calibration_of(previous) if is_alike else self

    def check_head(self, head: Head, mixup: bool) -> None:
        super().check_head(head, mixup)
        if self.levels and head.activation != "linear":
            raise ConfigError(
                "quantiles= needs a last layer without an activation; nonnegative= keeps forecasts above 0"
            )

    def units(self, inputs: Mapping[str, Array]) -> tuple[Array, Array]:
        """The centre and the scale of the forecasts for a batch, as [sample or 1, step or 1, 1, column]."""
        column_count = len(self.columns)
        if self.sample_scaling:
            centre, scale = self.sample_scaling.gather(inputs[SeriesInput.kind])
        elif self.scaling:
            centre, scale = (values[None] for values in self.scaling.head(column_count).arrays)
        else:
            centre, scale = np.zeros((1, column_count)), np.ones((1, column_count))
        shape = (len(centre), -1, 1, column_count)
        return centre.reshape(shape), scale.reshape(shape)

    def encode_batch(self, targets: Array, inputs: Mapping[str, Array]) -> Array:
        centre, scale = self.units(inputs)
        encoded = (self._by_step(targets) - centre) / scale
        if self.sample_scaling:
            encoded = encoded.clip(-MAX_SCALED_TARGET, MAX_SCALED_TARGET)
        return encoded.reshape(targets.shape).astype(np.float32)

    def _by_step(self, values: Array) -> Array:
        """A batch of truths or of the network's outputs, as [sample, step, 1 or 1 + level, column]."""
        return values.reshape(len(values), self.horizon, -1, len(self.columns))

    def loss(self, outputs: Tensor, targets: Tensor, head: Head, weights: Tensor | None) -> Tensor:
        """The loss of the forecast, plus the quantiles' pinball loss. A missing target adds nothing to either."""
        is_present = targets.binary(targets, "equal")  # NaN is not equal to itself
        targets = targets.binary(is_present, "mask")
        if not self.levels:
            return super().loss(outputs.flatten().binary(is_present, "mask"), targets, head, weights)

        shape = (len(outputs), self.horizon, -1, len(self.columns))
        outputs = outputs.reshape(shape)
        forecast = outputs[:, :, :1].flatten().binary(is_present, "mask")
        residuals = (targets - forecast.detach()).reshape(shape)  # the quantiles follow the forecast, and never move it
        value_weights = is_present if weights is None else is_present * weights.reshape(-1, 1)
        pinball = quantiles.pinball_loss(outputs[:, :, 1:], residuals, value_weights.reshape(shape), self.levels)
        return super().loss(forecast, targets, head, weights) + pinball

    @property
    def needs_calibration(self) -> bool:
        return bool(self.levels) or self.has_prior

    def calibrate(self, held_out: HeldOut) -> Self:
        """Fit how much of the network's correction to use, and then the widths of the quantiles.

        The calibration of a warm start is only ever made more cautious.
        """
        outputs = self._by_step(held_out.outputs)
        truth = self._by_step(held_out.targets)
        shrinkage = np.ones(len(self.columns))
        if self.has_prior:
            shrinkage = choose_shrinkage(outputs[:, :, 0], truth[:, :, 0])
            shrinkage = np.minimum(shrinkage, self.shrinkage or 1)
        offsets = quantiles.to_offsets(outputs[:, :, 1:], self.levels)
        assert held_out.backtest
        residuals = truth - shrinkage * outputs[:, :, :1]
        factors = quantiles.fit_factors(offsets, residuals, self.levels, held_out.backtest.horizon_count)
        factors = np.maximum(factors.ravel(), self.factors or 0)
        return self.replace(shrinkage=tuple(shrinkage.tolist()), factors=tuple(factors.tolist()))

    def with_calibration_of(self, other: Target) -> Self:
        assert isinstance(other, Forecast)
        return self.replace(shrinkage=other.shrinkage, factors=other.factors)

    # Evaluation

    def metrics(self) -> Metrics:
        return ForecastMetrics(self.columns, self.levels)

    def backtest_metrics(self, backtest: Backtest | None) -> Metrics:
        return ForecastMetrics(self.columns, self.levels, backtest)

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """The seasonal naive forecast, which a model must beat. `source` is the model's input."""
        assert isinstance(source, SeriesInput)
        season = source.series.season
        name = "the last value" if season == 1 else f"the value {season} steps before"
        return Baseline(name, source.series.naive_forecast)

    def baseline_outputs(self, predictions: Array, inputs: Mapping[str, Array]) -> Array:
        """The naive forecast, with the quantiles of a network that has learnt nothing."""
        forecast = self._by_step(np.nan_to_num(self.encode_batch(predictions, inputs)))
        return np.pad(forecast, [(0, 0), (0, 0), (0, len(self.levels)), (0, 0)]).reshape(len(forecast), -1)

    # Predictions

    @property
    def width_factors(self) -> Array:
        """The factors as [level, column], which are 1 before calibration."""
        shape = (len(self.levels), len(self.columns))
        return np.reshape(self.factors, shape) if self.factors else np.ones(shape)

    @property
    def zero_thresholds(self) -> Array:
        """The value below which each line becomes 0, as [1 + level, column].

        A count's lower quantile of 0.01 would leave the likeliest truth, 0, outside of the band.
        """
        is_lower = np.array([False, *(level < 0.5 for level in self.levels)])[:, None]
        is_count = np.isin(self.columns, self.counts)
        bounds = np.array([0 if name in self.nonnegative else -np.inf for name in self.columns])
        return np.where(is_lower & is_count, 0.5, bounds)

    def decode_batch(self, outputs: Array, inputs: Mapping[str, Array]) -> Array:
        outputs = self._by_step(outputs)
        forecast = outputs[:, :, :1] * np.array(self.shrinkage or 1.0)
        offsets = quantiles.to_offsets(outputs[:, :, 1:], self.levels) * self.width_factors
        lines = np.concatenate([forecast, forecast + quantiles.without_crossing(offsets, self.levels)], axis=2)
        centre, scale = self.units(inputs)
        lines = lines * scale + centre
        lines = np.where(lines < self.zero_thresholds, 0, lines)
        return lines.swapaxes(1, 2).reshape(len(lines), self.spec.size).astype(self.dtype)

    def to_answer(self, decoded: Array) -> Array:
        return decoded[..., : self.answer_spec.size] if self.levels else decoded

    def lines(self, output: Array) -> Array:
        """One decoded output as [1 + level, step, column]."""
        return output.reshape(-1, self.horizon, len(self.columns))

    def to_json(self, output: Array) -> dict[str, Any]:
        lines = self.lines(output)
        forecast, *bounds = (lines[..., 0] if len(self.columns) == 1 else lines).tolist()
        fields = {"forecast": forecast}
        if self.levels:
            fields["quantiles"] = dict(zip(map(str, self.levels), bounds, strict=True))
        return fields

    def to_text(self, output: Array, file: Path) -> str:
        parts = []
        for name, (forecast, *bounds) in zip(self.columns, self.lines(output).transpose(2, 0, 1), strict=True):
            numbers = [format_number(value) for value in forecast]
            if bounds:
                outer = np.transpose(bounds if len(bounds) == 1 else [bounds[0], bounds[-1]])
                bands = [" to ".join(map(format_number, ends)) for ends in outer]
                numbers = [f"{number} ({band})" for number, band in zip(numbers, bands, strict=True)]
            parts.append(f"{name} {format_list(numbers, MAX_PRINTED_STEPS)}")
        return "; ".join(parts)

    def to_view(self, output: Array) -> PredictionView:
        """A row for each step. The caller adds the time column."""
        header = []
        for name in self.columns:
            header += [name, *(f"quantile {level}" for level in self.levels)]
        steps = self.lines(output).transpose(1, 2, 0).reshape(self.horizon, -1)
        return PredictionView(table=[header, *(list(map(format_grouped, step)) for step in steps)])

    def csv_header(self) -> list[str]:
        return ["time", *prediction_header(self.columns, len(self.columns))]

    def csv_rows(self, output: Array) -> list[list[object]]:
        """A row for each step. The caller adds the time column."""
        return [[step] for step in self.lines(output)[0]]

    def appended_csv_header(self) -> list[str]:
        suffixes = [""] if len(self.columns) == 1 else [f"_{name}" for name in self.columns]
        return [f"quantile_{level}{suffix}" for level in self.levels for suffix in suffixes]

    def appended_csv_cells(self, output: Array, row: int) -> list[object]:
        return list(self.lines(output)[1:, row])
