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
FIGURE_INCHES = 8  # the figure's width, and the grid's greatest height
MIN_GRID_INCHES = 1.5
TITLE_INCHES = 0.5


def plot_filters(graph: Graph, path: Path) -> None:
    """Draw the filters of the first connected or convolutional layer, each scaled to its own range."""
    vertices = [vertex for vertex, layer in graph.layers.items() if isinstance(layer, Connected | Convolutional)]
    has_weights = bool(vertices) and vertices[0].slots["weight"].tensor is not None  # a config's graph has only shapes
    if not has_weights:
        raise DataError(
            f"{path}: there are no filters to draw; --plot takes an .npw with a connected or convolutional layer"
        )
    vertex = vertices[0]
    layer = graph.layers[vertex]
    weight = vertex.slots["weight"].parameter.numpy()
    filters = np.nan_to_num(weight)  # [filter, height, width, channel], if it convolves
    are_images = True
    if isinstance(layer, Connected):
        rows = filters if layer.transpose else filters.T  # [output, input]
        image_shape = _input_as_image(layer, vertex.sources[0].spec)
        are_images = image_shape is not None
        as_one_image = rows[None, :, :, None]
        filters = rows.reshape(-1, *image_shape) if image_shape else as_one_image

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

    _save_grid(filters, f"Layer {vertex.index}: {title}", path)


def _save_grid(filters: Array, title: str, path: Path) -> None:
    """Draw [filter, height, width, channel] side by side. A zero is mid-grey, and each filter's peak black or white."""
    peaks = np.maximum(np.abs(filters).max(axis=(1, 2, 3), keepdims=True), 1e-30)
    grid = _make_grid(filters / peaks / 2 + 0.5)
    grid_height, grid_width, _ = grid.shape
    proportional_inches = FIGURE_INCHES * grid_height / grid_width
    grid_inches = min(FIGURE_INCHES, max(MIN_GRID_INCHES, proportional_inches))
    with saved_figure(path, width=FIGURE_INCHES, height=TITLE_INCHES + grid_inches) as figure:
        show_image(figure.subplots(), grid)
        figure.suptitle(title)


def _input_as_image(layer: Connected, input_spec: Spec) -> Shape | None:
    """The shape in which to draw a connected layer's input: its image shape, else a square of its size, else None."""
    is_per_pixel = layer.along == "channels"  # its weights then span one pixel's channels, and not the image
    if input_spec.is_image and not is_per_pixel:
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
