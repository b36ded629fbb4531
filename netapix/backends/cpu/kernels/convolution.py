"""Plans for convolutions: each thread takes a chunk through padding, product, pooling and activation, then the next."""

import itertools
import math

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import winograd
from netapix.backends.cpu.kernels.blocked import Blocked
from netapix.backends.cpu.kernels.blocks import add_up, copy, fill, pad
from netapix.backends.cpu.kernels.chunks import Chunk, Geometry, Images, Method, deal
from netapix.backends.cpu.kernels.depthwise import Depthwise
from netapix.backends.cpu.kernels.direct import Direct
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.functions import LINEAR
from netapix.backends.cpu.kernels.unfolded import Unfolded
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling, pieces, planner, spaced, whole_vectors

FEW_PIXELS = 128  # for each thread, below which reading the weights costs more than multiplying by them


def _strips(plan: Plan, shape: Geometry) -> list[tuple[int, int]]:
    """The filters, cut up among the threads if there are too few pixels to share out."""
    threads = plan.threads_for(shape.pixels * shape.taps * shape.filters / LANES, shape.filters // (2 * LANES))
    by_filters = shape.groups == 1 and shape.pixels < min(FEW_PIXELS * threads, 2 * shape.filters)
    return list(pieces(shape.filters, threads if by_filters else 1, LANES))


def _needs_no_epilogue(shape: Geometry, kind: int, biased: bool) -> bool:
    """As before a batch norm. Pixels a multiple of 1 KiB apart would fight over a few cache sets, and are copied."""
    return kind == LINEAR and not biased and shape.pool == 1 and shape.filters % LANES == 0 < shape.filters % 256


@planner
def plan_convolve(plan: Plan, shape: Geometry, kind: int, biased: bool, remember: bool) -> None:
    if goes_in_blocks(plan, shape, True, False, False):
        Blocked(plan, shape).forward(kind, biased, remember)
        return
    x, w, b, out, winners = plan.buffers(5)
    strips = _strips(plan, shape)
    jobs = []
    for first, filters in strips:
        work = _Work(plan, shape._replace(filters=filters), want_y=True, threads=plan.threads // len(strips))
        work.method.begin_forward(w + first * shape.taps, work.largest)
        jobs += [(work, first, chunks) for chunks in work.work_lists]
    plan.packed()
    bare = len(strips) == 1 and _needs_no_epilogue(shape, kind, biased)
    for part, (work, first, chunks) in zip(plan.phase(len(jobs)), jobs, strict=True):
        z = work.results
        for chunk, following in itertools.zip_longest(chunks, chunks[1:]):
            images = work.padded_input(part, chunk, x)
            work.expect_input(part, following, x)
            if len(strips) == 1:
                work.expect_output(part, chunk, *([out, winners] if remember else [out]))
            if bare and isinstance(work.method, Direct):
                work.method.forward(part, chunk, images, work.results_in(out, chunk))
                continue
            work.method.forward(part, chunk, images, z)
            for index in range(chunk.samples):
                at, size = work.output(chunk, index)
                at = at // work.shape.filters * shape.filters + first
                targets = (out + at, winners + at, shape.filters)
                how = (kind, shape.pool, biased, remember)
                part.call(epilogue, z.sample(index), z.stride, z.pitch, b + first, *size, *targets, *how)


@planner
def plan_convolve_backward(plan: Plan, shape: Geometry, kind: int, want_dx: bool, want_dw: bool, want_db: bool) -> None:
    if goes_in_blocks(plan, shape, False, want_dx, want_dw):
        Blocked(plan, shape).backward(kind, want_dx, want_dw, want_db)
        return
    x, w, y, winners, dy, dx, dw, db = plan.buffers(8)
    work = _Work(plan, shape, want_dx=want_dx, want_dw=want_dw)
    dz = work.results
    method = work.method
    shares = len(work.work_lists)
    db_shares = plan.shared(shares * spaced(shape.filters))
    db_error = plan.scratch(spaced(shape.filters))
    method.begin_backward(w, work.largest, shares, want_dx, want_dw)

    seams = []
    outputs = [dy]
    bare = _needs_no_epilogue(shape, kind, want_db)
    if kind != LINEAR:
        outputs.append(y)
    if shape.pool > 1:
        outputs.append(winners)
    for share, (part, chunks) in enumerate(zip(plan.phase(shares), work.work_lists, strict=True)):
        db_share = db_shares + share * spaced(shape.filters)
        part.call(fill, db_share, whole_vectors(shape.filters), 0)
        part.call(fill, db_error, whole_vectors(shape.filters), 0)
        if want_dx:
            seams.append(_Seam(work, part, chunks[0]))
        for chunk, following in itertools.zip_longest(chunks, chunks[1:]):
            for index in range(0 if bare else chunk.samples):
                at, size = work.output(chunk, index)
                given = (y + at, dy + at, winners + at)
                own = (dz.sample(index), dz.stride, dz.pitch)
                part.call(epilogue_backward, *given, *size, *own, db_share, db_error, kind, shape.pool)
            method.receive(part, chunk, work.results_in(dy, chunk) if bare else dz)
            if want_dw:
                images = work.padded_input(part, chunk, x)
                work.expect_input(part, following, x)
                if want_dx:
                    work.expect_input(part, chunk, dx)
                else:
                    work.expect_output(part, following, *outputs)
                method.weight_gradient(part, share, chunk, images, chunk is not chunks[0])
            if want_dx:
                work.expect_output(part, following, *outputs)
                if work.in_place and shape.is_pointwise:
                    method.input_gradient(part, chunk, work.padded_input(part, chunk, dx))
                    continue
                part.call(fill, work.canvas.start, chunk.samples * work.canvas.sample_stride, 0)
                method.input_gradient(part, chunk, work.canvas)
                seams[-1].deliver(part, chunk, dx)

    (part,) = plan.phase()
    for seam in seams:
        seam.close(part, dx)
    if want_db:
        part.call(add_up, db_shares, spaced(shape.filters), shares, shape.filters, db)
    if want_dw:
        method.collect(dw)


def goes_in_blocks(plan: Plan, shape: Geometry, *wanted: bool) -> bool:
    return Blocked(plan, shape).cost(*wanted) < min(method.cost(*wanted) for method in methods(plan, shape))


def methods(plan: Plan, shape: Geometry) -> list[Method]:
    """The ways to do this convolution."""
    if shape.groups == shape.channels == shape.filters > 1:
        return [Depthwise(plan, shape)]
    if shape.groups > 1 or shape.window.dilation > 1:
        return [Direct(plan, shape)]
    if winograd.applies(shape.window):
        return [Direct(plan, shape), winograd.Winograd(plan, shape)]
    return [Direct(plan, shape), *(Unfolded(plan, shape, side) for side in winograd.SIDES)]


class _Work:
    """The method for a convolution, each part's chunks, and the scratch for the largest of them."""

    def __init__(
        self,
        plan: Plan,
        shape: Geometry,
        want_y: bool = False,
        want_dx: bool = False,
        want_dw: bool = False,
        threads: int = 0,
    ) -> None:
        self.plan = plan
        self.shape = shape
        self.method = min(methods(plan, shape), key=lambda method: method.cost(want_y, want_dx, want_dw))
        window = self.method.window
        cost = self.method.cost(want_y, want_dx, want_dw)
        work_lists = deal(
            shape,
            plan.threads_for(cost, threads or plan.threads),
            math.lcm(self.method.unit, shape.pool),
            self.method.most_rows(),
        )
        # Each work list sums a weight gradient of its own, so that the result does not depend on who takes it.
        self.work_lists = plan.with_tails(work_lists, cost, want_dw * self.method.share_cost())

        chunks = [chunk for work_list in self.work_lists for chunk in work_list]
        samples = max(chunk.samples for chunk in chunks)
        rows = self._rounded(max(chunk.rows for chunk in chunks))
        columns = self._rounded(shape.columns)
        self.largest = Chunk(0, samples, 0, rows)
        self.results = self._scratch_images(samples, rows, columns, spaced(shape.filters))
        width = max((columns - 1) * window.stride + window.width, window.left + shape.width)
        self.canvas = self._scratch_images(
            samples, max(len(self.span(chunk)) for chunk in chunks), width, shape.channels
        )
        reach = (shape.rows - 1) * window.stride + window.height
        self.in_place = self.method.in_place and not window.top and width == shape.width and reach <= shape.height

    def span(self, chunk: Chunk) -> range:
        """The input rows, padding included, that a chunk reads. Together the spans leave no row out."""
        shape = self.shape
        window = self.method.window
        start = chunk.top * window.stride - window.top
        stop = start + (self._rounded(chunk.rows) - 1) * window.stride + max(window.height, window.stride)
        return range(start, max(stop, shape.height) if chunk.top + chunk.rows == shape.rows else stop)

    def padded_input(self, part: Part, chunk: Chunk, x: Address) -> Images:
        shape = self.shape
        span = self.span(chunk)
        line = shape.width * shape.channels
        images = Images(x + chunk.sample * shape.height * line, shape.height * line, line, shape.channels)
        if self.in_place:
            return images._replace(start=images.start + span.start * line)
        left = shape.window.left * shape.channels
        for index in range(chunk.samples):
            part.call(
                pad,
                images.sample(index),
                shape.height,
                line,
                -span.start,
                left,
                self.canvas.sample(index),
                len(span),
                self.canvas.stride,
            )
        return self.canvas

    def output(self, chunk: Chunk, index: int) -> tuple[int, tuple[int, int, int]]:
        """Where one sample of a chunk starts in the layer's output, and its rows, columns and channels there."""
        shape = self.shape
        row = ((chunk.sample + index) * shape.rows + chunk.top) // shape.pool
        columns = shape.columns // shape.pool
        return row * columns * shape.filters, (chunk.rows // shape.pool, columns, shape.filters)

    def results_in(self, buffer: Address, chunk: Chunk) -> Images:
        shape = self.shape
        line = self.shape.columns * self.shape.filters
        return Images(buffer + self.output(chunk, 0)[0], shape.rows * line, line, shape.filters)

    def expect_input(self, part: Part, chunk: Chunk | None, buffer: Address) -> None:
        if chunk:
            span = self.span(chunk)
            height = self.shape.height
            line = self.shape.width * self.shape.channels
            top = max(0, span.start)
            rows = (chunk.samples - 1) * height + min(span.stop, height) - top
            part.expect(buffer + (chunk.sample * height + top) * line, max(1, rows * line))

    def expect_output(self, part: Part, chunk: Chunk | None, *buffers: Address) -> None:
        if chunk:
            at, size = self.output(chunk, 0)
            for buffer in buffers:
                part.expect(buffer + at, chunk.samples * math.prod(size))

    def _rounded(self, pixels: int) -> int:
        return ceiling(pixels, self.method.unit) * self.method.unit

    def _scratch_images(self, samples: int, rows: int, columns: int, pitch: int) -> Images:
        stride = spaced(columns * pitch)
        return Images(self.plan.scratch(samples * rows * stride), rows * stride, stride, pitch)


class _Seam:
    """Carries one part's input gradient from its canvas to `dx`.

    Neighbouring bands of a sample overlap by a few input rows. The earlier band writes those, and the later adds to
    them. If the earlier one is another part's, the additions wait in a seam until the phase is over.
    """

    def __init__(self, work: _Work, part: Part, first: Chunk) -> None:
        self.work = work
        self.sample = first.sample
        self.line = work.shape.width * work.shape.channels
        self.rows = self._shared_rows(first)
        self.scratch = work.plan.shared(len(self.rows) * self.line)
        if self.rows:
            part.call(fill, self.scratch, len(self.rows) * self.line, 0)

    def deliver(self, part: Part, chunk: Chunk, dx: Address) -> None:
        shape = self.work.shape
        canvas = self.work.canvas
        span = self.work.span(chunk)
        shared = self._shared_rows(chunk)
        waiting = range(shared.start, min(shared.stop, self.rows.stop) if chunk.sample == self.sample else 0)
        added = range(shared.start + len(waiting), shared.stop)
        own = range(shared.start + len(shared), min(span.stop, shape.height))
        for index in range(chunk.samples):
            image = dx + (chunk.sample + index) * shape.height * self.line
            source = canvas.sample(index) + (shape.window.left * shape.channels - span.start * canvas.stride)
            seam = self.scratch + -self.rows.start * self.line
            for rows, target, add in ((waiting, seam, True), (added, image, True), (own, image, False)):
                if rows:
                    part.call(
                        copy,
                        source + rows.start * canvas.stride,
                        canvas.stride,
                        len(rows),
                        self.line,
                        target + rows.start * self.line,
                        self.line,
                        add,
                    )

    def close(self, part: Part, dx: Address) -> None:
        if self.rows:
            target = dx + (self.sample * self.work.shape.height + self.rows.start) * self.line
            part.call(copy, self.scratch, self.line, len(self.rows), self.line, target, self.line, True)

    def _shared_rows(self, chunk: Chunk) -> range:
        """The image rows that a chunk shares with the band above it."""
        window = self.work.method.window
        start = self.work.span(chunk).start
        overlap = max(0, window.height - window.stride) if chunk.top else 0
        return range(max(0, start), min(start + overlap, self.work.shape.height))
