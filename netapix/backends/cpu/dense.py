"""Plans for dense layers.

With the usual batches the weights outweigh everything else, so each thread keeps to the same rows of them in the
forward pass, both gradients and the update. They then never move between cores.
"""

from netapix.backends.cpu.blocks import add_up, copy, fill, transpose
from netapix.backends.cpu.fusion import finish, unfinish
from netapix.backends.cpu.plan import LINE, NOWHERE, Address, Part, Plan, ceiling, planner, runs, spaced, whole_vectors
from netapix.backends.cpu.product import matrix, multiply, transposed
from netapix.backends.cpu.target import LANES

BLOCK_ROWS, BLOCK_COLUMNS = 128, 512  # of weights: a block stays in the second-level cache while the batch passes
BLOCK_SAMPLES = 256


@planner
def plan_dense(plan: Plan, batch: int, inputs: int, outputs: int, kind: int, biased: bool) -> None:
    x, w, b, out = plan.buffers(4)
    work = batch * inputs * ceiling(outputs, LANES)
    crew, pitch = plan.crew(work, plan.threads), spaced(outputs)
    layer = spaced(batch * pitch)
    # Rows of weights that are a multiple of 1 KiB apart fight over a few cache sets, so they are copied closer.
    packed = plan.scratch(BLOCK_ROWS * spaced(BLOCK_COLUMNS)) if outputs % 256 == 0 and batch > 12 else None

    def product(part: Part, z: Address, samples: range, rows: range, columns: range) -> None:
        for left, width in runs(len(columns), BLOCK_COLUMNS, 4 * LINE):
            for top, depth in runs(len(rows), BLOCK_ROWS if packed or outputs > BLOCK_COLUMNS else len(rows)):
                weights = matrix(w + rows[top] * outputs + columns[left], depth, width, outputs)
                if packed:
                    part.call(copy, weights.start, outputs, depth, width, packed, spaced(width), False)
                    weights = matrix(packed, depth, width, spaced(width))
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
    plan: Plan, batch: int, inputs: int, outputs: int, kind: int, want_dx: bool, want_dw: bool, want_db: bool
) -> None:
    x, w, y, dy, dx, dw, db = plan.buffers(7)
    pitch, across = spaced(outputs), spaced(batch)
    dz, dz_transposed = plan.shared(batch * pitch), plan.shared(outputs * across * want_dx)

    shares = plan.split(batch, 8 * batch * pitch / LANES, LINE)
    db_parts = plan.shared(len(shares) * pitch)
    for index, (part, start, count) in enumerate(shares):
        rows, sums, at = dz + start * pitch, db_parts + index * pitch, start * outputs
        part.call(fill, sums, whole_vectors(outputs), 0)
        part.call(unfinish, y + at, dy + at, NOWHERE, 1, count, outputs, rows, 0, pitch, sums, kind, 1)
        if want_dx:
            part.call(transpose, rows, pitch, count, outputs, dz_transposed + start, across)

    # dx = dz·wᵀ would need the weights transposed. dxᵀ = w·dzᵀ reads them as they lie.
    dx_transposed = plan.scratch(BLOCK_ROWS * across)
    work = batch * inputs * ceiling(outputs, LANES) * (want_dx + want_dw)
    for part, start, count in plan.split(inputs, work):
        if want_db and start == 0:
            part.call(add_up, db_parts, pitch, len(shares), outputs, db)
        for offset, rows_here in runs(count, BLOCK_ROWS - 32, 24):
            top = start + offset
            if want_dw:
                values = transposed(matrix(x + top, batch, rows_here, inputs))
                multiply(
                    part,
                    values,
                    matrix(dz, batch, outputs, pitch),
                    matrix(dw + top * outputs, rows_here, outputs, outputs),
                )
            if want_dx:
                weights = matrix(w + top * outputs, rows_here, outputs, outputs)
                result = matrix(dx_transposed, rows_here, batch, across)
                multiply(part, weights, matrix(dz_transposed, outputs, batch, across), result)
                part.call(transpose, dx_transposed, across, rows_here, batch, dx + top, inputs)
