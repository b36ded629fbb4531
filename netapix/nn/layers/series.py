"""Reversible instance normalisation (Kim and others, 2022), with which a forecaster ignores level and scale.

A *window* is the past steps that a forecast is made from, as [sample, position, channel].
"""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.normalization import level_and_std
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Choice, Integer, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_sequence
from netapix.spec import Spec


@layer
class _InstanceNorm(Layer):
    keeps_size: ClassVar[bool] = True
    reads: ClassVar[str] = "window"  # of a series input it gets this part, without the calendar

    channels: int = key(Integer(), "How many of the first channels it acts on. A series has its targets first.", 1)
    activation: str = activation_key()
    _: KW_ONLY
    level: str = key(Choice("mean", "last"), "`last` suits a series that wanders, as a price does.", "mean")

    def _check_window(self, window: Spec) -> Spec:
        if require_sequence(window).channels < self.channels:
            raise ShapeError(f"its sequence has {window.channels} channels, not {self.channels}")
        return window


class Centre(_InstanceNorm):
    """(x - level) / deviation, both taken over each sample's own positions. Further channels pass as they are."""

    section: ClassVar[str] = "centre"

    def output_spec(self, *inputs: Spec) -> Spec:
        return self._check_window(inputs[0])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        targets = inputs[0][..., : self.channels]
        covariates = inputs[0][..., self.channels :]
        level, std = level_and_std(targets, self.level)
        normalized = (targets - level) / std
        return concatenate([normalized, covariates], axis=2) if covariates.size else normalized


class Restore(_InstanceNorm):
    """With `from=forecast,window`: undoes the `[centre]` of that window, on a forecast of `channels` values a step."""

    section: ClassVar[str] = "restore"
    arity: ClassVar[tuple[int, float]] = 2, 2

    def output_spec(self, *inputs: Spec) -> Spec:
        forecast, window = inputs
        self._check_window(window)
        if forecast.size % self.channels:
            raise ShapeError(f"{forecast.size} values are no whole number of steps of {self.channels}")
        return forecast

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        forecast, window = inputs
        level, std = level_and_std(window[..., : self.channels], self.level)
        steps = forecast.reshape(len(forecast), -1, self.channels)
        return (steps * std + level).reshape(forecast.shape)
