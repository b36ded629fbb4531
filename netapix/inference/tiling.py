"""Answers at an image's own size, in overlapping tiles where it is large, so that memory stays flat."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from netapix.autograd.windows import sides
from netapix.backends.types import Array, Window
from netapix.errors import ShapeError
from netapix.features.task import Task
from netapix.formats.raw import as_floats
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Convolutional
from netapix.nn.layers.pooling import AvgPool, MaxPool, Upsample
from netapix.nn.network import Network
from netapix.spec import Spec

TILE_VALUES = 2**24  # at a tile's largest layer
MOST_OVERLAP = 128  # pixels on each side. A network that reaches further sees little from there
PIECE_VALUES = 2**22  # that are enlarged at a time
_PER_PIXEL = {"add", "average", "batchnorm", "concat", "connected", "dropout", "identity", "layernorm", "maxout"}
_PER_PIXEL |= {"multiply", "normalize", "scale", "slice"}


class Piece(NamedTuple):
    """A part of an answer. The pieces cover it, and do not overlap."""

    rows: slice
    columns: slice
    values: Array


class Field(NamedTuple):
    """In input pixels."""

    unit: int  # a move by a multiple of this moves the answer alike
    reach: int  # how far to either side a pixel's answer looks


def field_of(graph: Graph) -> Field | None:
    """None unless the network is convolutional throughout, and so takes an image of any size."""
    steps = {graph.input: Fraction(1)}
    reaches = {graph.input: Fraction(0)}
    for vertex, layer in graph.layers.items():
        step = steps[vertex.sources[0]]
        reach = max(reaches[source] for source in vertex.sources)
        if not vertex.spec.is_image or any(steps[source] != step for source in vertex.sources):
            return None
        if isinstance(layer, Upsample):
            step, reach = step / layer.size, reach + step
        elif isinstance(layer, Convolutional) or (isinstance(layer, MaxPool | AvgPool) and layer.size != "global"):
            if isinstance(layer, Convolutional):
                window = layer.window.spanned()
            else:
                window = Window(int(layer.size), int(layer.size), layer.stride or int(layer.size))
            top, left, _, _ = sides(layer.padding, window)
            reach = reach + step * max(top, left, window.height - 1 - top, window.width - 1 - left)
            step = step * window.stride
        elif layer.section not in _PER_PIXEL:
            return None
        steps[vertex] = step
        reaches[vertex] = reach
    return Field(math.lcm(*(step.numerator for step in steps.values())), math.ceil(reaches[graph.output]))


def resized(network: Network, height: int, width: int) -> Network:
    """The same layers and weights on another size of image."""
    graph = Graph(Spec.of(height, width, network.graph.input.spec.channels))
    placed = {network.graph.input: graph.input}
    for vertex, layer in network.graph.layers.items():
        placed[vertex] = graph.add(layer, [placed[source] for source in vertex.sources], vertex.slots)
    graph.output = placed[network.graph.output]
    return Network(graph, network.backend)


class _Span(NamedTuple):
    """Along one axis: where a tile starts, and the stretch that it answers for."""

    start: int
    first: int
    stop: int


def _spans(length: int, side: int, overlap: int, unit: int, fixed: bool) -> tuple[int, list[_Span]]:
    """The tiles' side, which unless it is `fixed` is the least that needs no more of them; and the tiles."""
    count = max(1, math.ceil((length - 2 * overlap) / (side - 2 * overlap)))
    if not fixed:
        side = unit * math.ceil((length + 2 * overlap * (count - 1)) / count / unit)
    last = max(0, unit * math.ceil(length / unit) - side)
    starts = sorted({min(index * (side - 2 * overlap), last) for index in range(count)})
    cuts = [0, *((before + side + after) // 2 for before, after in itertools.pairwise(starts)), length]
    return side, [_Span(start, *own) for start, own in zip(starts, itertools.pairwise(cuts), strict=True)]


def _tiling(network: Network, height: int, width: int) -> tuple[Network, list[_Span], list[_Span]]:
    graph = network.graph
    own = network.input_shape[:2]
    if (height, width) != own and (field := field_of(graph)):
        # Few different sizes make few different plans.
        unit = math.lcm(field.unit, 32) if field.unit > 1 else 1
        side = math.isqrt(TILE_VALUES * math.prod(own) // max(graph.working_values()))
        overlap = unit * math.ceil(min(field.reach, MOST_OVERLAP) / unit)
        side = max(side // unit * unit, 4 * overlap, unit)
        (tall, rows), (wide, columns) = (_spans(length, side, overlap, unit, False) for length in (height, width))
        with contextlib.suppress(ShapeError):
            if (larger := resized(network, tall, wide)).graph.output.shape[:2] == (tall, wide):
                return larger, rows, columns
    rows, columns = (
        _spans(length, side, side // 6, 1, True)[1] for length, side in zip((height, width), own, strict=True)
    )
    return network, rows, columns


def window_of(pixels: Array, top: int, left: int, height: int, width: int) -> Array:
    """Past the lower or the right edge, the image is mirrored."""
    inside = pixels[top : top + height, left : left + width]
    return np.pad(inside, [(0, height - len(inside)), (0, width - inside.shape[1]), (0, 0)], "symmetric")


def tiles(network: Network, task: Task, pixels: Array) -> Iterator[tuple[_Span, _Span, Array]]:
    """The answer for each tile of some pixels at their working size."""
    network, rows, columns = _tiling(network, *pixels.shape[:2])
    before, after = (feature.scaling and feature.scaling.head(1) for feature in (task.input, task.target))
    for row, column in itertools.product(rows, columns):
        x = as_floats(window_of(pixels, row.start, column.start, *network.input_shape[:2]))
        y = network.predict((before.transform(x) if before else x)[None]).reshape(network.graph.output.shape)
        yield row, column, after.inverse_transform(y) if after else y


def pieces(network: Network, task: Task, pixels: Array, size: tuple[int, int]) -> Iterator[Piece]:
    """The answer for some pixels at their working size, enlarged to the image's own width and height."""
    from netapix.formats import pictures

    frame = pixels.shape[1], pixels.shape[0]
    left, top, wide, tall = pictures.between_bars(size, frame) if task.image_input.resize == "pad" else (0, 0, *frame)
    across, down = wide / size[0], tall / size[1]  # working pixels for each of the image's
    answers = tiles(network, task, pixels)
    del pixels
    for row, column, y in answers:
        first, stop = (min(max(round((edge - top) / down), 0), size[1]) for edge in row[1:])
        columns = slice(*(min(max(round((edge - left) / across), 0), size[0]) for edge in column[1:]))
        if size == frame:
            yield Piece(
                slice(first, stop),
                columns,
                y[first - row.start : stop - row.start, columns.start - column.start : columns.stop - column.start],
            )
            continue
        width = columns.stop - columns.start
        for start in range(first, stop, step := max(1, PIECE_VALUES // (width * y.shape[2]))):
            end = min(start + step, stop)
            x0 = left - column.start
            y0 = top - row.start
            box = np.clip(
                [x0 + columns.start * across, y0 + start * down, x0 + columns.stop * across, y0 + end * down],
                0,
                y.shape[1::-1] * 2,
            )
            yield Piece(slice(start, end), columns, pictures.resampled(y, tuple(box.tolist()), width, end - start))


def assembled(parts: Iterable[Piece], height: int, width: int) -> Array:
    whole = None
    for piece in parts:
        whole = np.empty((height, width, piece.values.shape[2]), piece.values.dtype) if whole is None else whole
        whole[piece.rows, piece.columns] = piece.values
    assert whole is not None
    return whole
