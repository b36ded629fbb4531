"""`Backend`: the interface of every kernel, and its plain NumPy form, which the other backends are tested against.

A kernel takes contiguous buffers, inputs first, and overwrites its outputs; an output that is None is not computed.
Images are [sample, row, column, channel]. As in cuDNN, `x` is an input, `y` an output, `w` a weight and `b` a bias;
`z` is an output before its activation, and `dv` is the loss's gradient with respect to `v`.
A tap is one position in a filter or a pooling window.

Calls can be recorded on a tape and replayed (`backends.replay`), so whatever changes from one training step to the
next arrives in a buffer. One kernel calls another as `Backend.name(self, ...)`, to get the NumPy form and no override.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netapix import limits
from netapix.backends import formulas, replay
from netapix.backends.formulas import pad_images, split_groups, strided_view, tap_views
from netapix.backends.functions import BINARY, UNARY
from netapix.backends.memory import Pool
from netapix.backends.replay import recordable
from netapix.backends.types import (
    CLIP_EPSILON,
    NORM_MOMENTUM,
    Array,
    FusedKernels,
    Loss,
    Quantization,
    Shape,
    Update,
    View,
    Window,
)

_INT32_MIN = -(2**31)


class Backend:
    """The reference backend, and the base class of the others."""

    name = "reference"
    xp: Any = np  # the array library that this backend's buffers belong to
    threads = 1
    fused: FusedKernels | None = None  # if None, layer norm and attention are composed of tensor ops

    # Memory and execution

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        return self.xp.empty(shape, dtype)

    def from_numpy(self, array: Array) -> Array:
        """A contiguous copy on this device."""
        return np.array(array, order="C")

    def to_numpy(self, buffer: Array) -> Array:
        """A copy on the host."""
        return np.array(buffer)

    def write(self, array: Array, out: Array) -> None:
        """Copy from the host into an existing buffer."""
        out[...] = array

    def make_gatherable(self, samples: Array) -> Array | None:
        """The samples in memory that `gather` can read, or None if they do not fit there."""
        return samples

    def compile(self, tape: replay.Tape) -> replay.Replay:
        """A function that replays the tape."""
        return replay.in_sequence(tape.calls)

    def new_pool(self) -> Pool:
        """A pool for the buffers of recordings."""
        return Pool()

    def require_memory(self, size: float, purpose: str, remedy: str) -> None:
        """Raise if `size` bytes do not fit on the device. The message names their `purpose`, and a `remedy`."""
        limits.require_memory(size, purpose, remedy)

    def precompile(self) -> None:
        """Start to get ready for training, in the background, while the caller reads its data."""

    def synchronize(self) -> None:
        """Wait until every kernel has finished."""

    def fingerprint(self) -> str:
        """A fingerprint of the backend. Two backends with the same one give the same bits."""
        return f"{self.name} {self.xp.__version__}"

    # The primitives under Tensor's operators

    @recordable
    def unary(self, x: Array, function: str, out: Array) -> None:
        out[...] = UNARY[function].value(x)

    @recordable
    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        """The gradient of `unary`. `saved` is the function's input or its output, as `UNARY` says."""
        dx[...] = dy * UNARY[function].derivative(saved)

    @recordable
    def binary(self, a: Array, b: Array, function: str, activation: str, out: Array) -> None:
        """activation(function(a, b)), where `a` and `b` broadcast to the shape of `out`."""
        out[...] = UNARY[activation].value(BINARY[function](a, b))

    @recordable
    def reduce(self, x: Array, function: str, scale: float, out: Array) -> None:
        """`scale` times the `add`, `maximum` or `minimum` along the middle axis of x[outer, length, inner]."""
        ufunc: Any = BINARY[function]
        out[...] = scale * ufunc.reduce(x, axis=1, dtype=np.float64)

    @recordable
    def copy(self, x: Array, source: View, shape: Shape, target: View, out: Array) -> None:
        """Copy a strided view of float32 or int32 into another. The rest of `out` is left as it is."""
        strided_view(out, shape, target)[...] = strided_view(x, shape, source)

    @recordable
    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, out: Array) -> None:
        """The matrix product over the last two axes. The others broadcast."""
        out[...] = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    @recordable
    def take(self, x: Array, indices: Array, out: Array) -> None:
        """x[:, indices, :]. A negative index counts from the end, and one out of range gives NaN."""
        is_valid = (indices >= -x.shape[1]) & (indices < x.shape[1])
        out[...] = np.where(is_valid[:, None], x[:, indices * is_valid], np.nan)

    @recordable
    def scatter_add(self, dy: Array, indices: Array, dx: Array) -> None:
        """The gradient of `take`."""
        is_valid = (indices >= -dx.shape[1]) & (indices < dx.shape[1])
        dx[...] = 0
        np.add.at(dx.swapaxes(0, 1), indices[is_valid], dy.swapaxes(0, 1)[is_valid])

    @recordable
    def cast(self, x: Array, out: Array) -> None:
        """Convert to or from int32. A value that int32 cannot hold exactly becomes -2³¹, which is no valid index."""
        if out.dtype == np.int32:
            is_representable = (x == np.rint(x)) & (abs(x) < -_INT32_MIN)
            out[...] = np.where(is_representable, x, _INT32_MIN)
        else:
            out[...] = x

    # Feeding a training step

    @recordable
    def fill(self, value: float, out: Array) -> None:
        out[...] = value

    @recordable
    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        """Copy the row that `cursor` points to. This is how each replay of a step gets its own arguments."""
        out[...] = table[cursor[0]]

    @recordable
    def append(self, value: Array, cursor: Array, out: Array) -> None:
        """Store a scalar at `cursor`, and advance the cursor."""
        out[cursor[0]] = value
        cursor += 1

    @recordable
    def gather(self, samples: Array, rows: Array, out: Array) -> None:
        """samples[rows] as floats. The samples may be strided. Bytes are pixels, and are divided by 255."""
        out[...] = samples[rows] / np.float32(255) if samples.dtype == np.uint8 else samples[rows]

    @recordable
    def augment(self, x: Array, augmentations: Array, recolour: bool, nearest: bool, out: Array) -> None:
        """Warp each image by its row of `augmentations`, and `recolour` it if asked.

        The warp is bilinear or, with `nearest`, by nearest neighbours.
        """
        for image, augmentation, result in zip(x, augmentations, out, strict=True):
            result[...] = formulas.warp_image(image, augmentation, nearest)
            if recolour:
                result[...] = formulas.recolour_image(result, augmentation)

    # Dropout

    @recordable
    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        """Dropout by a hash of each value's index.

        `key` is the seed and the first sample's index, in int32. `salt` is XORed into the seed.
        """
        seed = int(key[0]) % 2**32
        first_sample = int(key[1]) % 2**32
        indices = (np.arange(x.size) + first_sample * x[0].size).astype(np.uint32).reshape(x.shape)
        random_bits = formulas.hash32(formulas.hash32(indices) ^ np.uint32(seed ^ salt))
        threshold = round(rate * 2**24)  # for the upper 24 bits
        out[...] = np.where((random_bits >> 8) >= threshold, x * (1 / (1 - rate)), 0)

    # Row by row

    @recordable
    def softmax(self, x: Array, out: Array) -> None:
        out[...] = np.exp(formulas.log_softmax(x))

    @recordable
    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        dx[...] = y * (dy - (y * dy).sum(axis=1, keepdims=True))

    @recordable
    def top_k_mask(self, x: Array, keep: int, out: Array) -> None:
        """One at each row's `keep` largest values, and zero elsewhere. Of equal values, the earlier wins."""
        top_indices = np.argsort(-x, axis=1, kind="stable")[:, :keep]
        out[...] = 0
        np.put_along_axis(out, top_indices, 1, axis=1)

    # Layers with weights

    @recordable
    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        """activation(x·w + b), where `w` is [input, output]."""
        out[...] = UNARY[activation].value(x @ w + (0 if b is None else b))

    @recordable
    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        dz = dy * UNARY[activation].derivative(y)
        if dx is not None:
            dx[...] = dz @ w.T
        if dw is not None:
            dw[...] = x.T @ dz
        if db is not None:
            db[...] = dz.sum(axis=0, dtype=np.float64)

    @recordable
    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, argmax: Array | None,
    ) -> None:  # fmt: skip
        """Cross-correlate with `w`, which is [filter, row, column, channel], max-pool by `pool`, add `b`, and activate.

        If `w` has fewer channels than `x`, both the channels and the filters are split into groups that pair up.
        `argmax` is as in `max_pool`.
        """
        batch_size, pooled_height, pooled_width, out_channels = out.shape
        out_size = (pooled_height * pool, pooled_width * pool)
        group_channels = w.shape[3]
        groups = x.shape[3] // group_channels
        grouped_w = w.reshape(groups, out_channels // groups, -1, group_channels)  # [group, filter, tap, channel]

        padded, _ = pad_images(x, window, *out_size)
        z = np.zeros((batch_size, *out_size, out_channels), x.dtype)
        for tap, pixels in enumerate(tap_views(padded, window, *out_size)):
            split_groups(z, groups)[...] += split_groups(pixels, groups) @ grouped_w[:, :, tap].mT
        Backend.max_pool(self, z, Window(pool, pool, stride=pool), out, argmax)
        out[...] = UNARY[activation].value(out + (0 if b is None else b))

    @recordable
    def convolve_backward(
        self, x: Array, w: Array, y: Array, argmax: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        """The gradients of `convolve`, from its output `y`. Those that are None are not needed."""
        batch_size, pooled_height, pooled_width, out_channels = y.shape
        out_size = (pooled_height * pool, pooled_width * pool)
        group_channels = w.shape[3]
        groups = x.shape[3] // group_channels
        grouped_shape = (groups, out_channels // groups, -1, group_channels)  # [group, filter, tap, channel]

        dz = dy * UNARY[activation].derivative(y)
        if argmax is not None:
            pooled_dz = dz
            dz = np.empty((batch_size, *out_size, out_channels), x.dtype)
            Backend.max_pool_backward(self, argmax, pooled_dz, Window(pool, pool, stride=pool), dz)
        if db is not None:
            db[...] = dz.sum(axis=(0, 1, 2), dtype=np.float64)

        dz = split_groups(dz, groups)
        if dw is not None:
            padded, _ = pad_images(x, window, *out_size)
            for tap, pixels in enumerate(tap_views(padded, window, *out_size)):
                dw.reshape(grouped_shape)[:, :, tap] = dz.mT @ split_groups(pixels, groups)
        if dx is not None:
            padded, interior = pad_images(np.zeros_like(x), window, *out_size)
            for tap, pixels in enumerate(tap_views(padded, window, *out_size)):
                pixels += (dz @ w.reshape(grouped_shape)[:, :, tap]).swapaxes(0, 1).reshape(pixels.shape)
            dx[...] = interior

    # Layers with constant weights. A backend that has no faster integer product, as this one, computes in float32.

    def has_integer_products(self, precision: str) -> bool:
        return False

    def quantized_dense(
        self, quantization: Quantization, x: Array, w: Array, b: Array | None, activation: str, out: Array
    ) -> None:
        """`dense`, for which `x` and `w` may be rounded to integers."""
        self.dense(x, w, b, activation, out)

    def quantized_convolve(
        self, quantization: Quantization, x: Array, w: Array, b: Array | None, window: Window, activation: str,
        pool: int, out: Array,
    ) -> None:  # fmt: skip
        """`convolve`, for which `x` and `w` may be rounded to integers."""
        self.convolve(x, w, b, window, activation, pool, out, None)

    # Recurrence, over [sample, position, channel]

    @recordable
    def rnn(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, saved: Array,
    ) -> None:  # fmt: skip
        """Run an `lstm` or a `gru` cell along sequences. Where `mask` is 0, the state is carried over.

        `x` is the input's contribution to the gates, and h·w + b is the hidden state's. The backward pass needs the
        activated `gates`, and `saved`: an LSTM's cell state, or the hidden state's contribution to a GRU's candidate.
        """
        h = np.zeros_like(out[:, 0])
        c = np.zeros_like(h)
        for step in range(x.shape[1])[:: -1 if reverse else 1]:
            hidden_gates = h @ w + (0 if b is None else b)
            is_active = True if mask is None else mask[:, step, None] != 0
            if cell == "lstm":
                new_h, gates[:, step], c = formulas.lstm_cell(x[:, step], hidden_gates, c, is_active)
                saved[:, step] = c
            else:
                new_h, gates[:, step], saved[:, step] = formulas.gru_cell(x[:, step], hidden_gates, h)
            h = np.where(is_active, new_h, h)
            out[:, step] = h

    @recordable
    def rnn_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, saved: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        """The gradients of `rnn`: `dx` for `x`, and `dz` for h·w + b. An LSTM needs no `dz`, which equals `dx`."""
        steps = range(y.shape[1])[:: -1 if reverse else 1]
        states = saved if cell == "lstm" else y  # what a cell carries over: an LSTM's c, or a GRU's h
        zeros = np.zeros_like(y[:, 0])
        dh = zeros
        dc = zeros
        for index, step in reversed(list(enumerate(steps))):
            dh = dh + dy[:, step]
            is_active = 1 if mask is None else mask[:, step, None] != 0
            previous_state = states[:, steps[index - 1]] if index > 0 else zeros
            cell_values = (gates[:, step], saved[:, step], previous_state)
            if cell == "lstm":
                d_input_gates, previous_dc = formulas.lstm_cell_backward(*cell_values, dh, dc)
                d_hidden_gates = d_input_gates
                dc = np.where(is_active, previous_dc, dc)
                # The previous h acts only through the gates, which are added below. A masked step passes dh on.
                dh = np.where(is_active, 0, dh)
            else:
                d_input_gates, d_hidden_gates, direct_dh = formulas.gru_cell_backward(*cell_values, dh)
                dh = np.where(is_active, direct_dh, dh)

            d_hidden_gates = is_active * d_hidden_gates
            dx[:, step] = is_active * d_input_gates
            if dz is not None:
                dz[:, step] = d_hidden_gates
            dh = dh + d_hidden_gates @ w.T

    # Pooling

    @recordable
    def max_pool(self, x: Array, window: Window, out: Array, argmax: Array | None) -> None:
        """Each window's maximum. `argmax` gets its index in the window, as a float; the first of equals wins."""
        _, out_height, out_width, _ = out.shape
        padded, _ = pad_images(x, window, out_height, out_width, value=-np.inf)
        candidates = np.stack(list(tap_views(padded, window, out_height, out_width)))
        out[...] = candidates.max(axis=0)
        if argmax is not None:
            argmax[...] = candidates.argmax(axis=0)

    @recordable
    def max_pool_backward(self, argmax: Array, dy: Array, window: Window, dx: Array) -> None:
        _, out_height, out_width, _ = dy.shape
        padded, interior = pad_images(np.zeros_like(dx), window, out_height, out_width)
        for tap, pixels in enumerate(tap_views(padded, window, out_height, out_width)):
            pixels += np.where(argmax == tap, dy, 0)
        dx[...] = interior

    @recordable
    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """`scale` times each window's sum: average pooling, and the gradient of upsampling."""
        _, out_height, out_width, _ = out.shape
        padded, _ = pad_images(x.astype(np.float64), window, out_height, out_width)
        out[...] = scale * sum(tap_views(padded, window, out_height, out_width))

    @recordable
    def sum_unpool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """The transpose of `sum_pool`: upsampling, and the gradient of average pooling."""
        _, height, width, _ = x.shape
        padded, interior = pad_images(np.zeros_like(out), window, height, width)
        for pixels in tap_views(padded, window, height, width):
            pixels += scale * x
        out[...] = interior

    # Batch normalisation, of [rows, channels]

    @recordable
    def batch_statistics(
        self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array
    ) -> None:
        """Each channel's mean and biased variance. The running statistics move towards them, the variance unbiased."""
        mean[...] = x.mean(axis=0, dtype=np.float64)
        variance[...] = np.square(x - mean).mean(axis=0, dtype=np.float64)
        running_mean += NORM_MOMENTUM * (mean - running_mean)
        running_variance += NORM_MOMENTUM * (variance * len(x) / (len(x) - 1) - running_variance)

    @recordable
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
        out[...] = UNARY[activation].value((x - mean) * (gain / np.sqrt(variance + epsilon)) + bias)

    @recordable
    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, epsilon: float, dy: Array,
        activation: str, uses_batch_statistics: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        """The gradients of `normalize`. If `uses_batch_statistics`, the mean and the variance depend on `x`."""
        inverse_std = 1 / np.sqrt(variance + epsilon)
        x_hat = (x - mean) * inverse_std
        z = x_hat * gain + bias
        function = UNARY[activation]
        saved = z if function.saves == "input" else function.value(z)
        dz = dy * function.derivative(saved)
        dgain[...] = (dz * x_hat).sum(axis=0, dtype=np.float64)
        dbias[...] = dz.sum(axis=0, dtype=np.float64)
        if dx is not None:
            if uses_batch_statistics:
                dz = dz - (dbias + x_hat * dgain) / len(x)
            dx[...] = gain * inverse_std * dz

    # Losses. `grad_loss` is the gradient with respect to the scalar result.

    @recordable
    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        """`scale` times the sum of the rows' weighted losses. `y` is [row, value]: logits, for entropy and binary."""
        values, _ = formulas.loss_and_gradient(loss, y, target)
        out[...] = scale * (values if weights is None else values * weights).sum()

    @recordable
    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, grad_loss: Array, dy: Array
    ) -> None:
        _, gradient = formulas.loss_and_gradient(loss, y, target)
        dy[...] = scale * grad_loss * (gradient if weights is None else gradient * weights[:, None])

    # Optimizers

    @recordable
    def add_squares(self, x: Array, out: Array) -> None:
        """out += Σ x²"""
        out += np.square(x).sum()

    @recordable
    def clip_factor(self, squared_norm: Array, max_norm: float, out: Array) -> None:
        """The factor, at most 1, that brings a gradient of this squared norm within `max_norm`."""
        out[...] = np.minimum(1, max_norm / (np.sqrt(squared_norm) + CLIP_EPSILON))

    @recordable
    def blend(self, x: Array, rate: Array, average: Array) -> None:
        """One step of an exponential moving average, like `lerp_`."""
        average += rate[0] * (x - average)

    @recordable
    def update(
        self, update: Update, coefficients: Array, clip_factor: Array, dw: Array, w: Array, moment1: Array,
        moment2: Array,
    ) -> None:  # fmt: skip
        """One optimizer step, in place.

        `coefficients` is the learning rate, then Adam's bias corrections 1 / (1 - beta1^step) and 1 / (1 - beta2^step).
        """
        lr, bias_correction1, bias_correction2 = coefficients
        lr = update.lr_factor * lr
        grad = clip_factor * dw + update.l1 * np.sign(w) + update.l2 * w
        if update.rule in ("adam", "rmsprop"):
            moment2 += (1 - update.beta2) * (grad * grad - moment2)
            denominator = np.sqrt(moment2 * bias_correction2) + update.epsilon

        if update.rule == "gradient":  # SGD with the learning rate inside the momentum
            moment1[...] = lr * grad + update.momentum * moment1
            step = moment1
        elif update.rule == "adam":
            moment1 += (1 - update.momentum) * (grad - moment1)
            step = lr * bias_correction1 * moment1 / denominator
        else:  # "sgd" or "rmsprop"
            moment1[...] = update.momentum * moment1 + (grad / denominator if update.rule == "rmsprop" else grad)
            step = lr * moment1
        w -= lr * update.decay * w + step

    @recordable
    def add_rows(self, dy: Array, indices: Array, dw: Array, is_used: Array) -> None:
        """An embedding's sparse gradient: dw[indices] += dy, and is_used[indices] = 1. No other row is touched."""
        is_valid = (indices >= 0) & (indices < len(dw))
        np.add.at(dw, indices[is_valid], dy[is_valid])
        is_used[indices[is_valid]] = 1

    @recordable
    def update_rows(
        self, update: Update, coefficients: Array, clip_factor: Array, is_used: Array, dw: Array, w: Array,
        moment1: Array, moment2: Array,
    ) -> None:  # fmt: skip
        """`update` for the rows that are marked in `is_used`. It clears those marks, and those rows of `dw`."""
        rows = np.flatnonzero(is_used)
        copies = (w[rows], moment1[rows], moment2[rows])
        Backend.update(self, update, coefficients, clip_factor, dw[rows], *copies)
        w[rows], moment1[rows], moment2[rows] = copies
        dw[rows] = 0
        is_used[rows] = 0
