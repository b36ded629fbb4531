"""N-dimensional loops over strided operands: a kernel sweeps 2-D planes, and a table lists the outer loops.

A *plan* holds an op's kernel calls as a sequence of *phases*, in each of which the threads run side by side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netapix.backends.cpu.compiler.simd import Words, inline
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import CACHE_LINE, ceil_div
from netapix.backends.types import Loop

MIN_THREAD_ITERATIONS = 8  # a loop is long enough to divide if each thread gets this many
# The int64 fields of a loop in the table, in the order of `Loop`.
LENGTH, A_STRIDE, B_STRIDE, OUT_STRIDE, LOOP_WORDS = range(5)


class PlaneSweep(NamedTuple):
    """One thread's part of the loops. `job` collects that thread's kernel calls."""

    job: ThreadJob
    starts: list[Address]  # of the operands a, b and out
    outer_loops: tuple[Address, int, int]  # a kernel's `loops`, `loop_count` and `plane_count`
    rows: Loop
    columns: Loop


def at_least_2d(loops: list[Loop]) -> list[Loop]:
    unit_loop = Loop(length=1, a_stride=0, b_stride=0, out_stride=0)
    return [unit_loop] * (2 - len(loops)) + loops


def parallel_sweeps(
    plan: Plan, loops: Sequence[Loop], operands: Sequence[Address], work_per_vector: float
) -> Iterator[PlaneSweep]:
    """Add a phase to `plan`, and yield each thread's part of the `loops`, which are at least two, outermost first.

    The outermost long loop is divided, or else the longest. `work_per_vector` estimates the instructions for each
    SIMD vector of the innermost loop, and so decides how many threads are worth using.
    """
    lengths = [loop.length for loop in loops]
    work = work_per_vector * math.prod(lengths[:-1]) * ceil_div(lengths[-1], LANES)
    long_axes = [axis for axis, length in enumerate(lengths) if length >= MIN_THREAD_ITERATIONS * plan.threads]
    axis = long_axes[0] if long_axes else int(np.argmax(lengths))
    is_innermost = axis == len(loops) - 1
    unit = CACHE_LINE if is_innermost else 1  # the cuts between threads fall on multiples of this

    for job, start, count in plan.parallel_phase(lengths[axis], work, unit):
        job_loops = list(loops)
        job_loops[axis] = loops[axis]._replace(length=count)
        *outer, rows, columns = job_loops
        table = plan.table((job, "loops"), np.array(outer[::-1], np.int64))
        plane_count = math.prod(loop.length for loop in outer)
        starts = [operand + start * stride for operand, stride in zip(operands, loops[axis].strides, strict=True)]
        yield PlaneSweep(job, starts, (table, len(outer), plane_count), rows, columns)


@inline
def plane_offsets(index: int, loops: Words, loop_count: int) -> tuple[int, int, int]:
    """Where plane `index` starts in a, b and out. `loops` are the outer ones, the innermost first."""
    a = 0
    b = 0
    out = 0
    for level in range(loop_count):
        loop = loops + LOOP_WORDS * level
        position = index % loop[LENGTH]
        index = index // loop[LENGTH]
        a = a + position * loop[A_STRIDE]
        b = b + position * loop[B_STRIDE]
        out = out + position * loop[OUT_STRIDE]
    return a, b, out
