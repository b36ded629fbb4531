"""Regression: a target of numbers, and its metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.base import InputFeature, is_tabular, iter_blocks
from netapix.features.metrics import (
    Display,
    History,
    Metrics,
    PlotContext,
    bootstrap_interval,
    format_contrast,
    format_value,
)
from netapix.features.scaling import Scaling
from netapix.features.target import MAX_PRINTED_VALUES, Target

ERROR_DISPLAYS = {
    "mae": Display("mean error"),
    "rmse": Display("root mean square error", meaning="The root mean square error counts large errors more."),
}


def describe_mean_error(value: float) -> str:
    """A mean absolute error in plain words, to four digits."""
    rounded = format_value(float(f"{value:.4g}"))
    return f"is off by {rounded} on average"


def pooling_qualifier(columns: Sequence[str]) -> str:
    """A phrase that says when an error is averaged over several columns, whose units may differ."""
    return ", over all targets together" if len(columns) > 1 else ""


@dataclass(frozen=True, kw_only=True)
class Numbers(Target):
    """One or more numbers to predict."""

    kind: ClassVar[str] = "numbers"

    @property
    def is_shape_only(self) -> bool:
        """True for plain numbers, which the network or the data may yet turn into a more specific kind of target."""
        return type(self) is Numbers  # a subclass is a kind of its own

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, InputFeature]) -> Self:
        """Standardise the target by the training `rows`, if it or an input comes from a table.

        Arrays and `.npt` samples stay unscaled.
        """
        if self.columns or is_tabular(inputs.values()):
            return self.replace(scaling=Scaling.fit(iter_blocks(values, rows)))
        return self

    def warm_start(self, previous: Target) -> Target:
        """Keep what the warm-start model's target, `previous`, has fitted, such as its scaling, if it is of this kind.

        The shape, the columns and their number format remain this data's. `fitted` makes training skip `fit`.
        """
        if type(previous) is not type(self):
            return self
        return previous.replace(
            spec=self.spec, columns=self.columns, decimal=self.decimal, grouped=self.grouped, fitted=True
        )

    def metrics(self) -> Metrics:
        return RegressionMetrics(self.columns)


class RegressionMetrics(Metrics):
    """MAE, RMSE and R²."""

    main = "mae"
    greater_is_better = False
    displays: ClassVar = ERROR_DISPLAYS | {
        "r2": Display("R²", "{:.4f}".format, "R² is 1 for perfect answers, and 0 for always answering with the mean."),
    }

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._columns = columns
        self._history = History()
        # Sums of the targets' offsets from the first one, so that a large mean cannot swamp their variance.
        self._origin: Array | None = None
        self._sum = self._sum_of_squares = np.zeros(1)
        self._squared_errors = self._absolute_errors = np.zeros(1)  # each output's sums

    def update(self, outputs: Array, targets: Array) -> None:
        errors = outputs.astype(np.float64) - targets
        self._history.append(
            absolute=abs(errors).mean(axis=1),
            squared=np.square(errors).mean(axis=1),
            targets=targets[:, :MAX_PRINTED_VALUES].astype(np.float64),
            outputs=outputs[:, :MAX_PRINTED_VALUES].astype(np.float64),
        )
        if self._origin is None:
            self._origin = targets[0].astype(np.float64)
        offsets = targets - self._origin
        self._sum = self._sum + offsets.sum(axis=0)
        self._sum_of_squares = self._sum_of_squares + np.square(offsets).sum(axis=0)
        self._squared_errors = self._squared_errors + np.square(errors).sum(axis=0)
        self._absolute_errors = self._absolute_errors + abs(errors).sum(axis=0)

    def compute(self) -> dict[str, Any]:
        count = len(self._history["squared"])
        total_sums_of_squares = self._sum_of_squares - self._sum**2 / count
        varies = total_sums_of_squares > 0  # a constant target has no R²
        r2 = 1 - self._squared_errors / np.where(varies, total_sums_of_squares, np.nan)
        values: dict[str, Any] = {
            "mae": self._history["absolute"].mean(),
            "rmse": math.sqrt(self._history["squared"].mean()),
            "r2": float(r2[varies].mean()) if varies.any() else None,  # not pooled, since units may differ
        }
        if len(r2) == len(self._columns) > 1:
            values["mae_by_column"] = dict(zip(self._columns, (self._absolute_errors / count).tolist(), strict=True))
            r2_values = [None if math.isnan(value) else value for value in r2.tolist()]
            values["r2_by_column"] = dict(zip(self._columns, r2_values, strict=True))
        return values

    def loss_warning(self, loss: str, baseline_loss: str) -> str | None:
        return f"do not rely on the model for this data: its loss is {loss}, and the mean's would be {baseline_loss}"

    def interval(self) -> list[float]:
        return bootstrap_interval(self._history["absolute"])

    def describe(self, value: float) -> str:
        return describe_mean_error(value)

    @property
    def qualifier(self) -> str:
        return pooling_qualifier(self._columns)

    def sample_errors(self) -> Array:
        return self._history["absolute"]

    def mistake(self, index: int) -> dict[str, Any]:
        return {
            "truth": self._history["targets"][index].squeeze().tolist(),
            "prediction": self._history["outputs"][index].squeeze().tolist(),
            "error": float(self._history["absolute"][index]),
        }

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        if len(self._columns) < 2:
            return super().format_mistake(mistake)
        contrasts = map(format_contrast, mistake["prediction"], mistake["truth"])
        return "; ".join(f"{name}: {contrast}" for name, contrast in zip(self._columns, contrasts, strict=False))

    def extra_rows(self, values: Mapping[str, Any]) -> dict[str, str]:
        errors = {
            f"mean error of {name}": format_value(error) for name, error in values.get("mae_by_column", {}).items()
        }
        r2_by_column = values.get("r2_by_column", {})
        return errors | {f"R² of {name}": self.displays["r2"].format(r2) for name, r2 in r2_by_column.items()}

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        values = self.compute()
        targets = self._history["targets"]
        r2_text = "" if values["r2"] is None else f", R² {values['r2']:.3f}"
        title = f"Mean error {format_value(values['mae'])}{r2_text}, on {len(targets):,} samples"
        charts.scatter(targets, self._history["outputs"], self._columns, title, path)
