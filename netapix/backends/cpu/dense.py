"""Plans for dense layers.

With the usual batches the weights outweigh everything else, so each thread keeps to the same rows of them in the
forward pass, both gradients and the update. They then never move between cores, unless they are too many to stay in
cache anyway.
"""

from collections.abc import Sequence

from netapix.backends.cpu.blocks import add_up, copy, fill, transpose
from netapix.backends.cpu.fusion import finish, unfinish
from netapix.backends.cpu.plan import (
    LINE,
    NOWHERE,
    Address,
    Part,
    Plan,
    ceiling,
    pieces,
    planner,
    runs,
    spaced,
    whole_vectors,
)
from netapix.backends.cpu.product import matrix, multiply, transposed
from netapix.backends.cpu.target import LANES
from netapix.backends.cpu.updates import call_update
from netapix.backends.types import Shape, Update

BLOCK_ROWS, BLOCK_COLUMNS = 256, 256  # of weights: a block stays in the second-level cache while the batch passes
BLOCK_SAMPLES = 256
BLOCK_GRADIENTS = 64 * 1024
ROW_UNIT = 24  # a multiple of the usual tiles' heights
CACHED_WEIGHTS = 128 * 1024  # as many as stay in a core's cache from one step to the next


@planner
def plan_dense(plan: Plan, batch: int, shape: Shape, kind: int, biased: bool) -> None:
    inputs, outputs = shape
    x, w, b, out = plan.buffers(4)
    work = batch * inputs * ceiling(outputs, LANES)
    crew, pitch = plan.crew(work, plan.threads), spaced(outputs)
    layer, heavy = spaced(batch * pitch), inputs * outputs > CACHED_WEIGHTS * crew
    # Rows of weights that are a multiple of 1 KiB apart fight over a few cache sets, so they are copied closer.
    packed = plan.scratch(BLOCK_ROWS * spaced(BLOCK_COLUMNS)) if outputs % 256 == 0 and batch > 12 else None

    def product(part: Part, z: Address, samples: range, rows: range, columns: range) -> None:
        for left, width in runs(len(columns), BLOCK_COLUMNS, 4 * LINE):
            for top, depth in runs(len(rows), BLOCK_ROWS if packed or heavy else len(rows)):
                weights = matrix(w + rows[top] * outputs + columns[left], depth, width, outputs)
                if packed:
                    part.call(copy, weights.start, outputs, depth, width, packed, spaced(width), False)
                    weights = matrix(packed, depth, width, spaced(width))
                if heavy:
                    part.expect(w + (rows[top] + depth) * outputs + columns[left], width, outputs)
                for first, count in runs(len(samples), BLOCK_SAMPLES):
                    values = matrix(x + samples[first] * inputs + rows[top], count, depth, inputs)
                    sums = matrix(z + samples[first] * pitch + columns[left], count, width, pitch)
                    multiply(part, values, weights, sums, accumulate=top > 0)

    layers = crew if inputs >= max(128 * crew, 2 * batch) else 1
    z = plan.shared(layers * layer)
    if layers > 1:
        for index, (part, start, count) in enumerate(plan.split(inputs, work)):
            product(part, z + index * layer, range(batch), range(start, start + count), range(outputs))
    elif 4 * batch >= outputs:
        for part, start, count in plan.split(batch, work):
            product(part, z, range(start, start + count), range(inputs), range(outputs))
    else:
        for part, start, count in plan.split(outputs, work, LINE):
            product(part, z, range(batch), range(inputs), range(start, start + count))

    for part, start, count in plan.split(batch, 4 * layers * batch * pitch / LANES):
        sums = z + start * pitch
        if layers > 1:
            part.call(add_up, sums, layer, layers, count * pitch, sums)
        part.call(finish, sums, 0, pitch, b, 1, count, outputs, out + start * outputs, NOWHERE, kind, 1, biased, False)


@planner
def plan_dense_backward(
    plan: Plan, batch: int, shape: Shape, kind: int, want_dx: bool, want_dw: bool, want_db: bool,
    update: Update | None,
) -> None:  # fmt: skip
    """With an `update`, each block of the weight gradient is used at once, and `dw` is not written."""
    inputs, outputs = shape
    x, w, y, dy, dx, dw, db, pace, factor, mean, square = plan.buffers(11)
    pitch, across = spaced(outputs), spaced(batch)
    dz, dz_transposed = plan.shared(batch * pitch), plan.shared(outputs * across * want_dx)

    shares = plan.split(batch, 8 * batch * pitch / LANES, LINE)
    db_shares = plan.shared(len(shares) * pitch)
    for index, (part, start, count) in enumerate(shares):
        rows, sums, at = dz + start * pitch, db_shares + index * pitch, start * outputs
        part.call(fill, sums, whole_vectors(outputs), 0)
        part.call(unfinish, y + at, dy + at, NOWHERE, 1, count, outputs, rows, 0, pitch, sums, kind, 1)
        if want_dx:
            part.call(transpose, rows, pitch, count, outputs, dz_transposed + start, across)

    block = max(ROW_UNIT, min(BLOCK_ROWS, BLOCK_GRADIENTS // outputs))
    dx_block, dw_block = plan.scratch(block * across * want_dx), plan.scratch(block * outputs * bool(update))
    ahead = [w] * want_dx
    if update:
        ahead = [w, *[mean] * (update.momentum != 0), *[square] * (update.memory != 0)]
    work = batch * inputs * ceiling(outputs, LANES) * (want_dx + want_dw)
    hands: list[Sequence[tuple[int, int]]] = [
        [(start + offset, height) for offset, height in runs(count, block, ROW_UNIT)]
        for start, count in pieces(inputs, plan.crew(work, inputs))
    ]
    if inputs * outputs > CACHED_WEIGHTS * plan.threads:
        hands = plan.with_tails(hands, work)
    for part, hand in zip(plan.phase(len(hands)), hands, strict=True):
        if want_db and hand is hands[0]:
            part.call(add_up, db_shares, pitch, len(shares), outputs, db)
        for top, height in hand:
            at = top * outputs
            if want_dw:
                for buffer in ahead if inputs * outputs > CACHED_WEIGHTS * plan.threads else ():
                    part.expect(buffer + at, height * outputs)
                gradient = matrix(dw_block if update else dw + at, height, outputs, outputs)
                multiply(
                    part,
                    transposed(matrix(x + top, batch, height, inputs)),
                    matrix(dz, batch, outputs, pitch),
                    gradient,
                )
            if want_dx:
                # dx = dz·wᵀ would need the weights transposed. dxᵀ = w·dzᵀ reads them as they lie.
                weights = matrix(w + at, height, outputs, outputs)
                multiply(
                    part,
                    weights,
                    matrix(dz_transposed, outputs, batch, across),
                    matrix(dx_block, height, batch, across),
                )
                part.call(transpose, dx_block, across, height, batch, dx + top, inputs)
            if update:
                call_update(part, update, height * outputs, pace, factor, dw_block, w + at, mean + at, square + at)
