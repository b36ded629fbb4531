"""Depthwise convolution: one filter for each channel. There is no product to tile, so vectors span the channels.

The kernels take a few pixels or taps at a time, which gives independent sums and lets them share a load.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, Words, load, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill
from netapix.backends.cpu.kernels.chunks import Chunk, Geometry, Images
from netapix.backends.cpu.kernels.direct import Direct
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling


@Kernel
def forward(
    x: Floats, down: int, across: int, z: Floats, stride: int, pitch: int, rows: int, columns: int, channels: int,
    offsets: Words, taps: int, w: Floats, w_pitch: int,
) -> None:  # fmt: skip
    """`down` and `across` lead from one result's patch to the next, and `offsets` from a patch to its taps."""
    for row in range(rows):
        for column in range(0, columns, 4):
            # Past the end of a row, the last pixel is simply done again.
            b = min(1, columns - 1 - column)
            c = min(2, columns - 1 - column)
            d = min(3, columns - 1 - column)
            for channel in range(0, channels, LANES):
                patch = x + row * down + column * across + channel
                sum_a = sum_b = sum_c = sum_d = splat(0)
                for tap in range(taps):
                    weight = load(w + tap * w_pitch + channel)
                    pixel = patch + offsets[tap]
                    sum_a += weight * load(pixel)
                    sum_b += weight * load(pixel + b * across)
                    sum_c += weight * load(pixel + c * across)
                    sum_d += weight * load(pixel + d * across)
                out = z + row * stride + column * pitch + channel
                store(out, sum_a)
                store(out + b * pitch, sum_b)
                store(out + c * pitch, sum_c)
                store(out + d * pitch, sum_d)


@Kernel
def weight_gradient(
    x: Floats, down: int, across: int, dz: Floats, stride: int, pitch: int, rows: int, columns: int, channels: int,
    offsets: Words, taps: int, dw: Floats, w_pitch: int,
) -> None:  # fmt: skip
    for channel in range(0, channels, LANES):
        for tap in range(0, taps, 3):
            a = offsets[tap]
            b = offsets[min(tap + 1, taps - 1)]
            c = offsets[min(tap + 2, taps - 1)]
            sum_a = sum_b = sum_c = splat(0)
            for row in range(rows):
                for column in range(columns):
                    patch = x + row * down + column * across + channel
                    gradient = load(dz + row * stride + column * pitch + channel)
                    sum_a += gradient * load(patch + a)
                    sum_b += gradient * load(patch + b)
                    sum_c += gradient * load(patch + c)
            for place, own in enumerate((sum_a, sum_b, sum_c)):
                if tap + place < taps:
                    total = dw + (tap + place) * w_pitch + channel
                    store(total, load(total) + own)


@Kernel
def input_gradient(
    dx: Floats, down: int, across: int, dz: Floats, stride: int, pitch: int, rows: int, columns: int, channels: int,
    offsets: Words, taps: int, w: Floats, w_pitch: int,
) -> None:  # fmt: skip
    for row in range(rows):
        for channel in range(0, channels, LANES):
            gradient = dz + row * stride + channel
            lanes = channels - channel
            for tap in range(taps):
                weight = load(w + tap * w_pitch + channel)
                pixel = dx + row * down + offsets[tap] + channel
                for column in range(columns):
                    place = pixel + column * across
                    store(place, load(place, lanes) + weight * load(gradient + column * pitch), lanes)


class Depthwise(Direct):
    """It packs its weights and collects their gradient as the direct method does."""

    in_place = False  # whole vectors are read, also past the last channel

    def __init__(self, plan: Plan, shape: Geometry) -> None:
        super().__init__(plan, shape)
        self.across_runs = False

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        vectors = self.shape.pixels * ceiling(self.shape.channels, LANES)
        return vectors * (2 * self.shape.taps + 10) * (want_y + want_dx + want_dw)

    def forward(self, part: Part, chunk: Chunk, x: Images, z: Images) -> None:
        self._call(part, forward, chunk, x, z, self.packed)

    def begin_backward(self, w: Address, largest: Chunk, shares: int, want_dx: bool, want_dw: bool) -> None:
        super().begin_backward(w, largest, shares, want_dx, want_dw)
        if want_dx:
            self.begin_forward(w, largest)

    def weight_gradient(self, part: Part, share: int, chunk: Chunk, x: Images, accumulate: bool) -> None:
        sums = self.shares + share * self.share_size
        if not accumulate:
            part.call(fill, sums, self.share_size, 0)
        self._call(part, weight_gradient, chunk, x, self.dz, sums)

    def input_gradient(self, part: Part, chunk: Chunk, dx: Images) -> None:
        self._call(part, input_gradient, chunk, dx, self.dz, self.packed)

    def _call(self, part: Part, kernel: Kernel, chunk: Chunk, x: Images, z: Images, w: Address) -> None:
        shape = self.shape
        window = self.shape.window
        taps = np.add.outer(x.stride * np.arange(window.height), x.pitch * np.arange(window.width))
        offsets = self.plan.table("taps", window.dilation * taps.astype(np.int64))
        for index in range(chunk.samples):
            patches = x.sample(index), window.stride * x.stride, window.stride * x.pitch
            results = z.sample(index), z.stride, z.pitch, chunk.rows, shape.columns, shape.channels
            part.call(kernel, *patches, *results, offsets, shape.taps, w, self.pitch)
