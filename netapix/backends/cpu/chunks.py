"""How a convolution is cut into chunks that fit in cache, and how those are dealt to threads."""

from typing import NamedTuple

from netapix.backends.cpu.plan import Address, ceiling, pieces, runs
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

    @property
    def taps(self) -> int:
        return self.window.height * self.window.width * self.channels

    @property
    def pixels(self) -> int:
        return self.batch * self.rows * self.columns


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


def deal(shape: Geometry, threads: int, unit: int, most_rows: int) -> list[list[Chunk]]:
    """Each thread's chunks, of at most `most_rows` result rows. A sample is only cut at multiples of `unit` rows."""
    units = ceiling(shape.rows, unit)
    threads = min(threads, shape.batch * units)
    # Whole samples spare the overlap between bands, and are worth a slightly uneven share.
    whole = ceiling(shape.batch, threads) * threads <= 1.07 * shape.batch
    hands = []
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
        hands.append(chunks)
    return hands
