"""The CPU backend, which overrides the hot kernels of the NumPy reference with compiled ones.

Each method gets a cached plan, which lists every thread's kernel calls for its shapes, and launches it on its buffers.
During a recording (`backends.replay`), launches are collected on a tape for later replay, and do not run.
To *pack* weights is to copy them into the layout that the matrix product reads fastest.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from netapix import notices
from netapix.backends import replay
from netapix.backends.cpu import integer
from netapix.backends.cpu.compiler import codegen, target
from netapix.backends.cpu.kernels import (
    attention,
    augmentation,
    batch_norm,
    blocks,
    convolution,
    dense,
    dense_packed,
    feeding,
    layer_norm,
    losses,
    matmul,
    pointwise,
    pooling,
    rearranging,
    recurrent,
    reduction,
    softmax,
    updates,
)
from netapix.backends.cpu.kernels.chunks import ConvShape
from netapix.backends.cpu.runtime import dispatch
from netapix.backends.cpu.runtime.launches import PlanLaunch, compile_tape
from netapix.backends.cpu.runtime.plan import SHARED, Plan
from netapix.backends.cpu.runtime.sizes import FLOAT_BYTES
from netapix.backends.cpu.runtime.thread_pool import MAX_THREADS
from netapix.backends.functions import CODE
from netapix.backends.memory import Pool, aligned_bytes
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loss, Quantization, Shape, Update, View, Window
from netapix.machine import usable_cores

_pool = Pool(max_idle_bytes=512 * 2**20)  # for buffers that are allocated outside a recording
# Those without constants that nearly every run needs. The slowest to compile come first.
_TRAINING_KERNELS = (
    dispatch.leader_loop, blocks.transpose, dispatch.worker_loop, softmax.softmax, blocks.sum_partials, blocks.fill,
    feeding.take_row, feeding.append, losses.scaled_sum,
)  # fmt: skip


class CpuBackend(Backend):
    """Runs kernels as plans on the thread pool. `Backend` documents them, and supplies any that has no plan."""

    name = "cpu"

    def __init__(self, threads: int | None = None, bf16: bool = False) -> None:
        self.threads = min(threads or usable_cores(), MAX_THREADS)
        self.fused = self  # it has kernels for layer norm and attention, which are otherwise composed of tensor ops
        self.bf16 = bf16 and target.HAS_BF16
        if bf16 and not self.bf16:
            notices.note("This processor does not multiply bfloat16, so everything stays float32.")

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        if dtype != np.float32:
            return np.empty(shape, dtype)
        tape = replay.state.tape
        pool = _pool if tape is None else tape.pool
        return pool.allocate(shape)

    def from_numpy(self, array: Array) -> Array:
        buffer = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
        buffer[...] = array
        return buffer

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return compile_tape(tape)

    def precompile(self) -> None:
        for kernel in _TRAINING_KERNELS:
            kernel.entry()

    def fingerprint(self) -> str:
        description = f"{codegen.version()} on {self.threads} threads"
        return f"{description} in bfloat16" if self.bf16 else description

    def launch(
        self, plan: Plan, *buffers: Array | None, update: Update | None = None,
        plan_with_update: Callable[[Update], Plan] | None = None,
    ) -> None:  # fmt: skip
        """Run or record a plan on these buffers, after allocating the scratch that its threads share.

        The keywords help to fuse an optimizer step into a dense layer's backward pass. The step gives its `update`,
        and the backward pass gives `plan_with_update`, which plans the two together.
        """
        shared_scratch = self.empty((plan.sizes[SHARED],)) if plan.sizes[SHARED] else None
        addresses, storages = _bind_buffers((shared_scratch, *buffers))
        replay.submit(PlanLaunch(plan, addresses, storages, plan.schedule_address, update, plan_with_update))

    def _launch_packed(self, plan: Plan, x: Array, w: Array, *buffers: Array | None) -> None:
        """Record a plan without its packing of `w`, which is done now unless an earlier recording has the result."""
        tape = replay.state.tape
        assert plan.packing_schedule_address and tape and tape.packed_weights is not None
        key = w.ctypes.data, w.shape, plan.packed_layout
        packed = tape.packed_weights.get(key)
        shared_scratch = aligned_bytes(FLOAT_BYTES * plan.sizes[SHARED]) if packed is None else packed
        addresses, storages = _bind_buffers((shared_scratch, x, w, *buffers))
        if packed is None:
            pack_weights = PlanLaunch(plan, addresses, storages, plan.packing_schedule_address)
            pack_weights()
            if plan.packed_layout:
                tape.packed_weights[key] = shared_scratch
        replay.submit(PlanLaunch(plan, addresses, storages, plan.compute_schedule_address))

    # The primitives under Tensor's operators

    def unary(self, x: Array, function: str, out: Array) -> None:
        no_dy = None
        self.launch(pointwise.plan_unary(self.threads, x.size, CODE[function], is_backward=False), x, no_dy, out)

    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        self.launch(pointwise.plan_unary(self.threads, dy.size, CODE[function], is_backward=True), saved, dy, dx)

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
        floats = x if to_int else out
        ints = out if to_int else x
        self.launch(pointwise.plan_cast(self.threads, x.size, to_int), floats, ints)

    # Feeding a training step. A plan for a few values gets one thread.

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
        self.launch(augmentation.plan_augment(self.threads, x.shape, recolour, nearest), x, augmentations, out)

    # Dropout

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        sample_size = x.size // len(x)
        self.launch(pointwise.plan_dropout(self.threads, x.size, sample_size, salt, rate), x, key, out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self.launch(softmax.plan_softmax(self.threads, *x.shape), x, out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        self.launch(softmax.plan_softmax_backward(self.threads, *y.shape), y, dy, dx)

    # Layers with weights

    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        has_bias = b is not None
        settings = (self.threads, len(x), w.shape, CODE[activation], has_bias)
        if _is_fixed_weight(w):
            self._launch_packed(dense_packed.plan_dense(*settings, bf16=False), x, w, b, out)
        elif dense_packed.is_tall(len(x), self.threads):  # enough rows to repay packing on every call
            self.launch(dense_packed.plan_dense(*settings, bf16=self.bf16), x, w, b, out)
        else:
            self.launch(dense.plan_dense(*settings), x, w, b, out)

    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        needs_gradients = (dx is not None, dw is not None, db is not None)
        settings = (self.threads, len(x), w.shape, CODE[activation], *needs_gradients)
        buffers = (x, w, y, dy, dx, dw, db)
        if dense_packed.is_tall(len(x), self.threads):
            self.launch(dense_packed.plan_dense_backward(*settings, bf16=self.bf16), *buffers)
            return
        plan_with_update = functools.partial(dense.plan_dense_backward, *settings)
        plan = plan_with_update(update=None)
        self.launch(plan, *buffers, plan_with_update=None if dw is None else plan_with_update)

    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, argmax: Array | None,
    ) -> None:  # fmt: skip
        conv = _conv_shape(x, w, out, window, pool, _is_fixed_weight(w))
        plan = convolution.plan_convolve(
            self.threads, conv, CODE[activation], has_bias=b is not None, save_argmax=argmax is not None
        )
        launch = self._launch_packed if conv.has_fixed_weights else self.launch
        launch(plan, x, w, b, out, argmax)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, argmax: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        conv = _conv_shape(x, w, y, window, pool)
        needs_gradients = (dx is not None, dw is not None, db is not None)
        plan = convolution.plan_convolve_backward(self.threads, conv, CODE[activation], *needs_gradients)
        self.launch(plan, x, w, y, argmax, dy, dx, dw, db)

    # Layers with constant weights

    def has_integer_products(self, precision: str) -> bool:
        return integer.arithmetic_for(precision) is not None

    def quantized_dense(
        self, quantization: Quantization, x: Array, w: Array, b: Array | None, activation: str, out: Array
    ) -> None:
        product = integer.dense(self.threads, len(x), w, quantization, CODE[activation], has_bias=b is not None)
        if product is None:
            self.dense(x, w, b, activation, out)
        else:
            self.launch(product.plan, x, b, out, *product.weights)

    def quantized_convolve(
        self, quantization: Quantization, x: Array, w: Array, b: Array | None, window: Window, activation: str,
        pool: int, out: Array,
    ) -> None:  # fmt: skip
        conv = _conv_shape(x, w, out, window, pool)
        product = integer.convolve(self.threads, conv, w, quantization, CODE[activation], has_bias=b is not None)
        if product is None:
            self.convolve(x, w, b, window, activation, pool, out, None)
        else:
            self.launch(product.plan, x, b, out, *product.weights)

    # Recurrence

    def rnn(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, saved: Array,
    ) -> None:  # fmt: skip
        plan = recurrent.plan_rnn(self.threads, cell, out.shape, reverse, b is not None, mask is not None)
        self.launch(plan, x, w, b, mask, out, gates, saved)

    def rnn_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, saved: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        plan = recurrent.plan_rnn_backward(self.threads, cell, y.shape, reverse, mask is not None)
        self.launch(plan, w, mask, y, gates, saved, dy, dx, dz)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, argmax: Array | None) -> None:
        plan = pooling.plan_pool(self.threads, x.shape, out.shape, window, is_max=True, save_argmax=argmax is not None)
        self.launch(plan, x, out, argmax)

    def max_pool_backward(self, argmax: Array, dy: Array, window: Window, dx: Array) -> None:
        self.launch(pooling.plan_unpool(self.threads, dx.shape, dy.shape, window, is_max=True), dx, dy, argmax)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        no_argmax = None
        self.launch(pooling.plan_pool(self.threads, x.shape, out.shape, window, scale), x, out, no_argmax)

    def sum_unpool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        no_argmax = None
        self.launch(pooling.plan_unpool(self.threads, out.shape, x.shape, window, scale), out, x, no_argmax)

    # Normalisation

    def batch_statistics(
        self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array
    ) -> None:
        plan = batch_norm.plan_batch_statistics(self.threads, *x.shape)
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
        plan = batch_norm.plan_normalize(self.threads, x.shape, epsilon, CODE[activation])
        self.launch(plan, x, mean, variance, gain, bias, out)

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, dy: Array,
        activation: str, uses_batch_statistics: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        plan = batch_norm.plan_normalize_backward(
            self.threads, x.shape, epsilon, activation, uses_batch_statistics, dx is not None
        )
        self.launch(plan, x, mean, variance, gain, bias, dy, dx, dgain, dbias)

    # The kernels of `FusedKernels`

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float, out: Array) -> None:
        self.launch(layer_norm.plan_layer_norm(self.threads, len(x), gain.size, epsilon), x, gain, bias, out)

    def layer_norm_backward(
        self, x: Array, gain: Array, epsilon: float, dy: Array, dx: Array, dgain: Array, dbias: Array
    ) -> None:
        plan = layer_norm.plan_layer_norm_backward(self.threads, len(x), gain.size, epsilon)
        self.launch(plan, x, gain, dy, dx, dgain, dbias)

    def attention(
        self, queries: Array, keys: Array, values: Array, lengths: Array | None, heads: int, out: Array
    ) -> None:
        plan = attention.plan_attention(self.threads, out.shape, heads, has_lengths=lengths is not None)
        self.launch(plan, lengths, queries, keys, values, out)

    def attention_backward(
        self, queries: Array, keys: Array, values: Array, lengths: Array | None, heads: int,
        dy: Array, dq: Array, dk: Array, dv: Array,
    ) -> None:  # fmt: skip
        plan = attention.plan_attention_backward(self.threads, dy.shape, heads, has_lengths=lengths is not None)
        self.launch(plan, lengths, queries, keys, values, dy, dq, dk, dv)

    # Losses

    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        self.launch(losses.plan_loss(self.threads, loss, y.shape, scale, weights is not None), y, target, weights, out)

    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, grad_loss: Array, dy: Array
    ) -> None:
        plan = losses.plan_loss_backward(self.threads, loss, y.shape, scale, weights is not None)
        self.launch(plan, y, target, weights, grad_loss, dy)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self.launch(updates.plan_add_squares(self.threads, x.size), x, out)

    def clip_factor(self, squared_norm: Array, max_norm: float, out: Array) -> None:
        self.launch(updates.plan_clip_factor(1, max_norm), squared_norm, out)

    def blend(self, x: Array, rate: Array, average: Array) -> None:
        self.launch(updates.plan_blend(self.threads, x.size), x, rate, average)

    def update(
        self, update: Update, coefficients: Array, clip_factor: Array, dw: Array, w: Array, moment1: Array,
        moment2: Array,
    ) -> None:  # fmt: skip
        plan = updates.plan_update(self.threads, update, w.size)
        self.launch(plan, coefficients, clip_factor, dw, w, moment1, moment2, update=update)

    def add_rows(self, dy: Array, indices: Array, dw: Array, is_used: Array) -> None:
        self.launch(updates.plan_add_rows(self.threads, dw.shape, len(indices)), dy, indices, dw, is_used)

    def update_rows(
        self, update: Update, coefficients: Array, clip_factor: Array, is_used: Array, dw: Array, w: Array,
        moment1: Array, moment2: Array,
    ) -> None:  # fmt: skip
        plan = updates.plan_update_rows(self.threads, update, w.shape)
        self.launch(plan, is_used, coefficients, clip_factor, dw, w, moment1, moment2)


def _bind_buffers(buffers: Sequence[Array | None]) -> tuple[list[int], list[Array]]:
    """The buffers' addresses, and the arrays that a launch must hold to keep their memory alive."""
    addresses = [0 if buffer is None else buffer.ctypes.data for buffer in buffers]
    storages = [buffer for buffer in buffers if buffer is not None]
    tape = replay.state.tape
    if tape is not None:
        # The tape's own buffers must be free to die, and be reused, while recording goes on.
        storages = [tape.pool.storage_of(buffer) for buffer in storages]
    return addresses, storages


def _is_fixed_weight(w: Array) -> bool:
    """True if `w` can be packed once, while recording. A weight that the recording computes has no values yet."""
    tape = replay.state.tape
    if tape is None or tape.packed_weights is None:
        return False
    is_computed_by_recording = tape.pool.storage_of(w) is not w  # it lies in one of the tape's own blocks
    return not is_computed_by_recording


def _conv_shape(x: Array, w: Array, y: Array, window: Window, pool: int, has_fixed_weights: bool = False) -> ConvShape:
    batch, height, width, channels = x.shape
    _, pooled_height, pooled_width, filters = y.shape
    groups = channels // w.shape[3]
    return ConvShape(
        batch, height, width, channels, window, out_height=pooled_height * pool, out_width=pooled_width * pool,
        filters=filters, pool=pool, groups=groups, has_fixed_weights=has_fixed_weights,
    )  # fmt: skip
