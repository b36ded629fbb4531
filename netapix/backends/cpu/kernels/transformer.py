"""Layer norm and attention in one pass each, for when no gradient is wanted."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, first, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import transpose
from netapix.backends.cpu.kernels.functions import exp
from netapix.backends.cpu.kernels.losses import carried, largest
from netapix.backends.cpu.kernels.product import matrix, multiply
from netapix.backends.cpu.runtime.plan import Plan, ceiling, planner, runs, spaced
from netapix.backends.types import Shape

SCORES = 32 * 1024  # that are worked on at a time


@Kernel
def layer_norm(x: Floats, gain: Floats, bias: Floats, out: Floats, rows: int, size: int, epsilon: float) -> None:
    for row in range(rows):
        line, target, sums, total = x + row * size, out + row * size, splat(0), 0.0
        for at in range(0, size, LANES):
            sums, total = carried(sums + load(line + at, size - at), total, at)
        mean, sums, total = splat((total + lane_sum(sums)) / size), splat(0), 0.0
        for at in range(0, size, LANES):
            offset = where(first(size - at), load(line + at, size - at) - mean, 0)
            sums, total = carried(sums + offset * offset, total, at)
        scale = splat(1 / math.sqrt((total + lane_sum(sums)) / size + epsilon))
        for at in range(0, size, LANES):
            lanes = size - at
            store(
                target + at,
                (load(line + at, lanes) - mean) * scale * load(gain + at, lanes) + load(bias + at, lanes),
                lanes,
            )


@Kernel
def exponentials(scores: Floats, pitch: int, rows: int, size: int, scale: float, inverses: Floats) -> None:
    """A softmax in place, but for the division, which costs less after the product with the values."""
    for row in range(rows):
        line, sums = scores + row * pitch, splat(0)
        peak = splat(largest(line, size))
        for at in range(0, size, LANES):
            terms = where(first(size - at), exp((load(line + at) - peak) * scale), 0)
            store(line + at, terms)
            sums += terms
        inverses[row] = 1 / lane_sum(sums)


@Kernel
def scale_rows(x: Floats, stride: int, rows: int, size: int, factors: Floats) -> None:
    for row in range(rows):
        for at in range(0, size, LANES):
            place = x + row * stride + at
            store(place, factors[row] * load(place, size - at), size - at)


@planner
def plan_layer_norm(plan: Plan, rows: int, size: int, epsilon: float) -> None:
    x, gain, bias, out = plan.buffers(4)
    for part, start, count in plan.split(rows, rows * (40 + 12 * size / LANES)):
        part.call(layer_norm, x + start * size, gain, bias, out + start * size, count, size, epsilon)


@planner
def plan_attention(plan: Plan, shape: Shape, heads: int) -> None:
    """Each head reads its channels where they lie, and its scores never leave the cache."""
    (batch, length, channels), (q, k, v, out) = shape, plan.buffers(4)
    depth, pitch = channels // heads, spaced(length)
    height = max(1, min(length, SCORES // pitch))
    keys, scores, inverses = plan.scratch(depth * pitch), plan.scratch(height * pitch), plan.scratch(height)
    work = batch * heads * length * (2 * depth + 30) * ceiling(length, LANES)
    for part, start, count in plan.split(batch * heads, work):
        for index in range(start, start + count):
            head = index // heads * length * channels + index % heads * depth
            part.call(transpose, k + head, channels, length, depth, keys, pitch)
            for top, rows in runs(length, height):
                at, weights = head + top * channels, matrix(scores, rows, length, pitch)
                multiply(part, matrix(q + at, rows, depth, channels), matrix(keys, depth, length, pitch), weights)
                part.call(exponentials, scores, pitch, rows, length, depth**-0.5, inverses)
                multiply(
                    part, weights, matrix(v + head, length, depth, channels), matrix(out + at, rows, depth, channels)
                )
                part.call(scale_rows, out + at, channels, rows, depth, inverses)
