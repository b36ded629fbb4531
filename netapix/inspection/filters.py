"""A picture of a network's first filters."""

import math
from pathlib import Path

import numpy as np

from netapix.backends.types import Array, Shape
from netapix.errors import DataError
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.plotting.canvas import saved_figure
from netapix.plotting.charts import show_image
from netapix.spec import Spec

MAX_FILTERS = 256
MIN_SQUARE_SIDE = 5  # a vector that makes a smaller square is not drawn as an image


def plot_filters(graph: Graph, path: Path) -> None:
    """Draw the filters of the first connected or convolutional layer, each scaled to its own range."""
    vertices = [vertex for vertex, layer in graph.layers.items() if isinstance(layer, Connected | Convolutional)]
    if not vertices or vertices[0].slots["weight"].tensor is None:
        raise DataError(
            f"{path}: there are no filters to draw; --plot takes an .npw with a connected or convolutional layer"
        )
    vertex = vertices[0]
    layer = graph.layers[vertex]
    filters = np.nan_to_num(
        vertex.slots["weight"].parameter.numpy()
    )  # [filter, height, width, channel], if it convolves
    are_images = True
    if isinstance(layer, Connected):
        rows = filters if layer.transpose else filters.T  # [output, input]
        image_shape = _input_as_image(layer, vertex.sources[0].spec)
        are_images = image_shape is not None
        filters = rows.reshape(-1, *image_shape) if image_shape else rows[None, :, :, None]

    count, height, width, channels = filters.shape
    title = (
        f"{count} filters of {Spec.of(height, width, channels)}" if are_images else "a row of weights for each output"
    )
    if channels not in (1, 3):
        filters = filters.transpose(0, 3, 1, 2).reshape(-1, height, width, 1)
        title += ", channel by channel"
    if len(filters) > MAX_FILTERS:
        filters = filters[:MAX_FILTERS]
        title += f" (the first {MAX_FILTERS})"

    peaks = np.maximum(np.abs(filters).max(axis=(1, 2, 3), keepdims=True), 1e-30)
    grid = _make_grid(filters / peaks / 2 + 0.5)
    grid_height, grid_width, _ = grid.shape
    grid_inches = min(8, max(1.5, 8 * grid_height / grid_width))
    with saved_figure(path, width=8, height=0.5 + grid_inches) as figure:
        show_image(figure.subplots(), grid)
        figure.suptitle(f"Layer {vertex.index}: {title}")


def _input_as_image(layer: Connected, input_spec: Spec) -> Shape | None:
    """The shape in which to draw a connected layer's input: its image shape, else a square of its size, else None."""
    if input_spec.is_image and layer.along != "channels":
        return input_spec.shape
    size = layer.in_features(input_spec)
    side = math.isqrt(size)
    return (side, side, 1) if side >= MIN_SQUARE_SIDE and side * side == size else None


def _make_grid(images: Array) -> Array:
    """A batch of images as one, about twice as wide as high, with white lines between them."""
    count, height, width, channels = images.shape
    columns = min(count, math.ceil(math.sqrt(2 * count * height / width)))
    rows = math.ceil(count / columns)
    cells = np.ones((rows * columns, height + 1, width + 1, channels))
    cells[:count, :-1, :-1] = images
    cells = cells.reshape(rows, columns, height + 1, width + 1, channels)
    grid = cells.swapaxes(1, 2).reshape(rows * (height + 1), columns * (width + 1), channels)
    return grid[:-1, :-1]
