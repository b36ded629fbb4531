"""The charts of a model's metrics. They take plain arrays, and know nothing of models or targets."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list
from netapix.plotting.canvas import COLOURS, number_formatter, saved_figure, shorten
from netapix.plotting.fonts import fonts_for

MAX_BARS = 40
MAX_POINTS = 5000
MAX_PANELS = 4
MAX_ANNOTATED_CLASSES = 25  # a confusion matrix with more classes shows no counts
MAX_CLASS_TICKS = 50  # a confusion matrix with more classes labels only every nth
MAX_UNSLANTED_LENGTH = 3  # characters; longer class names are slanted
DARK_CELL_SHARE = 0.55  # above this, a cell is so dark that its count is written in white
MIN_ASPECT = 0.4  # width / height of a column in a grid of images
MAX_ASPECT = 2
LEGEND_ENTRY_WIDTH = 1.4  # inches
LEGEND_ENTRY_HEIGHT = 0.22


def class_metric_bars(
    names: Sequence[str], support: Sequence[int], metrics: Mapping[str, Sequence[float]], title: str, path: Path
) -> None:
    """Bars of two metrics from 0 to 1, such as precision and recall, for each of the commonest classes."""
    shown = np.argsort(-np.array(support), kind="stable")[:MAX_BARS]
    labels = [f"{shorten(names[index])} ({support[index]:,})" for index in shown]
    with saved_figure(path, 7, 1.3 + 0.35 * len(shown), labels) as figure:
        axes = figure.subplots()
        for offset, (name, values), colour in zip((-0.2, 0.2), metrics.items(), COLOURS, strict=False):
            axes.barh(np.arange(len(shown)) + offset, np.array(values)[shown], 0.4, color=colour, label=name)
        axes.set_yticks(range(len(shown)), labels)
        axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(title, loc="left")
        figure.legend(loc="outside lower center", ncols=2)


def confusion_matrix(counts: Array, classes: Sequence[str], target_name: str, path: Path) -> None:
    """A heat map of `counts`, which is `[true class, predicted class]`. Its colours are normalized by row."""
    class_count = len(classes)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ticks = range(0, class_count, math.ceil(class_count / MAX_CLASS_TICKS))
    names = [shorten(classes[tick], 22) for tick in ticks]
    undrawable = fonts_for(names, path).undrawable
    if undrawable:
        pairs = zip(ticks, names, strict=True)
        names = [f"class {tick + 1}" if undrawable & set(name) else name for tick, name in pairs]
        notices.note(
            f"{path}: no installed font can draw some class names, so they are numbered, in the order of the table"
        )
    is_slanted = max(map(len, names)) > MAX_UNSLANTED_LENGTH or class_count > MAX_ANNOTATED_CLASSES
    side = min(11, max(4.4, 2.6 + 0.45 * class_count))  # inches
    target_name = "class" if fonts_for([target_name], path).undrawable else shorten(target_name, 40)
    with saved_figure(path, side + 1.2, side, [*names, target_name]) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, shrink=0.7, format=PercentFormatter(1), label="share of the true class")
        rotation, alignment = (45, "right") if is_slanted else (0, "center")
        axes.set_xticks(ticks, names, rotation=rotation, ha=alignment, rotation_mode="anchor")
        axes.set_yticks(ticks, names)
        axes.set(xlabel=f"predicted {target_name}", ylabel=f"true {target_name}")
        axes.set_title(f"Accuracy {counts.trace() / counts.sum():.2%} on {counts.sum():,} samples", loc="left")
        font_size = 9 if class_count <= 12 else 7
        annotated_cells = np.argwhere(counts > 0).tolist() if class_count <= MAX_ANNOTATED_CLASSES else []
        for row, column in annotated_cells:
            colour = "white" if shares[row, column] > DARK_CELL_SHARE else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=font_size)


def show_image(axes: Axes, image: Array) -> None:
    """Draw `[height, width, channel]` values from 0 to 1, with no frame. Any but three channels show as grey."""
    pixels = image if image.shape[2] == 3 else image.mean(axis=2)
    axes.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def image_grid(
    columns: Sequence[Mapping[str, Array]], legend: Mapping[str, Array | None], title: str, path: Path
) -> None:
    """A grid of images. Each of `columns` is one sample's images by caption, and `legend` has RGB colours by class."""
    patches = [
        Patch(facecolor=tuple(colour), edgecolor="#999999", label=name)
        for name, colour in legend.items()
        if colour is not None
    ]
    captions = list(columns[0])
    shapes = [column[captions[-1]].shape for column in columns]
    aspects = [min(MAX_ASPECT, max(MIN_ASPECT, width / height)) for height, width, _ in shapes]
    width = max(4.5, 0.4 + 1.3 * sum(aspects))
    legend_columns = int(width / LEGEND_ENTRY_WIDTH)
    height = 0.6 + 1.3 * len(captions) + LEGEND_ENTRY_HEIGHT * math.ceil(len(patches) / legend_columns)
    with saved_figure(path, width, height) as figure:
        grid = figure.subplots(len(captions), len(columns), squeeze=False, width_ratios=aspects)
        for row, name in zip(grid, captions, strict=True):
            for axes, column in zip(row, columns, strict=True):
                show_image(axes, column[name])
            row[0].set_ylabel(name)
        figure.suptitle(title)
        if patches:
            figure.legend(handles=patches, loc="outside lower center", ncols=legend_columns)


def scatter(targets: Array, outputs: Array, names: Sequence[str], title: str, path: Path) -> None:
    """A scatter plot of predicted against true values. A few named targets get a panel each, as units may differ."""
    has_panel_per_target = len(names) == targets.shape[1] and 0 < len(names) <= MAX_PANELS
    if not has_panel_per_target:
        names = ["value"]
        targets = targets.reshape(-1, 1)
        outputs = outputs.reshape(-1, 1)
    if fonts_for(names, path).undrawable:
        notices.note(f"{path}: no installed font can draw the name {format_list(names)}")
        names = ["value"] if len(names) == 1 else [f"value {number}" for number in range(1, len(names) + 1)]
    width, height = (6.0, 5.6) if len(names) == 1 else (4.5 * len(names), 4.5)
    step = math.ceil(len(targets) / MAX_POINTS)
    with saved_figure(path, width, height, names) as figure:
        (panels,) = figure.subplots(1, len(names), squeeze=False)
        for axes, name, true, predicted in zip(panels, names, targets[::step].T, outputs[::step].T, strict=True):
            limits = min(true.min(), predicted.min()), max(true.max(), predicted.max())
            axes.plot(limits, limits, color="#999999", linewidth=1)
            axes.scatter(true, predicted, s=14, alpha=0.6 if len(true) < 1000 else 0.2, color=COLOURS[0], linewidths=0)
            axes.set(xlabel=f"true {shorten(name, 40)}", ylabel=f"predicted {shorten(name, 40)}")
            axes.xaxis.set_major_formatter(number_formatter())
            axes.yaxis.set_major_formatter(number_formatter())
            if max(map(abs, limits)) >= (1e7 if len(names) == 1 else 1e4):  # such labels are long for their panel
                axes.locator_params(axis="x", nbins=3)
            axes.grid(True)
        figure.suptitle(title)
