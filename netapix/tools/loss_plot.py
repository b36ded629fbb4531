"""Plots training logs: the loss curves and, in panels below them, the validation accuracy and the learning rate.

In a log, "error" means a mean loss.
"""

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
from netapix.plotting.canvas import COLOURS, saved_figure, shorten
from netapix.plotting.fonts import fonts_for

BEST_EPOCH_COUNT = 10
BEST_COLOUR = "#222222"
VALIDATION_COLOUR = COLOURS[1]  # for a single run; with several, each run has one colour for all its curves
MAX_POINTS = 4000  # a longer curve is thinned to about this
MIN_LOG_SCALE_RATIO = 8  # between the highest and the lowest loss
MAX_MARKERS = 80  # a curve with fewer epochs than this marks each one
MAX_TRAINING_MARKERS = 30  # likewise for the iterations of the training loss
MAX_RATIO_FOR_FINE_TICKS = 2000  # a log axis that spans more has ticks at powers of ten alone
PANEL_LABELS = {"accuracy": "validation\naccuracy", "rate": "learning\nrate"}  # by the field of `Epoch` that they show


def best_epochs(log: Log) -> list[Epoch]:
    """The few epochs with the lowest validation loss, best first."""
    finite = [epoch for epoch in log.epochs if math.isfinite(epoch.loss)]
    return sorted(finite, key=lambda epoch: epoch.loss)[:BEST_EPOCH_COUNT]


def moving_average(losses: Array) -> Array:
    """A centred moving average that skips what is not finite. It narrows near the start, where the curve is steep."""
    is_finite = np.isfinite(losses)
    indices = np.arange(len(losses))
    radius = np.minimum(indices // 3, len(losses) // 60)
    start = indices - radius
    stop = np.minimum(indices + radius + 1, len(losses))
    cumulative_sums = np.append(0, np.cumsum(np.where(is_finite, losses, 0)))
    cumulative_counts = np.append(0, np.cumsum(is_finite))
    sums = cumulative_sums[stop] - cumulative_sums[start]
    counts = cumulative_counts[stop] - cumulative_counts[start]
    return np.where(is_finite, sums / np.maximum(counts, 1), np.nan)


def plot_logs(logs: Mapping[str, Log], path: Path) -> None:
    """Draw the logs, by their runs' names, into one picture."""
    logs = _with_drawable_names(logs, path)
    all_epochs = [epoch for log in logs.values() for epoch in log.epochs]
    fields = [field for field in PANEL_LABELS if any(getattr(epoch, field) is not None for epoch in all_epochs)]
    height_ratios = [3] + [1] * len(fields)

    with saved_figure(path, 9, 4.4 + 1.5 * len(fields), map(printable, logs)) as figure:
        panels = figure.subplots(len(height_ratios), sharex=True, squeeze=False, height_ratios=height_ratios)[:, 0]
        _draw_loss_panel(panels[0], logs)
        for axes, field in zip(panels[1:], fields, strict=True):
            _draw_epoch_panel(axes, logs, field)
        for axes in panels:
            axes.grid(True)
        bottom = panels[-1]
        bottom.set_xlabel("iteration")
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        bottom.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))


def _with_drawable_names(logs: Mapping[str, Log], path: Path) -> Mapping[str, Log]:
    """The logs, with a number in place of any name that no font can draw."""
    undrawable = fonts_for(map(printable, logs), path).undrawable
    if not undrawable:
        return logs
    notices.note(f"{path}: no installed font can draw some of the runs' names, so they are numbered")
    return {f"run {number}" if undrawable & set(name) else name: logs[name] for number, name in enumerate(logs, 1)}


def _draw_loss_panel(axes: Axes, logs: Mapping[str, Log]) -> None:
    is_single_run = len(logs) == 1
    curves = []
    for log, colour in zip(logs.values(), itertools.cycle(COLOURS)):
        curves.append(_draw_training_loss(axes, log, colour, is_single_run))
        curves.append(_draw_validation_loss(axes, log, VALIDATION_COLOUR if is_single_run else colour, is_single_run))
    handles, labels = zip(*_legend_entries(logs), strict=True)
    axes.legend(handles, labels, loc="upper right")
    _choose_scale(axes, np.concatenate(curves))
    axes.set_ylabel("error")
    axes.set_title(shorten(next(iter(logs)), 70) if is_single_run else f"{len(logs)} runs", loc="left")


def _draw_training_loss(axes: Axes, log: Log, colour: str, is_single_run: bool) -> Array:
    """Draw the smoothed loss, and return it. A single run also shows the raw loss, faintly."""
    losses = np.array(log.losses)
    smoothed = moving_average(losses)
    stride = max(1, len(losses) // MAX_POINTS)
    iterations = log.iterations[::stride]
    if is_single_run:
        axes.plot(iterations, losses[::stride], color=colour, alpha=0.15, linewidth=0.7)
    axes.plot(iterations, smoothed[::stride], color=colour, marker="." if len(losses) < MAX_TRAINING_MARKERS else "")
    return smoothed


def _draw_validation_loss(axes: Axes, log: Log, colour: str, is_single_run: bool) -> Array:
    """Draw the validation loss with its best epochs circled, and return it."""
    iterations = [epoch.iteration for epoch in log.epochs]
    losses = np.array([epoch.loss for epoch in log.epochs])
    marker = "." if len(losses) < MAX_MARKERS else ""
    axes.plot(iterations, losses, color=colour, marker=marker, linestyle="-" if is_single_run else "--")

    best = best_epochs(log) if is_single_run else best_epochs(log)[:1]
    if best:
        best_iterations = [epoch.iteration for epoch in best]
        best_losses = [epoch.loss for epoch in best]
        axes.plot(best_iterations, best_losses, "o", markersize=9, fillstyle="none", color=colour)
        if is_single_run:
            axes.plot(best_iterations[0], best_losses[0], "*", markersize=15, color=BEST_COLOUR)
    return losses


def _legend_entries(logs: Mapping[str, Log]) -> list[tuple[Line2D, str]]:
    """A sample line and a label for each run, for the validation curves, and for their markers."""
    is_single_run = len(logs) == 1
    entries = [
        (Line2D([], [], color=colour), "training, smoothed" if is_single_run else shorten(name, 44))
        for name, colour in zip(logs, itertools.cycle(COLOURS))
    ]
    if any(log.epochs for log in logs.values()):
        colour = VALIDATION_COLOUR if is_single_run else "#555555"
        line = Line2D([], [], color=colour, marker=".", linestyle="-" if is_single_run else "--")
        circle = Line2D([], [], color=colour, marker="o", markersize=9, fillstyle="none", linestyle="")
        entries.append((line, "validation"))
        entries.append((circle, "lowest validation errors" if is_single_run else "lowest validation error"))
    best = best_epochs(*logs.values()) if is_single_run else []
    if best:
        star = Line2D([], [], color=BEST_COLOUR, marker="*", markersize=12, linestyle="")
        entries.append((star, f"best: {best[0].loss:.4g}, at epoch {best[0].number}"))
    return entries


def _choose_scale(axes: Axes, losses: Array) -> None:
    """Make the y axis logarithmic if the losses span enough for that to help."""
    losses = losses[np.isfinite(losses) & (losses > 0)]
    span = losses.max() / losses.min() if len(losses) else 1
    if span > MIN_LOG_SCALE_RATIO:
        axes.set_yscale("log")
        axes.set_ylim(losses.min() / 1.6, losses.max() * 1.4)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < MAX_RATIO_FOR_FINE_TICKS else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _draw_epoch_panel(axes: Axes, logs: Mapping[str, Log], field: str) -> None:
    """Draw one field of `Epoch` for each run."""
    is_accuracy = field == "accuracy"
    colours = [VALIDATION_COLOUR] if is_accuracy and len(logs) == 1 else COLOURS
    for log, colour in zip(logs.values(), itertools.cycle(colours)):
        epochs = [epoch for epoch in log.epochs if getattr(epoch, field) is not None]
        iterations = [epoch.iteration for epoch in epochs]
        values = [getattr(epoch, field) for epoch in epochs]
        axes.plot(iterations, values, marker="." if len(epochs) < MAX_MARKERS else "", color=colour)
    axes.set_ylabel(PANEL_LABELS[field])
    axes.yaxis.set_major_formatter(PercentFormatter(1) if is_accuracy else FuncFormatter(lambda rate, _: f"{rate:.3g}"))
