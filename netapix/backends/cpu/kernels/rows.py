"""Reductions along one contiguous row, which softmax, the losses, layer norm and attention share.

A long sum is kept as float32 `lane_sums`, which `flush_sums` moves into a float64 `total` every so often.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.simd import (
    Floats,
    Vector,
    first_lanes,
    inline,
    lane_max,
    lane_sum,
    load,
    splat,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import larger
from netapix.backends.cpu.runtime.sizes import ceil_div

FLOAT32_RUN = 256 * LANES  # values that are summed in float32; a longer row, such as an image, goes on in float64


@inline
def flush_sums(lane_sums: Vector, total: float, index: int) -> tuple[Vector, float]:
    """`lane_sums` and `total` after the vector at `index`. Every `FLOAT32_RUN` values, the lanes move into `total`."""
    if index % FLOAT32_RUN == FLOAT32_RUN - LANES:
        return splat(0), total + lane_sum(lane_sums)
    return lane_sums, total


@inline
def row_maximum(x: Floats, size: int) -> float:
    """The largest value that is not NaN."""
    tail_start = size - size % LANES
    maxima = where(first_lanes(size - tail_start), load(x + tail_start, size - tail_start), -math.inf)
    maxima = larger(maxima, splat(-math.inf))
    for i in range(0, tail_start, LANES):
        maxima = larger(load(x + i), maxima)
    return lane_max(maxima)


def softmax_work(rows: int, size: int) -> int:
    """The vector instructions of a softmax or a loss, roughly."""
    return rows * (60 + 20 * ceil_div(size, LANES))
