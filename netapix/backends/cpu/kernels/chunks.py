"""What the convolution algorithms share: the problem's shape, its cache-sized chunks, and their interface."""

from typing import NamedTuple, Protocol

from netapix.backends.cpu.runtime.plan import Address, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div, split_evenly, split_into_blocks
from netapix.backends.types import Window

# Threads get whole samples if the busiest then has at most this multiple of the mean load. Cutting a sample into bands
# of rows would make them read the rows where the bands overlap twice.
MAX_IMBALANCE = 1.07


class ConvShape(NamedTuple):
    """All the sizes of a convolution with a fused max pool."""

    batch: int
    height: int  # of the input
    width: int
    channels: int
    window: Window
    out_height: int  # before pooling
    out_width: int
    filters: int  # the output's channels
    pool: int  # the side of the max pool's window; 1 for none
    groups: int = 1
    has_fixed_weights: bool = False  # they are packed once, for many calls

    @property
    def filter_size(self) -> int:
        """The number of weights in one filter."""
        return self.window.height * self.window.width * self.channels // self.groups

    @property
    def out_pixels(self) -> int:
        return self.batch * self.out_height * self.out_width

    @property
    def row_size(self) -> int:
        """The number of floats in one row of the input."""
        return self.width * self.channels

    @property
    def is_pointwise(self) -> bool:
        """True if the input's pixels and the output's correspond one to one."""
        window = self.window
        is_unit_window = window.height == window.width == window.stride == 1 and window.top == window.left == 0
        return is_unit_window and (self.out_height, self.out_width) == (self.height, self.width)


class Chunk(NamedTuple):
    """Some whole samples, or a band of one sample's output rows."""

    first_sample: int
    sample_count: int
    top: int
    rows: int


class ImageView(NamedTuple):
    """Where the pixels of a chunk lie in memory."""

    start: Address
    sample_stride: int
    row_stride: int
    pixel_stride: int

    def sample(self, index: int) -> Address:
        return self.start + index * self.sample_stride


class ConvMethod(Protocol):
    """A convolution algorithm: the forward pass, the weight gradient and the input gradient.

    Its methods append kernel calls to a plan, and are called in this order. `z` is the output before pooling, bias and
    activation.
    """

    window: Window  # the pixels that it reads for an output, which may be more than the filter covers
    tile_size: int  # it makes the outputs in squares of this side
    reads_in_place: bool  # an input that needs no padding need not be copied

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        """The vector instructions of these passes, roughly."""

    def partial_sum_cost(self) -> float:
        """The cost of keeping one more partial sum of the weight gradient, and adding it to the others."""

    def max_chunk_rows(self) -> int:
        """The most output rows that a chunk should have."""

    def begin_forward(self, w: Address, largest_chunk: Chunk) -> None:
        """Pack or transform the weights, and reserve scratch for the largest chunk."""

    def forward(self, job: ThreadJob, chunk: Chunk, x: ImageView, z: ImageView) -> None:
        """Write the convolution of the padded `x` to `z`."""

    def begin_backward(
        self, w: Address, largest_chunk: Chunk, partial_count: int, needs_dx: bool, needs_dw: bool
    ) -> None:
        """As `begin_forward`, and reserve the partial sums of the weight gradient."""

    def set_output_gradient(self, job: ThreadJob, chunk: Chunk, dz: ImageView) -> None:
        """Take in a chunk's gradient, for the next two methods."""

    def weight_gradient(self, job: ThreadJob, partial_index: int, chunk: Chunk, x: ImageView, accumulate: bool) -> None:
        """Write the chunk's weight gradient to one of the partial sums, or add it to that."""

    def input_gradient(self, job: ThreadJob, chunk: Chunk, dx: ImageView) -> None:
        """Add each output's gradient, times the filters, onto the patch that it came from."""

    def reduce_weight_gradient(self, dw: Address) -> None:
        """Add up the partial sums."""


def assign_chunks(conv: ConvShape, threads: int, band_rows: int, max_rows: int) -> list[list[Chunk]]:
    """Each thread's chunks, of at most `max_rows` output rows. A sample is only cut at multiples of `band_rows`."""
    bands_per_sample = ceil_div(conv.out_height, band_rows)
    band_count = conv.batch * bands_per_sample
    threads = min(threads, band_count)
    busiest_thread_samples = ceil_div(conv.batch, threads)
    keeps_samples_whole = busiest_thread_samples * threads <= MAX_IMBALANCE * conv.batch
    pieces = split_evenly(band_count, threads, unit=bands_per_sample if keeps_samples_whole else 1)
    return [_split_into_chunks(conv, start, start + count, band_rows, max_rows) for start, count in pieces]


def _split_into_chunks(conv: ConvShape, start: int, stop: int, band_rows: int, max_rows: int) -> list[Chunk]:
    """The chunks that cover the bands from `start` to `stop`, which count through the whole batch."""
    bands_per_sample = ceil_div(conv.out_height, band_rows)
    samples_per_chunk = max_rows // (bands_per_sample * band_rows)  # 0 if one sample is too tall for a chunk
    chunks = []
    while start < stop:
        sample, first_band = divmod(start, bands_per_sample)
        whole_sample_count = (stop - start) // bands_per_sample if first_band == 0 else 0
        if whole_sample_count and samples_per_chunk:
            for offset, count in split_into_blocks(whole_sample_count, samples_per_chunk):
                chunks.append(Chunk(sample + offset, sample_count=count, top=0, rows=conv.out_height))
            start += whole_sample_count * bands_per_sample
        else:
            band_count = min(bands_per_sample - first_band, stop - start)
            top = first_band * band_rows
            row_count = min(band_count * band_rows, conv.out_height - top)
            for offset, rows in split_into_blocks(row_count, max_rows, band_rows):
                chunks.append(Chunk(sample, sample_count=1, top=top + offset, rows=rows))
            start += band_count
    return chunks
