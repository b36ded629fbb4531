"""Picks what a picture of a forecast shows. A *panel* is one target of one series."""

from collections.abc import Mapping

import numpy as np

from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.features.series.backtest import Backtest
from netapix.features.series.timelines import Timeline
from netapix.plotting.forecasts import SeriesPanel

MAX_PANELS = 4
MIN_PAST_STEPS = 48
MIN_BACKTEST_STEPS = 100
PAST_HORIZONS = 3


def forecast_panel(timeline: Timeline, start: int, outputs: Array, name: str, target: int) -> SeriesPanel:
    """One forecast after its series' latest steps. `outputs` is [forecast and quantiles, step, target]."""
    horizon = outputs.shape[1]
    steps = np.arange(max(0, start - max(MIN_PAST_STEPS, PAST_HORIZONS * horizon)), start + horizon)
    lines = np.full((len(outputs), len(steps)), np.nan)
    lines[:, -horizon:] = outputs[..., target]
    return _panel(timeline, steps, name, target, lines, naive=None)


def backtest_panels(backtest: Backtest, outputs: Array, errors: Mapping[tuple[int, int], float]) -> list[SeriesPanel]:
    """All of a few pairs of a series and a target, or else a typical pair and the worst, by their `errors`.

    `outputs` is [sample, forecast and quantiles, step, target].
    """
    if len(errors) <= MAX_PANELS:
        return [_backtest_panel(backtest, outputs, *pair) for pair in errors]
    ranked = sorted(errors, key=errors.__getitem__)
    typical = _backtest_panel(backtest, outputs, *ranked[len(ranked) // 2])
    worst = _backtest_panel(backtest, outputs, *ranked[-1])
    return [typical._replace(title=f"Typical: {typical.title}"), worst._replace(title=f"The worst: {worst.title}")]


def _backtest_panel(backtest: Backtest, outputs: Array, series: int, target: int) -> SeriesPanel:
    """A series' latest forecasts end to end, without overlap."""
    timeline = backtest.timelines[series]
    horizon = backtest.series.horizon
    samples = np.flatnonzero(backtest.series_indices == series)
    starts = backtest.starts[samples]
    last_known = timeline.step_indices[timeline.has_target][-1]
    stop = min(starts[-1] + horizon, last_known + 1)
    steps = np.arange(max(0, stop - max(MIN_BACKTEST_STEPS, (PAST_HORIZONS + 1) * horizon)), stop)

    lines = np.full((outputs.shape[1] + 1, len(steps) + horizon), np.nan)  # the last is the naive forecast
    naive = backtest.naive.reshape(len(outputs), 1, horizon, -1)
    next_free = steps[0]
    for sample, start in zip(samples.tolist(), starts.tolist(), strict=True):
        if start >= next_free:
            position = start - steps[0]
            lines[:, position : position + horizon] = np.concatenate([outputs[sample], naive[sample]])[..., target]
            next_free = start + horizon
    lines = lines[:, : len(steps)]
    return _panel(timeline, steps, backtest.series.target_names[target], target, lines[:-1], naive=lines[-1])


def _panel(timeline: Timeline, steps: Array, name: str, target: int, lines: Array, naive: Array | None) -> SeriesPanel:
    title = f"{name} of {format_list(list(timeline.ids.values()))}" if timeline.ids else name
    times = timeline.clock.to_axis(timeline.times_at(steps))
    return SeriesPanel(title, times, timeline.targets_at(steps)[:, target], lines[0], lines[1:], naive)
