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
    maximum,
    splat,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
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
    maxima = splat(-math.inf)
    for i in range(0, size, LANES):
        maxima = maximum(maxima, where(first_lanes(size - i), load(x + i, size - i), -math.inf))
    return lane_max(maxima)


def softmax_work(rows: int, size: int) -> int:
    """The vector instructions of a softmax or a loss, roughly."""
    return rows * (60 + 20 * ceil_div(size, LANES))
