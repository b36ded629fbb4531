"""A pair of layers that lets a forecaster ignore a series' level and scale (Kim and others, 2022)."""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd.joins import concatenate
from netapix.autograd.normalization import level_and_spread
from netapix.autograd.tensor import Tensor
from netapix.errors import ShapeError
from netapix.nn.keys import Choice, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_sequence
from netapix.spec import Spec


@layer
class _Levelling(Layer):
    keeps_size: ClassVar[bool] = True
    reads: ClassVar[str] = "window"

    channels: int = key(Whole(), "How many of the sequence's first channels. A series has its targets first.", 1)
    activation: str = activation_key()
    _: KW_ONLY
    level: str = key(Choice("mean", "last"), "`last` suits a series that wanders, as a price does.", "mean")

    def _checked(self, window: Spec) -> Spec:
        if require_sequence(window).channels < self.channels:
            raise ShapeError(f"its sequence has {window.channels} channels, not {self.channels}")
        return window


class Centre(_Levelling):
    """(x - level) / deviation, with each sample's own figures over its positions. Further channels pass as they are."""

    section: ClassVar[str] = "centre"

    def output_spec(self, *inputs: Spec) -> Spec:
        return self._checked(inputs[0])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        own = inputs[0][..., : self.channels]
        others = inputs[0][..., self.channels :]
        level, spread = level_and_spread(own, self.level)
        return concatenate([(own - level) / spread, others], 2) if others.size else (own - level) / spread


class Restore(_Levelling):
    """With `from=forecast,window`: undoes the `[centre]` of that window, on a forecast of so many channels a step."""

    section: ClassVar[str] = "restore"
    arity: ClassVar[tuple[int, float]] = 2, 2

    def output_spec(self, *inputs: Spec) -> Spec:
        self._checked(inputs[1])
        if inputs[0].size % self.channels:
            raise ShapeError(f"{inputs[0].size} values are no whole number of steps of {self.channels}")
        return inputs[0]

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        forecast = inputs[0]
        level, spread = level_and_spread(inputs[1][..., : self.channels], self.level)
        return (forecast.reshape(len(forecast), -1, self.channels) * spread + level).reshape(forecast.shape)
