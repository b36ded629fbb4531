"""Winograd's convolution for filters of any size and stride, by unfolding the input into more channels.

Along one axis, take every `stride`-th tap of a filter, `piece_size` of them at a time. Each such piece is a small
filter that slides at stride 1 over every `stride`-th pixel, and the convolution is the sum over the pieces. So with the
pieces' pixels unfolded side by side, it is a small convolution over more channels: 14x14 on one channel is 4x4 on
sixteen, and 5x5 at stride 2 is 3x3 on four times as many. Where a piece reaches past the filter's edge, its taps are 0.

A tap is one position in a filter, a chunk a cache-sized piece of the batch, and a job one thread's kernel calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Words, load, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import OVERWRITE, copy, fill
from netapix.backends.cpu.kernels.chunks import Chunk, ConvShape, ImageView
from netapix.backends.cpu.kernels.winograd import Winograd
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div
from netapix.backends.types import Window

IMAGE_OFFSET, UNFOLDED_OFFSET, MOVE_WORDS = range(3)  # the words of one move
MIN_CHANNELS_TO_VECTORISE = 3

# For the cost model, in vector instructions.
MOVE_COST = 3
FILTER_COPY_COST = 4
COST_MARGIN = 1.1  # few channels make for short products, so this method must win clearly to be chosen


@Kernel
def unfold(
    image: Floats, row_stride: int, pixel_stride: int, rows: int, columns: int, moves: Words, move_count: int,
    unfolded: Floats, channels: int, is_vectorised: Constant,
) -> None:  # fmt: skip
    """Gather each pixel of `unfolded`. Each of the `moves` is a pair of offsets, and copies a float or a vector.

    Moves go in rising order, so what a vector carries past its piece's end is overwritten by the next.
    """
    for row in range(rows):
        for column in range(columns):
            source = image + row * row_stride + column * pixel_stride
            target = unfolded + (row * columns + column) * channels
            for index in range(move_count):
                move = moves + MOVE_WORDS * index
                if is_vectorised:
                    store(target + move[UNFOLDED_OFFSET], load(source + move[IMAGE_OFFSET]))
                else:
                    target[index] = source[move[IMAGE_OFFSET]]


@Kernel
def fold(
    image: Floats, row_stride: int, pixel_stride: int, rows: int, columns: int, moves: Words, move_count: int,
    unfolded: Floats, channels: int, is_vectorised: Constant,
) -> None:  # fmt: skip
    """Add the gradient of `unfold` onto the image.

    It goes down columns, because along a row each load would partly overlap the last store, and stall.
    """
    for column in range(columns):
        for index in range(move_count):
            move = moves + MOVE_WORDS * index
            next_offset = move[MOVE_WORDS + UNFOLDED_OFFSET] if index + 1 < move_count else channels
            size = next_offset - move[UNFOLDED_OFFSET]
            target = image + column * pixel_stride + move[IMAGE_OFFSET]
            source = unfolded + column * channels + move[UNFOLDED_OFFSET]
            for _ in range(rows):
                if is_vectorised:
                    store(target, load(target, size) + load(source, size), size)
                else:
                    target[0] += source[0]
                target += row_stride
                source += columns * channels


class UnfoldedWinograd:
    """Unfolds the input and the filters, and passes them to a `Winograd`.

    Its methods, those of `chunks.ConvMethod`, append kernel calls. `z` is the output before pooling, bias and
    activation. In the backward pass, the scratch `unfolded_x` and `unfolded_w` also holds their gradients.
    """

    reads_in_place = False  # the caller copies the input, even if it needs no padding

    def __init__(self, plan: Plan, conv: ConvShape, piece_size: int) -> None:
        self.plan = plan
        self.conv = conv
        self.piece_size = piece_size

        window = conv.window
        # A piece starts at each of the first `stride` taps in every block of stride·piece_size taps.
        piece_tops = [tap for tap in range(window.height) if tap // window.stride % piece_size == 0]
        piece_lefts = [tap for tap in range(window.width) if tap // window.stride % piece_size == 0]
        self.piece_corners = list(itertools.product(piece_tops, piece_lefts))
        piece_span = (piece_size - 1) * window.stride + 1
        # The pixels that one output reads. The last pieces may reach past the filter's edge.
        self.window = window._replace(height=piece_tops[-1] + piece_span, width=piece_lefts[-1] + piece_span)

        self.unfolded_conv = conv._replace(
            height=conv.out_height + piece_size - 1,
            width=conv.out_width + piece_size - 1,
            channels=len(self.piece_corners) * conv.channels,
            window=Window(piece_size, piece_size, stride=1),
        )
        self.move_size = LANES if conv.channels >= MIN_CHANNELS_TO_VECTORISE else 1  # floats in one move
        self.winograd = Winograd(plan, self.unfolded_conv)
        self.tile_size = self.winograd.tile_size  # outputs are computed in squares of this side

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        """The estimated vector instructions of the requested passes, with the unfolding."""
        conv = self.conv
        pass_count = needs_y + needs_dx + needs_dw
        pixel_count = conv.batch * self._unfolded_length(conv.out_height) * self._unfolded_length(conv.out_width)
        tap_count = self.piece_size**2 * conv.filters
        move_count = len(self.piece_corners) * ceil_div(conv.channels, self.move_size) * (pixel_count + tap_count)
        return COST_MARGIN * self.winograd.cost(needs_y, needs_dx, needs_dw) + MOVE_COST * pass_count * move_count

    def partial_sum_cost(self) -> float:
        return self.winograd.partial_sum_cost()

    def max_chunk_rows(self) -> int:
        return self.winograd.max_chunk_rows()

    def begin_forward(self, w: Address, largest_chunk: Chunk) -> None:
        self._reserve_scratch(largest_chunk)
        self._unfold_filters(w)
        self.winograd.begin_forward(self.unfolded_w, largest_chunk)

    def forward(self, job: ThreadJob, chunk: Chunk, x: ImageView, z: ImageView) -> None:
        self._call_for_each_sample(job, unfold, chunk, x)
        self.winograd.forward(job, chunk, self.unfolded_x, z)

    def begin_backward(
        self, w: Address, largest_chunk: Chunk, partial_count: int, needs_dx: bool, needs_dw: bool
    ) -> None:
        self._reserve_scratch(largest_chunk)
        if needs_dx:
            self._unfold_filters(w)
        self.winograd.begin_backward(self.unfolded_w, largest_chunk, partial_count, needs_dx, needs_dw)

    def set_output_gradient(self, job: ThreadJob, chunk: Chunk, dz: ImageView) -> None:
        self.winograd.set_output_gradient(job, chunk, dz)

    def weight_gradient(self, job: ThreadJob, partial_index: int, chunk: Chunk, x: ImageView, accumulate: bool) -> None:
        """Write the chunk's weight gradient to one of the partial sums or, with `accumulate`, add it."""
        self._call_for_each_sample(job, unfold, chunk, x)
        self.winograd.weight_gradient(job, partial_index, chunk, self.unfolded_x, accumulate)

    def input_gradient(self, job: ThreadJob, chunk: Chunk, dx: ImageView) -> None:
        """Add onto `dx` the chunk's input gradient, for the `dz` that `set_output_gradient` took."""
        job.call(fill, self.unfolded_x.start, chunk.sample_count * self.unfolded_x.sample_stride, 0)
        self.winograd.input_gradient(job, chunk, self.unfolded_x)
        self._call_for_each_sample(job, fold, chunk, dx)

    def reduce_weight_gradient(self, dw: Address) -> None:
        """Add up the partial sums, and copy each tap's gradient from the unfolded filters to its place in `dw`."""
        conv = self.conv
        unfolded_size = self.unfolded_conv.filter_size
        self.winograd.reduce_weight_gradient(self.unfolded_w)
        for job, start, count in self._phase_over_filters():
            for tap, unfolded_tap in self._tap_addresses(dw, start):
                job.call(copy, unfolded_tap, unfolded_size, count, conv.channels, tap, conv.filter_size, OVERWRITE)

    def _unfold_filters(self, w: Address) -> None:
        conv = self.conv
        unfolded_size = self.unfolded_conv.filter_size
        for job, start, count in self._phase_over_filters():
            job.call(fill, self.unfolded_w + start * unfolded_size, count * unfolded_size, 0)
            for tap, unfolded_tap in self._tap_addresses(w, start):
                job.call(copy, tap, conv.filter_size, count, conv.channels, unfolded_tap, unfolded_size, OVERWRITE)

    def _phase_over_filters(self) -> list[tuple[ThreadJob, int, int]]:
        """Add a phase that shares the filters among threads. Returns each job, its first filter and its count."""
        work = FILTER_COPY_COST * self.conv.filters * self.unfolded_conv.filter_size / LANES
        return self.plan.parallel_phase(self.conv.filters, work)

    def _tap_addresses(self, w: Address, filter_index: int) -> Iterator[tuple[Address, Address]]:
        """For each tap of one filter, where its channels lie in `w`, and where in the unfolded filters."""
        conv = self.conv
        window = conv.window
        filter_start = w + filter_index * conv.filter_size
        unfolded = self.unfolded_w + filter_index * self.unfolded_conv.filter_size
        unfolded_taps = itertools.product(range(self.piece_size), range(self.piece_size), self.piece_corners)
        for index, (piece_row, piece_column, (top, left)) in enumerate(unfolded_taps):
            row = top + piece_row * window.stride
            column = left + piece_column * window.stride
            if row < window.height and column < window.width:
                yield filter_start + (row * window.width + column) * conv.channels, unfolded + index * conv.channels

    def _unfolded_length(self, out_length: int) -> int:
        """The unfolded pixels, along one axis, that this many outputs read once they are rounded up to whole tiles."""
        return ceil_div(out_length, self.tile_size) * self.tile_size + self.piece_size - 1

    def _reserve_scratch(self, largest_chunk: Chunk) -> None:
        channels = self.unfolded_conv.channels
        row_stride = self._unfolded_length(self.conv.out_width) * channels
        sample_stride = self._unfolded_length(largest_chunk.rows) * row_stride
        start = self.plan.scratch(largest_chunk.sample_count * sample_stride)
        self.unfolded_x = ImageView(start, sample_stride, row_stride, channels)
        self.unfolded_w = self.plan.shared_scratch(self.conv.filters * self.unfolded_conv.filter_size)

    def _call_for_each_sample(self, job: ThreadJob, kernel: Kernel, chunk: Chunk, images: ImageView) -> None:
        """Append a call of `unfold` or `fold` for each sample of the chunk."""
        channels = self.conv.channels
        channel_offsets = np.arange(0, channels, self.move_size)
        corner_offsets = np.array(self.piece_corners) @ [images.row_stride, images.pixel_stride]
        image_offsets = np.add.outer(corner_offsets, channel_offsets)
        unfolded_offsets = np.add.outer(channels * np.arange(len(self.piece_corners)), channel_offsets)
        offset_pairs = np.stack([image_offsets, unfolded_offsets], axis=-1).astype(np.int64)
        moves = self.plan.table((self, "moves"), offset_pairs)
        move_count = image_offsets.size

        row_stride = self.window.stride * images.row_stride
        pixel_stride = self.window.stride * images.pixel_stride
        rows = self._unfolded_length(chunk.rows)
        columns = self._unfolded_length(self.conv.out_width)
        is_vectorised = self.move_size > 1
        for index in range(chunk.sample_count):
            job.call(
                kernel, images.sample(index), row_stride, pixel_stride, rows, columns, moves, move_count,
                self.unfolded_x.sample(index), self.unfolded_conv.channels, is_vectorised,
            )  # fmt: skip
