"""Layer norm and attention in one pass each. Their backward passes work out again what is cheaper than to store."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, Vector, first, inline, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill, transpose
from netapix.backends.cpu.kernels.functions import exp
from netapix.backends.cpu.kernels.losses import carried, largest
from netapix.backends.cpu.kernels.normalization import add_segments
from netapix.backends.cpu.kernels.product import matrix, multiply, transposed
from netapix.backends.cpu.runtime.plan import Plan, ceiling, planner, runs, spaced
from netapix.backends.types import Shape

SCORES = 32 * 1024  # that are worked on at a time
SEGMENT = 256  # rows, whose sums are float32


@inline
def mean_and_scale(line: Floats, size: int, epsilon: float) -> tuple[Vector, Vector]:
    sums = splat(0)
    total = 0.0
    for at in range(0, size, LANES):
        sums, total = carried(sums + load(line + at, size - at), total, at)
    mean = splat((total + lane_sum(sums)) / size)
    sums = splat(0)
    total = 0.0
    for at in range(0, size, LANES):
        offset = where(first(size - at), load(line + at, size - at) - mean, 0)
        sums, total = carried(sums + offset * offset, total, at)
    return mean, splat(1 / math.sqrt((total + lane_sum(sums)) / size + epsilon))


@Kernel
def layer_norm(x: Floats, gain: Floats, bias: Floats, out: Floats, rows: int, size: int, epsilon: float) -> None:
    for row in range(rows):
        line = x + row * size
        target = out + row * size
        mean, scale = mean_and_scale(line, size, epsilon)
        for at in range(0, size, LANES):
            lanes = size - at
            normal = (load(line + at, lanes) - mean) * scale
            store(target + at, normal * load(gain + at, lanes) + load(bias + at, lanes), lanes)


@Kernel
def layer_norm_backward(
    x: Floats, gain: Floats, dy: Floats, dx: Floats, dgain: Floats, dbias: Floats, rows: int, size: int, epsilon: float
) -> None:
    """It adds to `dgain` and `dbias`, in whole vectors."""
    for row in range(rows):
        line = x + row * size
        given = dy + row * size
        plain = splat(0)
        weighted = splat(0)
        mean, scale = mean_and_scale(line, size, epsilon)
        for at in range(0, size, LANES):
            normal = (load(line + at, size - at) - mean) * scale
            gradient = load(given + at, size - at)
            store(dgain + at, load(dgain + at) + gradient * normal)
            store(dbias + at, load(dbias + at) + gradient)
            gradient *= load(gain + at, size - at)
            plain += gradient
            weighted += gradient * normal
        plain = splat(lane_sum(plain) / size)
        weighted = splat(lane_sum(weighted) / size)
        for at in range(0, size, LANES):
            lanes = size - at
            normal = (load(line + at, lanes) - mean) * scale
            gradient = load(given + at, lanes) * load(gain + at, lanes)
            store(dx + row * size + at, scale * (gradient - plain - normal * weighted), lanes)


@Kernel
def exponentials(scores: Floats, pitch: int, rows: int, size: int, scale: float, inverses: Floats) -> None:
    """A softmax in place, but for the division, which costs less after the product with the values."""
    for row in range(rows):
        line = scores + row * pitch
        sums = splat(0)
        peak = splat(largest(line, size))
        for at in range(0, size, LANES):
            terms = where(first(size - at), exp((load(line + at) - peak) * scale), 0)
            store(line + at, terms)
            sums += terms
        inverses[row] = 1 / lane_sum(sums)


@Kernel
def scores_backward(
    weights: Floats, changes: Floats, pitch: int, rows: int, size: int, scale: float, inverses: Floats
) -> None:
    """In place: finishes the softmax of `exponentials`, and takes its gradient back to the scores."""
    for row in range(rows):
        line = weights + row * pitch
        change = changes + row * pitch
        inverse = splat(inverses[row])
        sums = splat(0)
        for at in range(0, size, LANES):
            store(line + at, load(line + at) * inverse)
            sums += load(line + at) * load(change + at, size - at)
        shared = splat(lane_sum(sums))
        for at in range(0, size, LANES):
            store(change + at, scale * load(line + at) * (load(change + at) - shared))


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
def plan_layer_norm_backward(plan: Plan, rows: int, size: int, epsilon: float) -> None:
    x, gain, dy, dx, dgain, dbias = plan.buffers(6)
    pitch = spaced(size)
    shares = plan.split(rows, rows * (80 + 30 * size / LANES))
    segments = [(part, start + at, own) for part, start, count in shares for at, own in runs(count, SEGMENT)]
    sums = plan.shared(2 * len(segments) * pitch)
    for index, (part, start, count) in enumerate(segments):
        at = start * size
        own = sums + 2 * index * pitch
        part.call(fill, own, 2 * pitch, 0)
        part.call(layer_norm_backward, x + at, gain, dy + at, dx + at, own, own + pitch, count, size, epsilon)
    (part,) = plan.phase()
    part.call(add_segments, sums, 2 * pitch, len(segments), size, dgain)
    part.call(add_segments, sums + pitch, 2 * pitch, len(segments), size, dbias)


@planner
def plan_attention(plan: Plan, shape: Shape, heads: int) -> None:
    """Each head reads its channels where they lie, and its scores never leave the cache."""
    batch, length, channels = shape
    q, k, v, out = plan.buffers(4)
    depth = channels // heads
    pitch = spaced(length)
    height = max(1, min(length, SCORES // pitch))
    keys = plan.scratch(depth * pitch)
    scores = plan.scratch(height * pitch)
    inverses = plan.scratch(height)
    work = batch * heads * length * (2 * depth + 30) * ceiling(length, LANES)
    for part, start, count in plan.split(batch * heads, work):
        for index in range(start, start + count):
            head = index // heads * length * channels + index % heads * depth
            part.call(transpose, k + head, channels, length, depth, keys, pitch)
            for top, rows in runs(length, height):
                at = head + top * channels
                weights = matrix(scores, rows, length, pitch)
                multiply(part, matrix(q + at, rows, depth, channels), matrix(keys, depth, length, pitch), weights)
                part.call(exponentials, scores, pitch, rows, length, depth**-0.5, inverses)
                multiply(
                    part, weights, matrix(v + head, length, depth, channels), matrix(out + at, rows, depth, channels)
                )
                part.call(scale_rows, out + at, channels, rows, depth, inverses)


@planner
def plan_attention_backward(plan: Plan, shape: Shape, heads: int) -> None:
    batch, length, channels = shape
    q, k, v, dy, dq, dk, dv = plan.buffers(7)
    depth = channels // heads
    pitch = spaced(length)
    height = max(1, min(length, SCORES // pitch))
    keys, values, scores, changes = (plan.scratch(rows * pitch) for rows in (depth, depth, height, height))
    inverses = plan.scratch(height)
    work = batch * heads * length * (5 * depth + 40) * ceiling(length, LANES)
    for part, start, count in plan.split(batch * heads, work):
        for index in range(start, start + count):
            head = index // heads * length * channels + index % heads * depth
            part.call(transpose, k + head, channels, length, depth, keys, pitch)
            part.call(transpose, v + head, channels, length, depth, values, pitch)
            own_k, own_dk, own_dv = (matrix(buffer + head, length, depth, channels) for buffer in (k, dk, dv))
            for top, rows in runs(length, height):
                own_q, own_dy, own_dq = (
                    matrix(own + head + top * channels, rows, depth, channels) for own in (q, dy, dq)
                )
                weights, change = (matrix(own, rows, length, pitch) for own in (scores, changes))
                multiply(part, own_q, matrix(keys, depth, length, pitch), weights)
                part.call(exponentials, scores, pitch, rows, length, depth**-0.5, inverses)
                multiply(part, own_dy, matrix(values, depth, length, pitch), change)
                part.call(scores_backward, scores, changes, pitch, rows, length, depth**-0.5, inverses)
                multiply(part, transposed(weights), own_dy, own_dv, top > 0)
                multiply(part, transposed(change), own_q, own_dk, top > 0)
                multiply(part, change, own_k, own_dq)
