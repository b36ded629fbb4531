"""Integer arithmetic for plans: rounding sizes up, choosing strides, and cutting a range into pieces."""

import itertools
from collections.abc import Iterator

from netapix.backends.cpu.compiler.target import LANES

FLOAT_BYTES = 4
WORD_BYTES = 8
CACHE_LINE = 16  # floats
CONFLICTING_STRIDE = 256  # floats: rows that lie a multiple of 1 KiB apart fight over a few cache sets


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up_to_lanes(floats: int) -> int:
    return ceil_div(floats, LANES) * LANES


def padded_stride(floats: int) -> int:
    """A row stride of at least `floats` that avoids cache conflicts: for long rows, an odd number of cache lines."""
    if floats <= 4 * CACHE_LINE:
        return round_up_to_lanes(floats)
    return (ceil_div(floats, CACHE_LINE) | 1) * CACHE_LINE


def split_evenly(count: int, piece_count: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """Cut `count` items into nearly equal pieces, as (start, size). The cuts fall on multiples of `unit`."""
    unit_count = ceil_div(count, unit)
    cuts = [min(count, unit_count * index // piece_count * unit) for index in range(piece_count + 1)]
    return ((start, stop - start) for start, stop in itertools.pairwise(cuts))


def split_into_blocks(count: int, max_size: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """`split_evenly` into the fewest pieces of at most `max_size` items, or of one `unit` if that is more."""
    units_per_block = max(1, max_size // unit)
    block_count = ceil_div(ceil_div(count, unit), units_per_block)
    return split_evenly(count, block_count, unit)
