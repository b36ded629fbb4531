"""The CPU backend: each hot kernel of the reference becomes a plan for its shapes, launched on its buffers."""

import functools
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netapix import notices
from netapix.backends import replay
from netapix.backends.cpu.compiler import kernel, target
from netapix.backends.cpu.kernels import (
    blocks,
    convolution,
    dense,
    feeding,
    losses,
    matmul,
    normalization,
    pointwise,
    pooling,
    rearranging,
    recurrent,
    reduction,
    tall,
    transformer,
    updates,
)
from netapix.backends.cpu.kernels.chunks import Geometry
from netapix.backends.cpu.runtime.launches import Launch, compiled
from netapix.backends.cpu.runtime.plan import SHARED, Plan
from netapix.backends.cpu.runtime.team import MOST_THREADS
from netapix.backends.functions import CODE
from netapix.backends.memory import Pool, aligned
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loss, Shape, Update, View, Window
from netapix.machine import usable_cores

_pool = Pool(limit=512 * 2**20)


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, bf16: bool = False) -> None:
        self.threads = min(threads or usable_cores(), MOST_THREADS)
        self.fused = self
        self.bf16 = bf16 and target.HAS_BF16
        if bf16 and not self.bf16:
            notices.note("This processor does not multiply bfloat16, so everything stays float32.")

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

    def identity(self) -> str:
        return f"{kernel.version()} on {self.threads} threads" + (" in bfloat16" if self.bf16 else "")

    def launch(self, plan: Plan, *buffers: Array | None, **fusion: Any) -> None:
        shared = self.empty((plan.sizes[SHARED],)) if plan.sizes[SHARED] else None
        addresses = [0 if buffer is None else buffer.ctypes.data for buffer in (shared, *buffers)]
        kept = [buffer for buffer in (shared, *buffers) if buffer is not None]
        if tape := replay.state.tape:
            # The tape's own buffers must be free to die, and be used again, while recording goes on.
            kept = [tape.pool.keep(buffer) for buffer in kept]
        replay.submit(Launch(plan, addresses, kept, **fusion))

    def _is_fixed(self, w: Array) -> bool:
        """Weights that the recording itself works out have no values yet."""
        tape = replay.state.tape
        return bool(tape and tape.has_fixed_weights and tape.pool.keep(w) is w)

    def _launch_packed(self, plan: Plan, *buffers: Array | None) -> None:
        """Pack the weights now, into memory that stays, and record only the rest."""
        tape = replay.state.tape
        assert plan.halves and tape
        own = [aligned(4 * plan.sizes[SHARED]), *buffers]
        addresses = [0 if buffer is None else buffer.ctypes.data for buffer in own]
        kept = [tape.pool.keep(buffer) for buffer in own if buffer is not None]
        Launch(plan, addresses, kept, plan.halves[0])()
        replay.submit(Launch(plan, addresses, kept, plan.halves[1]))

    # The primitives under Tensor's operators

    def unary(self, x: Array, function: str, out: Array) -> None:
        self.launch(pointwise.plan_unary(self.threads, x.size, CODE[function], False), x, None, out)

    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        self.launch(pointwise.plan_unary(self.threads, dy.size, CODE[function], True), saved, dy, dx)

    def binary(self, a: Array, b: Array, function: str, activation: str, out: Array) -> None:
        plan = pointwise.plan_binary(self.threads, a.shape, b.shape, out.shape, CODE[function], CODE[activation])
        self.launch(plan, a, b, out)

    def reduce(self, x: Array, function: str, scale: float, out: Array) -> None:
        self.launch(reduction.plan_reduce(self.threads, x.shape, CODE[function], scale), x, out)

    def copy(self, x: Array, source: View, shape: Shape, target: View, out: Array) -> None:
        self.launch(rearranging.plan_copy(self.threads, source, shape, target), x, out)

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, out: Array) -> None:
        self.launch(matmul.plan_matmul(self.threads, a.shape, b.shape, transpose_a, transpose_b, out.shape), a, b, out)

    def take(self, x: Array, indices: Array, out: Array) -> None:
        self.launch(rearranging.plan_take(self.threads, x.shape, len(indices)), x, indices, out)

    def scatter_add(self, dy: Array, indices: Array, dx: Array) -> None:
        self.launch(rearranging.plan_scatter_add(self.threads, dx.shape, len(indices)), dy, indices, dx)

    def cast(self, x: Array, out: Array) -> None:
        to_int = out.dtype == np.int32
        self.launch(pointwise.plan_cast(self.threads, x.size, to_int), *((x, out) if to_int else (out, x)))

    # Feeding a step

    def fill(self, value: float, out: Array) -> None:
        self.launch(blocks.plan_fill(self.threads, out.size, value), out)

    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        self.launch(feeding.plan_take_row(1, out.size), table, cursor, out)

    def append(self, value: Array, cursor: Array, out: Array) -> None:
        self.launch(feeding.plan_append(1), value, cursor, out)

    def gather(self, samples: Array, rows: Array, out: Array) -> None:
        stride = samples.strides[0] // samples.itemsize
        self.launch(feeding.plan_gather(self.threads, samples.dtype.name, stride, *out.shape), samples, rows, out)

    def augment(self, x: Array, augmentations: Array, recolour: bool, nearest: bool, out: Array) -> None:
        self.launch(feeding.plan_augment(self.threads, x.shape, recolour, nearest), x, augmentations, out)

    # Dropout

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        self.launch(pointwise.plan_dropout(self.threads, x.size, x.size // len(x), salt, rate), x, key, out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self.launch(losses.plan_softmax(self.threads, x.shape, False), x, out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        self.launch(losses.plan_softmax(self.threads, y.shape, True), y, dy, dx)

    # Layers with weights

    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        layer = self.threads, len(x), w.shape, CODE[activation], b is not None
        if self._is_fixed(w):
            self._launch_packed(tall.plan_packed(*layer, False), x, w, b, out)
        elif tall.is_tall(len(x), self.threads):
            self.launch(tall.plan_packed(*layer, self.bf16), x, w, b, out)
        else:
            self.launch(dense.plan_dense(*layer), x, w, b, out)

    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        shape = len(x), w.shape, CODE[activation], dx is not None, dw is not None, db is not None
        if tall.is_tall(len(x), self.threads):
            self.launch(tall.plan_tall_backward(self.threads, *shape, self.bf16), x, w, y, dy, dx, dw, db)
            return
        plan = functools.partial(dense.plan_dense_backward, self.threads, *shape)
        self.launch(plan(None), x, w, y, dy, dx, dw, db, with_update=None if dw is None else plan)

    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, winners: Array | None,
    ) -> None:  # fmt: skip
        shape = _geometry(x, w, out, window, pool)._replace(fixed=self._is_fixed(w))
        plan = convolution.plan_convolve(self.threads, shape, CODE[activation], *_wanted(b, winners))
        (self._launch_packed if shape.fixed else self.launch)(plan, x, w, b, out, winners)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        shape = _geometry(x, w, y, window, pool)
        plan = convolution.plan_convolve_backward(self.threads, shape, CODE[activation], *_wanted(dx, dw, db))
        self.launch(plan, x, w, y, winners, dy, dx, dw, db)

    # Recurrence

    def recur(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, kept: Array,
    ) -> None:  # fmt: skip
        self.launch(
            recurrent.plan_recur(self.threads, cell, out.shape, reverse, *_wanted(b, mask)),
            x,
            w,
            b,
            mask,
            out,
            gates,
            kept,
        )

    def recur_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, kept: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        plan = recurrent.plan_recur_backward(self.threads, cell, y.shape, reverse, mask is not None)
        self.launch(plan, w, mask, y, gates, kept, dy, dx, dz)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        plan = pooling.plan_pool(self.threads, x.shape, out.shape, window, 1, True, winners is not None)
        self.launch(plan, x, out, winners)

    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        self.launch(pooling.plan_unpool(self.threads, dx.shape, dy.shape, window, 1, True), dx, dy, winners)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self.launch(pooling.plan_pool(self.threads, x.shape, out.shape, window, scale, False, False), x, out, None)

    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self.launch(pooling.plan_unpool(self.threads, out.shape, x.shape, window, scale, False), out, x, None)

    # Normalisation

    def moments(self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array) -> None:
        plan = normalization.plan_moments(self.threads, *x.shape)
        self.launch(plan, x, mean, variance, running_mean, running_variance)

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
        plan = normalization.plan_normalize(self.threads, x.shape, epsilon, CODE[activation])
        self.launch(plan, x, mean, variance, gain, bias, out)

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, dy: Array,
        activation: str, measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        plan = normalization.plan_normalize_backward(
            self.threads, x.shape, epsilon, activation, measured, dx is not None
        )
        self.launch(plan, x, mean, variance, gain, bias, dy, dx, dgain, dbias)

    # Fused

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float, out: Array) -> None:
        self.launch(transformer.plan_layer_norm(self.threads, len(x), gain.size, epsilon), x, gain, bias, out)

    def layer_norm_backward(
        self, x: Array, gain: Array, epsilon: float, dy: Array, dx: Array, dgain: Array, dbias: Array
    ) -> None:
        plan = transformer.plan_layer_norm_backward(self.threads, len(x), gain.size, epsilon)
        self.launch(plan, x, gain, dy, dx, dgain, dbias)

    def attention(self, queries: Array, keys: Array, values: Array, heads: int, out: Array) -> None:
        self.launch(transformer.plan_attention(self.threads, out.shape, heads), queries, keys, values, out)

    def attention_backward(
        self, queries: Array, keys: Array, values: Array, heads: int, dy: Array, dq: Array, dk: Array, dv: Array
    ) -> None:
        plan = transformer.plan_attention_backward(self.threads, dy.shape, heads)
        self.launch(plan, queries, keys, values, dy, dq, dk, dv)

    # Losses

    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        self.launch(losses.plan_loss(self.threads, loss, y.shape, scale, weights is not None), y, target, weights, out)

    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, upstream: Array, dy: Array
    ) -> None:
        plan = losses.plan_loss_backward(self.threads, loss, y.shape, scale, weights is not None)
        self.launch(plan, y, target, weights, upstream, dy)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self.launch(updates.plan_add_squares(self.threads, x.size), x, out)

    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        self.launch(updates.plan_clip_factor(1, limit), squares, out)

    def blend(self, x: Array, share: Array, average: Array) -> None:
        self.launch(updates.plan_blend(self.threads, x.size), x, share, average)

    def update(
        self, how: Update, coefficients: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array
    ) -> None:
        self.launch(
            updates.plan_update(self.threads, how, w.size), coefficients, factor, dw, w, mean, square, update=how
        )

    def add_rows(self, dy: Array, indices: Array, dw: Array, used: Array) -> None:
        self.launch(updates.plan_add_rows(self.threads, dw.shape, len(indices)), dy, indices, dw, used)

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
        self.launch(
            updates.plan_update_rows(self.threads, how, w.shape), used, coefficients, factor, dw, w, mean, square
        )


def _wanted(*buffers: Array | None) -> list[bool]:
    return [buffer is not None for buffer in buffers]


def _geometry(x: Array, w: Array, y: Array, window: Window, pool: int) -> Geometry:
    batch, height, width, channels = x.shape
    _, rows, columns, filters = y.shape
    return Geometry(
        batch, height, width, channels, window, rows * pool, columns * pool, filters, pool, channels // w.shape[3]
    )
