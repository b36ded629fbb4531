"""LSTM and GRU. Each thread takes its own samples through every position, so no thread ever waits for another.

A position is one product of the states with packed weights, and one pass that turns it into gates and new states.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, load, prefetch, splat, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill
from netapix.backends.cpu.kernels.functions import logistic, tanh
from netapix.backends.cpu.kernels.panels import multiply_panels, packed_panels
from netapix.backends.cpu.kernels.product import matrix
from netapix.backends.cpu.runtime.plan import Plan, planner, spaced
from netapix.backends.functions import CELLS, CODE
from netapix.backends.types import Shape

LSTM = CODE["lstm"]


@Kernel
def advance(
    z: Floats, z_pitch: int, h: Floats, c: Floats, pitch: int, b: Floats, x: Floats, mask: Floats, out: Floats,
    gates: Floats, kept: Floats, samples: int, length: int, size: int, onwards: int, cell: Constant,
    biased: Constant, masked: Constant,
) -> None:  # fmt: skip
    """`z`, `h` and `c` are scratch with a row for each sample. The buffers from `x` on start at this position."""
    count = 4 if cell == LSTM else 3
    for sample in range(samples):
        live = not masked or mask[sample * length] != 0
        narrow = sample * length * size
        wide = narrow * count
        for at in range(0, size, LANES):
            lanes = size - at
            state = sample * pitch + at
            own = z + sample * z_pitch + at
            given = x + wide + at
            opened = gates + wide + at
            for gate in range(count):  # the next position's, since the processor cannot follow so many samples
                prefetch(given + (onwards * count + gate) * size)
                prefetch(opened + (onwards * count + gate) * size)
            prefetch(kept + narrow + at + onwards * size)
            prefetch(out + narrow + at + onwards * size)
            first = load(own)
            second = load(own + size)
            third = load(own + 2 * size)
            before = load(h + state)
            if biased:
                first += load(b + at, lanes)
                second += load(b + size + at, lanes)
                third += load(b + 2 * size + at, lanes)
            first = logistic(first + load(given, lanes))
            second = logistic(second + load(given + size, lanes))
            if cell == LSTM:
                fourth = load(own + 3 * size) + load(given + 3 * size, lanes)
                fourth = logistic(fourth + load(b + 3 * size + at, lanes) if biased else fourth)
                third = tanh(third + load(given + 2 * size, lanes))
                memory = load(c + state)
                memory = second * memory + first * third if live else memory
                new = fourth * tanh(memory)
                store(c + state, memory)
                store(opened + 3 * size, fourth, lanes)
            else:
                memory = third
                third = tanh(load(given + 2 * size, lanes) + first * memory)
                new = third + second * (before - third)
            store(opened, first, lanes)
            store(opened + size, second, lanes)
            store(opened + 2 * size, third, lanes)
            store(kept + narrow + at, memory, lanes)
            store(h + state, new if live else before)
            store(out + narrow + at, new if live else before, lanes)


@Kernel
def retreat(
    back: Floats, back_pitch: int, dh: Floats, dc: Floats, pitch: int, mask: Floats, earlier: Floats, gates: Floats,
    kept: Floats, dy: Floats, dx: Floats, dz: Floats, samples: int, length: int, size: int, onwards: int,
    is_first: int, cell: Constant, masked: Constant,
) -> None:  # fmt: skip
    """It leaves in `dh` what bypasses the weights, and in `back` what is to go through them.

    `earlier` is an LSTM's cell, or a GRU's state, at the position before.
    """
    count = 4 if cell == LSTM else 3
    for sample in range(samples):
        live = not masked or mask[sample * length] != 0
        narrow = sample * length * size
        wide = narrow * count
        share = splat(1 if live else 0)
        for at in range(0, size, LANES):
            lanes = size - at
            state = sample * pitch + at
            opened = gates + wide + at
            own = back + sample * back_pitch + at
            for gate in range(count):
                prefetch(opened + (gate - onwards * count) * size)
                prefetch(dx + wide + at + (gate - onwards * count) * size)
            prefetch(earlier + (narrow + at - onwards * size))
            prefetch(dy + (narrow + at - onwards * size))
            first = load(opened, lanes)
            second = load(opened + size, lanes)
            third = load(opened + 2 * size, lanes)
            total = load(dh + state, lanes) + load(dy + narrow + at, lanes)
            memory = load(kept + narrow + at, lanes)
            before = splat(0) if is_first else load(earlier + narrow + at, lanes)
            if cell == LSTM:
                fourth = load(opened + 3 * size, lanes)
                t = tanh(memory)
                carried = load(dc + state)
                inner = share * (carried + total * fourth * (1 - t * t))
                d_first = inner * third * first * (1 - first)
                d_second = inner * before * second * (1 - second)
                d_third = through = inner * first * (1 - third * third)
                d_fourth = share * total * t * fourth * (1 - fourth)
                store(dx + wide + at + 3 * size, d_fourth, lanes)
                store(own + 3 * size, d_fourth, lanes)
                store(dc + state, inner * second if live else carried)
                store(dh + state, splat(0) if live else total)
            else:
                d_third = share * total * (1 - second) * (1 - third * third)
                d_first = d_third * memory * first * (1 - first)
                through = d_third * first
                d_second = share * total * (before - third) * second * (1 - second)
                store(dz + wide + at, d_first, lanes)
                store(dz + wide + at + size, d_second, lanes)
                store(dz + wide + at + 2 * size, through, lanes)
                store(dh + state, total * second if live else total)
            store(dx + wide + at, d_first, lanes)
            store(dx + wide + at + size, d_second, lanes)
            store(dx + wide + at + 2 * size, d_third, lanes)
            store(own, d_first, lanes)
            store(own + size, d_second, lanes)
            store(own + 2 * size, through, lanes)


@planner
def plan_recur(plan: Plan, cell: str, shape: Shape, reverse: bool, biased: bool, masked: bool) -> None:
    batch, length, size = shape
    x, w, b, mask, out, gates, kept = plan.buffers(7)
    wide = CELLS[cell] * size
    onwards = -1 if reverse else 1
    (panels,) = packed_panels(plan, w, size, wide)
    pitch = spaced(size)
    z_pitch = spaced(wide + LANES)
    z, h, c = (plan.scratch(batch * own) for own in (z_pitch, pitch, pitch))
    for part, start, count in plan.split(batch, batch * length * (size + 40) * wide / LANES):
        for scratch, own in ((z, z_pitch), (h, pitch), (c, pitch)):
            part.call(fill, scratch, count * own, 0)
        for place, step in enumerate(range(length)[::onwards]):
            if place:
                multiply_panels(part, matrix(h, count, size, pitch), panels, z, z_pitch)
            at = start * length + step
            buffers = x + at * wide, mask + at, out + at * size, gates + at * wide, kept + at * size
            part.call(
                advance, z, z_pitch, h, c, pitch, b, *buffers, count, length, size, onwards, CODE[cell], biased, masked
            )


@planner
def plan_recur_backward(plan: Plan, cell: str, shape: Shape, reverse: bool, masked: bool) -> None:
    batch, length, size = shape
    w, mask, y, gates, kept, dy, dx, dz = plan.buffers(8)
    wide = CELLS[cell] * size
    onwards = -1 if reverse else 1
    (panels,) = packed_panels(plan, w, wide, size, turned=True)
    pitch = spaced(size)
    back_pitch = spaced(wide)
    back, dh, dc = (plan.scratch(batch * own) for own in (back_pitch, pitch, pitch))
    for part, start, count in plan.split(batch, batch * length * (size + 20) * wide / LANES):
        for scratch in (dh, dc):
            part.call(fill, scratch, count * pitch, 0)
        for place, step in reversed(list(enumerate(range(length)[::onwards]))):
            at = start * length + step
            earlier = (kept if cell == "lstm" else y) + (at - onwards) * size
            saved = mask + at, earlier, gates + at * wide, kept + at * size
            gradients = (dy + at * size, dx + at * wide, dz + at * wide)
            sizes = (count, length, size, onwards)
            part.call(
                retreat, back, back_pitch, dh, dc, pitch, *saved, *gradients, *sizes, not place, CODE[cell], masked
            )
            if place:
                multiply_panels(part, matrix(back, count, wide, back_pitch), panels, dh, pitch, accumulate=True)
