"""Sliding-window inference: predicts at an image's own size, in overlapping tiles, so that memory stays flat.

There are two sizes. The network runs on the image at its *working* size, and the outputs are resampled to its
*original* size.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.features.task import Task
from netapix.formats.raw import as_floats
from netapix.inference.receptive_field import ReceptiveField, receptive_field
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.spec import Spec

TILE_VALUES = 2**24  # the budget of activations for one tile, at the largest layer
MAX_OVERLAP = 128  # pixels on each side; a larger receptive field gives little weight to what lies further out
PIECE_VALUES = 2**22  # output values that are resampled at a time
SIDE_MULTIPLE = 32  # fewer distinct tile sizes need fewer distinct kernel launch plans


class Piece(NamedTuple):
    """A rectangle of a prediction at the original size. The pieces cover it, and do not overlap."""

    rows: slice
    columns: slice
    values: Array


class _Span(NamedTuple):
    """A tile along one axis, in working pixels. Its overlap is split with its neighbours."""

    start: int
    keep_start: int  # the part of its output that is used
    keep_stop: int


class _Tiling(NamedTuple):
    network: Network  # whose input is one tile
    rows: list[_Span]
    columns: list[_Span]


class _Axis(NamedTuple):
    """The map from original to working pixels along one axis: working = offset + scale * original."""

    offset: int  # the padding before the image, if it was letterboxed
    scale: float
    length: int  # in original pixels

    def original_slice(self, span: _Span) -> slice:
        """The original pixels that a tile predicts."""
        return slice(self._to_original(span.keep_start), self._to_original(span.keep_stop))

    def _to_original(self, working: int) -> int:
        return min(max(round((working - self.offset) / self.scale), 0), self.length)

    def to_tile(self, original: slice, span: _Span, tile_length: int) -> tuple[float, float]:
        """The start and the stop of a range of original pixels in a tile's output, clipped to the tile."""
        ends = [self.offset - span.start + end * self.scale for end in (original.start, original.stop)]
        start, stop = np.clip(ends, 0, tile_length)
        return float(start), float(stop)


def predict_pieces(network: Network, task: Task, pixels: Array, size: tuple[int, int]) -> Iterator[Piece]:
    """Predict on `pixels`, an image at its working size. `size` is its original width and height."""
    from netapix.formats import pictures

    width, height = size
    working_height, working_width = pixels.shape[:2]
    working_size = working_width, working_height
    left, top, inner_width, inner_height = task.image_input.placement(height, width)
    x_axis = _Axis(offset=left, scale=inner_width / width, length=width)
    y_axis = _Axis(offset=top, scale=inner_height / height, length=height)

    tiles = _predict_tiles(network, task, pixels)
    del pixels  # so that they are freed with the last tile
    for row_span, column_span, output in tiles:
        rows = y_axis.original_slice(row_span)
        columns = x_axis.original_slice(column_span)
        if size == working_size:
            yield Piece(rows, columns, output[_shift(rows, -row_span.start), _shift(columns, -column_span.start)])
            continue
        tile_height, tile_width, channels = output.shape
        piece_width = columns.stop - columns.start
        rows_per_piece = max(1, PIECE_VALUES // (piece_width * channels))
        for start in range(rows.start, rows.stop, rows_per_piece):
            stop = min(start + rows_per_piece, rows.stop)
            box_left, box_right = x_axis.to_tile(columns, column_span, tile_width)
            box_top, box_bottom = y_axis.to_tile(slice(start, stop), row_span, tile_height)
            box = box_left, box_top, box_right, box_bottom
            resampled = pictures.crop_and_resize(output, box, piece_width, stop - start)
            yield Piece(slice(start, stop), columns, resampled)


def join_pieces(pieces: Iterable[Piece], height: int, width: int) -> Array:
    """Join the pieces of a prediction into one array."""
    image = None
    for piece in pieces:
        if image is None:
            image = np.empty((height, width, piece.values.shape[2]), piece.values.dtype)
        image[piece.rows, piece.columns] = piece.values
    assert image is not None
    return image


def crop_with_reflection(pixels: Array, top: int, left: int, height: int, width: int) -> Array:
    """Crop an image. Past its lower or its right edge, it is mirrored."""
    inside = pixels[top : top + height, left : left + width]
    return np.pad(inside, [(0, height - len(inside)), (0, width - inside.shape[1]), (0, 0)], "symmetric")


def with_input_size(network: Network, height: int, width: int) -> Network:
    """A network with the same layers and weights, for another size of image."""
    graph = Graph(Spec.of(height, width, network.graph.input.spec.channels))
    copies = {network.graph.input: graph.input}
    for vertex, layer in network.graph.layers.items():
        copies[vertex] = graph.add(layer, [copies[source] for source in vertex.sources], vertex.slots)
    graph.output = copies[network.graph.output]
    return network.with_graph(graph)


def _predict_tiles(network: Network, task: Task, pixels: Array) -> Iterator[tuple[_Span, _Span, Array]]:
    """Yield each tile's rows, its columns and its output, at the working size."""
    network, row_spans, column_spans = plan_tiling(network, *pixels.shape[:2])
    # An image's scaling is the same for all its values, so its first mean and std serve for a tile of any size.
    input_scaling = task.input.scaling and task.input.scaling.head(1)
    target_scaling = task.target.scaling and task.target.scaling.head(1)
    for row_span, column_span in itertools.product(row_spans, column_spans):
        tile = as_floats(crop_with_reflection(pixels, row_span.start, column_span.start, *network.input_shape[:2]))
        if input_scaling:
            tile = input_scaling.transform(tile)
        output = network.predict(tile[None]).reshape(network.graph.output.shape)
        if target_scaling:
            output = target_scaling.inverse_transform(output)
        yield row_span, column_span, output


def plan_tiling(network: Network, height: int, width: int) -> _Tiling:
    """Large tiles if the network can take any size, and else tiles of its input size with margins of a sixth."""
    tile_height, tile_width = network.input_shape[:2]
    is_one_tile = (height, width) == (tile_height, tile_width)
    field = None if is_one_tile else receptive_field(network.graph)  # None too unless it is fully convolutional
    if field:
        with contextlib.suppress(ShapeError):  # some layer does not fit the new size
            tiling = _large_tiling(network, field, height, width)
            if _output_strides(tiling.network) == _output_strides(network):
                return tiling
    rows = _spans(height, tile_height, overlap=tile_height // 6, multiple=1)
    columns = _spans(width, tile_width, overlap=tile_width // 6, multiple=1)
    return _Tiling(network, rows, columns)


def _output_strides(network: Network) -> tuple[float, ...]:
    """The input pixels for each of the output's, down and across."""
    return tuple(np.divide(network.input_shape[:2], network.graph.output.shape[:2]))


def _large_tiling(network: Network, field: ReceptiveField, height: int, width: int) -> _Tiling:
    """As few tiles as TILE_VALUES allows, overlapping by the receptive field."""
    # Tiles start at multiples of the network's total stride, so that they all pool on the same grid.
    multiple = math.lcm(field.stride, SIDE_MULTIPLE) if field.stride > 1 else 1
    overlap = _round_up(min(field.radius, MAX_OVERLAP), multiple)
    max_pixels = TILE_VALUES * math.prod(network.input_shape[:2]) // max(network.graph.activation_counts())
    side_within_budget = math.isqrt(max_pixels) // multiple * multiple
    min_useful_side = 4 * overlap  # at least half of a tile's side is then kept
    max_side = max(side_within_budget, min_useful_side, multiple)

    def split(length: int) -> tuple[int, list[_Span]]:
        count = _tile_count(length, max_side, overlap)
        side = _round_up((length + 2 * overlap * (count - 1)) / count, multiple)  # the least that needs no more tiles
        return side, _spans(length, side, overlap, multiple, count)

    tile_height, rows = split(height)
    tile_width, columns = split(width)
    return _Tiling(with_input_size(network, tile_height, tile_width), rows, columns)


def _tile_count(length: int, side: int, overlap: int) -> int:
    """The number of tiles that cover `length` pixels, where neighbours share 2 * `overlap` pixels."""
    return max(1, math.ceil((length - 2 * overlap) / (side - 2 * overlap)))


def _spans(length: int, side: int, overlap: int, multiple: int, count: int | None = None) -> list[_Span]:
    """Lay tiles along an axis. The last is moved back to end near the edge, and each overlap is cut in the middle."""
    count = count or _tile_count(length, side, overlap)
    last_start = max(0, _round_up(length, multiple) - side)
    starts = sorted({min(index * (side - 2 * overlap), last_start) for index in range(count)})
    middles = [(start + side + next_start) // 2 for start, next_start in itertools.pairwise(starts)]
    cuts = [0, *middles, length]
    return [_Span(start, cuts[index], cuts[index + 1]) for index, start in enumerate(starts)]


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)


def _shift(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
