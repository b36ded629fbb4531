"""Training logs as curves."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from netapix import notices
from netapix.backends.types import Array
from netapix.formats.log import Epoch, Log
from netapix.notices import printable
from netapix.plotting.canvas import COLOURS, caption, drawing
from netapix.plotting.fonts import fonts_for

BEST_POINTS, BEST_COLOUR = 10, "#222222"
MOST_DRAWN = 4000


def best_epochs(log: Log) -> list[Epoch]:
    return sorted((epoch for epoch in log.epochs if math.isfinite(epoch.error)), key=lambda epoch: epoch.error)[
        :BEST_POINTS
    ]


def smoothed(errors: Array) -> Array:
    """A centred moving mean. It narrows towards the start, where the curve is steep, and skips gaps."""
    sound = np.isfinite(errors)
    places = np.arange(len(errors))
    reach = np.minimum(places // 3, len(errors) // 60)
    start = places - reach
    stop = np.minimum(places + reach + 1, len(errors))
    sums, counts = (np.append(0, np.cumsum(values)) for values in (np.where(sound, errors, 0), sound))
    return np.where(sound, (sums[stop] - sums[start]) / np.maximum(counts[stop] - counts[start], 1), np.nan)


def plot_logs(logs: Mapping[str, Log], path: Path) -> None:
    extras = [
        name
        for name in ("accuracy", "rate")
        if any(getattr(epoch, name) is not None for log in logs.values() for epoch in log.epochs)
    ]
    if lacking := fonts_for(map(printable, logs), path).lacking:
        logs = {
            f"run {number}" if lacking & set(name) else name: log for number, (name, log) in enumerate(logs.items(), 1)
        }
        notices.note(f"{path}: no installed font can draw some of the runs' names, so they are numbered")
    with drawing(path, 9, 4.4 + 1.5 * len(extras), map(printable, logs)) as figure:
        main, *others = figure.subplots(
            1 + len(extras), sharex=True, squeeze=False, height_ratios=[3] + [1] * len(extras)
        )[:, 0]
        alone = len(logs) == 1
        handles = []
        drawn = []
        for (name, log), colour in zip(logs.items(), itertools.cycle(COLOURS)):
            drawn += _draw_errors(main, log, colour, COLOURS[1] if alone else colour, alone)
            handles.append((Line2D([], [], color=colour), "training, smoothed" if alone else caption(name, 44)))
            for axes, extra in zip(others, extras, strict=True):
                points = [
                    (epoch.iteration, value) for epoch in log.epochs if (value := getattr(epoch, extra)) is not None
                ]
                axes.plot(
                    *np.reshape(points, (-1, 2)).T,
                    marker="." if len(points) < 80 else "",
                    color=COLOURS[1] if alone and extra == "accuracy" else colour,
                )
        if any(log.epochs for log in logs.values()):
            colour = COLOURS[1] if alone else "#555555"
            handles.append((Line2D([], [], color=colour, marker=".", linestyle="-" if alone else "--"), "validation"))
            handles.append(
                (
                    Line2D([], [], color=colour, marker="o", markersize=9, fillstyle="none", linestyle=""),
                    "lowest validation errors" if alone else "lowest validation error",
                )
            )
        if alone and log.epochs and best_epochs(log):
            best = best_epochs(log)[0]
            star = Line2D([], [], color=BEST_COLOUR, marker="*", markersize=12, linestyle="")
            handles.append((star, f"best: {best.error:.4g}, at epoch {best.number}"))
        main.legend(*zip(*handles, strict=True), loc="upper right")
        _scale(main, np.concatenate(drawn))
        main.set_ylabel("error")
        main.set_title(caption(next(iter(logs)), 70) if alone else f"{len(logs)} runs", loc="left")
        for axes, extra in zip(others, extras, strict=True):
            axes.set_ylabel("validation\naccuracy" if extra == "accuracy" else "learning\nrate")
            axes.yaxis.set_major_formatter(
                PercentFormatter(1) if extra == "accuracy" else FuncFormatter(lambda value, _: f"{value:.3g}")
            )
        for axes in (main, *others):
            axes.grid(True)
        axes.set_xlabel("iteration")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))


def _draw_errors(axes: Axes, log: Log, colour: str, validation_colour: str, alone: bool) -> list[Array]:
    """Returns the values that the axis must show."""
    errors = np.array(log.errors)
    stride = max(1, len(log.errors) // MOST_DRAWN)
    curve = smoothed(errors)
    validation = np.array([epoch.error for epoch in log.epochs])
    if alone:
        axes.plot(log.iterations[::stride], errors[::stride], color=colour, alpha=0.15, linewidth=0.7)
    axes.plot(log.iterations[::stride], curve[::stride], color=colour, marker="." if len(errors) < 30 else "")
    marker = "." if len(validation) < 80 else ""
    axes.plot(
        [epoch.iteration for epoch in log.epochs],
        validation,
        color=validation_colour,
        marker=marker,
        linestyle="-" if alone else "--",
    )
    if best := best_epochs(log)[: None if alone else 1]:
        axes.plot(
            [epoch.iteration for epoch in best],
            [epoch.error for epoch in best],
            "o",
            markersize=9,
            fillstyle="none",
            color=validation_colour,
        )
    if best and alone:
        axes.plot(best[0].iteration, best[0].error, "*", markersize=15, color=BEST_COLOUR)
    return [curve, validation]


def _scale(axes: Axes, values: Array) -> None:
    """Logarithmic if the curves span enough for that to help."""
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and (span := values.max() / values.min()) > 8:
        axes.set_yscale("log")
        axes.set_ylim(values.min() / 1.6, values.max() * 1.4)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 2000 else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
