"""The plans of a convolution, which list each thread's kernel calls (its job), and the choice of algorithm by cost.

A plan runs in phases, with a barrier after each. A chunk is a cache-sized piece of the batch: some whole samples, or a
band of one sample's rows. A thread takes each of its chunks through the padding, the product `z`, and the epilogue
(pooling, bias and activation) in one go.

A method is the algorithm for the product. A workspace holds a method, each job's chunks, and the scratch for one chunk:
`padded` for its input and `z` for its product. In the backward pass, that scratch also holds their gradients.
"""

import functools
import itertools

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import winograd
from netapix.backends.cpu.kernels.blocks import fill, sum_partials
from netapix.backends.cpu.kernels.chunks import Chunk, ConvMethod, ConvShape, ImageView
from netapix.backends.cpu.kernels.depthwise import Depthwise
from netapix.backends.cpu.kernels.direct import Direct
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.functions import LINEAR
from netapix.backends.cpu.kernels.winograd_blocked import BlockedWinograd
from netapix.backends.cpu.kernels.winograd_unfolded import UnfoldedWinograd
from netapix.backends.cpu.kernels.workspace import ConvWorkspace, InputGradientWriter
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import CONFLICTING_STRIDE, padded_stride, round_up_to_lanes, split_evenly

MIN_THREAD_PIXELS = 128  # below this, reading the weights costs a thread more than multiplying by them
MIN_THREAD_FILTERS = 2 * LANES
MAX_PIXELS_PER_FILTER = 2  # the threads divide the filters only if the output has fewer pixels for each filter


def candidate_methods(plan: Plan, conv: ConvShape) -> list[ConvMethod]:
    """The chunked algorithms that can do this convolution."""
    if conv.groups > 1 and conv.groups == conv.channels == conv.filters:
        return [Depthwise(plan, conv)]
    if conv.groups > 1 or conv.window.dilation > 1:
        return [Direct(plan, conv)]
    if winograd.is_supported(conv.window):
        return [Direct(plan, conv), winograd.Winograd(plan, conv)]
    return [Direct(plan, conv), *(UnfoldedWinograd(plan, conv, size) for size in winograd.KERNEL_SIZES)]


def prefers_blocked(plan: Plan, conv: ConvShape, needs_y: bool, needs_dx: bool, needs_dw: bool) -> bool:
    """True if `BlockedWinograd`, which makes a whole plan of its own, is cheaper than every chunked algorithm."""
    chunked_cost = min(method.cost(needs_y, needs_dx, needs_dw) for method in candidate_methods(plan, conv))
    return BlockedWinograd(plan, conv).cost(needs_y, needs_dx, needs_dw) < chunked_cost


@functools.lru_cache(maxsize=512)
def forward_cost(conv: ConvShape) -> float:
    """The cost of the forward pass by the cheapest algorithm, on one thread."""
    plan = Plan(threads=1)
    methods: list[ConvMethod | BlockedWinograd] = [*candidate_methods(plan, conv), BlockedWinograd(plan, conv)]
    return min(method.cost(needs_y=True, needs_dx=False, needs_dw=False) for method in methods)


def make_workspace(
    plan: Plan, conv: ConvShape, max_threads: int, needs_y: bool = False, needs_dx: bool = False, needs_dw: bool = False
) -> ConvWorkspace:
    """A workspace for the cheapest of the chunked algorithms."""
    method = min(candidate_methods(plan, conv), key=lambda method: method.cost(needs_y, needs_dx, needs_dw))
    return ConvWorkspace(plan, conv, method, method.cost(needs_y, needs_dx, needs_dw), max_threads, needs_dw)


@planner
def plan_convolve(plan: Plan, conv: ConvShape, activation: int, has_bias: bool, save_argmax: bool) -> None:
    """out = activation(max_pool(x ⋆ w) + bias). The threads divide the pixels or, if they are few, the filters."""
    if prefers_blocked(plan, conv, needs_y=True, needs_dx=False, needs_dw=False):
        BlockedWinograd(plan, conv).forward(activation, has_bias, save_argmax)
        return
    x, w, bias, out, argmax = plan.buffers(5)
    filter_ranges = _filter_ranges(plan, conv)
    assignments = []
    for first_filter, filter_count in filter_ranges:
        max_threads = plan.threads // len(filter_ranges)
        workspace = make_workspace(plan, conv._replace(filters=filter_count), max_threads, needs_y=True)
        workspace.method.begin_forward(w + first_filter * conv.filter_size, workspace.largest_chunk)
        assignments += [(workspace, first_filter, chunks) for chunks in workspace.job_chunks]
    plan.end_packing()  # the phases so far only pack the weights, and need not run again while those stay the same

    writes_whole_pixels = len(filter_ranges) == 1
    can_skip_epilogue = writes_whole_pixels and _can_skip_epilogue(conv, activation, has_bias)
    output_buffers = [out, argmax] if save_argmax else [out]
    for job, (workspace, first_filter, chunks) in zip(plan.phase(len(assignments)), assignments, strict=True):
        z = workspace.z
        for chunk, next_chunk in itertools.zip_longest(chunks, chunks[1:]):
            images = workspace.padded_input(job, chunk, x)
            workspace.prefetch_input(job, next_chunk, x)
            if writes_whole_pixels:
                workspace.prefetch_output(job, chunk, *output_buffers)
            if can_skip_epilogue and isinstance(workspace.method, Direct):
                workspace.method.forward(job, chunk, images, workspace.output_view(out, chunk))
                continue

            workspace.method.forward(job, chunk, images, z)
            rows, columns, filter_count = workspace.pooled_size(chunk)
            for index in range(chunk.sample_count):
                offset = workspace.first_output_pixel(chunk, index) * conv.filters + first_filter
                job.call(
                    epilogue, z.sample(index), z.row_stride, z.pixel_stride, bias + first_filter,
                    rows, columns, filter_count, out + offset, argmax + offset, conv.filters,
                    activation, conv.pool, has_bias, save_argmax,
                )  # fmt: skip


@planner
def plan_convolve_backward(
    plan: Plan, conv: ConvShape, activation: int, needs_dx: bool, needs_dw: bool, needs_db: bool
) -> None:
    """The gradients of `plan_convolve`.

    For each chunk, the epilogue's gradient gives `dz`, and two products give `dw` and `dx` from `dz`. Each thread sums
    its own `dw` and `db`, and a last phase adds those up. It also adds each job's halo to `dx`: the gradient of the
    input rows that the job's first band shares with another job's band.
    """
    if prefers_blocked(plan, conv, needs_y=False, needs_dx=needs_dx, needs_dw=needs_dw):
        BlockedWinograd(plan, conv).backward(activation, needs_dx, needs_dw, needs_db)
        return
    x, w, y, argmax, dy, dx, dw, db = plan.buffers(8)
    workspace = make_workspace(plan, conv, plan.threads, needs_dx=needs_dx, needs_dw=needs_dw)
    method = workspace.method
    job_count = len(workspace.job_chunks)
    db_stride = padded_stride(conv.filters)
    db_partials = plan.shared_scratch(job_count * db_stride)
    db_error = plan.scratch(db_stride)  # the compensation term of the Kahan sum
    method.begin_backward(w, workspace.largest_chunk, job_count, needs_dx, needs_dw)

    skips_epilogue = _can_skip_epilogue(conv, activation, has_bias=needs_db)
    epilogue_inputs = [dy]
    if activation != LINEAR:
        epilogue_inputs.append(y)
    if conv.pool > 1:
        epilogue_inputs.append(argmax)

    def output_gradient(job: ThreadJob, chunk: Chunk, db_partial: Address) -> ImageView:
        """The chunk's `dz`: `dy` itself, or else the epilogue's gradient, which is also summed into `db_partial`."""
        if skips_epilogue:
            return workspace.output_view(dy, chunk)
        dz = workspace.z
        rows, columns, filter_count = workspace.pooled_size(chunk)
        for index in range(chunk.sample_count):
            offset = workspace.first_output_pixel(chunk, index) * conv.filters
            job.call(
                epilogue_backward, y + offset, dy + offset, argmax + offset, rows, columns, filter_count,
                dz.sample(index), dz.row_stride, dz.pixel_stride, db_partial, db_error, activation, conv.pool,
            )  # fmt: skip
        return dz

    writers = []
    for job_index, (job, chunks) in enumerate(zip(plan.phase(job_count), workspace.job_chunks, strict=True)):
        db_partial = db_partials + job_index * db_stride
        job.call(fill, db_partial, round_up_to_lanes(conv.filters), 0)
        job.call(fill, db_error, round_up_to_lanes(conv.filters), 0)
        if needs_dx:
            writers.append(InputGradientWriter(workspace, job, chunks[0]))

        for chunk, next_chunk in itertools.zip_longest(chunks, chunks[1:]):
            dz = output_gradient(job, chunk, db_partial)
            method.set_output_gradient(job, chunk, dz)

            # Each product prefetches memory that later calls will touch.
            if needs_dw:
                images = workspace.padded_input(job, chunk, x)
                workspace.prefetch_input(job, next_chunk, x)
                if needs_dx:
                    workspace.prefetch_input(job, chunk, dx)
                else:
                    workspace.prefetch_output(job, next_chunk, *epilogue_inputs)
                method.weight_gradient(job, job_index, chunk, images, accumulate=chunk is not chunks[0])
            if needs_dx:
                workspace.prefetch_output(job, next_chunk, *epilogue_inputs)
                _input_gradient(job, workspace, writers[job_index], chunk, dx)

    job = plan.serial_phase()
    for writer in writers:
        writer.add_halo(job, dx)
    if needs_db:
        job.call(sum_partials, db_partials, db_stride, job_count, conv.filters, db)
    if needs_dw:
        method.reduce_weight_gradient(dw)


def _input_gradient(
    job: ThreadJob, workspace: ConvWorkspace, writer: InputGradientWriter, chunk: Chunk, dx: Address
) -> None:
    """Append the calls that compute one chunk's part of `dx`."""
    if workspace.reads_in_place and workspace.conv.is_pointwise:  # no patches overlap, so it can go straight to `dx`
        workspace.method.input_gradient(job, chunk, workspace.padded_input(job, chunk, dx))
        return
    padded = workspace.padded
    job.call(fill, padded.start, chunk.sample_count * padded.sample_stride, 0)
    workspace.method.input_gradient(job, chunk, padded)
    writer.write(job, chunk, dx)


def _filter_ranges(plan: Plan, conv: ConvShape) -> list[tuple[int, int]]:
    """The filters as (start, count): one range for each thread if there are too few pixels to divide, and else one."""
    work = conv.out_pixels * conv.filter_size * conv.filters / LANES
    thread_count = plan.thread_count_for(work, max_pieces=conv.filters // MIN_THREAD_FILTERS)
    has_few_pixels = conv.out_pixels < min(MIN_THREAD_PIXELS * thread_count, MAX_PIXELS_PER_FILTER * conv.filters)
    range_count = thread_count if has_few_pixels and conv.groups == 1 else 1
    return list(split_evenly(conv.filters, range_count, LANES))


def _can_skip_epilogue(conv: ConvShape, activation: int, has_bias: bool) -> bool:
    """True if the epilogue would only copy, as before a batch norm, and a product can use the layer's buffer itself."""
    only_copies = activation == LINEAR and not has_bias and conv.pool == 1
    has_whole_vectors = conv.filters % LANES == 0
    has_cache_conflicts = conv.filters % CONFLICTING_STRIDE == 0  # its pixels would compete for a few cache sets
    return only_copies and has_whole_vectors and not has_cache_conflicts
