"""The CPU backend: each hot kernel of the reference becomes a plan for its shapes, launched on its buffers."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends import replay
from netapix.backends.cpu import blocks, convolution, dense, losses, normalization, pointwise, pooling, updates
from netapix.backends.cpu.chunks import Geometry
from netapix.backends.cpu.launches import Launch, compiled
from netapix.backends.cpu.plan import SHARED, Plan
from netapix.backends.cpu.team import MOST_THREADS
from netapix.backends.memory import Pool, aligned
from netapix.backends.reference import Backend
from netapix.backends.types import POINTWISE, Array, Loss, Shape, Update, Window
from netapix.machine import usable_cores

_pool = Pool(limit=512 * 2**20)
_kind = POINTWISE.index


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None) -> None:
        self.threads = min(threads or usable_cores(), MOST_THREADS)

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        if dtype != np.float32:
            return np.empty(shape, dtype)
        return (replay.state.tape.pool if replay.state.tape else _pool).lend(shape)

    def from_numpy(self, array: Array) -> Array:
        buffer = aligned(array.nbytes).view(array.dtype).reshape(array.shape)
        buffer[...] = array
        return buffer

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return compiled(tape)

    def _launch(self, plan: Plan, *buffers: Array | None, **fusion: Any) -> None:
        shared = self.empty((plan.sizes[SHARED],)) if plan.sizes[SHARED] else None
        addresses = [0 if buffer is None else buffer.ctypes.data for buffer in (shared, *buffers)]
        kept = [buffer for buffer in (shared, *buffers) if buffer is not None]
        if tape := replay.state.tape:
            # The tape's own buffers must be free to die, and be used again, while recording goes on.
            kept = [tape.pool.keep(buffer) for buffer in kept]
        replay.submit(Launch(plan, addresses, kept, **fusion))

    # Moving data

    def fill(self, value: float, out: Array) -> None:
        self._launch(blocks.plan_fill(self.threads, out.size, value), out)

    def copy_columns(self, x: Array, start: int, count: int, out_start: int, out: Array) -> None:
        self._launch(blocks.plan_copy_columns(self.threads, x.shape, start, count, out.shape[1], out_start), x, out)

    def transpose(self, x: Array, out: Array) -> None:
        self._launch(blocks.plan_transpose(self.threads, *x.shape), x, out)

    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        self._launch(blocks.plan_take_row(1, out.size), table, cursor, out)

    def append(self, value: Array, cursor: Array, out: Array) -> None:
        self._launch(blocks.plan_append(1), value, cursor, out)

    def gather(self, samples: Array, picks: Array, out: Array) -> None:
        self._launch(blocks.plan_gather(self.threads, samples.strides[0] // 4, out.shape), samples, picks, out)

    # Element by element

    def add(self, a: Array, b: Array, activation: str, out: Array) -> None:
        self._launch(pointwise.plan_combine(self.threads, a.size, pointwise.ADD, _kind(activation)), a, b, out)

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        self._launch(pointwise.plan_combine(self.threads, a.size, pointwise.MULTIPLY, 0), a, b, out)

    def activate(self, x: Array, activation: str, out: Array) -> None:
        self._launch(pointwise.plan_combine(self.threads, x.size, pointwise.ACTIVATE, _kind(activation)), x, None, out)

    def activate_backward(self, y: Array, dy: Array, activation: str, dx: Array) -> None:
        self._launch(pointwise.plan_combine(self.threads, y.size, pointwise.THROUGH, _kind(activation)), y, dy, dx)

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        self._launch(pointwise.plan_dropout(self.threads, x.size, x.size // len(x), salt, rate), x, key, out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self._launch(losses.plan_softmax(self.threads, x.shape, False), x, out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        self._launch(losses.plan_softmax(self.threads, y.shape, True), y, dy, dx)

    # Layers with weights

    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        self._launch(dense.plan_dense(self.threads, len(x), w.shape, _kind(activation), b is not None), x, w, b, out)

    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        shape = len(x), w.shape, _kind(activation), dx is not None, dw is not None, db is not None
        plan = functools.partial(dense.plan_dense_backward, self.threads, *shape)
        self._launch(plan(None), x, w, y, dy, dx, dw, db, with_update=None if dw is None else plan)

    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, winners: Array | None,
    ) -> None:  # fmt: skip
        shape = _geometry(x, out, window, pool)
        plan = convolution.plan_convolve(self.threads, shape, _kind(activation), *_wanted(b, winners))
        self._launch(plan, x, w, b, out, winners)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        shape = _geometry(x, y, window, pool)
        plan = convolution.plan_convolve_backward(self.threads, shape, _kind(activation), *_wanted(dx, dw, db))
        self._launch(plan, x, w, y, winners, dy, dx, dw, db)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        plan = pooling.plan_pool(self.threads, x.shape, out.shape, window, 1, True, winners is not None)
        self._launch(plan, x, out, winners)

    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        self._launch(pooling.plan_unpool(self.threads, dx.shape, dy.shape, window, 1, True), dx, dy, winners)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._launch(pooling.plan_pool(self.threads, x.shape, out.shape, window, scale, False, False), x, out, None)

    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._launch(pooling.plan_unpool(self.threads, out.shape, x.shape, window, scale, False), out, x, None)

    # Normalisation

    def moments(self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array) -> None:
        plan = normalization.plan_moments(self.threads, *x.shape)
        self._launch(plan, x, mean, variance, running_mean, running_variance)

    def normalize(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, activation: str, out: Array
    ) -> None:
        plan = normalization.plan_normalize(self.threads, x.shape, _kind(activation))
        self._launch(plan, x, mean, variance, gain, bias, out)

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, dy: Array, activation: str,
        measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        plan = normalization.plan_normalize_backward(self.threads, x.shape, _kind(activation), measured, dx is not None)
        self._launch(plan, x, mean, variance, gain, bias, dy, dx, dgain, dbias)

    # Losses

    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        self._launch(losses.plan_loss(self.threads, loss, y.shape, scale, weights is not None), y, target, weights, out)

    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, upstream: Array, dy: Array
    ) -> None:
        plan = losses.plan_loss_backward(self.threads, loss, y.shape, scale, weights is not None)
        self._launch(plan, y, target, weights, upstream, dy)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self._launch(updates.plan_add_squares(self.threads, x.size), x, out)

    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        self._launch(updates.plan_clip_factor(1, limit), squares, out)

    def update(self, how: Update, pace: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array) -> None:
        self._launch(updates.plan_update(self.threads, how, w.size), pace, factor, dw, w, mean, square, update=how)


def _wanted(*buffers: Array | None) -> list[bool]:
    return [buffer is not None for buffer in buffers]


def _geometry(x: Array, y: Array, window: Window, pool: int) -> Geometry:
    batch, height, width, channels = x.shape
    _, rows, columns, filters = y.shape
    return Geometry(batch, height, width, channels, window, rows * pool, columns * pool, filters, pool)
