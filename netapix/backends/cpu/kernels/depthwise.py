"""Depthwise convolution: one filter for each channel. There is no product to tile, so vectors span the channels.

A tap is one position in the filter, and a patch is the input pixels under the filter for one output. The kernels take
a few pixels or taps at a time, which gives independent sums and lets them share a load. In their arguments, the two
patch strides lead from one output's patch to the next, and `tap_offsets` from a patch to its taps. `z` is the output
before pooling, bias and activation.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, Words, load, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill
from netapix.backends.cpu.kernels.chunks import Chunk, ConvShape, ImageView
from netapix.backends.cpu.kernels.direct import Direct
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div

# For the cost model, in vector instructions for each output vector.
TAP_COST = 2
OVERHEAD_COST = 10


@Kernel
def forward(
    x: Floats, patch_row_stride: int, patch_column_stride: int, z: Floats, row_stride: int, pixel_stride: int,
    rows: int, columns: int, channels: int, tap_offsets: Words, tap_count: int, w: Floats, w_stride: int,
) -> None:  # fmt: skip
    """The convolution, four output pixels at a time."""
    for row in range(rows):
        for column in range(0, columns, 4):
            # Past the end of a row, the last pixel is simply done again.
            column1 = min(1, columns - 1 - column)
            column2 = min(2, columns - 1 - column)
            column3 = min(3, columns - 1 - column)
            for channel in range(0, channels, LANES):
                patch = x + row * patch_row_stride + column * patch_column_stride + channel
                sum0 = sum1 = sum2 = sum3 = splat(0)
                for tap in range(tap_count):
                    weight = load(w + tap * w_stride + channel)
                    pixel = patch + tap_offsets[tap]
                    sum0 += weight * load(pixel)
                    sum1 += weight * load(pixel + column1 * patch_column_stride)
                    sum2 += weight * load(pixel + column2 * patch_column_stride)
                    sum3 += weight * load(pixel + column3 * patch_column_stride)
                out = z + row * row_stride + column * pixel_stride + channel
                store(out, sum0)
                store(out + column1 * pixel_stride, sum1)
                store(out + column2 * pixel_stride, sum2)
                store(out + column3 * pixel_stride, sum3)


@Kernel
def weight_gradient(
    x: Floats, patch_row_stride: int, patch_column_stride: int, dz: Floats, row_stride: int, pixel_stride: int,
    rows: int, columns: int, channels: int, tap_offsets: Words, tap_count: int, dw: Floats, w_stride: int,
) -> None:  # fmt: skip
    """Add the weights' gradient to `dw`, three taps at a time."""
    for channel in range(0, channels, LANES):
        for tap in range(0, tap_count, 3):
            offset0 = tap_offsets[tap]
            offset1 = tap_offsets[min(tap + 1, tap_count - 1)]
            offset2 = tap_offsets[min(tap + 2, tap_count - 1)]
            sum0 = sum1 = sum2 = splat(0)
            for row in range(rows):
                for column in range(columns):
                    patch = x + row * patch_row_stride + column * patch_column_stride + channel
                    gradient = load(dz + row * row_stride + column * pixel_stride + channel)
                    sum0 += gradient * load(patch + offset0)
                    sum1 += gradient * load(patch + offset1)
                    sum2 += gradient * load(patch + offset2)
            for index, tap_sum in enumerate((sum0, sum1, sum2)):
                if tap + index < tap_count:
                    target = dw + (tap + index) * w_stride + channel
                    store(target, load(target) + tap_sum)


@Kernel
def input_gradient(
    dx: Floats, patch_row_stride: int, patch_column_stride: int, dz: Floats, row_stride: int, pixel_stride: int,
    rows: int, columns: int, channels: int, tap_offsets: Words, tap_count: int, w: Floats, w_stride: int,
) -> None:  # fmt: skip
    """Add each output's gradient, times the filter, onto its patch of `dx`."""
    for row in range(rows):
        for channel in range(0, channels, LANES):
            gradient = dz + row * row_stride + channel
            remaining = channels - channel
            for tap in range(tap_count):
                weight = load(w + tap * w_stride + channel)
                pixel = dx + row * patch_row_stride + tap_offsets[tap] + channel
                for column in range(columns):
                    target = pixel + column * patch_column_stride
                    store(target, load(target, remaining) + weight * load(gradient + column * pixel_stride), remaining)


class Depthwise(Direct):
    """The depthwise `ConvMethod`, whose methods append the kernel calls for one chunk of the batch to a thread's job.

    `Direct` supplies the rest. Its `begin_forward` packs the weights into `packed_w`, as [tap][channel]. It keeps the
    chunk's output gradient in `dz`, and reserves and adds up `partials`, the threads' sums of the weight gradient.
    """

    reads_in_place = False  # even an unpadded input is copied, since whole vectors are read past the last channel

    def __init__(self, plan: Plan, conv: ConvShape) -> None:
        super().__init__(plan, conv)
        self.vectorises_runs = False  # so that `Direct` expects the partial sums in the layout of `packed_w`

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        vector_count = self.conv.out_pixels * ceil_div(self.conv.channels, LANES)
        pass_count = needs_y + needs_dx + needs_dw
        return vector_count * (TAP_COST * self.conv.filter_size + OVERHEAD_COST) * pass_count

    def forward(self, job: ThreadJob, chunk: Chunk, x: ImageView, z: ImageView) -> None:
        self._call_for_each_sample(job, forward, chunk, x, z, self.packed_w)

    def begin_backward(
        self, w: Address, largest_chunk: Chunk, partial_count: int, needs_dx: bool, needs_dw: bool
    ) -> None:
        super().begin_backward(w, largest_chunk, partial_count, needs_dx, needs_dw)
        if needs_dx:  # the input gradient reads `packed_w` too
            self.begin_forward(w, largest_chunk)

    def weight_gradient(self, job: ThreadJob, partial_index: int, chunk: Chunk, x: ImageView, accumulate: bool) -> None:
        partial = self.partials + partial_index * self.partial_size
        if not accumulate:
            job.call(fill, partial, self.partial_size, 0)
        self._call_for_each_sample(job, weight_gradient, chunk, x, self.dz, partial)

    def input_gradient(self, job: ThreadJob, chunk: Chunk, dx: ImageView) -> None:
        self._call_for_each_sample(job, input_gradient, chunk, dx, self.dz, self.packed_w)

    def _call_for_each_sample(
        self, job: ThreadJob, kernel: Kernel, chunk: Chunk, x: ImageView, z: ImageView, w: Address
    ) -> None:
        """Append a call of one of this module's kernels for each sample. `x`, `z` and `w` may be their gradients."""
        conv = self.conv
        window = conv.window
        offsets = np.add.outer(x.row_stride * np.arange(window.height), x.pixel_stride * np.arange(window.width))
        tap_offsets = self.plan.table("tap_offsets", window.dilation * offsets.astype(np.int64))
        tap_count = conv.filter_size
        patch_row_stride = window.stride * x.row_stride
        patch_column_stride = window.stride * x.pixel_stride
        for index in range(chunk.sample_count):
            job.call(
                kernel,
                x.sample(index), patch_row_stride, patch_column_stride,
                z.sample(index), z.row_stride, z.pixel_stride,
                chunk.rows, conv.out_width, conv.channels,
                tap_offsets, tap_count,
                w, self.packed_stride,
            )  # fmt: skip
