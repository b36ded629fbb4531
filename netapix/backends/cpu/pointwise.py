"""Kernels that treat each value on its own."""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler import Kernel
from netapix.backends.cpu.functions import activate, through
from netapix.backends.cpu.plan import LINE, Plan, planner
from netapix.backends.cpu.simd import Constant, Floats, Ints, inline, load, store
from netapix.backends.cpu.target import LANES

ACTIVATE, ADD, MULTIPLY, THROUGH = range(4)


@Kernel
def combine(a: Floats, b: Floats, out: Floats, count: int, operation: Constant, kind: Constant) -> None:
    for at in range(0, count, LANES):
        lanes = count - at
        value = load(a + at, lanes)
        if operation == ACTIVATE:
            value = activate(value, kind)
        elif operation == ADD:
            value = activate(value + load(b + at, lanes), kind)
        elif operation == MULTIPLY:
            value *= load(b + at, lanes)
        else:
            value = through(value, load(b + at, lanes), kind)
        store(out + at, value, lanes)


@inline
def scramble(bits: np.uint32) -> np.uint32:
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@Kernel
def dropout(
    x: Floats, key: Ints, out: Floats, start: int, count: int, sample_size: int, salt: int, least: int, scale: float
) -> None:
    seed, place = np.uint32(key[0] ^ salt), np.uint32(key[1] * sample_size + start)
    for at in range(start, start + count):
        noise = scramble(np.uint32(scramble(place) ^ seed))
        out[at] = x[at] * scale if np.uint32(noise >> np.uint32(8)) >= np.uint32(least) else np.float32(0)  # type: ignore[assignment]
        place = np.uint32(place + np.uint32(1))


@planner
def plan_combine(plan: Plan, size: int, operation: int, kind: int) -> None:
    for part, start, count in plan.split(size, 6 * size / LANES, LINE):
        part.call(combine, *(buffer + start for buffer in plan.buffers(3)), count, operation, kind)


@planner
def plan_dropout(plan: Plan, size: int, sample_size: int, salt: int, rate: float) -> None:
    for part, start, count in plan.split(size, 20 * size / LANES, LINE):
        part.call(dropout, *plan.buffers(3), start, count, sample_size, salt, round(rate * 2**24), 1 / (1 - rate))
