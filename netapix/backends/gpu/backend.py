"""The GPU backend: each kernel of the reference as a few launches. A convolution is a product over gathered patches."""

import functools
import math

import numpy as np

from netapix.backends import replay
from netapix.backends.gpu.launches import Card
from netapix.backends.reference import Backend
from netapix.backends.types import LOSSES, POINTWISE, RULES, Array, Loss, Update, Window

SMALL_PRODUCT = 2**25  # multiply-adds, up to which launching cuBLAS would take longer than the work
SERIAL = 128  # terms that one thread adds up
UPLOAD_BYTES = 2**26
_kind = POINTWISE.index


class GpuBackend(Backend):
    name = "gpu"

    def __init__(self) -> None:
        self._card = Card()
        self.xp, self._launch = self._card.cupy, self._card.launch

    # Buffers

    def from_numpy(self, array: Array) -> Array:
        buffer = self.empty(array.shape, array.dtype)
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
        resident, step = self.empty(samples.shape), max(1, UPLOAD_BYTES // samples[0].nbytes)
        for start in range(0, len(samples), step):
            self.write(samples[start : start + step], resident[start : start + step])
        return resident

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return self._card.compile(tape)

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    # Moving data

    def fill(self, value: float, out: Array) -> None:
        self._launch("fill", out.size, value, out)

    def copy_columns(self, x: Array, start: int, count: int, out_start: int, out: Array) -> None:
        self._launch("copy_block", len(x) * count, x, start, x.shape[1], 1, count, out, out_start, out.shape[1])

    def transpose(self, x: Array, out: Array) -> None:
        self._launch("copy_block", x.size, x, 0, 1, x.shape[1], len(x), out, 0, len(x))

    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        self._launch("take_row", out.size, table, cursor, out)

    def append(self, value: Array, cursor: Array, out: Array) -> None:
        self._launch("append", 1, value, cursor, out)

    def gather(self, samples: Array, picks: Array, out: Array) -> None:
        shape = out.shape[1:] if out.ndim == 4 else (1, 1, out.shape[1])
        self._launch("gather", out.size, samples, picks, *shape, out.ndim == 4, out)

    # Element by element

    def add(self, a: Array, b: Array, activation: str, out: Array) -> None:
        self._launch("add", a.size, a, b, _kind(activation), out)

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        self._launch("multiply", a.size, a, b, out)

    def activate(self, x: Array, activation: str, out: Array) -> None:
        self._launch("add", x.size, x, None, _kind(activation), out)

    def activate_backward(self, y: Array, dy: Array, activation: str, dx: Array) -> None:
        self._launch("unfinish", y.size, y, dy, None, 1, 1, 1, 1, _kind(activation), dx)

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        self._launch("dropout", x.size, x, key, x.size // len(x), salt, round(rate * 2**24), 1 / (1 - rate), out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self._launch("softmax", x.size, x, self._row_terms(x, None), x.shape[1], out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        averages = self.empty((len(y),))
        self._launch("row_products", len(y), y, 0, 1, dy, 1, y.shape[1], averages)
        self._launch("softmax_backward", y.size, y, dy, averages, y.shape[1], dx)

    def top_mask(self, x: Array, keep: int, out: Array) -> None:
        self._launch("top_mask", x.size, x, x.shape[1], keep, out)

    def outer(self, a: Array, b: Array, out: Array) -> None:
        self._launch("outer", out.size, a, b, a.shape[1], b.shape[1], out)

    def outer_backward(self, a: Array, b: Array, dy: Array, da: Array, db: Array) -> None:
        self._launch("row_products", a.size, dy, 1, a.shape[1], b, a.shape[1], b.shape[1], da)
        self._launch("row_products", b.size, dy, a.shape[1], 1, a, b.shape[1], a.shape[1], db)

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
        self.activate_backward(y, dy, activation, dz)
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
        self._product(self._patches(x, window, z), w.reshape(filters, -1).T, z.reshape(-1, filters))
        self._pool(z, Window(pool, pool, pool), out, winners, bias=b, activation=activation)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        batch, rows, columns, filters = y.shape
        dz = self.empty((batch, rows * pool, columns * pool, filters))
        self._launch("unfinish", dz.size, y, dy, winners, rows, columns, filters, pool, _kind(activation), dz)
        flat = dz.reshape(-1, filters)
        if db is not None:
            self._sum_rows(flat, db)
        if dw is not None:
            self._product(flat.T, self._patches(x, window, dz), dw.reshape(filters, -1))
        if dx is not None:
            dpatches = self.empty((len(flat), w.size // filters))
            self._product(flat, w.reshape(filters, -1), dpatches)
            self._launch("collect", dx.size, dpatches, None, True, *x.shape[1:], *dz.shape[1:3], *window, 1, dx)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        self._pool(x, window, out, winners)

    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        self._launch("collect", dx.size, dy, winners, False, *dx.shape[1:], *dy.shape[1:3], *window, 1, dx)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._pool(x, window, out, scale=scale)

    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._launch("collect", out.size, x, None, False, *out.shape[1:], *x.shape[1:3], *window, scale, out)

    # Normalisation

    def moments(self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array) -> None:
        self._sum_rows(x, mean, 1 / len(x))
        self._sum_rows(x, variance, 1 / len(x), (mean, x, mean))
        self._launch("follow", mean.size, mean, variance, len(x) / (len(x) - 1), running_mean, running_variance)

    def normalize(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, activation: str, out: Array
    ) -> None:
        self._launch("normalize", x.size, x, mean, variance, gain, bias, None, mean.size, _kind(activation), out)

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, dy: Array, activation: str,
        measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        dz = self.empty(x.shape)
        self._launch("normalize", x.size, x, mean, variance, gain, bias, dy, mean.size, _kind(activation), dz)
        self._sum_rows(dz, dbias)
        self._sum_rows(dz, dgain, 1, (None, x, mean))
        self._launch("narrow", mean.size, variance, dgain)
        if dx is not None:
            self._launch(
                "normalize_backward",
                x.size,
                x,
                mean,
                variance,
                gain,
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

    def sparsity(self, x: Array, rho: float, weight: float, out: Array) -> None:
        means, terms = self.empty(x.shape[1:]), self.empty((x.shape[1], 1))
        self._sum_rows(x, means, 1 / len(x))
        self._launch("sparsity", means.size, means, None, means.size, rho, weight, terms)
        self._sum_rows(terms, out)

    def sparsity_backward(self, x: Array, rho: float, weight: float, upstream: Array, dx: Array) -> None:
        means = self.empty(x.shape[1:])
        self._sum_rows(x, means, 1 / len(x))
        self._launch("sparsity", x.size, means, upstream, means.size, rho, weight / len(x), dx)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self._sum_rows(x.reshape(-1, 1), out, 1, (None, x, None), accumulate=True)

    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        self._launch("clip_factor", 1, squares, limit, out)

    def update(self, how: Update, pace: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array) -> None:
        settings = RULES.index(how.rule), how.momentum, 1 - how.memory, how.epsilon, how.l1, how.l2, how.decay
        self._launch("update", w.size, *settings, pace, factor, dw, w, mean, square)

    # The pieces that those are made of

    def _product(self, a: Array, b: Array, out: Array) -> None:
        """`a` and `b` may be transposed views."""
        (rows, depth), columns = a.shape, b.shape[1]
        if rows * depth * columns > SMALL_PRODUCT:
            replay.submit(functools.partial(self.xp.dot, a, b, out=out))
            return
        slices = math.ceil(depth / (2 * SERIAL))
        shares = out if slices == 1 else self.empty((slices, out.size))
        a_steps, b_steps = ([stride // 4 for stride in matrix.strides] for matrix in (a, b))
        self._launch("product", shares.size, a, *a_steps, b, *b_steps, rows, columns, depth, slices, shares)
        if slices > 1:
            self._sum_rows(shares, out)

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

    def _patches(self, x: Array, window: Window, z: Array) -> Array:
        patches = self.empty((z.size // z.shape[3], window.height * window.width * x.shape[3]))
        self._launch("patches", patches.size, x, *x.shape[1:], *z.shape[1:3], *window, patches)
        return patches

    def _pool(
        self, x: Array, window: Window, out: Array, winners: Array | None = None,
        scale: float | None = None, bias: Array | None = None, activation: str = "linear",
    ) -> None:  # fmt: skip
        """The maximum or, with a `scale`, the sum."""
        how = scale is None, scale or 1, bias, _kind(activation)
        self._launch("pool", out.size, x, *x.shape[1:], *out.shape[1:3], *window[:3], *how, out, winners)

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
        size, terms = y.shape[1], self._row_terms(y, target) if loss.kind == "entropy" else None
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
            LOSSES.index(loss.kind),
            keep,
            spread,
            loss.cap,
            scale * factor,
            out,
        )
