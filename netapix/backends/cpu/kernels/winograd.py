"""Winograd's convolution for 3x3, 4x4 and 5x5 filters at stride 1, in all three passes.

At each of the 36 points of `transforms`, a convolution is one product of [patch][channel] with [channel][filter].
That is a quarter of the multiplications for 3x3, and a little over a third for 5x5.
"""

from collections.abc import Callable

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import transforms
from netapix.backends.cpu.kernels.chunks import Chunk, Geometry, Images
from netapix.backends.cpu.kernels.direct import pack_filters
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply, transposed
from netapix.backends.cpu.kernels.transforms import POINTS, SIDE
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling, runs, spaced, whole_vectors
from netapix.backends.types import Window

CHUNK = 32 * 1024  # floats of scratch for one chunk's points
CACHED_POINTS = 512 * 1024  # floats of transformed weights that the caches keep at hand
SIDES = (3, 4, 5)


def applies(window: Window) -> bool:
    return window.stride == 1 and window.height == window.width and window.height in SIDES


class Winograd:
    in_place = False  # whole patches and whole vectors are read, also past the image's edge

    def __init__(self, plan: Plan, shape: Geometry) -> None:
        self.plan = plan
        self.shape = shape
        self.window = shape.window
        self.unit = SIDE + 1 - shape.window.height
        self.places = shape.window.height**2
        self.across = ceiling(shape.columns, self.unit)
        self.channel_pitch = spaced(shape.channels)
        self.filter_pitch = spaced(shape.filters)
        self.g = plan.table(("g", self.unit), transforms.filter_transform(shape.window.height))

    def cost(self, want_y: bool, want_dx: bool, want_dw: bool) -> float:
        """Vector instructions, roughly. The transforms count for more than their arithmetic, as they move memory."""
        shape = self.shape
        channel_vectors = ceiling(shape.channels, LANES)
        filter_vectors = ceiling(shape.filters, LANES)
        products = want_y * shape.channels * filter_vectors + (want_dx + want_dw) * shape.filters * channel_vectors
        moves = 260 * (want_y + want_dx + want_dw) * channel_vectors + 220 * filter_vectors
        patches = shape.batch * ceiling(shape.rows, self.unit) * self.across
        # Each thread reads all the transformed weights, which costs as much as some patches would, or many from memory.
        reading, slowing = (12, 1.15) if POINTS * shape.channels * shape.filters <= CACHED_POINTS else (36, 1.3)
        if shape.fixed:  # they come from afar, since the other layers have had the caches meanwhile
            return patches * moves + slowing * POINTS * products * max(patches, 24)
        return patches * moves + slowing * POINTS * products * (patches + self.places + reading * self.plan.threads)

    def share_cost(self) -> float:
        return POINTS * (self.places + 8) * self.shape.filters * ceiling(self.shape.channels, LANES)

    def most_rows(self) -> int:
        pitches = self.channel_pitch, self.filter_pitch
        # Every chunk sweeps 36 matrices of weights, so heavy weights call for larger chunks.
        patches = max(CHUNK // (POINTS * sum(pitches)), 3 * min(*pitches, 256) // 4)
        return self.unit * ceiling(patches, self.across)

    def begin_forward(self, w: Address, largest: Chunk) -> None:
        shape = self.shape
        pitch = self.filter_pitch
        self._reserve(largest)
        self.u = self._stack(self.plan.shared, shape.channels, whole_vectors(shape.filters), pitch)
        packed = self.plan.scratch(self.places * LANES * pitch)
        for part, start, count in self.plan.split(shape.channels, self._weights_work(), LANES):
            for offset, channels in runs(count, LANES, LANES):
                for place in range(self.places):
                    first = place * shape.channels + start + offset
                    pack_filters(part, shape, w, first, channels, packed + place * LANES * pitch)
                taps = Matrix(packed, ((self.places, LANES * pitch),), ((channels, pitch), *self.u.columns))
                points = Matrix(self.u.start + (start + offset) * pitch, self.u.stack, taps.columns)
                multiply(part, self._g(), taps, points)

    def forward(self, part: Part, chunk: Chunk, x: Images, z: Images) -> None:
        self._to_points(part, chunk, x)
        m = self._points(self.m, chunk, whole_vectors(self.shape.filters))
        multiply(part, self._points(self.v, chunk, self.shape.channels), self.u, m)
        for index, start, pitch, gap, down in self._samples(chunk, self.m):
            part.call(
                transforms.from_points,
                start,
                pitch,
                gap,
                down,
                self.across,
                self.shape.filters,
                z.sample(index),
                z.stride,
                self.unit,
            )

    def begin_backward(self, w: Address, largest: Chunk, shares: int, want_dx: bool, want_dw: bool) -> None:
        shape = self.shape
        pitch = self.channel_pitch
        self._reserve(largest)
        if want_dw:
            self.shares = [
                self._stack(self.plan.shared, shape.filters, whole_vectors(shape.channels), pitch)
                for _ in range(shares)
            ]
        if want_dx:
            self.u = self._stack(self.plan.shared, shape.filters, shape.channels, pitch)
            for part, start, count in self.plan.split(shape.filters, self._weights_work()):
                points = Matrix(self.u.start + start * pitch, self.u.stack, ((count, pitch), (shape.channels, 1)))
                multiply(part, self._g(), self._taps(w, start, count), points)

    def receive(self, part: Part, chunk: Chunk, dz: Images) -> None:
        shape = self.shape
        for index, start, pitch, gap, _ in self._samples(chunk, self.m):
            part.call(
                transforms.from_points_backward,
                dz.sample(index),
                dz.stride,
                dz.pitch,
                chunk.rows,
                shape.columns,
                shape.filters,
                start,
                pitch,
                gap,
                self.unit,
            )

    def weight_gradient(self, part: Part, share: int, chunk: Chunk, x: Images, accumulate: bool) -> None:
        self._to_points(part, chunk, x)
        v = self._points(self.v, chunk, whole_vectors(self.shape.channels))
        multiply(part, transposed(self._points(self.m, chunk, self.shape.filters)), v, self.shares[share], accumulate)

    def input_gradient(self, part: Part, chunk: Chunk, dx: Images) -> None:
        channels = self.shape.channels
        multiply(part, self._points(self.m, chunk, self.shape.filters), self.u, self._points(self.v, chunk, channels))
        for index, start, pitch, gap, down in self._samples(chunk, self.v):
            part.call(
                transforms.to_points_backward,
                start,
                pitch,
                gap,
                down,
                self.across,
                self.unit,
                dx.sample(index),
                dx.stride,
                channels,
                channels % LANES > 0,
            )

    def collect(self, dw: Address) -> None:
        """Sum the parts' shares of the weight gradient, and bring it back from the points."""
        pitch = self.channel_pitch
        for part, start, count in self.plan.split(self.shape.filters, len(self.shares) * self._weights_work()):
            for index, share in enumerate(self.shares):
                points = Matrix(share.start + start * pitch, share.stack, ((count, pitch), (self.shape.channels, 1)))
                multiply(part, transposed(self._g()), points, self._taps(dw, start, count), accumulate=index > 0)

    def _g(self) -> Matrix:
        return matrix(self.g, POINTS, self.places, self.places)

    def _taps(self, w: Address, first: int, filters: int) -> Matrix:
        """Some filters, as [place in the window][filter and channel]."""
        shape = self.shape
        return Matrix(
            w + first * shape.taps, ((self.places, shape.channels),), ((filters, shape.taps), (shape.channels, 1))
        )

    def _weights_work(self) -> float:
        return POINTS * self.places * self.shape.channels * self.shape.filters / LANES

    @staticmethod
    def _stack(reserve: Callable[[int], Address], rows: int, columns: int, pitch: int) -> Matrix:
        """Scratch for one matrix at each point."""
        gap = spaced(rows * pitch)
        return matrix(reserve(POINTS * gap), rows, columns, pitch, ((POINTS, gap),))

    def _patches(self, chunk: Chunk) -> int:
        return chunk.samples * ceiling(chunk.rows, self.unit) * self.across

    def _reserve(self, largest: Chunk) -> None:
        patches = self._patches(largest)
        self.v = self._stack(self.plan.scratch, patches, self.shape.channels, self.channel_pitch)
        self.m = self._stack(self.plan.scratch, patches, self.shape.filters, self.filter_pitch)

    def _points(self, scratch: Matrix, chunk: Chunk, columns: int) -> Matrix:
        """The part of `scratch` that holds this chunk's patches."""
        return matrix(scratch.start, self._patches(chunk), columns, scratch.rows[0][1], scratch.stack)

    def _samples(self, chunk: Chunk, scratch: Matrix) -> list[tuple[int, Address, int, int, int]]:
        """For each sample: its index, its first patch in `scratch`, the pitch and gap there, and its patch rows."""
        down = ceiling(chunk.rows, self.unit)
        pitch = scratch.rows[0][1]
        gap = scratch.stack[0][1]
        return [
            (index, scratch.start + index * down * self.across * pitch, pitch, gap, down)
            for index in range(chunk.samples)
        ]

    def _to_points(self, part: Part, chunk: Chunk, x: Images) -> None:
        for index, start, pitch, gap, down in self._samples(chunk, self.v):
            part.call(
                transforms.to_points,
                x.sample(index),
                x.stride,
                x.pitch,
                down,
                self.across,
                self.unit,
                start,
                pitch,
                gap,
            )
