"""The GPU backend: each kernel of the NumPy reference as a few launches. A convolution is an im2col and a product.

Each method overwrites its output buffers, and skips those that are None. Images are [sample, row, column, channel].
`x` is an input, `y` an output, `z` an output before its activation, and `dv` the loss's gradient with respect to `v`.

`_launch(name, count, *arguments)` runs that kernel of `kernels.cu` to make `count` results, and passes None as a null
pointer. No thread waits for another, so a long sum goes in stages, through a buffer of `partials`.
During a recording (`backends.replay`), launches are collected on a tape, to be replayed as CUDA graphs.
"""

import functools
import math

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends import replay
from netapix.backends.functions import CODE, UNARY
from netapix.backends.gpu.launches import CudaDevice, DevicePool, untracked_view
from netapix.backends.memory import Pool
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loop, Loss, Shape, Update, View, Window, coalesce_loops
from netapix.errors import ConfigError

MAX_SMALL_PRODUCT = 2**25  # multiply-adds, up to which launching cuBLAS would take longer than the work
MAX_SERIAL_TERMS = 128  # terms that one thread adds up
UPLOAD_BYTES = 2**26  # the size of one copy of samples to the GPU
DROPOUT_BITS = 24  # of each value's hash, which the kernel compares with the threshold


class GpuBackend(Backend):
    """Runs the kernels of `kernels.cu`, and cuBLAS. `Backend` has each method's definition in NumPy."""

    name = "gpu"

    def __init__(self) -> None:
        self._device = CudaDevice()
        self.xp = self._device.cupy
        self._launch = self._device.launch
        self._loop_table = functools.lru_cache(maxsize=4096)(self._upload_loop_table)

    # Memory and execution

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """An uninitialised buffer. A recording allocates from its own pool, since its replays reuse the addresses."""
        tape = replay.state.tape
        if tape is not None and dtype == np.float32:
            return tape.pool.allocate(shape)
        return self.xp.empty(shape, dtype)

    def from_numpy(self, array: Array) -> Array:
        buffer = self.xp.empty(array.shape, array.dtype)
        self.write(array, buffer)
        return buffer

    def to_numpy(self, buffer: Array) -> Array:
        return self.xp.asnumpy(buffer)

    def write(self, array: Array, out: Array) -> None:
        out.set(np.asarray(array, out.dtype, order="C"))  # type: ignore[attr-defined]

    def make_gatherable(self, samples: Array) -> Array | None:
        """A copy of the samples on the GPU, or None if they need more than a third of its free memory."""
        free_bytes, _ = self.xp.cuda.runtime.memGetInfo()
        if samples.nbytes > free_bytes // 3:  # the targets and the network need room too
            return None
        resident = self.xp.empty(samples.shape, samples.dtype)
        samples_per_copy = max(1, UPLOAD_BYTES // samples[0].nbytes)
        for start in range(0, len(samples), samples_per_copy):
            self.write(samples[start : start + samples_per_copy], resident[start : start + samples_per_copy])
        return resident

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return self._device.compile(tape)

    def new_pool(self) -> Pool:
        return DevicePool(self.xp)

    def require_memory(self, size: float, purpose: str, remedy: str) -> None:
        _, total_bytes = self.xp.cuda.runtime.memGetInfo()
        if size > total_bytes:
            raise ConfigError(
                f"{purpose} needs about {size / 2**30:,.1f} GiB, and the card has {total_bytes / 2**30:,.1f}; {remedy}"
            )

    def synchronize(self) -> None:
        self.xp.cuda.runtime.deviceSynchronize()

    # The primitives under Tensor's operators

    def unary(self, x: Array, function: str, out: Array) -> None:
        self._launch("unary", x.size, x, CODE[function], out)

    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        """The gradient of `unary`, by the convolution's backward epilogue. `saved` is the input or the output."""
        no_pool = (None, 1, 1, 1, 1)  # argmax, pooled_height, pooled_width, channels, pool_size
        self._launch("epilogue_backward", dy.size, saved, dy, *no_pool, CODE[function], dx)

    def binary(self, a: Array, b: Array, function: str, activation: str, out: Array) -> None:
        views = [View.contiguous(operand.shape, out.shape) for operand in (a, b, out)]
        loops = self._loop_table(out.shape, *views)
        self._launch("binary", out.size, a, b, *loops, CODE[function], CODE[activation], out)

    def reduce(self, x: Array, function: str, scale: float, out: Array) -> None:
        """`scale` times the sum, maximum or minimum along the middle axis of x[outer, length, width]."""
        outer, length, width = x.shape
        if length <= MAX_SERIAL_TERMS:
            partial_count = 1
            self._launch("reduce", out.size, x, length, width, partial_count, CODE[function], scale, out)
            return
        partial_count = math.ceil(length / MAX_SERIAL_TERMS)
        partials = self.empty((outer, partial_count, width))
        self._launch("reduce", partials.size, x, length, width, partial_count, CODE[function], 1, partials)
        self.reduce(partials, function, scale, out)

    def copy(self, x: Array, source: View, shape: Shape, target: View, out: Array) -> None:
        """Copy a strided view of `x` into a strided view of `out`. One kernel moves the bits of floats and ints."""
        x_bits = x.reshape(-1).view(np.int32)
        out_bits = out.reshape(-1).view(np.int32)
        loops = self._loop_table(shape, source, source, target)
        self._launch("copy", math.prod(shape), x_bits, source.offset, *loops, target.offset, out_bits)

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, out: Array) -> None:
        if out.ndim == 2:
            self._matmul_2d(a.T if transpose_a else a, b.T if transpose_b else b, out)
            return
        *a_batch_strides, a_row_stride, a_k_stride = View.contiguous(a.shape, out.shape).strides
        *b_batch_strides, b_k_stride, b_column_stride = View.contiguous(b.shape, out.shape).strides
        if transpose_a:
            a_row_stride, a_k_stride = a_k_stride, a_row_stride
        if transpose_b:
            b_k_stride, b_column_stride = b_column_stride, b_k_stride

        # For each output, these views give where its row of `a` and its column of `b` start.
        a_view = View(0, (*a_batch_strides, a_row_stride, 0))
        b_view = View(0, (*b_batch_strides, 0, b_column_stride))
        loops = self._loop_table(out.shape, a_view, b_view, View.contiguous(out.shape))
        depth = a.shape[-2] if transpose_a else a.shape[-1]
        self._launch("batched_matmul", out.size, a, a_k_stride, b, b_k_stride, depth, *loops, out)

    def take(self, x: Array, indices: Array, out: Array) -> None:
        self._launch("take", out.size, x, *x.shape[1:], indices, len(indices), out)

    def scatter_add(self, dy: Array, indices: Array, dx: Array) -> None:
        self._launch("scatter_add", dx.size, dy, indices, len(indices), *dx.shape[1:], dx)

    def cast(self, x: Array, out: Array) -> None:
        to_int = out.dtype == np.int32
        floats = x if to_int else out
        ints = out if to_int else x
        self._launch("cast", x.size, floats, ints, to_int)

    # Feeding a training step

    def fill(self, value: float, out: Array) -> None:
        self._launch("fill", out.size, value, out)

    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        """out = table[cursor], which is how each replay of a step gets its own arguments."""
        self._launch("take_row", out.size, table, cursor, out)

    def append(self, value: Array, cursor: Array, out: Array) -> None:
        """out[cursor] = value, and then the cursor advances."""
        self._launch("append", 1, value, cursor, out)

    def gather(self, samples: Array, rows: Array, out: Array) -> None:
        """samples[rows] as floats, with pixels divided by 255. The kernel reads whichever pointer is not null."""
        floats = samples if samples.dtype == np.float32 else None
        pixels = samples if samples.dtype == np.uint8 else None
        ints = samples if samples.dtype == np.int32 else None
        self._launch("gather", out.size, floats, pixels, ints, rows, out.shape[1], out)

    def augment(self, x: Array, augmentations: Array, recolour: bool, nearest: bool, out: Array) -> None:
        self._launch("augment", x.size, x, augmentations, recolour, nearest, *x.shape[1:], out)

    # Dropout

    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        """Dropout by a hash of each value's index. `key` is the seed and the first sample's index."""
        sample_size = x.size // len(x)
        threshold = round(rate * 2**DROPOUT_BITS)
        self._launch("dropout", x.size, x, key, sample_size, salt, threshold, 1 / (1 - rate), out)

    # Row by row

    def softmax(self, x: Array, out: Array) -> None:
        self._launch("softmax", x.size, x, self._row_statistics(x, target=None), x.shape[1], out)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        dot_products = self.empty((len(y),))
        self._launch("row_dot_products", len(y), y, dy, y.shape[1], dot_products)
        self._launch("softmax_backward", y.size, y, dy, dot_products, y.shape[1], dx)

    def top_k_mask(self, x: Array, keep: int, out: Array) -> None:
        self._launch("top_k_mask", x.size, x, x.shape[1], keep, out)

    # Layers with weights

    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        z = self.empty(out.shape)
        self._matmul_2d(x, w, z)
        # A 1x1 pool leaves only the bias and the activation.
        self._pool(z[:, None, None], Window(1, 1, stride=1), out[:, None, None], bias=b, activation=activation)

    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        dz = self.empty(y.shape)
        self.unary_backward(y, dy, activation, dz)
        if dx is not None:
            self._matmul_2d(dz, w.T, dx)
        if dw is not None:
            self._matmul_2d(x.T, dz, dw)
        if db is not None:
            self._sum_rows(dz, db)

    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, argmax: Array | None,
    ) -> None:  # fmt: skip
        """Convolve with `w`, which is [filter, row, column, channel], max-pool by `pool`, add `b`, and activate.

        If `w` has fewer channels than `x`, the convolution is grouped. `argmax` gets each maximum's index in its pool.
        """
        batch, pooled_height, pooled_width, filters = out.shape
        z = self.empty((batch, pooled_height * pool, pooled_width * pool, filters))
        patches = self._im2col(x, w, window, z.shape)
        groups, pixel_count, filter_size = patches.shape
        if groups == 1:
            self._matmul_2d(patches[0], w.reshape(filters, -1).T, z.reshape(-1, filters))
        else:
            grouped_z = self.empty((groups, pixel_count, filters // groups))
            self.matmul(patches, w.reshape(groups, -1, filter_size), transpose_a=False, transpose_b=True, out=grouped_z)
            self._swap_axes(grouped_z, z)
        self._pool(z, Window(pool, pool, stride=pool), out, argmax, bias=b, activation=activation)

    def convolve_backward(
        self, x: Array, w: Array, y: Array, argmax: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        batch, pooled_height, pooled_width, filters = y.shape
        dz = self.empty((batch, pooled_height * pool, pooled_width * pool, filters))
        self._launch("epilogue_backward", dz.size, y, dy, argmax, *y.shape[1:], pool, CODE[activation], dz)
        dz_matrix = dz.reshape(-1, filters)
        if db is not None:
            self._sum_rows(dz_matrix, db)

        groups = x.shape[3] // w.shape[3]
        filter_size = w.size // filters
        # One group has no group axis, so that its product can go to cuBLAS.
        matrix_shape = (-1, filter_size) if groups == 1 else (groups, -1, filter_size)
        if groups > 1:
            pixel_count = len(dz_matrix)
            dz_matrix = self.empty((groups, pixel_count, filters // groups))
            self._swap_axes(dz.reshape(pixel_count, groups, -1), dz_matrix)

        if dw is not None:
            patches = self._im2col(x, w, window, dz.shape).reshape(matrix_shape)
            self.matmul(dz_matrix, patches, transpose_a=True, transpose_b=False, out=dw.reshape(matrix_shape))
            del patches  # so that the next buffer can reuse its memory
        if dx is not None:
            d_patches = self.empty((*dz_matrix.shape[:-1], filter_size))
            self.matmul(dz_matrix, w.reshape(matrix_shape), transpose_a=False, transpose_b=False, out=d_patches)
            self._col2im(d_patches, dz.shape, window, dx, groups=groups)

    # Recurrence: a product and a kernel for each position, which a replay joins into one graph

    def rnn(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, saved: Array,
    ) -> None:  # fmt: skip
        """Run an `lstm` or a `gru` along sequences. Where `mask` is 0, the state is carried over.

        `x` is the input's contribution to the gates, and h·w + b the hidden state's. For the backward pass it fills the
        activated `gates`, and `saved`: an LSTM's cell state, or the hidden state's contribution to a GRU's candidate.
        """
        batch, length, size = out.shape
        h = self.empty((batch, size))
        c = self.empty((batch, size))
        hidden_gates = self.empty((batch, w.shape[1]))
        self.fill(0, h)
        self.fill(0, c)
        for step in range(length)[:: -1 if reverse else 1]:
            self._matmul_2d(h, w, hidden_gates)
            inputs = (hidden_gates, b, x, mask)
            self._launch("cell_forward", h.size, CODE[cell], *inputs, step, length, size, h, c, out, gates, saved)

    def rnn_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, saved: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        """The gradients of `rnn`: `dx` for `x`, and `dz` for h·w + b.

        The hidden state's gradient is kept in two parts: `dh_via_weights` came back through `w`, and `dh` directly.
        """
        batch, length, size = y.shape
        direction = -1 if reverse else 1
        dh_via_weights = self.empty((batch, size))
        dh = self.empty((batch, size))
        dc = self.empty((batch, size))
        d_hidden_gates = self.empty((batch, w.shape[1]))
        for buffer in (dh_via_weights, dh, dc):
            self.fill(0, buffer)

        states = saved if cell == "lstm" else y  # what a cell carries over: an LSTM's c, or a GRU's h
        inputs = (mask, states, gates, saved, dy)
        gradients = (dh_via_weights, dh, dc, d_hidden_gates, dx, dz)
        for step in range(length)[::-direction]:
            previous_step = step - direction
            self._launch("cell_backward", dh.size, CODE[cell], *inputs, step, previous_step, length, size, *gradients)
            self._matmul_2d(d_hidden_gates, w.T, dh_via_weights)

    # Pooling

    def max_pool(self, x: Array, window: Window, out: Array, argmax: Array | None) -> None:
        self._pool(x, window, out, argmax)

    def max_pool_backward(self, argmax: Array, dy: Array, window: Window, dx: Array) -> None:
        self._col2im(dy, dy.shape, window, dx, argmax=argmax)

    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._pool(x, window, out, scale=scale)

    def sum_unpool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        self._col2im(x, x.shape, window, out, scale=scale)

    # Batch normalisation

    def batch_statistics(
        self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array
    ) -> None:
        """Each channel's mean and biased variance in x[row, channel]. The running statistics move towards them."""
        rows = len(x)
        self._sum_rows(x, mean, scale=1 / rows)
        self._sum_rows(x, variance, scale=1 / rows, x_centre=mean, y=x, y_centre=mean)
        bessel_factor = rows / (rows - 1)
        self._launch("update_running", mean.size, mean, variance, bessel_factor, running_mean, running_variance)

    def normalize(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, activation: str,
        out: Array,
    ) -> None:  # fmt: skip
        layer = (mean, variance, gain, bias, epsilon)
        no_dy = None
        saves_input = False  # it matters only with a `dy`
        self._launch("normalize", x.size, x, *layer, no_dy, mean.size, CODE[activation], saves_input, out)

    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, dy: Array,
        activation: str, uses_batch_statistics: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        channels = mean.size
        layer = (mean, variance, gain, bias, epsilon)
        saves_input = UNARY[activation].saves == "input"
        dz = self.empty(x.shape)
        # Given a `dy`, the forward kernel writes the gradient before the activation.
        self._launch("normalize", x.size, x, *layer, dy, channels, CODE[activation], saves_input, dz)

        self._sum_rows(dz, dbias)
        self._sum_rows(dz, dgain, y=x, y_centre=mean)
        self._launch("divide_by_std", channels, variance, epsilon, dgain)
        if dx is not None:
            inverse_count = 1 / len(x) if uses_batch_statistics else 0  # 0 drops the terms of the mean and variance
            inputs = (x, mean, variance, gain, epsilon, dz, dgain, dbias)
            self._launch("normalize_backward", x.size, *inputs, channels, inverse_count, dx)

    # Losses

    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        terms = self.empty((y.size, 1))
        self._loss(loss, y, target, weights, scale, grad_loss=None, out=terms)
        self._sum_rows(terms, out)

    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, grad_loss: Array, dy: Array
    ) -> None:
        self._loss(loss, y, target, weights, scale, grad_loss, dy)

    # Optimizers

    def add_squares(self, x: Array, out: Array) -> None:
        self._sum_rows(x.reshape(-1, 1), out, y=x, accumulate=True)

    def clip_factor(self, squared_norm: Array, max_norm: float, out: Array) -> None:
        self._launch("clip_factor", 1, squared_norm, max_norm, out)

    def blend(self, x: Array, rate: Array, average: Array) -> None:
        """average += rate·(x - average)"""
        self._launch("blend", x.size, x, rate, average)

    def update(
        self, update: Update, coefficients: Array, clip_factor: Array, dw: Array, w: Array, moment1: Array,
        moment2: Array,
    ) -> None:  # fmt: skip
        self._update(update, coefficients, clip_factor, dw, w, moment1, moment2, is_used=None)

    def add_rows(self, dy: Array, indices: Array, dw: Array, is_used: Array) -> None:
        """An embedding's sparse gradient: dw[indices] += dy, and is_used[indices] = 1."""
        self._launch("add_rows", dw.shape[1], dy, indices, len(indices), *dw.shape, dw, is_used)

    def update_rows(
        self, update: Update, coefficients: Array, clip_factor: Array, is_used: Array, dw: Array, w: Array,
        moment1: Array, moment2: Array,
    ) -> None:  # fmt: skip
        """`update` for the rows that are marked in `is_used`. It clears those marks, and those rows of `dw`."""
        self._update(update, coefficients, clip_factor, dw, w, moment1, moment2, is_used=is_used)
        self.fill(0, is_used)

    # Launches that several of the above share

    def _matmul_2d(self, a: Array, b: Array, out: Array) -> None:
        """out = a·b, by cuBLAS if it is large. `a` and `b` may be transposed views."""
        rows, depth = a.shape
        columns = b.shape[1]
        if rows * depth * columns > MAX_SMALL_PRODUCT:
            replay.submit(functools.partial(self.xp.dot, untracked_view(a), untracked_view(b), out=untracked_view(out)))
            return
        partial_count = math.ceil(depth / (2 * MAX_SERIAL_TERMS))
        partials = out if partial_count == 1 else self.empty((partial_count, out.size))
        a_strides = [stride // a.dtype.itemsize for stride in a.strides]
        b_strides = [stride // b.dtype.itemsize for stride in b.strides]
        sizes = (rows, columns, depth, partial_count)
        self._launch("small_matmul", partials.size, a, *a_strides, b, *b_strides, *sizes, partials)
        if partial_count > 1:
            self._sum_rows(partials, out)

    def _update(
        self, update: Update, coefficients: Array, clip_factor: Array, dw: Array, w: Array, moment1: Array,
        moment2: Array, is_used: Array | None,
    ) -> None:  # fmt: skip
        """Update every weight, or only the rows that are marked in `is_used`."""
        rule = (CODE[update.rule], update.momentum, 1 - update.beta2, update.epsilon)
        penalties = (update.l1, update.l2, update.decay)
        width = 1 if is_used is None else dw.shape[1]
        self._launch(
            "update", dw.size, *rule, *penalties, update.lr_factor, coefficients, clip_factor, is_used, width,
            dw, w, moment1, moment2,
        )  # fmt: skip

    def _sum_rows(
        self, x: Array, out: Array, *, scale: float = 1, x_centre: Array | None = None, y: Array | None = None,
        y_centre: Array | None = None, accumulate: bool = False,
    ) -> None:  # fmt: skip
        """out (+)= scale·Σ (x - x_centre)·(y - y_centre) over the rows, in stages. What is None is left out."""
        rows, columns = x.shape
        operands = (x, x_centre, y, y_centre, rows, columns)
        if rows <= MAX_SERIAL_TERMS:
            partial_count = 1
            self._launch("sum_rows", columns, *operands, partial_count, scale, accumulate, out)
            return
        partials = self.empty((math.ceil(rows / MAX_SERIAL_TERMS), columns))
        plain_sum = (1, False)  # scale, accumulate
        self._launch("sum_rows", partials.size, *operands, len(partials), *plain_sum, partials)
        self._sum_rows(partials, out, scale=scale, accumulate=accumulate)

    def _im2col(self, x: Array, w: Array, window: Window, z_shape: Shape) -> Array:
        """The patches of `x` for an output of `z_shape`, as [group, output pixel, weight]."""
        batch, out_height, out_width, filters = z_shape
        groups = x.shape[3] // w.shape[3]
        patches = self.empty((groups, batch * out_height * out_width, w.size // filters))
        self._launch("im2col", patches.size, x, *x.shape[1:], out_height, out_width, *window, groups, patches)
        return patches

    def _col2im(
        self, source: Array, z_shape: Shape, window: Window, out: Array, *, groups: int = 0,
        argmax: Array | None = None, scale: float = 1,
    ) -> None:  # fmt: skip
        """Sum, for each pixel of `out`, over the windows that cover it.

        With `groups`, `source` is the gradient of `_im2col`. Otherwise it has one pixel for each window.
        """
        _, out_height, out_width, _ = z_shape
        geometry = (*out.shape[1:], out_height, out_width, *window)
        self._launch("col2im", out.size, source, argmax, groups, *geometry, scale, out)

    def _swap_axes(self, x: Array, out: Array) -> None:
        """Swap the first two of three axes."""
        rows, columns, inner = x.shape
        shape = (columns, rows, inner)
        self.copy(x, View(0, (inner, columns * inner, 1)), shape, View.contiguous(shape), out)

    def _upload_loop_table(self, shape: Shape, a: View, b: View, out: View) -> tuple[Array, int]:
        """A kernel's `loops` and `loop_count`: the nested loops that cover `shape` in three strided views."""
        loops = coalesce_loops(shape, a, b, out)
        table = np.array(loops or [Loop(1, 0, 0, 0)], np.int64)  # never an empty buffer
        return self.from_numpy(table), len(loops)

    def _pool(
        self, x: Array, window: Window, out: Array, argmax: Array | None = None,
        scale: float | None = None, bias: Array | None = None, activation: str = "linear",
    ) -> None:  # fmt: skip
        """activation(pool(x) + bias), where the pool is the maximum or, with a `scale`, the scaled sum."""
        is_max = scale is None
        _, out_height, out_width, _ = out.shape
        sizes = (*x.shape[1:], out_height, out_width)
        undilated_window = (window.height, window.width, window.stride, window.top, window.left)
        epilogue = (1 if is_max else scale, bias, CODE[activation])
        self._launch("pool", out.size, x, *sizes, *undilated_window, is_max, *epilogue, out, argmax)

    def _row_statistics(self, x: Array, target: Array | None) -> Array:
        """For each row: its maximum, its ln Σ exp(x - maximum), and its sum of `target`."""
        statistics = self.empty((len(x), 3))
        self._launch("row_statistics", len(x), x, target, x.shape[1], statistics)
        return statistics

    def _loss(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, grad_loss: Array | None,
        out: Array,
    ) -> None:  # fmt: skip
        """Each value's term of the loss or, given `grad_loss`, its gradient."""
        size = y.shape[1]
        statistics = self._row_statistics(y, target) if loss.kind == "entropy" else None
        target_scale, target_offset, row_scale = loss.coefficients(size)
        settings = (CODE[loss.kind], target_scale, target_offset, loss.cap, scale * row_scale)
        self._launch("loss", y.size, y, target, weights, statistics, grad_loss, size, *settings, out)
