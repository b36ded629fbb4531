"""Kernels that treat each value on its own."""

from __future__ import annotations

import math

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Ints, Words, inline, lane_max, load, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import functions
from netapix.backends.cpu.kernels.functions import COS, LARGEST_ANGLE, SIN, activate
from netapix.backends.cpu.kernels.loops import padded, plane, shared_out
from netapix.backends.cpu.runtime.plan import LINE, Plan, planner
from netapix.backends.types import Shape, View, fewest_loops


@Kernel
def unary(x: Floats, dy: Floats, out: Floats, count: int, kind: Constant, backward: Constant) -> None:
    for at in range(0, count, LANES):
        lanes = count - at
        value = load(x + at, lanes)
        if (kind == SIN or kind == COS) and lane_max(abs(value)) > LARGEST_ANGLE:  # noqa: SIM109 (for the compiler)
            for index in range(at, min(at + LANES, count)):
                sine = math.sin(x[index])
                cosine = math.cos(x[index])
                if backward:
                    out[index] = dy[index] * (cosine if kind == SIN else -sine)
                else:
                    out[index] = sine if kind == SIN else cosine
        elif backward:
            store(out + at, functions.unary_gradient(value, load(dy + at, lanes), kind), lanes)
        else:
            store(out + at, functions.unary(value, kind), lanes)


@Kernel
def binary(
    a: Floats, b: Floats, out: Floats, loops: Words, depth: int, planes: int, rows: int, a_stride: int, b_stride: int,
    out_stride: int, columns: int, a_step: Constant, b_step: Constant, kind: Constant, activation: Constant,
) -> None:  # fmt: skip
    """An operand whose step is 0 has one value for a whole row."""
    for index in range(planes):
        a_start, b_start, out_start = plane(index, loops, depth)
        for row in range(rows):
            left = a + a_start + row * a_stride
            right = b + b_start + row * b_stride
            target = out + out_start + row * out_stride
            one_left = splat(left[0])
            one_right = splat(right[0])
            for at in range(0, columns, LANES):
                lanes = columns - at
                x = load(left + at, lanes) if a_step else one_left
                y = load(right + at, lanes) if b_step else one_right
                store(target + at, activate(functions.binary(x, y, kind), activation), lanes)


@Kernel
def cast(floats: Floats, ints: Ints, count: int, to_int: Constant) -> None:
    for at in range(count):
        if not to_int:
            floats[at] = ints[at]
        elif abs(floats[at]) < 2**31 and int(floats[at]) == floats[at]:
            ints[at] = int(floats[at])
        else:
            ints[at] = -(2**31)


@inline
def scramble(bits: np.uint32) -> np.uint32:
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@Kernel
def dropout(
    x: Floats, key: Ints, out: Floats, start: int, count: int, sample_size: int, salt: int, least: int, scale: float
) -> None:
    seed = np.uint32(key[0] ^ salt)
    place = np.uint32(key[1] * sample_size + start)
    for at in range(start, start + count):
        noise = scramble(np.uint32(scramble(place) ^ seed))
        out[at] = x[at] * scale if np.uint32(noise >> np.uint32(8)) >= np.uint32(least) else np.float32(0)  # type: ignore[assignment]
        place = np.uint32(place + np.uint32(1))


@planner
def plan_unary(plan: Plan, size: int, kind: int, backward: bool) -> None:
    for part, start, count in plan.split(size, 6 * size / LANES, LINE):
        part.call(unary, *(buffer + start for buffer in plan.buffers(3)), count, kind, backward)


@planner
def plan_binary(plan: Plan, a: Shape, b: Shape, shape: Shape, kind: int, activation: int) -> None:
    loops = padded(fewest_loops(shape, View.contiguous(a, shape), View.contiguous(b, shape), View.contiguous(shape)))
    for part, starts, planes, rows, columns in shared_out(plan, loops, plan.buffers(3), 6):
        part.call(binary, *starts, *planes, *rows, columns.length, columns.a, columns.b, kind, activation)


@planner
def plan_cast(plan: Plan, size: int, to_int: bool) -> None:
    for part, start, count in plan.split(size, size / 2, LINE):
        part.call(cast, *(buffer + start for buffer in plan.buffers(2)), count, to_int)


@planner
def plan_dropout(plan: Plan, size: int, sample_size: int, salt: int, rate: float) -> None:
    for part, start, count in plan.split(size, 20 * size / LANES, LINE):
        part.call(dropout, *plan.buffers(3), start, count, sample_size, salt, round(rate * 2**24), 1 / (1 - rate))
