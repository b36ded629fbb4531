"""Element-wise kernels: unary and binary functions, casts and dropout.

The `plan_` functions divide the values among threads, by an estimate of the `work` in vector instructions.
"""

from __future__ import annotations

import math

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Ints, Words, inline, lane_max, load, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import functions
from netapix.backends.cpu.kernels.functions import COS, MAX_ANGLE, SIN, activate
from netapix.backends.cpu.kernels.loops import at_least_2d, parallel_sweeps, plane_offsets
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import CACHE_LINE
from netapix.backends.types import Shape, View, coalesce_loops


@Kernel
def unary(x: Floats, dy: Floats, out: Floats, count: int, function: Constant, is_backward: Constant) -> None:
    """out = function(x) or, if `is_backward`, its gradient, where `x` is what the forward pass saved."""
    for i in range(0, count, LANES):
        remaining = count - i
        value = load(x + i, remaining)
        if (function == SIN or function == COS) and lane_max(abs(value)) > MAX_ANGLE:  # noqa: SIM109 (for the compiler)
            for index in range(i, min(i + LANES, count)):  # the C library reduces such angles accurately
                sine = math.sin(x[index])
                cosine = math.cos(x[index])
                if is_backward:
                    out[index] = dy[index] * (cosine if function == SIN else -sine)
                else:
                    out[index] = sine if function == SIN else cosine
        elif is_backward:
            store(out + i, functions.unary_gradient(value, load(dy + i, remaining), function), remaining)
        else:
            store(out + i, functions.unary(value, function), remaining)


@Kernel
def binary(
    a: Floats, b: Floats, out: Floats, loops: Words, loop_count: int, plane_count: int, rows: int, a_stride: int,
    b_stride: int, out_stride: int, columns: int, a_step: Constant, b_step: Constant, function: Constant,
    activation: Constant,
) -> None:  # fmt: skip
    """out = activation(function(a, b)), over planes of `rows` by `columns`. `loops` is a table of the outer axes.

    A `stride` leads to the next row, and a `step` to the next column. With a step of 0, one value serves a whole row.
    """
    for index in range(plane_count):
        a_start, b_start, out_start = plane_offsets(index, loops, loop_count)
        for row in range(rows):
            a_row = a + a_start + row * a_stride
            b_row = b + b_start + row * b_stride
            out_row = out + out_start + row * out_stride
            a_scalar = splat(a_row[0])
            b_scalar = splat(b_row[0])
            for i in range(0, columns, LANES):
                remaining = columns - i
                x = load(a_row + i, remaining) if a_step else a_scalar
                y = load(b_row + i, remaining) if b_step else b_scalar
                store(out_row + i, activate(functions.binary(x, y, function), activation), remaining)


@Kernel
def cast(floats: Floats, ints: Ints, count: int, to_int: Constant) -> None:
    """Write `floats` to `ints` if `to_int`, else the reverse. A value that int32 cannot hold exactly becomes -2³¹."""
    for i in range(count):
        if not to_int:
            floats[i] = ints[i]
        elif abs(floats[i]) < 2**31 and int(floats[i]) == floats[i]:
            ints[i] = int(floats[i])
        else:
            ints[i] = -(2**31)


@inline
def hash32(bits: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser."""
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@Kernel
def dropout(
    x: Floats, key: Ints, out: Floats, start: int, count: int, sample_size: int, salt: int, threshold: int, scale: float
) -> None:
    """Keep, and scale, each value whose hash has its upper 24 bits at or above `threshold`.

    `key` holds the seed and the index of the batch's first sample. `salt` tells the layers apart.
    """
    seed = np.uint32(key[0] ^ salt)
    counter = np.uint32(key[1] * sample_size + start)
    for i in range(start, start + count):
        random_bits = hash32(np.uint32(hash32(counter) ^ seed))
        is_kept = np.uint32(random_bits >> np.uint32(8)) >= np.uint32(threshold)
        out[i] = x[i] * scale if is_kept else np.float32(0)  # type: ignore[assignment]
        counter = np.uint32(counter + np.uint32(1))


@planner
def plan_unary(plan: Plan, size: int, function: int, is_backward: bool) -> None:
    x, dy, out = plan.buffers(3)
    for job, start, count in plan.parallel_phase(size, work=6 * size / LANES, unit=CACHE_LINE):
        job.call(unary, x + start, dy + start, out + start, count, function, is_backward)


@planner
def plan_binary(plan: Plan, a_shape: Shape, b_shape: Shape, out_shape: Shape, function: int, activation: int) -> None:
    views = [View.contiguous(shape, out_shape) for shape in (a_shape, b_shape, out_shape)]
    loops = at_least_2d(coalesce_loops(out_shape, *views))
    for job, starts, outer_loops, rows, columns in parallel_sweeps(plan, loops, plan.buffers(3), work_per_vector=6):
        plane = (rows.length, *rows.strides, columns.length, columns.a_stride, columns.b_stride)
        job.call(binary, *starts, *outer_loops, *plane, function, activation)


@planner
def plan_cast(plan: Plan, size: int, to_int: bool) -> None:
    floats, ints = plan.buffers(2)
    for job, start, count in plan.parallel_phase(size, work=size / 2, unit=CACHE_LINE):
        job.call(cast, floats + start, ints + start, count, to_int)


@planner
def plan_dropout(plan: Plan, size: int, sample_size: int, salt: int, rate: float) -> None:
    x, key, out = plan.buffers(3)
    threshold = round(rate * 2**24)
    scale = 1 / (1 - rate)
    for job, start, count in plan.parallel_phase(size, work=20 * size / LANES, unit=CACHE_LINE):
        job.call(dropout, x, key, out, start, count, sample_size, salt, threshold, scale)
