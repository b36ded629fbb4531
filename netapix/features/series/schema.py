"""`Series`: the schema of the time series in a table, and the layout of their samples.

A sample has these parts, side by side. Those after `calendar` exist only if a config asks for them.

    window    [step, channel]  the latest steps; the last channel flags those whose target was imputed
    calendar  [value]          of the first step to forecast
    future    [step, channel]  what is known of each step to forecast; see `FutureChannels`
    static    [value]          the columns that are constant within a series; then the targets' `HISTORY_FEATURES`
    units     [2, target]      with `scaling=series`, the level and the scale of each target
    naive     [step, target]   and the naive forecast, since that window has its spikes cut off

The network sees zeros in the last two.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.scaling import SampleScaling
from netapix.features.series.calendar import FEATURE_WIDTHS, NARROW_FEATURES
from netapix.features.series.clock import Clock
from netapix.features.series.time_column import Time
from netapix.features.table.category import Category
from netapix.features.table.column import Column
from netapix.features.table.number import Number
from netapix.spec import Spec

DUPLICATE_RULES = ("few", "refuse", "last", "mean")
MAX_SEASONAL_LAGS = 3
HISTORY_FEATURES = 4  # of each target, in the part `static`: how near 0 it is, and three measures of its volatility
# The steps that a scale and a prior are taken from: this many seasons, as far as that lies between the two bounds.
CONTEXT_SEASONS = 10
MIN_CONTEXT = 40
MAX_CONTEXT = 120
MIN_CONTEXT_SEASONS = 4  # but never fewer than these


class FutureChannels(NamedTuple):
    """The widths of the groups of channels in the part `future`, in their order."""

    prior: int  # of each target: the forecast that the network corrects
    lags: int  # [lag, target]: the targets at the same point of earlier seasons
    known: int  # the columns that are known ahead
    changes: int  # for those that are numbers, how far they lie from their own past
    position: int  # within the horizon
    calendar: int


def channel_width(column: Column) -> int:
    """The number of values that a column has in one step. A category is one-hot."""
    return len(column.values) if isinstance(column, Category) else 1


@dataclass(frozen=True)
class Series:
    """The schema of one or more time series in a table. The defaults are what files without those fields mean."""

    time: Column
    keys: tuple[str, ...]  # the columns that tell one series from another
    channels: tuple[Column, ...]  # the targets come first
    targets: int  # how many of the channels are forecast
    clock: Clock
    window: int  # steps that the model sees
    horizon: int  # steps that it forecasts
    features: tuple[str, ...] = ()  # the names of the calendar features
    season: int = 1  # the naive forecast repeats the value from this many steps before
    period: int | None = None  # the steps of a season, if the config states them
    future: tuple[str, ...] = ()  # the channels that are known ahead
    static: tuple[Column, ...] = ()
    min_scales: tuple[float, ...] = ()  # only with `scaling=series`: each target's scale after nothing but zeros
    prior: str | None = None  # "theta", or None to start from the level
    nonnegative: tuple[str, ...] = ()  # the targets that are never below 0
    duplicates: str = "last"  # one of DUPLICATE_RULES, for rows that differ and share a step
    keeps_file_order: bool = False  # else forecasts are sorted by name, which the programs around an older model expect

    def validate(self) -> None:
        names = [column.name for column in self.channels]
        checks = [
            min(self.targets, self.horizon, self.season, self.seasonal_period) > 0,
            set(self.features) <= set(FEATURE_WIDTHS),
            self.season <= self.window and self.targets <= len(self.channels),
            set(self.future) <= set(names[self.targets :]),
            len(self.min_scales) in (0, self.targets) and min(self.min_scales, default=1) > 0,
            self.duplicates in DUPLICATE_RULES and self.prior in (None, "theta"),
        ]
        if not all(checks):
            raise ValueError("its 'series' is malformed")

    def replace(self, **changes: object) -> Series:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    # Columns

    @property
    def time_names(self) -> tuple[str, ...]:
        return self.time.parts if isinstance(self.time, Time) else (self.time.name,)

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.channels[: self.targets])

    @property
    def future_columns(self) -> list[Column]:
        return [column for column in self.channels if column.name in self.future]

    @functools.cached_property
    def channel_indices(self) -> dict[str, Array]:
        """Each column's channels within a step of the window."""
        return _consecutive_indices({column.name: channel_width(column) for column in self.channels})

    @functools.cached_property
    def known_channels(self) -> list[int]:
        """The window's channels that are known ahead."""
        return [int(index) for column in self.future_columns for index in self.channel_indices[column.name]]

    @functools.cached_property
    def known_number_channels(self) -> list[int]:
        numbers = [column for column in self.future_columns if isinstance(column, Number)]
        return [int(self.channel_indices[column.name][0]) for column in numbers]

    # Seasons and scales

    @property
    def is_scaled_by_series(self) -> bool:
        return bool(self.min_scales)

    @property
    def seasonal_period(self) -> int:
        """The steps of a season, for MASE and the prior. It is 1 if there is none."""
        if self.period is not None:
            return self.period
        return self.season if self.season > 1 else min(self.clock.seasons(), default=1)

    @property
    def min_history(self) -> int:
        """The steps that a forecast should have before it. A series' own scale takes two seasons to measure."""
        return max(self.window, 2 * self.seasonal_period) if self.is_scaled_by_series else self.window

    @property
    def context(self) -> int:
        """The steps that a scale and a prior are taken from: whole seasons, which cover the window."""
        period = self.seasonal_period
        steps = min(max(CONTEXT_SEASONS * period, MIN_CONTEXT), MAX_CONTEXT)
        return period * max(MIN_CONTEXT_SEASONS, math.ceil(max(steps, self.window) / period))

    @functools.cached_property
    def lag_steps(self) -> Array:
        """For each step to forecast, the window's steps at the same point of earlier seasons, as [step, lag]."""
        steps = np.arange(self.horizon)
        lags = []
        for period in sorted({self.seasonal_period, *self.clock.seasons()}):
            for count in range(1, min(MAX_SEASONAL_LAGS, self.window // period) + 1):
                lags.append(self.window - count * period + steps % period)
        return np.array(lags, int).reshape(-1, self.horizon).T

    # The layout of a sample

    @property
    def window_spec(self) -> Spec:
        return Spec.of(self.window, sum(map(channel_width, self.channels)) + 1)

    @property
    def step_features(self) -> list[str]:
        """The calendar features that each step of the part `future` has."""
        return [name for name in self.features if name in NARROW_FEATURES]

    @functools.cached_property
    def future_channels(self) -> FutureChannels:
        return FutureChannels(
            prior=self.targets * self.is_scaled_by_series,
            lags=self.targets * self.lag_steps.shape[1],
            known=len(self.known_channels),
            changes=len(self.known_number_channels),
            position=2,
            calendar=sum(FEATURE_WIDTHS[name] for name in self.step_features),
        )

    @functools.cached_property
    def parts(self) -> dict[str, Spec]:
        """The shape of each part of a sample, in their order. One that does not exist has the size 0."""
        has_future = self.is_scaled_by_series or self.future
        scaled_targets = len(self.min_scales)
        return {
            "window": self.window_spec,
            "calendar": Spec.of(sum(FEATURE_WIDTHS[name] for name in self.features)),
            "future": Spec.of(self.horizon, sum(self.future_channels)) if has_future else Spec.of(0),
            "static": Spec.of(sum(map(channel_width, self.static)) + HISTORY_FEATURES * scaled_targets),
            "units": Spec.of(2 * scaled_targets),
            "naive": Spec.of(self.horizon * scaled_targets),
        }

    @property
    def size(self) -> int:
        """The number of values in a sample."""
        return sum(spec.size for spec in self.parts.values())

    def part_indices(self, name: str) -> Array:
        """The indices of a part's values within a sample, in the part's shape."""
        indices = _consecutive_indices({part: spec.size for part, spec in self.parts.items()})
        return indices[name].reshape(self.parts[name].shape)

    def future_indices(self, group: str) -> Array:
        """The indices within a sample of a group of `FutureChannels`, as [step, channel]."""
        if not self.parts["future"].size:
            return np.empty((self.horizon, 0), int)
        return self.part_indices("future")[:, _consecutive_indices(self.future_channels._asdict())[group]]

    def column_indices(self, column: Column) -> Array:
        """The indices within a sample of the values that are in a column's own units, as [occurrence, channel]."""
        if column in self.static:
            widths = {static.name: channel_width(static) for static in self.static}
            return self.part_indices("static")[None, _consecutive_indices(widths)[column.name]]
        channels = self.channel_indices[column.name]
        occurrences = [self.part_indices("window")[:, channels]]
        if column.name in self.future:
            occurrences.append(self.future_indices("known")[:, np.isin(self.known_channels, channels)])
        if column.name in self.target_names:
            for group in ("prior", "lags"):
                occurrences.append(self.future_indices(group)[:, channels[0] :: self.targets].reshape(-1, 1))
        return np.concatenate(occurrences)

    @functools.cached_property
    def input_scaling(self) -> SampleScaling | None:
        """The scaling that takes the targets' values in a sample about their level."""
        if not self.is_scaled_by_series:
            return None
        levels, scales = self.part_indices("units").reshape(2, -1).tolist()
        triples = []
        for column, level, scale in zip(self.channels, levels, scales, strict=False):
            triples += [(index, level, scale) for index in self.column_indices(column).ravel().tolist()]
        hidden = [*levels, *scales, *self.part_indices("naive").tolist()]
        triples += [(index, index, scales[0]) for index in hidden]  # each less itself
        return SampleScaling(*zip(*triples, strict=True))

    @property
    def output_scaling(self) -> SampleScaling | None:
        """The scaling that takes a forecast of [step, target] about its prior."""
        if not self.is_scaled_by_series:
            return None
        priors = self.future_indices("prior").ravel().tolist()
        scales = self.part_indices("units")[self.targets :].tolist() * self.horizon
        return SampleScaling(tuple(range(len(priors))), tuple(priors), tuple(scales))

    def largest_offset(self, samples: Array) -> float:
        """The most scales by which a sample's level lies from 0. It is 0 without `scaling=series`."""
        levels, scales = np.split(samples[:, self.part_indices("units")], 2, axis=1)
        return float((abs(levels) / scales).max(initial=0))

    def naive_forecast(self, samples: Array) -> Array:
        """The seasonal naive forecast for a batch of samples."""
        if self.is_scaled_by_series:
            return samples[:, self.part_indices("naive")]
        return self.repeat_season(samples[:, : self.window_spec.size].reshape(len(samples), self.window, -1))

    def repeat_season(self, windows: Array) -> Array:
        """The last `season` of each window's targets, repeated over the horizon, as [sample, value]."""
        steps = np.arange(self.horizon) % self.season - self.season
        return np.nan_to_num(windows[:, steps, : self.targets]).reshape(len(windows), -1)


def _consecutive_indices(widths: dict[str, int]) -> dict[str, Array]:
    """The indices of groups of these widths that lie side by side."""
    stops = itertools.accumulate(widths.values())
    return {name: np.arange(stop - width, stop) for (name, width), stop in zip(widths.items(), stops, strict=True)}
