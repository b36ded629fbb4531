"""The kernels that feed a training step, which is recorded once and then replayed without Python.

Each replay takes its arguments from the row of a table that a cursor points to, and gathers its samples. The `plan_`
functions list each thread's kernel calls.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Bytes, Constant, Floats, Ints
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy_row
from netapix.backends.cpu.runtime.plan import Plan, planner

FLOAT32, UINT8, INT32 = range(3)
DTYPE_CODES = {"float32": FLOAT32, "uint8": UINT8, "int32": INT32}


@Kernel
def take_row(table: Ints, cursor: Ints, target: Ints, count: int) -> None:
    """target = table[cursor], for a table with rows of `count` values."""
    row = table + cursor[0] * count
    for i in range(count):
        target[i] = row[i]


@Kernel
def append(value: Floats, cursor: Ints, target: Floats) -> None:
    """Store a scalar at `cursor`, and advance the cursor."""
    target[cursor[0]] = value[0]
    cursor[0] += 1


@Kernel
def gather(
    floats: Floats, pixels: Bytes, ints: Ints, stride: int, rows: Ints, count: int, size: int, out: Floats,
    dtype: Constant,
) -> None:  # fmt: skip
    """Copy `count` samples as floats. The first three arguments are one address, as a pointer to each `dtype`."""
    for index in range(count):
        start = rows[index] * stride
        target = out + index * size
        if dtype == FLOAT32:
            copy_row(floats + start, target, size)
        else:
            for i in range(size):
                if dtype == UINT8:
                    target[i] = np.float32(pixels[start + i]) / np.float32(255)  # type: ignore[assignment]
                else:
                    target[i] = ints[start + i]


@planner
def plan_take_row(plan: Plan, count: int) -> None:
    plan.serial_phase().call(take_row, *plan.buffers(3), count)


@planner
def plan_append(plan: Plan) -> None:
    plan.serial_phase().call(append, *plan.buffers(3))


@planner
def plan_gather(plan: Plan, dtype: str, stride: int, batch: int, size: int) -> None:
    samples, rows, out = plan.buffers(3)
    # Samples come from main memory, so a vector of them is worth many instructions.
    for job, start, count in plan.parallel_phase(batch, work=16 * batch * size / LANES):
        target = out + start * size
        job.call(gather, samples, samples, samples, stride, rows + start, count, size, target, DTYPE_CODES[dtype])
