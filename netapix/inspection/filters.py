"""A picture of a network's first filters."""

import math
from pathlib import Path

import numpy as np

from netapix.errors import DataError
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.plotting.canvas import drawing
from netapix.plotting.charts import show_image
from netapix.spec import Spec

MOST_FILTERS = 256


def plot_filters(graph: Graph, path: Path) -> None:
    """The first layer's filters. A connected layer's are its weights in the shape of the input."""
    found = [(vertex, layer) for vertex, layer in graph.layers.items() if isinstance(layer, Connected | Convolutional)]
    if not found or found[0][0].slots["weight"].tensor is None:
        raise DataError(
            f"{path}: there are no filters to draw; --plot takes an .npw with a connected or convolutional layer"
        )
    vertex, layer = found[0]
    source = found[0][0].sources[0].spec
    shape = source.shape
    weights = np.nan_to_num(vertex.slots["weight"].value.numpy())
    if isinstance(layer, Connected):
        weights = weights if layer.transpose else weights.T
        side = math.isqrt(layer.inputs(source))
        if not source.is_image or layer.along == "channels":
            shape = (side, side, 1) if side > 4 and side * side == layer.inputs(source) else ()
        weights = weights.reshape(-1, *shape) if shape else weights[None, :, :, None]
    count, height, width, depth = weights.shape
    title = f"{count} filters of {Spec.of(*weights.shape[1:])}" if shape else "a row of weights for each output"
    if depth not in (1, 3):
        weights = weights.transpose(0, 3, 1, 2).reshape(-1, height, width, 1)
        title = f"{title}, channel by channel"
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
        show_image(axes, sheet)
        figure.suptitle(
            f"Layer {vertex.index}: {title}" + (f" (the first {MOST_FILTERS})" if len(weights) > MOST_FILTERS else "")
        )
