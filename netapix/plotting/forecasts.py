"""The charts of forecasts with their bands. They take plain arrays, and know nothing of models or targets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from netapix.backends.types import Array
from netapix.plotting.canvas import COLOURS, number_formatter, saved_figure, shorten
from netapix.plotting.fonts import fonts_for

PANEL_HEIGHT = 2.5  # inches
BAND_OPACITY = 0.22
FORECAST_COLOUR, NAIVE_COLOUR = COLOURS[:2]


class SeriesPanel(NamedTuple):
    """Some steps of one series. A line has NaN at the steps that it does not cover."""

    title: str
    times: Array
    truth: Array
    forecast: Array
    quantiles: Array  # [level, step], from the lowest level up
    naive: Array | None


def forecast(panels: Sequence[SeriesPanel], levels: Sequence[float], path: Path) -> None:
    """The panels, one above the other."""
    with saved_figure(path, 6.5, 0.5 + PANEL_HEIGHT * len(panels), [panel.title for panel in panels]) as figure:
        all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
        _draw_panels(figure, all_axes, panels, levels, naive_label="", path=path)


def backtest(
    panels: Sequence[SeriesPanel],
    levels: Sequence[float],
    errors_by_step: Mapping[str, Array],
    error_name: str,
    title: str,
    path: Path,
) -> None:
    """The panels and, for several steps, the errors of the forecast and of the naive one, which are by their labels."""
    (_, errors), (naive_label, naive_errors) = errors_by_step.items()
    has_steps = len(errors) > 1
    row_count = len(panels) + has_steps
    with saved_figure(path, 9, 1 + PANEL_HEIGHT * row_count, [panel.title for panel in panels]) as figure:
        all_axes = figure.subplots(row_count, squeeze=False)[:, 0]
        _draw_panels(figure, all_axes, panels, levels, naive_label, path)
        if has_steps:
            axes = all_axes[-1]
            steps = np.arange(1, len(errors) + 1)
            axes.plot(steps, errors, ".-", color=FORECAST_COLOUR)
            axes.plot(steps, naive_errors, ".-", color=NAIVE_COLOUR, linewidth=1)
            axes.set(xlabel="steps ahead", ylabel=error_name, ylim=(0, None))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.yaxis.set_major_formatter(number_formatter())
            axes.grid(True)
        figure.suptitle(title)


def _draw_panels(
    figure: Figure,
    all_axes: Array,
    panels: Sequence[SeriesPanel],
    levels: Sequence[float],
    naive_label: str,
    path: Path,
) -> None:
    for axes, panel in zip(all_axes, panels, strict=False):
        _plot(axes, panel.times, panel.truth, color="black", linewidth=1.3, label="true")
        _plot(axes, panel.times, panel.forecast, color=FORECAST_COLOUR, linewidth=1.6, label="forecast")
        if panel.naive is not None:
            _plot(axes, panel.times, panel.naive, color=NAIVE_COLOUR, linewidth=0.8, label=naive_label, zorder=1.5)
        _draw_bands(axes, panel, levels)
        can_draw_title = not fonts_for([panel.title], path).undrawable
        axes.set_title(shorten(panel.title, 70) if can_draw_title else "", loc="left", size="medium")
        axes.yaxis.set_major_formatter(number_formatter())
        axes.grid(True)
        if panel.times.dtype.kind == "M":  # datetime64
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _draw_bands(axes: Axes, panel: SeriesPanel, levels: Sequence[float]) -> None:
    """A band for each pair of quantiles, from the outside in. A quantile that is left over gets a line."""
    is_single_step = np.isfinite(panel.forecast).sum() == 1
    for index in range(len(levels) // 2):
        lower = panel.quantiles[index]
        upper = panel.quantiles[-1 - index]
        label = f"quantiles {levels[index]:g} to {levels[-1 - index]:g}"
        opacity = min(1, BAND_OPACITY * (1 + index / 2))
        if is_single_step:  # an area would have no width
            axes.vlines(panel.times, lower, upper, color=FORECAST_COLOUR, alpha=opacity, linewidth=8, label=label)
        else:
            axes.fill_between(panel.times, lower, upper, color=FORECAST_COLOUR, alpha=opacity, linewidth=0, label=label)
    middle = len(levels) // 2
    if len(levels) % 2 and levels[middle] != 0.5:
        label = f"quantile {levels[middle]:g}"
        _plot(axes, panel.times, panel.quantiles[middle], color=FORECAST_COLOUR, linestyle="--", label=label)


def _plot(axes: Axes, times: Array, values: Array, **style: object) -> None:
    """A line, with a dot for each value that has no neighbour to be joined to."""
    is_present = np.pad(np.isfinite(values), 1)
    is_alone = is_present[1:-1] & ~is_present[:-2] & ~is_present[2:]
    axes.plot(times, values, marker="." if is_alone.any() else "", markevery=is_alone, **style)  # type: ignore[arg-type]
