"""Pictures of a model: its mistakes, its outputs and its filters."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.colors
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, PercentFormatter

from netapix import notices
from netapix.backends.types import Array
from netapix.data.series import SeriesSource
from netapix.errors import DataError, counted, listing
from netapix.evaluation.evaluate import Evaluation
from netapix.evaluation.formatting import value_in_words
from netapix.features.classes import MOST_CONFUSED
from netapix.features.image import ImageTarget
from netapix.features.labels import Labels
from netapix.features.mask import Mask
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.plotting.canvas import COLOURS, caption, drawing
from netapix.plotting.fonts import fonts_for
from netapix.spec import Spec

MOST_FILTERS, EXAMPLES, MOST_POINTS, RECENT = 256, 8, 5000, 100
_BRIGHT = ("#ff2d2d", "#00c2ff", "#ffd500", "#2bdc5a", "#d05bff", "#ff8a00", "#00e0c6", "#ff7ac0", "#5b6bff", "#a8d400")


def plot_evaluation(evaluation: Evaluation, path: Path) -> None:
    figures, target_names = evaluation.figures, evaluation.target.columns
    if "confusion" in figures:
        _confusion(np.array(figures["confusion"]), figures["classes"], figures["accuracy"], path)
    elif isinstance(evaluation.target, ImageTarget):
        _image_sheet(evaluation, path)
    elif isinstance(evaluation.source, SeriesSource):
        _forecasts(evaluation, evaluation.source, path)
    elif isinstance(evaluation.target, Labels):
        _label_bars(figures, path)
    elif "classes" in figures:
        raise DataError(f"{path}: a confusion matrix is drawn for at most {MOST_CONFUSED:,} classes")
    else:
        _scatter(evaluation, target_names or (), path)


def class_colour(place: int) -> Array:
    """Bright ones, which show on any photo."""
    return np.array(matplotlib.colors.to_rgb(_BRIGHT[place % len(_BRIGHT)]))


def overlay(image: Array, classes: Array, background: int) -> Array:
    """The image with each class but the background tinted, and pixels to ignore nearly white."""
    tints = np.array([class_colour(place - (place > background)) for place in range(classes.max() + 1)] + [[1, 1, 1]])
    classes = classes[..., 0].astype(int)
    pixels = np.broadcast_to(image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True), (*classes.shape, 3))
    return np.where((classes == background)[..., None], pixels, 0.4 * pixels + 0.6 * tints[classes])


def _label_bars(figures: dict[str, Any], path: Path) -> None:
    shown = np.argsort(-np.array(figures["support"]), kind="stable")[:40]
    names = [f"{caption(figures['classes'][place])} ({figures['support'][place]:,})" for place in shown]
    with drawing(path, 7, 1.3 + 0.35 * len(shown), names) as figure:
        axes = figure.subplots()
        for offset, name, colour in zip((-0.2, 0.2), ("precision", "recall"), COLOURS, strict=False):
            axes.barh(np.arange(len(shown)) + offset, np.array(figures[name])[shown], 0.4, color=colour, label=name)
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_title(f"F1 {figures['f1']:.3f} on {figures['samples']:,} samples", loc="left")
        figure.legend(loc="outside lower center", ncols=2)


def _confusion(counts: Array, classes: list[str], accuracy: float, path: Path) -> None:
    size, shares = len(classes), counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = min(11, max(4.4, 2.6 + 0.45 * size))
    ticks = range(0, size, math.ceil(size / 50))
    names = [caption(classes[tick], 22) for tick in ticks]
    if undrawable := fonts_for(names, path).lacking:
        names = [
            f"class {tick + 1}" if undrawable & set(name) else name for tick, name in zip(ticks, names, strict=True)
        ]
        notices.note(
            f"{path}: no installed font can draw some class names, so they are numbered, in the order of the table"
        )
    with drawing(path, side + 1.2, side, names) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
        figure.colorbar(image, shrink=0.7, format=PercentFormatter(1), label="share of the true class")
        slanted = max(map(len, names)) > 3 or size > 25
        axes.set_xticks(
            ticks, names, rotation=45 if slanted else 0, ha="right" if slanted else "center", rotation_mode="anchor"
        )
        axes.set_yticks(ticks, names)
        axes.set(xlabel="predicted", ylabel="true")
        axes.set_title(f"Accuracy {accuracy:.2%} on {counts.sum():,} samples", loc="left")
        for row, column in np.argwhere(counts > 0).tolist() if size <= 25 else ():
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(
                column,
                row,
                str(counts[row, column]),
                ha="center",
                va="center",
                color=colour,
                fontsize=9 if size <= 12 else 7,
            )


def _show(axes: Axes, image: Array) -> None:
    pixels = image if image.shape[2] == 3 else image.mean(axis=2)
    axes.imshow(pixels.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def panels(evaluation: Evaluation, row: int) -> dict[str, Array]:
    """One sample's images, by what they are."""
    given, output, truth = evaluation.example(row)
    if isinstance(target := evaluation.target, Mask):
        output, truth = (overlay(given, classes, target.coding.background) for classes in (output, truth))
    return ({"input": given} if given.ndim == 3 else {}) | {"output": output, "target": truth}


def _image_sheet(evaluation: Evaluation, path: Path) -> None:
    figures, target = evaluation.figures, evaluation.target
    columns = [
        panels(evaluation, row) for row in range(0, figures["samples"], math.ceil(figures["samples"] / EXAMPLES))
    ]
    aspects = [min(2, max(0.4, own["output"].shape[1] / own["output"].shape[0])) for own in columns]
    with drawing(path, max(4.5, 0.4 + 1.3 * sum(aspects)), 0.8 + 1.3 * len(columns[0])) as figure:
        grid = figure.subplots(len(columns[0]), len(columns), squeeze=False, width_ratios=aspects)
        for line, name in zip(grid, columns[0], strict=True):
            for axes, own in zip(line, columns, strict=True):
                _show(axes, own[name])
            line[0].set_ylabel(name)
        main = f"Mean IoU {figures['mean_iou']:.3f}" if "iou" in figures else f"PSNR {figures['psnr']:.2f} dB"
        figure.suptitle(f"{main} on {figures['samples']:,} samples")
        if isinstance(target, Mask):
            names = [name for place, name in enumerate(target.names) if place != target.coding.background]
            keys = [
                Patch(color=tuple(class_colour(place)), label=f"class {name}") for place, name in enumerate(names[:10])
            ]
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def _scatter(evaluation: Evaluation, names: Sequence[str], path: Path) -> None:
    """A panel for each of a few named targets, whose units may differ; else one for all."""
    figures, (truth, said) = evaluation.figures, np.hsplit(evaluation.compared[:, 2:], 2)
    apart = 1 < len(names) == truth.shape[1] <= 4
    names = names if apart or len(names) == 1 else ["value"]
    if fonts_for(names, path).lacking:
        notices.note(f"{path}: no installed font can draw the name {listing(names)}")
        names = [f"value {place + 1}" if apart else "value" for place in range(len(names))]
    with drawing(path, 4.5 * len(names) if apart else 6, 4.5 if apart else 5.6, names) as figure:
        for place, (axes, name) in enumerate(zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True)):
            targets, outputs = (own[:, place] if apart else own.ravel() for own in (truth, said))
            targets, outputs = (own[:: math.ceil(len(own) / MOST_POINTS)] for own in (targets, outputs))
            ends = min(targets.min(), outputs.min()), max(targets.max(), outputs.max())
            axes.plot(ends, ends, color="#999999", linewidth=1)
            axes.scatter(
                targets, outputs, s=14, alpha=0.6 if len(targets) < 1000 else 0.2, color=COLOURS[0], linewidths=0
            )
            axes.set(xlabel=f"true {caption(name, 40)}", ylabel=f"predicted {caption(name, 40)}")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
            axes.grid(True)
        fit = "" if figures["r2"] is None else f", R² {figures['r2']:.3f}"
        figure.suptitle(f"Mean error {value_in_words(figures['mae'])}{fit}, on {figures['samples']:,} samples")


def _forecasts(evaluation: Evaluation, source: SeriesSource, path: Path) -> None:
    """The first series and target, one step ahead: the latest stretch, and below it the errors throughout."""
    assert evaluation.samples and evaluation.samples.times is not None and evaluation.trivial is not None
    rows = source.origins[:, 0] == source.origins[0, 0]
    figures = evaluation.figures
    name = caption(source.series.channels[0].name, 40)
    times = evaluation.samples.times[rows]
    naive = evaluation.trivial[rows, 3]
    truth, said = evaluation.compared[rows, 2:].T
    times = times if source.series.clock.unit == "number" else times.astype("datetime64[s]")
    forecasts = {"forecast": (said, COLOURS[0]), figures["baseline"]["answer"]: (naive, COLOURS[1])}
    with drawing(path, 9, 6, [name]) as figure:
        (latest, errors), recent, span = figure.subplots(2), slice(-RECENT, None), max(1, len(times) // 50)
        latest.plot(times[recent], truth[recent], color="black", linewidth=1.8, label="true")
        for label, (values, colour) in forecasts.items():
            latest.plot(times[recent], values[recent], color=colour, linewidth=1, label=label)
            errors.plot(
                times[span - 1 :],
                np.convolve(abs(values - truth), np.ones(span) / span, "valid"),
                color=colour,
                linewidth=1,
            )
        latest.set(ylabel=name if not fonts_for([name], path).lacking else "value")
        errors.set(ylabel=f"mean error over {counted(span, 'step')}", ylim=(0, None))
        for axes in (latest, errors):
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
            axes.grid(True)
            if times.dtype.kind == "M":
                axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        figure.suptitle(
            f"Mean error {value_in_words(figures['mae'])}, "
            f"where the naive forecast has {value_in_words(figures['baseline']['mae'])}"
        )
        figure.legend(loc="outside lower center", ncols=3)


def plot_filters(graph: Graph, path: Path) -> None:
    """The first layer's filters. A connected layer's are its weights in the shape of the input."""
    found = [(vertex, layer) for vertex, layer in graph.layers.items() if isinstance(layer, Connected | Convolutional)]
    if not found or found[0][0].slots["weight"].tensor is None:
        raise DataError(
            f"{path}: there are no filters to draw; --plot takes an .npw with a connected or convolutional layer"
        )
    (vertex, layer), source = found[0], found[0][0].sources[0].spec
    shape = source.shape
    weights = np.nan_to_num(vertex.slots["weight"].value.numpy())
    if isinstance(layer, Connected):
        weights, side = weights if layer.transpose else weights.T, math.isqrt(layer.inputs(source))
        if not source.is_image or layer.along == "channels":
            shape = (side, side, 1) if side > 4 and side * side == layer.inputs(source) else ()
        weights = weights.reshape(-1, *shape) if shape else weights[None, :, :, None]
    count, height, width, depth = weights.shape
    title = f"{count} filters of {Spec.of(*weights.shape[1:])}" if shape else "a row of weights for each output"
    if depth not in (1, 3):
        weights, title = weights.transpose(0, 3, 1, 2).reshape(-1, height, width, 1), f"{title}, channel by channel"
    tiles = weights[:MOST_FILTERS]
    tiles = tiles / np.maximum(np.abs(tiles).max(axis=(1, 2, 3), keepdims=True), 1e-30) / 2 + 0.5
    across = min(len(tiles), math.ceil(math.sqrt(2 * len(tiles) * height / width)))
    down = math.ceil(len(tiles) / across)
    sheet = np.ones((down * across, height + 1, width + 1, tiles.shape[3]))
    sheet[: len(tiles), :-1, :-1] = tiles
    sheet = (
        sheet.reshape(down, across, *sheet.shape[1:])
        .swapaxes(1, 2)
        .reshape(down * (height + 1), across * (width + 1), -1)[:-1, :-1]
    )
    with drawing(path, 8, 0.5 + min(8, max(1.5, 8 * sheet.shape[0] / sheet.shape[1]))) as figure:
        axes = figure.subplots()
        _show(axes, sheet)
        figure.suptitle(
            f"Layer {vertex.index}: {title}" + (f" (the first {MOST_FILTERS})" if len(weights) > MOST_FILTERS else "")
        )
