"""Every kernel in plain NumPy: the readable truth that the other backends are tested against.

A kernel takes contiguous buffers, inputs first, and overwrites its outputs; an output that is None is not wanted.
Images are [sample, row, column, channel]. In a backward kernel, `dv` is the loss's gradient with respect to `v`.
Whatever changes from step to step arrives in a buffer, so that a recorded call can be replayed.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netapix import limits
from netapix.backends import formulas, replay
from netapix.backends.formulas import by_group, padded, taps, viewed
from netapix.backends.functions import BINARY, UNARY, logistic
from netapix.backends.memory import Pool
from netapix.backends.replay import recordable
from netapix.backends.types import NORM_MOMENTUM, Array, FusedKernels, Loss, Shape, Update, View, Window


class Backend:
    name = "reference"
    xp: Any = np  # the array library that this backend's buffers belong to
    threads = 1
    fused: FusedKernels | None = None

    # Allocator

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

    def reachable(self, samples: Array) -> Array | None:
        """A data set where `gather` can read it, or None if it does not fit there."""
        return samples

    def compile(self, tape: replay.Tape) -> replay.Replay:
        return replay.in_sequence(tape.calls)

    def new_pool(self) -> Pool:
        """For the buffers of recordings."""
        return Pool()

    def require_memory(self, size: float, what: str, remedy: str) -> None:
        limits.require_memory(size, what, remedy)

    def synchronize(self) -> None:
        """Wait until every kernel has finished."""

    def identity(self) -> str:
        """Two backends of one identity give the same bits."""
        return f"{self.name} {self.xp.__version__}"

    # The primitives under Tensor's operators

    @recordable
    def unary(self, x: Array, function: str, out: Array) -> None:
        out[...] = UNARY[function].value(x)

    @recordable
    def unary_backward(self, saved: Array, dy: Array, function: str, dx: Array) -> None:
        dx[...] = dy * UNARY[function].derivative(saved)

    @recordable
    def binary(self, a: Array, b: Array, function: str, activation: str, out: Array) -> None:
        """`a` and `b` broadcast to the shape of `out`."""
        out[...] = UNARY[activation].value(BINARY[function](a, b))

    @recordable
    def reduce(self, x: Array, function: str, scale: float, out: Array) -> None:
        """`add`, `maximum` or `minimum` along the middle one of three axes, times `scale`."""
        ufunc: Any = BINARY[function]
        out[...] = scale * ufunc.reduce(x, axis=1, dtype=np.float64)

    @recordable
    def copy(self, x: Array, source: View, shape: Shape, target: View, out: Array) -> None:
        """Of float32 or int32. What lies outside the target stays."""
        viewed(out, shape, target)[...] = viewed(x, shape, source)

    @recordable
    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, out: Array) -> None:
        """Of the last two axes. The others broadcast."""
        out[...] = (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    @recordable
    def take(self, x: Array, indices: Array, out: Array) -> None:
        """Along the middle one of three axes. A negative index counts from the end; one out of range gives NaN."""
        valid = (indices >= -x.shape[1]) & (indices < x.shape[1])
        out[...] = np.where(valid[:, None], x[:, indices * valid], np.nan)

    @recordable
    def scatter_add(self, dy: Array, indices: Array, dx: Array) -> None:
        """The gradient of `take`."""
        valid = (indices >= -dx.shape[1]) & (indices < dx.shape[1])
        dx[...] = 0
        np.add.at(dx.swapaxes(0, 1), indices[valid], dy.swapaxes(0, 1)[valid])

    @recordable
    def cast(self, x: Array, out: Array) -> None:
        """To or from int32. What is no whole number in its range becomes the lowest, which is no valid index."""
        out[...] = np.where((x == np.rint(x)) & (abs(x) < 2**31), x, -(2**31)) if out.dtype == np.int32 else x

    # Feeding a step

    @recordable
    def fill(self, value: float, out: Array) -> None:
        out[...] = value

    @recordable
    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        out[...] = table[cursor[0]]

    @recordable
    def append(self, value: Array, cursor: Array, out: Array) -> None:
        out[cursor[0]] = value
        cursor += 1

    @recordable
    def gather(self, samples: Array, rows: Array, out: Array) -> None:
        """Fetch rows of `samples`, which may lie apart, as floats. Bytes are pixels, and are divided by 255."""
        out[...] = samples[rows] / np.float32(255) if samples.dtype == np.uint8 else samples[rows]

    @recordable
    def augment(self, x: Array, augmentations: Array, recolour: bool, nearest: bool, out: Array) -> None:
        """Change each image as its row says. Without `recolour`, it is only moved. `nearest` blends no pixels."""
        for image, augmentation, result in zip(x, augmentations, out, strict=True):
            result[...] = formulas.warped(image, augmentation, nearest)
            if recolour:
                result[...] = formulas.recoloured(result, augmentation)

    # Dropout

    @recordable
    def dropout(self, x: Array, key: Array, salt: int, rate: float, out: Array) -> None:
        """`key` is (seed, the first sample's place in its batch), in int32. A hash stands in for a generator."""
        seed, first = (int(word) % 2**32 for word in key)
        places = (np.arange(x.size) + first * x[0].size).astype(np.uint32).reshape(x.shape)
        noise = formulas.scramble(formulas.scramble(places) ^ np.uint32(seed ^ salt))
        out[...] = np.where(noise >> 8 >= round(rate * 2**24), x * (1 / (1 - rate)), 0)

    # Row by row

    @recordable
    def softmax(self, x: Array, out: Array) -> None:
        out[...] = np.exp(formulas.log_softmax(x))

    @recordable
    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        dx[...] = y * (dy - (y * dy).sum(axis=1, keepdims=True))

    @recordable
    def top_mask(self, x: Array, keep: int, out: Array) -> None:
        """One at each row's `keep` largest values, else zero. Of equal values, the earlier wins."""
        out[...] = 0
        np.put_along_axis(out, np.argsort(-x, axis=1, kind="stable")[:, :keep], 1, axis=1)

    # Layers with weights

    @recordable
    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        """`w` is [input, output]."""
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
        out: Array, winners: Array | None,
    ) -> None:  # fmt: skip
        """Cross-correlate with `w`, which is [filter, row, column, channel], max-pool by `pool`, and activate.

        If `w` has fewer channels than `x`, both the channels and the filters are split into groups that pair up.
        """
        _, rows, columns, filters = out.shape
        rows = rows * pool
        columns = columns * pool
        canvas, _ = padded(x, window, rows, columns)
        z = np.zeros((len(x), rows, columns, filters), x.dtype)
        groups = x.shape[3] // w.shape[3]
        weights = w.reshape(groups, filters // groups, -1, w.shape[3])
        for tap, pixels in enumerate(taps(canvas, window, rows, columns)):
            by_group(z, groups)[...] += by_group(pixels, groups) @ weights[:, :, tap].mT
        Backend.max_pool(self, z, Window(pool, pool, pool), out, winners)
        out[...] = UNARY[activation].value(out + (0 if b is None else b))

    @recordable
    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        _, rows, columns, filters = y.shape
        rows = rows * pool
        columns = columns * pool
        dz = dy * UNARY[activation].derivative(y)
        if winners is not None:
            pooled = dz
            dz = np.empty((len(x), rows, columns, filters), x.dtype)
            Backend.max_pool_backward(self, winners, pooled, Window(pool, pool, pool), dz)
        if db is not None:
            db[...] = dz.sum(axis=(0, 1, 2), dtype=np.float64)
        groups = x.shape[3] // w.shape[3]
        dz = by_group(dz, groups)
        by_tap = (groups, filters // groups, -1, w.shape[3])
        if dw is not None:
            for tap, pixels in enumerate(taps(padded(x, window, rows, columns)[0], window, rows, columns)):
                dw.reshape(by_tap)[:, :, tap] = dz.mT @ by_group(pixels, groups)
        if dx is not None:
            canvas, inside = padded(np.zeros_like(x), window, rows, columns)
            for tap, pixels in enumerate(taps(canvas, window, rows, columns)):
                pixels += (dz @ w.reshape(by_tap)[:, :, tap]).swapaxes(0, 1).reshape(pixels.shape)
            dx[...] = inside

    # Recurrence, over [sample, position, channel]

    @recordable
    def recur(
        self, cell: str, x: Array, w: Array, b: Array | None, mask: Array | None, reverse: bool,
        out: Array, gates: Array, kept: Array,
    ) -> None:  # fmt: skip
        """`x` is the input's share of the gates, and state·w + b the rest. Where `mask` is 0, the state stays.

        For the backward pass, an LSTM has its cell `kept`, and a GRU the state's share of its candidate.
        """
        h = c = np.zeros_like(out[:, 0])
        for step in range(x.shape[1])[:: -1 if reverse else 1]:
            z = h @ w + (0 if b is None else b)
            live = True if mask is None else mask[:, step, None] != 0
            if cell == "lstm":
                i, f, g, o = np.split(x[:, step] + z, 4, axis=1)
                opened = i, f, g, o = logistic(i), logistic(f), np.tanh(g), logistic(o)
                kept[:, step] = c = np.where(live, f * c + i * g, c)
                new = o * np.tanh(c)
            else:
                xr, xu, xn = np.split(x[:, step], 3, axis=1)
                hr, hu, kept[:, step] = np.split(z, 3, axis=1)
                r = logistic(xr + hr)
                u = logistic(xu + hu)
                n = np.tanh(xn + r * kept[:, step])
                opened, new = (r, u, n), n + u * (h - n)  # type: ignore[assignment]
            gates[:, step] = np.hstack(opened)
            out[:, step] = h = np.where(live, new, h)

    @recordable
    def recur_backward(
        self, cell: str, w: Array, mask: Array | None, reverse: bool, y: Array, gates: Array, kept: Array, dy: Array,
        dx: Array, dz: Array | None,
    ) -> None:  # fmt: skip
        """`dz` is the gradient of state·w + b. An LSTM has none, since it would equal `dx`."""
        steps = range(y.shape[1])[:: -1 if reverse else 1]
        dh = np.zeros_like(y[:, 0])
        dc = nothing = dh
        for place, step in reversed(list(enumerate(steps))):
            dh = dh + dy[:, step]
            live = 1 if mask is None else mask[:, step, None] != 0
            before = (kept if cell == "lstm" else y)[:, steps[place - 1]] if place else nothing
            if cell == "lstm":
                i, f, g, o = np.split(gates[:, step], 4, axis=1)
                t = np.tanh(kept[:, step])
                own = dc + dh * o * (1 - t * t)
                parts = own * g * i * (1 - i), own * before * f * (1 - f), own * i * (1 - g * g), dh * t * o * (1 - o)
                dx[:, step] = back = live * np.hstack(parts)
                dc = np.where(live, own * f, dc)
                dh = np.where(live, 0, dh)
            else:
                assert dz is not None
                r, u, n = np.split(gates[:, step], 3, axis=1)
                dn = dh * (1 - u) * (1 - n * n)
                du = dh * (before - n) * u * (1 - u)
                dr = dn * kept[:, step] * r * (1 - r)
                dx[:, step] = live * np.hstack([dr, du, dn])
                dz[:, step] = back = live * np.hstack([dr, du, dn * r])
                dh = np.where(live, dh * u, dh)
            dh = dh + back @ w.T

    # Pooling

    @recordable
    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        """`winners` gets the place of each maximum in its window, the first of equals."""
        canvas, _ = padded(x, window, out.shape[1], out.shape[2], -np.inf)
        candidates = np.stack(list(taps(canvas, window, *out.shape[1:3])))
        out[...] = candidates.max(axis=0)
        if winners is not None:
            winners[...] = candidates.argmax(axis=0)

    @recordable
    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        canvas, inside = padded(np.zeros_like(dx), window, *dy.shape[1:3])
        for tap, pixels in enumerate(taps(canvas, window, *dy.shape[1:3])):
            pixels += np.where(winners == tap, dy, 0)
        dx[...] = inside

    @recordable
    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """Average pooling, and the gradient of upsampling."""
        canvas, _ = padded(x.astype(np.float64), window, *out.shape[1:3])
        out[...] = scale * sum(taps(canvas, window, *out.shape[1:3]))

    @recordable
    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """The transpose of `sum_pool`: upsampling, and the gradient of average pooling."""
        canvas, inside = padded(np.zeros_like(out), window, *x.shape[1:3])
        for pixels in taps(canvas, window, *x.shape[1:3]):
            pixels += scale * x
        out[...] = inside

    # Normalisation, of [rows, channels]

    @recordable
    def moments(self, x: Array, mean: Array, variance: Array, running_mean: Array, running_variance: Array) -> None:
        """Measure each channel, and move the running figures towards the result."""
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
        activation: str, measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        """`measured` says that the mean and the variance are those of `x`, and so move with it."""
        inverse = 1 / np.sqrt(variance + epsilon)
        standard = (x - mean) * inverse
        z = standard * gain + bias
        function = UNARY[activation]
        dz = dy * function.derivative(z if function.saves == "input" else function.value(z))
        dgain[...] = (dz * standard).sum(axis=0, dtype=np.float64)
        dbias[...] = dz.sum(axis=0, dtype=np.float64)
        if dx is not None:
            dx[...] = gain * inverse * (dz - measured * (dbias + standard * dgain) / len(x))

    # Losses. `upstream` is the gradient with respect to the scalar result.

    @recordable
    def loss(self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, out: Array) -> None:
        """`scale` times the sum of the rows' weighted losses."""
        values, _ = formulas.losses(loss, y, target)
        out[...] = scale * (values if weights is None else values * weights).sum()

    @recordable
    def loss_backward(
        self, loss: Loss, y: Array, target: Array, weights: Array | None, scale: float, upstream: Array, dy: Array
    ) -> None:
        _, gradient = formulas.losses(loss, y, target)
        dy[...] = scale * upstream * (gradient if weights is None else gradient * weights[:, None])

    # Optimizers

    @recordable
    def add_squares(self, x: Array, out: Array) -> None:
        out += np.square(x).sum()

    @recordable
    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        """What brings a gradient with this sum of squares within the norm `limit`."""
        out[...] = np.minimum(1, limit / (np.sqrt(squares) + 1e-6))

    @recordable
    def blend(self, x: Array, share: Array, average: Array) -> None:
        average += share[0] * (x - average)

    @recordable
    def update(
        self, how: Update, coefficients: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array
    ) -> None:
        """`coefficients` is the rate, then Adam's two bias corrections. `mean` and `square` are the rule's state."""
        rate, mean_correction, square_correction = coefficients
        rate = how.lr_factor * rate
        g = factor * dw + how.l1 * np.sign(w) + how.l2 * w
        if how.rule in ("adam", "rmsprop"):
            square += (1 - how.beta2) * (g * g - square)
            root = np.sqrt(square * square_correction) + how.epsilon
        if how.rule == "gradient":
            mean[...] = rate * g + how.momentum * mean
            step = mean
        elif how.rule == "adam":
            mean += (1 - how.momentum) * (g - mean)
            step = rate * mean_correction * mean / root
        else:
            mean[...] = how.momentum * mean + (g / root if how.rule == "rmsprop" else g)
            step = rate * mean
        w -= rate * how.decay * w + step

    @recordable
    def add_rows(self, dy: Array, indices: Array, dw: Array, used: Array) -> None:
        """The gradient of taking rows, added to `dw`. `used` gets a 1 for each; no other row is touched."""
        valid = (indices >= 0) & (indices < len(dw))
        np.add.at(dw, indices[valid], dy[valid])
        used[indices[valid]] = 1

    @recordable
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
        """`update` for the rows that are `used`. It leaves `used`, and those rows of `dw`, at zero."""
        rows = np.flatnonzero(used)
        own = w[rows], mean[rows], square[rows]
        Backend.update(self, how, coefficients, factor, dw[rows], *own)
        w[rows], mean[rows], square[rows] = own
        dw[rows] = 0
        used[rows] = 0
