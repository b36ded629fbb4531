"""Winograd's convolution for filters of any size and stride.

Along one axis, take every `stride`-th tap of a filter, `side` of them at a time. Each such piece is a small filter that
slides at stride 1 over every `stride`-th pixel, and the convolution is the sum over the pieces. So with the pieces'
pixels unfolded side by side, it is a small convolution over more channels: 14x14 on one channel is 4x4 on sixteen, and
5x5 at stride 2 is 3x3 on four times as many. Where a piece reaches past the filter's edge, its taps are zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Words, load, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy, fill
from netapix.backends.cpu.kernels.chunks import Chunk, Geometry, Images
from netapix.backends.cpu.kernels.winograd import Winograd
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling
from netapix.backends.types import Window


@Kernel
def unfold(
    image: Floats, stride: int, pitch: int, rows: int, columns: int, moves: Words, count: int,
    unfolded: Floats, channels: int, vectors: Constant,
) -> None:  # fmt: skip
    """Make each pixel of `unfolded` by `count` moves of a float or a vector, each a source's and a target's offset.

    Moves go in rising order, so what a vector carries past its piece's end is overwritten by the next.
    """
    for row in range(rows):
        for column in range(columns):
            source = image + row * stride + column * pitch
            target = unfolded + (row * columns + column) * channels
            for move in range(count):
                if vectors:
                    store(target + moves[2 * move + 1], load(source + moves[2 * move]))
                else:
                    target[move] = source[moves[2 * move]]


@Kernel
def fold(
    image: Floats, stride: int, pitch: int, rows: int, columns: int, moves: Words, count: int,
    unfolded: Floats, channels: int, vectors: Constant,
) -> None:  # fmt: skip
    """The gradient of `unfold`, added onto the image. Down the columns, as a load stalls on part of a recent store."""
    for column in range(columns):
        for move in range(count):
            lanes = (moves[2 * move + 3] if move + 1 < count else channels) - moves[2 * move + 1]
            target = image + column * pitch + moves[2 * move]
            source = unfolded + column * channels + moves[2 * move + 1]
            for _ in range(rows):
                if vectors:
                    store(target, load(target, lanes) + load(source, lanes), lanes)
                else:
                    target[0] += source[0]
                target += stride
                source += columns * channels


class Unfolded:
    in_place = False

    def __init__(self, plan: Plan, shape: Geometry, side: int) -> None:
        self.plan = plan
        self.shape = shape
        self.side = side
        window = shape.window
        tops, lefts = (
            [tap for tap in range(size) if tap // window.stride % side == 0] for size in (window.height, window.width)
        )
        self.corners = list(itertools.product(tops, lefts))
        reach = (side - 1) * window.stride + 1
        self.window = window._replace(height=tops[-1] + reach, width=lefts[-1] + reach)
        self.small = shape._replace(
            height=shape.rows + side - 1,
            width=shape.columns + side - 1,
            channels=len(self.corners) * shape.channels,
            window=Window(side, side, 1),
        )
        self.move_width = LANES if shape.channels > 2 else 1
        self.inner = Winograd(plan, self.small)
        self.unit = self.inner.unit

    def share_cost(self) -> float:
        return self.inner.share_cost()

    def most_rows(self) -> int:
        return self.inner.most_rows()

    def receive(self, part: Part, chunk: Chunk, dz: Images) -> None:
        self.inner.receive(part, chunk, dz)

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        """Vector instructions, roughly. Few channels make for short products, so it must win by a margin."""
        shape = self.shape
        passes = want_y + want_dx + want_dw
        pixels = shape.batch * self._extent(shape.rows) * self._extent(shape.columns)
        moves = len(self.corners) * ceiling(shape.channels, self.move_width) * (pixels + self.side**2 * shape.filters)
        return 1.1 * self.inner.cost(want_y, want_dx, want_dw) + 3 * passes * moves

    def begin_forward(self, w: Address, largest: Chunk) -> None:
        self._reserve(largest)
        self.inner.begin_forward(self._unfold_filters(w), largest)

    def forward(self, part: Part, chunk: Chunk, x: Images, z: Images) -> None:
        self._move(part, unfold, chunk, x)
        self.inner.forward(part, chunk, self.scratch, z)

    def begin_backward(self, w: Address, largest: Chunk, shares: int, want_dx: bool, want_dw: bool) -> None:
        self._reserve(largest)
        self.inner.begin_backward(self._unfold_filters(w) if want_dx else w, largest, shares, want_dx, want_dw)

    def weight_gradient(self, part: Part, share: int, chunk: Chunk, x: Images, accumulate: bool) -> None:
        self._move(part, unfold, chunk, x)
        self.inner.weight_gradient(part, share, chunk, self.scratch, accumulate)

    def input_gradient(self, part: Part, chunk: Chunk, dx: Images) -> None:
        part.call(fill, self.scratch.start, chunk.samples * self.scratch.sample_stride, 0)
        self.inner.input_gradient(part, chunk, self.scratch)
        self._move(part, fold, chunk, dx)

    def collect(self, dw: Address) -> None:
        shape = self.shape
        small = self.small
        self.inner.collect(self.filters)
        for part, start, count in self._split_filters():
            for tap, place in self._taps(dw, start):
                part.call(copy, place, small.taps, count, shape.channels, tap, shape.taps, False)

    def _unfold_filters(self, w: Address) -> Address:
        shape = self.shape
        small = self.small
        for part, start, count in self._split_filters():
            part.call(fill, self.filters + start * small.taps, count * small.taps, 0)
            for tap, place in self._taps(w, start):
                part.call(copy, tap, shape.taps, count, shape.channels, place, small.taps, False)
        return self.filters

    def _split_filters(self) -> list[tuple[Part, int, int]]:
        return self.plan.split(self.shape.filters, 4 * self.shape.filters * self.small.taps / LANES)

    def _taps(self, w: Address, index: int) -> Iterator[tuple[Address, Address]]:
        """Each place in the window of one filter: where its taps are in `w`, and in the unfolded filters."""
        shape = self.shape
        small = self.small
        window = self.shape.window
        places = itertools.product(range(self.side), range(self.side), self.corners)
        for place, (down, across, (top, left)) in enumerate(places):
            row = top + down * window.stride
            column = left + across * window.stride
            if row < window.height and column < window.width:
                yield (
                    w + index * shape.taps + (row * window.width + column) * shape.channels,
                    self.filters + index * small.taps + place * shape.channels,
                )

    def _extent(self, results: int) -> int:
        """How many unfolded pixels the patches over so many results cover."""
        return ceiling(results, self.unit) * self.unit + self.side - 1

    def _reserve(self, largest: Chunk) -> None:
        stride = self._extent(self.shape.columns) * self.small.channels
        sample = self._extent(largest.rows) * stride
        self.scratch = Images(self.plan.scratch(largest.samples * sample), sample, stride, self.small.channels)
        self.filters = self.plan.shared(self.shape.filters * self.small.taps)

    def _move(self, part: Part, kernel: Kernel, chunk: Chunk, images: Images) -> None:
        channels = self.shape.channels
        step = self.window.stride
        within = np.arange(0, channels, self.move_width)
        sources = np.add.outer(np.array(self.corners) @ [images.stride, images.pitch], within)
        targets = np.add.outer(channels * np.arange(len(self.corners)), within)
        moves = self.plan.table((self, "moves"), np.stack([sources, targets], axis=-1).astype(np.int64))
        pixels = step * images.stride, step * images.pitch, self._extent(chunk.rows), self._extent(self.shape.columns)
        for index in range(chunk.samples):
            unfolded = self.scratch.sample(index), self.small.channels
            part.call(kernel, images.sample(index), *pixels, moves, sources.size, *unfolded, self.move_width > 1)
