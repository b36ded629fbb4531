"""Turns an N-dimensional loop over strided operands into planes for a kernel to sweep, and shares those out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from netapix.backends.cpu.compiler.simd import Words, inline
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import LINE, Address, Part, Plan, ceiling
from netapix.backends.types import Loop

LOOP_WORDS = 4


def padded(loops: list[Loop]) -> list[Loop]:
    """With at least rows and columns."""
    return [Loop(1, 0, 0, 0)] * (2 - len(loops)) + loops


def shared_out(
    plan: Plan, loops: Sequence[Loop], operands: Sequence[Address], cost: float
) -> Iterator[tuple[Part, list[Address], tuple[Address, int, int], Loop, Loop]]:
    """For each thread: its part, where its operands start, the arguments of `plane`, and its rows and columns."""
    lengths = [loop.length for loop in loops]
    work = cost * math.prod(lengths[:-1]) * ceiling(lengths[-1], LANES)
    axis = next((axis for axis, length in enumerate(lengths) if length >= 8 * plan.threads), int(np.argmax(lengths)))
    for part, start, count in plan.split(lengths[axis], work, LINE if axis == len(loops) - 1 else 1):
        *outer, rows, columns = (loop._replace(length=count) if at == axis else loop for at, loop in enumerate(loops))
        table = plan.table((part, "loops"), np.array(outer[::-1], np.int64))
        starts = [operand + start * stride for operand, stride in zip(operands, loops[axis][1:], strict=True)]
        yield part, starts, (table, len(outer), math.prod(loop.length for loop in outer)), rows, columns


@inline
def plane(index: int, loops: Words, depth: int) -> tuple[int, int, int]:
    """Where a plane starts in each operand. `loops` are the outer ones, the fastest first."""
    a = b = out = 0
    for level in range(depth):
        loop = loops + LOOP_WORDS * level
        index, step = index // loop[0], index % loop[0]
        a = a + step * loop[1]
        b = b + step * loop[2]
        out = out + step * loop[3]
    return a, b, out
