"""Winograd's convolution where the weights outweigh the images, as deep in a network.

Transformed weights are four times as large, and would have to come from memory. So here the images are transformed
first, and the weights a block at a time, just before their product. Threads share out the filters on the way forward
and the channels on the way back, so each weight and each gradient belongs to one of them. Each transforms the images
for itself, which costs less than fetching them from another core.

A stride splits a filter into pieces that slide at stride 1, as in `unfolded`. One that is short of three taps along an
axis is zero at that axis' last point, which is then left out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import transforms
from netapix.backends.cpu.kernels.blocks import copy, copy_pixels, fill, transpose
from netapix.backends.cpu.kernels.chunks import Geometry
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply, transposed
from netapix.backends.cpu.kernels.transforms import POINTS, SIDE
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling, runs, spaced, whole_vectors

TAPS, UNIT = 3, 4  # along an axis: of a piece at most, and the results of a patch
BLOCK, NARROWEST = 64, 2 * LANES  # channels or filters
MOST_PATCHES = 80  # at a time: one block of their points, and of the weights', fills a second-level cache


class Block(NamedTuple):
    """Some channels of the piece of the filters that starts at a tap."""

    top: int
    left: int
    tall: int
    wide: int
    channel: int
    channels: int

    @property
    def points(self) -> tuple[int, int]:
        return SIDE - (self.tall < TAPS), SIDE - (self.wide < TAPS)


class Blocked:
    def __init__(self, plan: Plan, shape: Geometry) -> None:
        self.plan = plan
        self.shape = shape
        self.stride = shape.window.stride
        self.down = ceiling(shape.rows, UNIT)
        self.across = ceiling(shape.columns, UNIT)
        self.each = self.down * self.across  # patches of a sample
        self.groups = list(runs(shape.batch, MOST_PATCHES // self.each))
        self.gap = spaced(max(samples for _, samples in self.groups) * self.each * BLOCK)

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        """Vector instructions, roughly, with those that threads could have done while they had no share."""
        shape = self.shape
        window = self.shape.window
        fits = all(self.stride <= size <= TAPS * self.stride and size > 2 for size in window[:2])
        if (
            not fits
            or shape.groups > 1
            or window.dilation > 1
            or self.each > MOST_PATCHES
            or shape.channels < NARROWEST
        ):
            return math.inf
        points = sum(math.prod(block.points) for block in self._blocks(0, 1))
        patches = shape.batch * self.each
        shared_out, other = (shape.filters, shape.channels) if want_y else (shape.channels, shape.filters)
        vectors = self.plan.threads * ceiling(shared_out, self.plan.threads * NARROWEST) * NARROWEST / LANES
        passes = want_y + want_dx + want_dw
        channels = self.stride**2 * shape.channels / LANES
        filters = shape.filters / LANES
        threads = min(self.plan.threads, ceiling(shared_out, NARROWEST))
        moves = 300 * (threads * channels + filters if want_y else passes * channels + threads * filters)
        return patches * moves + 1.15 * passes * points * other * vectors * (patches + 8 * len(self.groups))

    def forward(self, kind: int, biased: bool, remember: bool) -> None:
        x, w, b, out, winners = self.plan.buffers(5)
        plan = self.plan
        shape = self.shape
        self._reserve()
        v = {block: self._points_scratch() for block in self._blocks(0, shape.channels)}
        m = self._points_scratch()
        work = self.cost(True, False, False)
        z = plan.scratch(UNIT**2 * self.each * BLOCK)
        if shape.fixed:
            for part, start, count in plan.split(shape.filters, work, NARROWEST):
                for (first, filters), block in itertools.product(_strips(start, count), v):
                    self.packed[first, block] = plan.shared(block.tall * block.wide * block.channels * BLOCK)
                    self._turn(part, w, first, filters, block, self.packed[first, block])
            plan.packed()
        line = UNIT * self.across * BLOCK
        pixels = (shape.rows // shape.pool, shape.columns // shape.pool)
        shares = plan.split(shape.filters, work, NARROWEST)
        how = (kind, shape.pool, biased, remember)
        for (part, start, count), (sample, samples) in itertools.product(shares, self.groups):
            for index, (block, points) in itertools.product(range(samples), v.items()):
                self._to_points(part, x, sample + index, block, points + index * self.each * BLOCK)
            for first, filters in _strips(start, count):
                self._multiply(part, v, samples * self.each, w, first, filters, m)
                for index in range(samples):
                    patches = m + index * self.each * BLOCK, BLOCK, self.gap, self.down, self.across
                    part.call(transforms.from_points, *patches, filters, z, line, UNIT)
                    at = (sample + index) * math.prod(pixels) * shape.filters + first
                    targets = out + at, winners + at, shape.filters
                    part.call(epilogue, z, line, BLOCK, b + first, *pixels, filters, *targets, *how)

    def backward(self, kind: int, want_dx: bool, want_dw: bool, want_db: bool) -> None:
        x, _, _, _, _, dx, _, db = self.plan.buffers(8)
        plan = self.plan
        shape = self.shape
        self._reserve()
        dm = {strip: self._points_scratch() for strip in _strips(0, shape.filters)}
        v, dv = (self._points_scratch() if wanted else None for wanted in (want_dw, want_dx))
        pitch = spaced(shape.filters)
        dz = plan.scratch(shape.rows * shape.columns * pitch)
        sums = plan.scratch(2 * pitch)
        for part, start, count in plan.split(shape.channels, self.cost(False, True, True), NARROWEST):
            part.call(fill, sums, 2 * pitch, 0)
            for sample, samples in self.groups:
                for index in range(samples):
                    self._receive(part, kind, sample + index, index, dz, sums, dm)
                for block in self._blocks(start, count):
                    if v:
                        for index in range(samples):
                            self._to_points(part, x, sample + index, block, v + index * self.each * BLOCK)
                    self._multiply_back(part, dm, samples * self.each, block, v, dv, sample > 0)
                    if dv:
                        for index in range(samples):
                            self._from_points(part, dv + index * self.each * BLOCK, block, dx, sample + index)
            if want_db and start == 0:
                part.call(copy, sums, 0, 1, shape.filters, db, 0, False)

    def _multiply(
        self, part: Part, v: dict[Block, Address], patches: int, w: Address, first: int, filters: int, m: Address
    ) -> None:
        """The points of one strip of the results."""
        blocks = list(v)
        wide = whole_vectors(filters)
        if math.prod(blocks[0].points) < POINTS:
            part.call(fill, m, POINTS * self.gap, 0)
        for block, following in itertools.zip_longest(blocks, blocks[1:]):
            taps = self.packed.get((first, block), self.turned)
            plane = block.channels * BLOCK
            if self.packed:
                part.expect(taps + block.tall * block.wide * plane, TAPS**2 * plane)
            else:
                self._turn(part, w, first, filters, block, taps)
                at, *_ = self._taps(first if following else first + filters, filters, following or blocks[0])
                part.expect(w + at, BLOCK, self.shape.channels)
            steps = block.wide * plane, plane, BLOCK, block.tall, block.wide, block.channels, filters
            part.call(transforms.filter_points, taps, *steps, self.u, BLOCK, self.u_gap)
            images = _stack(v[block], self.gap, block, patches, block.channels)
            weights = _stack(self.u, self.u_gap, block, block.channels, wide)
            multiply(part, images, weights, _stack(m, self.gap, block, patches, wide), block is not blocks[0])

    def _multiply_back(
        self, part: Part, dm: dict[tuple[int, int], Address], patches: int, block: Block, v: Address | None,
        dv: Address | None, adds: bool,
    ) -> None:  # fmt: skip
        """One block of channels: its weight gradient if there is a `v`, and its points' if there is a `dv`."""
        _, w, *_, dw = self.plan.buffers(7)
        shape = self.shape
        wide = whole_vectors(block.channels)
        if dv and math.prod(block.points) < POINTS:
            part.call(fill, dv, POINTS * self.gap, 0)
        for (first, filters), points in dm.items():
            at, *steps = self._taps(first, filters, block)
            results = _stack(points, self.gap, block, patches, filters)
            u = _stack(self.u, self.u_gap, block, filters, wide)
            if v:
                part.expect((w if dv else dw) + at, block.channels, shape.channels)
                multiply(part, transposed(results), _stack(v, self.gap, block, patches, wide), u)
                part.call(transforms.filter_points_backward, self.u, BLOCK, self.u_gap, dw + at, *steps, adds)
            if dv:
                part.call(transforms.filter_points, w + at, *steps, self.u, BLOCK, self.u_gap)
                part.expect((dw if v else w) + at + filters * shape.taps, block.channels, shape.channels)
                multiply(part, results, u, _stack(dv, self.gap, block, patches, wide), first > 0)

    def _blocks(self, start: int, count: int) -> list[Block]:
        height, width = self.shape.window[:2]
        return [
            Block(top, left, ceiling(height - top, self.stride), ceiling(width - left, self.stride), *strip)
            for strip in _strips(start, count)
            for top, left in itertools.product(range(self.stride), repeat=2)
        ]

    def _reserve(self) -> None:
        """The canvas has one block of a sample among its padding. It covers the patches, and the whole image."""
        shape = self.shape
        window = self.shape.window
        self.canvas_rows = max(UNIT * self.down + TAPS - 1, ceiling(shape.height + window.top, self.stride))
        self.canvas_columns = max(UNIT * self.across + TAPS - 1, ceiling(shape.width + window.left, self.stride))
        self.canvas = self.plan.scratch(self.canvas_rows * spaced(self.canvas_columns * BLOCK))
        self.u_gap = spaced(BLOCK * BLOCK)
        self.u, self.turned = self.plan.scratch(POINTS * self.u_gap), self.plan.scratch(TAPS**2 * BLOCK**2)
        self.packed: dict[tuple[int, Block], Address] = {}  # fixed weights, turned once

    def _points_scratch(self) -> Address:
        return self.plan.scratch(POINTS * self.gap)

    def _taps(self, first: int, filters: int, block: Block) -> tuple[int, ...]:
        """Where a block of the weights starts, and its steps and sizes as `filter_points` takes them."""
        shape = self.shape
        line = self.shape.window.width * self.shape.channels
        at = first * shape.taps + block.top * line + block.left * shape.channels + block.channel
        steps = self.stride * line, self.stride * shape.channels, shape.taps
        return at, *steps, block.tall, block.wide, filters, block.channels

    def _turn(self, part: Part, w: Address, first: int, filters: int, block: Block, target: Address) -> None:
        """A block of the weights, as [tap][channel][filter]."""
        at, down, across, *_ = self._taps(first, filters, block)
        for tap, (row, column) in enumerate(itertools.product(range(block.tall), range(block.wide))):
            source = w + at + row * down + column * across
            plane = target + tap * block.channels * BLOCK
            part.call(transpose, source, self.shape.taps, filters, block.channels, plane, BLOCK)

    def _cleared_canvas(self, part: Part, block: Block) -> tuple[int, int]:
        """Its stride and its pitch."""
        pitch = whole_vectors(block.channels)
        part.call(fill, self.canvas, self.canvas_rows * spaced(self.canvas_columns * pitch), 0)
        return spaced(self.canvas_columns * pitch), pitch

    def _copy(self, part: Part, image: Address, sample: int, block: Block, line: int, pitch: int, back: bool) -> None:
        """A block's pixels, from an image to the canvas or `back`."""
        shape = self.shape
        window = self.shape.window
        step = self.stride
        rows = range((block.top - window.top) % step, shape.height, step)
        columns = range((block.left - window.left) % step, shape.width, step)
        image += ((sample * shape.height + rows.start) * shape.width + columns.start) * shape.channels + block.channel
        inside = (rows.start + window.top) // step * line + (columns.start + window.left) // step * pitch
        ends = (image, step * shape.width * shape.channels, step * shape.channels), (self.canvas + inside, line, pitch)
        part.call(copy_pixels, *ends[back], len(rows), len(columns), block.channels, *ends[not back])

    def _to_points(self, part: Part, x: Address, sample: int, block: Block, points: Address) -> None:
        line, pitch = self._cleared_canvas(part, block)
        self._copy(part, x, sample, block, line, pitch, False)
        part.call(transforms.to_points, self.canvas, line, pitch, self.down, self.across, UNIT, points, BLOCK, self.gap)

    def _from_points(self, part: Part, points: Address, block: Block, dx: Address, sample: int) -> None:
        line, pitch = self._cleared_canvas(part, block)
        patches = points, BLOCK, self.gap, self.down, self.across, UNIT
        part.call(transforms.to_points_backward, *patches, self.canvas, line, pitch, False)
        self._copy(part, dx, sample, block, line, pitch, True)

    def _receive(
        self, part: Part, kind: int, sample: int, index: int, dz: Address, sums: Address,
        strips: dict[tuple[int, int], Address],
    ) -> None:  # fmt: skip
        """One sample's gradient, back through the epilogue and to its points."""
        _, _, y, winners, dy = self.plan.buffers(5)
        shape = self.shape
        pitch = spaced(self.shape.filters)
        size = (shape.rows // shape.pool, shape.columns // shape.pool, shape.filters)
        line = shape.columns * pitch
        given = (buffer + sample * math.prod(size) for buffer in (y, dy, winners))
        part.call(epilogue_backward, *given, *size, dz, line, pitch, sums, sums + pitch, kind, shape.pool)
        for (first, filters), dm in strips.items():
            pixels = (dz + first, line, pitch, shape.rows, shape.columns)
            points = dm + index * self.each * BLOCK
            part.call(transforms.from_points_backward, *pixels, filters, points, BLOCK, self.gap, UNIT)


def _strips(start: int, count: int) -> Iterator[tuple[int, int]]:
    return ((start + offset, width) for offset, width in runs(count, BLOCK, LANES))


def _stack(start: Address, gap: int, block: Block, rows: int, columns: int) -> Matrix:
    """One matrix for each point at which the block's filters are not zero."""
    return matrix(start, rows, columns, BLOCK, ((block.points[0], SIDE * gap), (block.points[1], gap)))
