"""Plans for dense layers.

With the usual batches the weights outweigh everything else, so each thread keeps to the same rows of them in the
forward pass, both gradients and the update. They then never move between cores, unless they are too many to stay in
cache anyway.
"""

from collections.abc import Sequence

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_up, copy, fill, transpose
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.product import matrix, multiply, transposed
from netapix.backends.cpu.kernels.tall import BLOCK_SAMPLES, CACHED_WEIGHTS, ROW_UNIT
from netapix.backends.cpu.kernels.updates import call_update
from netapix.backends.cpu.runtime.plan import (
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
from netapix.backends.types import Shape, Update

BLOCK_ROWS, BLOCK_COLUMNS = 256, 256  # of weights: a block stays in the second-level cache while the batch passes
BLOCK_GRADIENTS = 64 * 1024


@planner
def plan_dense(plan: Plan, batch: int, shape: Shape, kind: int, biased: bool) -> None:
    inputs, outputs = shape
    x, w, b, out = plan.buffers(4)
    work = batch * inputs * ceiling(outputs, LANES)
    thread_count = plan.threads_for(work, plan.threads)
    pitch = spaced(outputs)
    layer = spaced(batch * pitch)
    heavy = inputs * outputs > CACHED_WEIGHTS * thread_count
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

    layers = thread_count if inputs >= max(128 * thread_count, 2 * batch) else 1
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
        target = out + start * outputs, NOWHERE, outputs
        part.call(epilogue, sums, 0, pitch, b, 1, count, outputs, *target, kind, 1, biased, False)


@planner
def plan_dense_backward(
    plan: Plan, batch: int, shape: Shape, kind: int, want_dx: bool, want_dw: bool, want_db: bool,
    update: Update | None,
) -> None:  # fmt: skip
    """With an `update`, each block of the weight gradient is used at once, and `dw` is not written."""
    inputs, outputs = shape
    x, w, y, dy, dx, dw, db, coefficients, factor, mean, square = plan.buffers(11)
    pitch = spaced(outputs)
    across = spaced(batch)
    dz = plan.shared(batch * pitch)
    dz_transposed = plan.shared(outputs * across if want_dx else 0)

    shares = plan.split(batch, 8 * batch * pitch / LANES, LINE)
    db_shares = plan.shared(len(shares) * pitch)
    db_error = plan.scratch(pitch)
    for index, (part, start, count) in enumerate(shares):
        rows = dz + start * pitch
        sums = db_shares + index * pitch
        at = start * outputs
        part.call(fill, sums, whole_vectors(outputs), 0)
        part.call(fill, db_error, whole_vectors(outputs), 0)
        part.call(
            epilogue_backward, y + at, dy + at, NOWHERE, 1, count, outputs, rows, 0, pitch, sums, db_error, kind, 1
        )
        if want_dx:
            part.call(transpose, rows, pitch, count, outputs, dz_transposed + start, across)

    block = max(ROW_UNIT, min(BLOCK_ROWS, BLOCK_GRADIENTS // outputs))
    dx_block = plan.scratch(block * across if want_dx else 0)
    dw_block = plan.scratch(block * outputs if update else 0)
    heavy = inputs * outputs > CACHED_WEIGHTS * plan.threads
    x_block = plan.scratch(block * across if heavy else 0)
    ahead = [w] if want_dx or update else []  # what the products prefetch
    if update and update.momentum:
        ahead.append(mean)
    if update and update.beta2:
        ahead.append(square)
    work = batch * inputs * ceiling(outputs, LANES) * (want_dx + want_dw)
    work_lists: list[Sequence[tuple[int, int]]] = [
        [(start + offset, height) for offset, height in runs(count, block, ROW_UNIT)]
        for start, count in pieces(inputs, plan.threads_for(work, inputs))
    ]
    if heavy:
        work_lists = plan.with_tails(work_lists, work)
    for part, work_list in zip(plan.phase(len(work_lists)), work_lists, strict=True):
        if want_db and work_list is work_lists[0]:
            part.call(add_up, db_shares, pitch, len(shares), outputs, db)
        for top, height in work_list:
            at = top * outputs
            if want_dw:
                values = transposed(matrix(x + top, batch, height, inputs))
                if heavy:  # the samples then lie so far apart that each would evict the one before
                    part.call(transpose, x + top, inputs, batch, height, x_block, across)
                    values = matrix(x_block, height, batch, across)
                    for buffer in ahead:
                        part.expect(buffer + at, height * outputs)
                gradient = matrix(dw_block if update else dw + at, height, outputs, outputs)
                multiply(part, values, matrix(dz, batch, outputs, pitch), gradient)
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
                call_update(
                    part, update, height * outputs, coefficients, factor, dw_block, w + at, mean + at, square + at
                )
