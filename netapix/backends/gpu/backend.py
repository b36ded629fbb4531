"""The GPU backend: each kernel of the reference as a few launches. A convolution is a product over gathered patches."""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends import replay
from netapix.backends.functions import CODE, UNARY
from netapix.backends.gpu.launches import Card, DevicePool, held
from netapix.backends.memory import Pool
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loop, Loss, Shape, Update, View, Window, fewest_loops
from netapix.errors import ConfigError

SMALL_PRODUCT = 2**25  # multiply-adds, up to which launching cuBLAS would take longer than the work
SERIAL = 128  # terms that one thread adds up
UPLOAD_BYTES = 2**26


class GpuBackend(Backend):
    name = "gpu"

    def __init__(self) -> None:
        self._card = Card()
        self.xp, self._launch = self._card.cupy, self._card.launch
        self._loops = functools.lru_cache(maxsize=4096)(self._upload_loops)

    # Allocator

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """CuPy recycles eager buffers itself. A recording's must stay where they are for as long as it lives."""
        tape = replay.state.tape
        return tape.pool.lend(shape) if tape and dtype == np.float32 else self.xp.empty(shape, dtype)

    def from_numpy(self, array: Array) -> Array:
        buffer = self.xp.empty(array.shape, array.dtype)
        self.write(array, buffer)
        return buffer

    def to_numpy(self, buffer: Array) -> Array:
        return self.xp.asnumpy(buffer)

    def write(self, array: Array, out: Array) -> None:
        out.set(np.asarray(array, out.dtype, order="C"))  # type: ignore[attr-defined]

    def reachable(self, samples: Array) -> Array | None:
        free, _ = self.xp.cuda.runtime.memGetInfo()
        if samples.nbytes > free // 3:  # the targets and the network need room too
            return None
        resident = self.xp.empty(samples.shape, samples.dtype)
        step = max(1, UPLOAD_BYTES // samples[0].nbytes)
        for start in range(0, len(samples), step):
            self.write(samples[start : start + step], resident[start : start + step])
        return resident

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return self._card.compile(tape)

    def new_pool(self) -> Pool:
        return DevicePool(self.xp)

    def require_memory(self, size: float, what: str, remedy: str) -> None:
        _, total = self.xp.cuda.runtime.memGetInfo()
        if size > total:
            raise ConfigError(
                f"{what} needs about {size / 2**30:,.1f} GiB, and the card has {total / 2**30:,.1f}; {remedy}"
            )

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    # The primitives under Tensor's operators

    def unary(self, x: Array, function: str, out: Array) -> None:
        self._launch("unary", x.size, x, CODE[function], out)

    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        self._launch("epilogue_backward", dy.size, saved, dy, None, 1, 1, 1, 1, CODE[function], dx)

    def binary(self, a: Array, b: Array, function: str, activation: str, out: Array) -> None:
        loops = self._loops(out.shape, *(View.contiguous(operand.shape, out.shape) for operand in (a, b, out)))
        self._launch("binary", out.size, a, b, *loops, CODE[function], CODE[activation], out)

    def reduce(self, x: Array, function: str, scale: float, out: Array) -> None:
        outer, length, width = x.shape
        if length <= SERIAL:
            self._launch("reduce", out.size, x, length, width, 1, CODE[function], scale, out)
            return
        shares = self.empty((outer, math.ceil(length / SERIAL), width))
        self._launch("reduce", shares.size, x, length, width, shares.shape[1], CODE[function], 1, shares)
        self.reduce(shares, function, scale, out)

    def copy(self, x: Array, source: View, shape: Shape, target: View, out: Array) -> None:
        x, out = (buffer.reshape(-1).view(np.int32) for buffer in (x, out))
        self._launch(
            "copy", math.prod(shape), x, source.offset, *self._loops(shape, source, source, target), target.offset, out
        )

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, out: Array) -> None:
        if out.ndim == 2:
            self._product(a.T if transpose_a else a, b.T if transpose_b else b, out)
            return
        (*a_batch, a_row, a_step), (*b_batch, b_step, b_column) = (
            View.contiguous(x.shape, out.shape).strides for x in (a, b)
        )
        if transpose_a:
            a_row, a_step = a_step, a_row
        if transpose_b:
            b_step, b_column = b_column, b_step
        loops = self._loops(
            out.shape, View(0, (*a_batch, a_row, 0)), View(0, (*b_batch, 0, b_column)), View.contiguous(out.shape)
        )
        self._launch("matmul", out.size, a, a_step, b, b_step, a.shape[-2 if transpose_a else -1], *loops, out)

    def take(self, x: Array, indices: Array, out: Array) -> None:
        self._launch("take", out.size, x, *x.shape[1:], indices, len(indices), out)

    def scatter_add(self, dy: Array, indices: Array, dx: Array) -> None:
        self._launch("scatter_add", dx.size, dy, indices, len(indices), *dx.shape[1:], dx)

    def cast(self, x: Array, out: Array) -> None:
        to_int = out.dtype == np.int32
        self._launch("cast", x.size, *((x, out) if to_int else (out, x)), to_int)

    # Feeding a step

    def fill(self, value: float, out: Array) -> None:
        self._launch("fill", out.size, value, out)

    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        self._launch("take_row", out.size, table, cursor, out)

    def append(self, value: Array, cursor: Array, out: Array) -> None:
        self._launch("append", 1, value, cursor, out)

    def gather(self, samples: Array, rows: Array, out: Array) -> None:
        typed = (samples if samples.dtype == dtype else None for dtype in (np.float32, np.uint8, np.int32))
        self._launch("gather", out.size, *typed, rows, out.shape[1], out)

    def augment(self, x: Array, augmentations: Array, recolour: bool, nearest: bool, out: Array) -> None:
        self._launch("augment", x.size, x, augmentations, recolour, nearest, *x.shape[1:], out)

    # Dropout

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        self._launch("dropout", x.size, x, key, x.size // len(x), salt, round(rate * 2**24), 1 / (1 - rate), out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self._launch("softmax", x.size, x, self._row_terms(x, None), x.shape[1], out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        averages = self.empty((len(y),))
        self._launch("row_products", len(y), y, dy, y.shape[1], averages)
        self._launch("softmax_backward", y.size, y, dy, averages, y.shape[1], dx)

    def top_mask(self, x: Array, keep: int, out: Array) -> None:
        self._launch("top_mask", x.size, x, x.shape[1], keep, out)

    # Layers with weights

    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        z = self.empty(out.shape)
        self._product(x, w, z)
        self._pool(z[:, None, None], Window(1, 1, 1), out[:, None, None], bias=b, activation=activation)

    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        dz = self.empty(y.shape)
        self.unary_backward(y, dy, activation, dz)
        if dx is not None:
            self._product(dz, w.T, dx)
        if dw is not None:
            self._product(x.T, dz, dw)
        if db is not None:
            self._sum_rows(dz, db)

    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, winners: Array | None,
    ) -> None:  # fmt: skip
        batch, rows, columns, filters = out.shape
        z = self.empty((batch, rows * pool, columns * pool, filters))
        patches = self._patches(x, w, window, z)
        if len(patches) == 1:
            self._product(patches[0], w.reshape(filters, -1).T, z.reshape(-1, filters))
        else:
            grouped = self.empty((*patches.shape[:2], filters // len(patches)))
            self.matmul(patches, w.reshape(len(patches), -1, patches.shape[2]), False, True, grouped)
            self._swap_axes(grouped, z)
        self._pool(z, Window(pool, pool, pool), out, winners, bias=b, activation=activation)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        batch, rows, columns, filters = y.shape
        dz = self.empty((batch, rows * pool, columns * pool, filters))
        self._launch("epilogue_backward", dz.size, y, dy, winners, rows, columns, filters, pool, CODE[activation], dz)
        flat = dz.reshape(-1, filters)
        if db is not None:
            self._sum_rows(flat, db)
        groups = x.shape[3] // w.shape[3]
        taps = w.size // filters
        stack = (groups,) if groups > 1 else ()  # a lone product can go to cuBLAS
        if groups > 1:
            pixels = flat.reshape(len(flat), groups, -1)
            flat = self.empty((groups, len(flat), filters // groups))
            self._swap_axes(pixels, flat)
        if dw is not None:
            patches = self._patches(x, w, window, dz).reshape(*stack, -1, taps)
            self.matmul(flat, patches, True, False, dw.reshape(*stack, -1, taps))
            del patches  # its buffer can serve again
        if dx is not None:
            dpatches = self.empty((*flat.shape[:-1], taps))
            self.matmul(flat, w.reshape(*stack, -1, taps), False, False, dpatches)
            self._launch("collect", dx.size, dpatches, None, groups, *x.shape[1:], *dz.shape[1:3], *window, 1, dx)

    # Recurrence: a product and a kernel for each position, which a replay joins into one graph

    def recur(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, kept: Array,
    ) -> None:  # fmt: skip
        batch, length, size = out.shape
        h = self.empty((batch, size))
        c = self.empty((batch, size))
        z = self.empty((batch, w.shape[1]))
        self.fill(0, h)
        self.fill(0, c)
        for step in range(length)[:: -1 if reverse else 1]:
            self._product(h, w, z)
            self._launch("advance", h.size, CODE[cell], z, b, x, mask, step, length, size, h, c, out, gates, kept)

    def recur_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, kept: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        batch, length, size = y.shape
        onwards = -1 if reverse else 1
        through, dh, dc = (self.empty((batch, size)) for _ in range(3))
        back = self.empty((batch, w.shape[1]))
        for buffer in (through, dh, dc):
            self.fill(0, buffer)
        for step in range(length)[::-onwards]:
            saved = mask, kept if cell == "lstm" else y, gates, kept, dy
            self._launch(
                "retreat",
                dh.size,
                CODE[cell],
                *saved,
                step,
                step - onwards,
                length,
                size,
                through,
                dh,
                dc,
                back,
                dx,
                dz,
            )
            self._product(back, w.T, through)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        self._pool(x, window, out, winners)

    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        self._launch("collect", dx.size, dy, winners, 0, *dx.shape[1:], *dy.shape[1:3], *window, 1, dx)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._pool(x, window, out, scale=scale)

    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._launch("collect", out.size, x, None, 0, *out.shape[1:], *x.shape[1:3], *window, scale, out)

    # Normalisation

    def moments(self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array) -> None:
        self._sum_rows(x, mean, 1 / len(x))
        self._sum_rows(x, variance, 1 / len(x), (mean, x, mean))
        self._launch("follow", mean.size, mean, variance, len(x) / (len(x) - 1), running_mean, running_variance)

    def normalize(
        self,
        x: Array,
        mean: Array,
        variance: Array,
        gain: Array,
        bias: Array,
        epsilon: float,
        activation: str,
        out: Array,
    ) -> None:
        self._launch(
            "normalize", x.size, x, mean, variance, gain, bias, epsilon, None, mean.size, CODE[activation], False, out
        )

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, dy: Array,
        activation: str, measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        dz = self.empty(x.shape)
        kind = CODE[activation], UNARY[activation].saves == "input"
        self._launch("normalize", x.size, x, mean, variance, gain, bias, epsilon, dy, mean.size, *kind, dz)
        self._sum_rows(dz, dbias)
        self._sum_rows(dz, dgain, 1, (None, x, mean))
        self._launch("standardise", mean.size, variance, epsilon, dgain)
        if dx is not None:
            self._launch(
                "normalize_backward",
                x.size,
                x,
                mean,
                variance,
                gain,
                epsilon,
                dz,
                dgain,
                dbias,
                mean.size,
                measured / len(x),
                dx,
            )

    # Losses

    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        terms = self.empty((y.size, 1))
        self._loss(loss, y, target, weights, scale, None, terms)
        self._sum_rows(terms, out)

    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, upstream: Array, dy: Array
    ) -> None:
        self._loss(loss, y, target, weights, scale, upstream, dy)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self._sum_rows(x.reshape(-1, 1), out, 1, (None, x, None), accumulate=True)

    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        self._launch("clip_factor", 1, squares, limit, out)

    def blend(self, x: Array, share: Array, average: Array) -> None:
        self._launch("blend", x.size, x, share, average)

    def update(
        self, how: Update, coefficients: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array
    ) -> None:
        self._update(how, coefficients, factor, None, dw, w, mean, square)

    def add_rows(self, dy: Array, indices: Array, dw: Array, used: Array) -> None:
        self._launch("add_rows", dw.shape[1], dy, indices, len(indices), *dw.shape, dw, used)

    def update_rows(
        self,
        how: Update,
        coefficients: Array,
        factor: Array,
        used: Array,
        dw: Array,
        w: Array,
        mean: Array,
        square: Array,
    ) -> None:
        self._update(how, coefficients, factor, used, dw, w, mean, square)
        self.fill(0, used)

    # The pieces that those are made of

    def _product(self, a: Array, b: Array, out: Array) -> None:
        """`a` and `b` may be transposed views."""
        rows, depth = a.shape
        columns = b.shape[1]
        if rows * depth * columns > SMALL_PRODUCT:
            replay.submit(functools.partial(self.xp.dot, held(a), held(b), out=held(out)))
            return
        slices = math.ceil(depth / (2 * SERIAL))
        shares = out if slices == 1 else self.empty((slices, out.size))
        a_steps, b_steps = ([stride // 4 for stride in matrix.strides] for matrix in (a, b))
        self._launch("product", shares.size, a, *a_steps, b, *b_steps, rows, columns, depth, slices, shares)
        if slices > 1:
            self._sum_rows(shares, out)

    def _update(
        self, how: Update, coefficients: Array, factor: Array, used: Array | None, dw: Array, *state: Array
    ) -> None:
        settings = CODE[how.rule], how.momentum, 1 - how.beta2, how.epsilon, how.l1, how.l2, how.decay, how.lr_factor
        self._launch(
            "update", dw.size, *settings, coefficients, factor, used, 1 if used is None else dw.shape[1], dw, *state
        )

    def _sum_rows(
        self,
        x: Array,
        out: Array,
        scale: float = 1,
        others: tuple[Array | None, ...] = (None,) * 3,
        accumulate: bool = False,
    ) -> None:
        """`others` are the kernel's `x_centre`, `y` and `y_centre`."""
        rows, columns = x.shape
        if rows <= SERIAL:
            self._launch("sum_rows", columns, x, *others, rows, columns, 1, scale, accumulate, out)
            return
        shares = self.empty((math.ceil(rows / SERIAL), columns))
        self._launch("sum_rows", shares.size, x, *others, rows, columns, len(shares), 1, False, shares)
        self._sum_rows(shares, out, scale, accumulate=accumulate)

    def _patches(self, x: Array, w: Array, window: Window, z: Array) -> Array:
        patches = self.empty((x.shape[3] // w.shape[3], z.size // z.shape[3], w.size // len(w)))
        self._launch("patches", patches.size, x, *x.shape[1:], *z.shape[1:3], *window, len(patches), patches)
        return patches

    def _swap_axes(self, x: Array, out: Array) -> None:
        """The first two of three."""
        rows, columns, run = x.shape
        shape = columns, rows, run
        self.copy(x, View(0, (run, columns * run, 1)), shape, View.contiguous(shape), out)

    def _upload_loops(self, shape: Shape, a: View, b: View, out: View) -> tuple[Array, int]:
        loops = fewest_loops(shape, a, b, out)
        return self.from_numpy(np.array(loops or [Loop(1, 0, 0, 0)], np.int64)), len(loops)

    def _pool(
        self, x: Array, window: Window, out: Array, winners: Array | None = None,
        scale: float | None = None, bias: Array | None = None, activation: str = "linear",
    ) -> None:  # fmt: skip
        """The maximum or, with a `scale`, the sum."""
        how = scale is None, scale or 1, bias, CODE[activation]
        self._launch("pool", out.size, x, *x.shape[1:], *out.shape[1:3], *window[:5], *how, out, winners)

    def _row_terms(self, x: Array, other: Array | None) -> Array:
        terms = self.empty((len(x), 3))
        self._launch("row_terms", len(x), x, other, x.shape[1], terms)
        return terms

    def _loss(
        self,
        loss: Loss,
        y: Array,
        target: Array,
        weights: Array | None,
        scale: float,
        upstream: Array | None,
        out: Array,
    ) -> None:
        size = y.shape[1]
        terms = self._row_terms(y, target) if loss.kind == "entropy" else None
        keep, spread, factor = loss.terms(size)
        self._launch(
            "loss",
            y.size,
            y,
            target,
            weights,
            terms,
            upstream,
            size,
            CODE[loss.kind],
            keep,
            spread,
            loss.cap,
            scale * factor,
            out,
        )
