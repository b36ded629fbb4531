"""Convolution as three matrix products over the image where it lies. It suits every window and grouping."""

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_up, fill, transpose
from netapix.backends.cpu.kernels.chunks import Chunk, Geometry, Images
from netapix.backends.cpu.kernels.product import Axis, Matrix, matrix, multiply, transposed
from netapix.backends.cpu.runtime.plan import LINE, Address, Part, Plan, ceiling, runs, spaced, whole_vectors

CHUNK = 48 * 1024  # floats of scratch for one chunk: a fraction of any second-level cache


def pack_filters(part: Part, shape: Geometry, w: Address, first: int, taps: int, packed: Address) -> None:
    """Turn some taps of [filter][tap] into rows of [tap][filter], which end in zeros."""
    pitch = spaced(shape.filters)
    if shape.filters % LANES:
        part.call(fill, packed, taps * pitch, 0)
    part.call(transpose, w + first, shape.taps, shape.filters, taps, packed, pitch)


class Direct:
    unit = 1
    in_place = True

    def __init__(self, plan: Plan, shape: Geometry) -> None:
        self.plan = plan
        self.shape = shape
        self.window = shape.window.spanned()
        # Each group is one product of a stack, with so many channels and filters.
        self.channels = shape.channels // shape.groups
        self.filters = shape.filters // shape.groups
        self.pitch = spaced(shape.filters)
        self.wide_filters = whole_vectors(shape.filters) if shape.groups == 1 else self.filters
        # A run is the taps that lie side by side in the image.
        self.runs = 1 if shape.groups == shape.window.dilation == 1 else shape.window.width
        self.run = shape.window.width * self.channels // self.runs
        # The weight gradient's vectors can span filters or such runs. Few filters would leave most lanes empty.
        self.across_runs = self.run / whole_vectors(self.run) > 1.15 * self.filters / whole_vectors(self.filters)

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        shape = self.shape
        across_filters = shape.taps * ceiling(self.filters, LANES)
        run_vectors = shape.window.height * self.runs * ceiling(self.run, LANES)
        dw = run_vectors * self.filters if self.across_runs else across_filters
        each = want_y * across_filters + want_dw * dw + want_dx * run_vectors * (self.filters + 4)
        return shape.pixels * shape.groups * each

    def share_cost(self) -> float:
        return 8 * self.shape.taps * ceiling(self.shape.filters, LANES)

    def most_rows(self) -> int:
        shape = self.shape
        row = shape.columns * self.pitch + shape.height * shape.width * shape.channels / shape.rows
        # Every chunk sweeps all the weights, so heavy weights call for larger chunks.
        return int(max(CHUNK, 2 * shape.taps * self.pitch) / row)

    def begin_forward(self, w: Address, largest: Chunk) -> None:
        self.packed = self.plan.shared(self.shape.taps * self.pitch)
        for part, start, count in self.plan.split(self.shape.taps, 6 * self.shape.taps * self.pitch / LANES, LINE):
            pack_filters(part, self.shape, w, start, count, self.packed + start * self.pitch)

    def forward(self, part: Part, chunk: Chunk, x: Images, z: Images) -> None:
        weights = self._packed(self.packed)
        multiply(part, self._patches(chunk, x), weights, self._results(chunk, z, self.wide_filters))

    def begin_backward(self, w: Address, largest: Chunk, shares: int, want_dx: bool, want_dw: bool) -> None:
        self.w = w
        self.share_count = shares
        self.share_size = spaced(self.shape.taps * (self.shape.filters if self.across_runs else self.pitch))
        self.shares = self.plan.shared(want_dw * shares * self.share_size)

    def receive(self, part: Part, chunk: Chunk, dz: Images) -> None:
        self.dz = dz

    def weight_gradient(self, part: Part, share: int, chunk: Chunk, x: Images, accumulate: bool) -> None:
        sums = self.shares + share * self.share_size
        patches = self._patches(chunk, x)
        if self.across_runs:
            dz = self._results(chunk, self.dz, self.filters)
            multiply(part, transposed(dz), patches, self._filters(sums), accumulate)
        else:
            dz = self._results(chunk, self.dz, self.wide_filters)
            multiply(part, transposed(patches), dz, self._packed(sums), accumulate)

    def input_gradient(self, part: Part, chunk: Chunk, dx: Images) -> None:
        dz = self._results(chunk, self.dz, self.filters)
        patches = self._patches(chunk, dx)
        adds = not self.shape.is_pointwise
        if adds and self.channels % LANES:
            # A load that overlaps part of a recent store stalls, so a tile's pixels are taken down a column.
            dz, patches = (view._replace(rows=(view.rows[0], view.rows[2], view.rows[1])) for view in (dz, patches))
        multiply(part, dz, self._filters(self.w), patches, adds)

    def collect(self, dw: Address) -> None:
        taps = self.shape.taps
        filters = self.shape.filters
        work = (2 * self.share_count + 4) * self.share_size / LANES
        if self.across_runs:
            for part, start, count in self.plan.split(filters * taps, work, LINE):
                part.call(add_up, self.shares + start, self.share_size, self.share_count, count, dw + start)
            return
        for part, start, count in self.plan.split(taps, work, LINE):
            for offset, height in runs(count, 64, LINE):
                rows = self.shares + (start + offset) * self.pitch
                part.call(add_up, rows, self.share_size, self.share_count, height * self.pitch, rows)
                part.call(transpose, rows, self.pitch, height, filters, dw + start + offset, taps)

    def _pixels(self, chunk: Chunk, images: Images, step: int) -> Axis:
        rows = (chunk.rows, step * images.stride)
        columns = (self.shape.columns, step * images.pitch)
        return (chunk.samples, images.sample_stride), rows, columns

    def _groups(self, stride: int) -> Axis:
        return ((self.shape.groups, stride),)

    def _patches(self, chunk: Chunk, x: Images) -> Matrix:
        """[pixel][tap], with no copy."""
        window = self.shape.window
        taps = (window.height, window.dilation * x.stride), (self.runs, window.dilation * x.pitch), (self.run, 1)
        return Matrix(x.start, self._pixels(chunk, x, window.stride), taps, self._groups(self.channels))

    def _packed(self, start: Address) -> Matrix:
        """[tap][filter]"""
        return matrix(start, self.shape.taps, self.wide_filters, self.pitch, self._groups(self.filters))

    def _results(self, chunk: Chunk, z: Images, filters: int) -> Matrix:
        """[pixel][filter]"""
        return Matrix(z.start, self._pixels(chunk, z, 1), ((filters, 1),), self._groups(self.filters))

    def _filters(self, w: Address) -> Matrix:
        """[filter][tap]"""
        shape = self.shape
        taps = (shape.window.height * self.runs, self.run), (self.run, 1)
        return Matrix(w, ((self.filters, shape.taps),), taps, self._groups(self.filters * shape.taps))
