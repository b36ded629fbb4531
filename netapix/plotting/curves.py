"""The curves that judge a classifier's probabilities: precision against recall, and calibration."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from netapix.backends.types import Array
from netapix.plotting.canvas import COLOURS, saved_figure, shorten
from netapix.plotting.fonts import fonts_for

WIDTH = 6.0  # inches
HEIGHT = 4.2
MARGIN = 0.02  # of an axis, so that a dot at its end is whole


class PrecisionRecallLine(NamedTuple):
    name: str
    recall: Array
    precision: Array
    point: tuple[float, float] | None  # the recall and the precision in use; None if the class is never predicted


def precision_recall(lines: Sequence[PrecisionRecallLine], path: Path) -> None:
    """A step curve for each class, with a dot at the threshold in use."""
    names = [shorten(line.name) for line in lines]
    if fonts_for(names, path).undrawable:
        names = [f"the commonest but {rank}" if rank else "the commonest" for rank in range(len(lines))]
    with saved_figure(path, WIDTH, HEIGHT, names) as figure:
        axes = figure.subplots()
        handles = []
        for line, colour in zip(lines, COLOURS, strict=False):
            precision = np.append(line.precision[0], line.precision)
            handles += axes.step(np.append(0, line.recall), precision, where="pre", color=colour, linewidth=1.5)
            if line.point:
                axes.plot(*line.point, "o", color=colour, markeredgecolor="white", markersize=9)
        _use_percentages(axes, top=1)
        axes.set(xlabel="recall: the share that is found", ylabel="precision: how often it is right")
        figure.legend(handles, names, loc="outside lower center", ncols=min(3, len(lines)))


def calibration(probabilities: Array, frequencies: Array, intervals: Array, claim: str, path: Path) -> None:
    """The frequency at which a `claim` held, with its [bin, 2] interval, against the probability that it was given."""
    claim = "it holds" if fonts_for([claim], path).undrawable else shorten(claim, 36)
    with saved_figure(path, WIDTH, HEIGHT, [claim]) as figure:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], color="#999999", linewidth=1)
        axes.vlines(probabilities, *intervals.T, color=COLOURS[0], alpha=0.5)
        axes.plot(probabilities, frequencies, "o", color=COLOURS[0])
        _use_percentages(axes, top=min(1, 1.1 * max(probabilities.max(), intervals.max())))
        axes.set(xlabel=f"the model's probability that {claim}", ylabel="how often that was so")


def _use_percentages(axes: Axes, top: float) -> None:
    limits = -MARGIN * top, (1 + MARGIN) * top
    axes.set(xlim=limits, ylim=limits)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True)
