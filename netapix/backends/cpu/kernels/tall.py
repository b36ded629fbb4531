"""Plans for dense layers whose weights are worth packing: for very many samples, or for many calls."""

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_up, copy, fill
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.pairs import paired_columns, paired_rows
from netapix.backends.cpu.kernels.panels import multiply_panels, packed_panels
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply, transposed
from netapix.backends.cpu.runtime.plan import LINE, NOWHERE, Plan, ceiling, pieces, planner, runs, spaced, whole_vectors
from netapix.backends.types import Shape

BLOCK_SAMPLES = 256
TALL, TALL_BLOCK = 192, 48 * 1024  # samples for each thread, from which on they go in blocks of so many floats
ROW_UNIT = 24  # a multiple of the usual tiles' heights
CACHED_WEIGHTS = 128 * 1024  # as many as stay in a core's cache from one step to the next


def is_tall(batch: int, threads: int) -> bool:
    """Whether the samples outweigh the weights, as a transformer's positions do."""
    return batch >= TALL * threads


@planner
def plan_packed(plan: Plan, batch: int, shape: Shape, kind: int, biased: bool, bf16: bool) -> None:
    """The weights are packed first. Each few samples then go through the product and the epilogue while in cache."""
    inputs, outputs = shape
    x, w, b, out = plan.buffers(4)
    work = max(batch, 8) * inputs * ceiling(outputs, LANES)  # with fewer samples, reading the weights is the cost
    threads = plan.threads_for(work, plan.threads)
    # Threads share out the samples or, if the weights outweigh those, the outputs.
    by_outputs = batch < 12 * threads or (batch < outputs and inputs * outputs > CACHED_WEIGHTS)
    strips = list(pieces(outputs, min(threads, ceiling(outputs, LANES)) if by_outputs else 1, LANES))
    paired = bf16 and inputs % 2 == 0
    # The results go to scratch, where whole vectors do no harm and are quicker.
    packed = [
        [(left, matrix(own.start, own.rows[0][0], own.rows[0][1], own.rows[0][1])) for left, own in panels]
        for panels in packed_panels(plan, w, inputs, outputs, strips, paired=paired)
    ]
    plan.packed()
    pitch = spaced(max(width for _, width in strips))
    height = max(ROW_UNIT, min(BLOCK_SAMPLES, TALL_BLOCK // (inputs + pitch)))
    z = plan.scratch(height * pitch)
    halved = plan.scratch(height * spaced(inputs // 2) if paired else 0)
    shares = [
        [(strip, start + offset, rows) for offset, rows in runs(count, height, ROW_UNIT)]
        for strip in range(len(strips))
        for start, count in pieces(batch, 1 if by_outputs else threads)
    ]
    work_lists = plan.with_tails(shares, work)
    for part, work_list in zip(plan.phase(len(work_lists)), work_lists, strict=True):
        for strip, first, rows in work_list:
            left, width = strips[strip]
            values = matrix(x + first * inputs, rows, inputs, inputs)
            values = paired_columns(part, values, halved, spaced(inputs // 2)) if paired else values
            multiply_panels(part, values, packed[strip], z, pitch, paired=paired)
            target = out + first * outputs + left
            part.call(epilogue, z, 0, pitch, b + left, 1, rows, width, target, NOWHERE, outputs, kind, 1, biased, False)


@planner
def plan_tall_backward(
    plan: Plan, batch: int, shape: Shape, kind: int, want_dx: bool, want_dw: bool, want_db: bool, bf16: bool
) -> None:
    """Each thread takes its samples in blocks through both products, and sums a weight gradient of its own."""
    inputs, outputs = shape
    x, w, y, dy, dx, dw, db = plan.buffers(7)
    paired = bf16 and outputs % 2 == 0
    (turned,) = packed_panels(plan, w, outputs, inputs, turned=True, paired=paired) if want_dx else ([],)
    pitch = spaced(outputs)
    across = spaced(inputs)
    height = max(4 * ROW_UNIT, min(BLOCK_SAMPLES, 2 * TALL_BLOCK // (across + pitch)))
    shares = plan.split(batch, batch * inputs * ceiling(outputs, LANES) * (want_dx + want_dw))
    size = spaced(inputs * outputs)
    db_error = plan.scratch(pitch)
    dz, values, halved = (plan.scratch(height * own) for own in (pitch, across, pitch if bf16 else 0))
    dw_shares = plan.shared(want_dw * (len(shares) - 1) * size)
    db_shares = plan.shared(len(shares) * pitch)
    for index, (part, start, count) in enumerate(shares):
        sums = db_shares + index * pitch
        gradient = dw_shares + (index - 1) * size if index else dw
        for zeroed in (sums, db_error):
            part.call(fill, zeroed, whole_vectors(outputs), 0)
        for offset, rows in runs(count, height, ROW_UNIT):
            at = (start + offset) * outputs
            first = (start + offset) * inputs
            part.call(
                epilogue_backward, y + at, dy + at, NOWHERE, 1, rows, outputs, dz, 0, pitch, sums, db_error, kind, 1
            )
            changes = matrix(dz, rows, outputs, pitch)
            if want_dw:
                if by_pairs := bf16 and rows % 2 == 0:
                    given = paired_rows(part, matrix(x + first, rows, inputs, inputs), values, across)
                    own = paired_rows(part, changes, halved, pitch)
                else:
                    part.call(copy, x + first, inputs, rows, inputs, values, across, False)
                    given = matrix(values, rows, inputs, across)
                    own = changes
                for left, width in runs(outputs, PANEL_WIDTH, LANES):
                    strip = Matrix(own.start + left, own.rows, ((width, 1),))
                    totals = matrix(gradient + left, inputs, width, outputs)
                    multiply(part, transposed(given), strip, totals, offset > 0, by_pairs)
            if want_dx:
                changes = paired_columns(part, changes, halved, spaced(outputs // 2)) if paired else changes
                multiply_panels(part, changes, turned, dx + first, inputs, paired=paired)
    for part, start, count in plan.split(inputs * outputs, want_dw * len(shares) * 4 * size / LANES, LINE):
        for index in range(want_dw * (len(shares) - 1)):
            part.call(copy, dw_shares + index * size + start, 0, 1, count, dw + start, 0, True)
        if want_db and start == 0:
            part.call(add_up, db_shares, pitch, len(shares), outputs, db)
