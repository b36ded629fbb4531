"""How a convolution is cut into chunks that fit in cache, and how those are dealt to threads."""

from typing import NamedTuple, Protocol

from netapix.backends.cpu.runtime.plan import Address, Part, ceiling, pieces, runs
from netapix.backends.types import Window


class Geometry(NamedTuple):
    batch: int
    height: int  # of the input
    width: int
    channels: int
    window: Window
    rows: int  # of the result before pooling
    columns: int
    filters: int
    pool: int
    groups: int = 1
    fixed: bool = False  # the weights are packed once, for many calls

    @property
    def taps(self) -> int:
        return self.window.height * self.window.width * self.channels // self.groups

    @property
    def pixels(self) -> int:
        return self.batch * self.rows * self.columns

    @property
    def is_pointwise(self) -> bool:
        """Each pixel goes into one result, and no other does."""
        return self.window[:5] == (1, 1, 1, 0, 0) and (self.rows, self.columns) == (self.height, self.width)


class Chunk(NamedTuple):
    """Some whole samples, or a band of one sample's result rows."""

    sample: int
    samples: int
    top: int
    rows: int


class Images(NamedTuple):
    """Where a chunk's pixels lie: the floats from one sample, row and pixel to the next."""

    start: Address
    sample_stride: int
    stride: int
    pitch: int

    def sample(self, index: int) -> Address:
        return self.start + index * self.sample_stride


class Method(Protocol):
    """A way to multiply out a convolution. Its calls fill in a plan, and come in the order given here."""

    window: Window  # the pixels that it reads for a result, which may be more than the filter covers
    unit: int  # results are made in squares of this side
    in_place: bool  # an input that needs no padding need not be copied

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        """Vector instructions, roughly."""

    def share_cost(self) -> float:
        """Of keeping one more share of the weight gradient, and adding it to the others."""

    def most_rows(self) -> int:
        """Of results in one chunk."""

    def begin_forward(self, w: Address, largest: Chunk) -> None:
        """Pack or transform the weights."""

    def forward(self, part: Part, chunk: Chunk, x: Images, z: Images) -> None: ...

    def begin_backward(self, w: Address, largest: Chunk, shares: int, want_dx: bool, want_dw: bool) -> None: ...

    def receive(self, part: Part, chunk: Chunk, dz: Images) -> None:
        """Take in a chunk's gradient, for the next two calls."""

    def weight_gradient(self, part: Part, share: int, chunk: Chunk, x: Images, accumulate: bool) -> None: ...

    def input_gradient(self, part: Part, chunk: Chunk, dx: Images) -> None:
        """Add each result's gradient, times the filters, onto the patch that it came from."""

    def collect(self, dw: Address) -> None:
        """Sum the shares of the weight gradient."""


def deal(shape: Geometry, threads: int, unit: int, most_rows: int) -> list[list[Chunk]]:
    """Each thread's chunks, of at most `most_rows` result rows. A sample is only cut at multiples of `unit` rows."""
    units = ceiling(shape.rows, unit)
    threads = min(threads, shape.batch * units)
    # Whole samples spare the overlap between bands, and are worth a slightly uneven share.
    whole = ceiling(shape.batch, threads) * threads <= 1.07 * shape.batch
    work_lists = []
    for start, count in pieces(shape.batch * units, threads, units if whole else 1):
        chunks: list[Chunk] = []
        stop = start + count
        while start < stop:
            sample, first = divmod(start, units)
            samples = 0 if first else (stop - start) // units
            if samples and units * unit <= most_rows:
                groups = runs(samples, most_rows // (units * unit))
                chunks += [Chunk(sample + index, size, 0, shape.rows) for index, size in groups]
                start += samples * units
            else:
                taken = min(units - first, stop - start)
                rows = min(taken * unit, shape.rows - first * unit)
                chunks += [Chunk(sample, 1, first * unit + top, size) for top, size in runs(rows, most_rows, unit)]
                start += taken
        work_lists.append(chunks)
    return work_lists
