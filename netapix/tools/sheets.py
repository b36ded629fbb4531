"""Pictures of a model: its mistakes, its outputs and its filters."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.spec import Spec
from netapix.task.classes import MOST_CONFUSED
from netapix.tools.evaluation import Evaluation
from netapix.tools.figures import COLOURS, caption, drawing
from netapix.tools.fonts import fonts_for

MOST_FILTERS = 256


def plot_evaluation(evaluation: Evaluation, path: Path) -> None:
    figures, target_names = evaluation.figures, evaluation.target.columns
    if "confusion" in figures:
        _confusion(np.array(figures["confusion"]), figures["classes"], figures["accuracy"], path)
    elif "classes" in figures:
        raise DataError(f"{path}: a confusion matrix is drawn for at most {MOST_CONFUSED:,} classes")
    elif "psnr" in figures:
        _image_sheet(evaluation, path)
    else:
        _scatter(evaluation, target_names[0] if target_names and len(target_names) == 1 else "value", path)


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


def _image_sheet(evaluation: Evaluation, path: Path) -> None:
    shape = -1, *evaluation.target.spec.shape
    rows = {"input": evaluation.inputs} if len(evaluation.inputs) else {}
    rows |= {"output": evaluation.outputs.reshape(shape), "target": evaluation.targets.reshape(shape)}
    count = len(evaluation.outputs)
    with drawing(path, max(4.5, 0.4 + 1.3 * count), 0.5 + 1.3 * len(rows)) as figure:
        for line, (name, batch) in zip(figure.subplots(len(rows), count, squeeze=False), rows.items(), strict=True):
            for axes, image in zip(line, batch, strict=True):
                _show(axes, image)
            line[0].set_ylabel(name)
        figure.suptitle(f"PSNR {evaluation.figures['psnr']:.2f} dB on {evaluation.figures['samples']:,} samples")


def _scatter(evaluation: Evaluation, name: str, path: Path) -> None:
    stride = math.ceil(evaluation.targets.size / 20_000)
    targets, outputs, figures = (
        evaluation.targets.ravel()[::stride],
        evaluation.outputs.ravel()[::stride],
        evaluation.figures,
    )
    if fonts_for([name], path).lacking:
        notices.note(f"{path}: no installed font can draw the name {name}")
        name = "value"
    with drawing(path, 6, 5.6, [name]) as figure:
        axes = figure.subplots()
        ends = min(targets.min(), outputs.min()), max(targets.max(), outputs.max())
        axes.plot(ends, ends, color="#999999", linewidth=1)
        axes.scatter(targets, outputs, s=14, alpha=0.6 if len(targets) < 1000 else 0.2, color=COLOURS[0], linewidths=0)
        axes.set(xlabel=f"true {caption(name, 40)}", ylabel=f"predicted {caption(name, 40)}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
        fit = "" if figures["r2"] is None else f", R² {figures['r2']:.3f}"
        axes.set_title(f"Mean error {figures['mae']:,.6g}{fit}, on {figures['samples']:,} samples", loc="left")
        axes.grid(True)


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
