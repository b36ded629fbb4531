"""Every kernel in plain NumPy: the readable truth that the other backends are tested against.

A kernel takes contiguous buffers, inputs first, and overwrites its outputs; an output that is None is not wanted.
Images are [sample, row, column, channel]. In a backward kernel, `dv` is the loss's gradient with respect to `v`.
Whatever changes from step to step arrives in a buffer, so that a recorded call can be replayed.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends import formulas, replay
from netapix.backends.formulas import ACTIVATION, SLOPE, padded, taps
from netapix.backends.replay import recordable
from netapix.backends.types import NORM_EPSILON, NORM_MOMENTUM, Array, Loss, Shape, Update, Window


class Backend:
    name = "reference"
    xp: Any = np  # the array library that this backend's buffers belong to
    threads = 1

    # Buffers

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

    def synchronize(self) -> None:
        """Wait until every kernel has finished."""

    # Moving data

    @recordable
    def fill(self, value: float, out: Array) -> None:
        out[...] = value

    @recordable
    def copy_columns(self, x: Array, start: int, count: int, out_start: int, out: Array) -> None:
        out[:, out_start : out_start + count] = x[:, start : start + count]

    @recordable
    def transpose(self, x: Array, out: Array) -> None:
        out[...] = x.T

    @recordable
    def take_row(self, table: Array, cursor: Array, out: Array) -> None:
        out[...] = table[cursor[0]]

    @recordable
    def append(self, value: Array, cursor: Array, out: Array) -> None:
        out[cursor[0]] = value
        cursor += 1

    @recordable
    def gather(self, samples: Array, picks: Array, out: Array) -> None:
        """Fetch rows of `samples`, which may be strided. A pick is (row, mirror, down, right), in int32.

        Only an `out` with the shape of images is mirrored and moved; zeros come in at the edges.
        """
        out[...] = samples[picks[:, 0]].reshape(out.shape)
        if out.ndim == 4:
            _, height, width, _ = out.shape
            for image, (_, mirror, down, right) in zip(out, picks.tolist(), strict=True):
                margin = max(abs(down), abs(right))
                framed = np.pad(image[:, ::-1] if mirror else image, [(margin, margin), (margin, margin), (0, 0)])
                image[...] = framed[margin - down :, margin - right :][:height, :width]

    # Element by element

    @recordable
    def add(self, a: Array, b: Array, activation: str, out: Array) -> None:
        out[...] = ACTIVATION[activation](a + b)

    @recordable
    def multiply(self, a: Array, b: Array, out: Array) -> None:
        out[...] = a * b

    @recordable
    def activate(self, x: Array, activation: str, out: Array) -> None:
        out[...] = ACTIVATION[activation](x)

    @recordable
    def activate_backward(self, y: Array, dy: Array, activation: str, dx: Array) -> None:
        """For `gelu`, pass the input as `y`."""
        dx[...] = dy * SLOPE[activation](y)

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

    @recordable
    def outer(self, a: Array, b: Array, out: Array) -> None:
        out[...] = (b[:, :, None] * a[:, None, :]).reshape(out.shape)

    @recordable
    def outer_backward(self, a: Array, b: Array, dy: Array, da: Array, db: Array) -> None:
        grid = dy.reshape(len(a), b.shape[1], a.shape[1])
        da[...] = (grid * b[:, :, None]).sum(axis=1)
        db[...] = (grid * a[:, None, :]).sum(axis=2)

    # Layers with weights

    @recordable
    def dense(self, x: Array, w: Array, b: Array | None, activation: str, out: Array) -> None:
        """`w` is [input, output]."""
        out[...] = ACTIVATION[activation](x @ w + (0 if b is None else b))

    @recordable
    def dense_backward(
        self, x: Array, w: Array, y: Array, dy: Array, activation: str,
        dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        dz = dy * SLOPE[activation](y)
        if dx is not None:
            dx[...] = dz @ w.T
        if dw is not None:
            dw[...] = x.T @ dz
        if db is not None:
            db[...] = dz.sum(axis=0)

    @recordable
    def convolve(
        self, x: Array, w: Array, b: Array | None, window: Window, activation: str, pool: int,
        out: Array, winners: Array | None,
    ) -> None:  # fmt: skip
        """Cross-correlate with `w`, which is [filter, row, column, channel], max-pool by `pool`, and activate."""
        _, rows, columns, filters = out.shape
        rows, columns = rows * pool, columns * pool
        canvas, _ = padded(x, window, rows, columns)
        z = np.zeros((len(x), rows, columns, filters), x.dtype)
        for tap, pixels in enumerate(taps(canvas, window, rows, columns)):
            z += np.tensordot(pixels, w[:, tap // window.width, tap % window.width], (3, 1))
        Backend.max_pool(self, z, Window(pool, pool, pool), out, winners)
        out[...] = ACTIVATION[activation](out + (0 if b is None else b))

    @recordable
    def convolve_backward(
        self, x: Array, w: Array, y: Array, winners: Array | None, dy: Array, window: Window, activation: str,
        pool: int, dx: Array | None, dw: Array | None, db: Array | None,
    ) -> None:  # fmt: skip
        _, rows, columns, filters = y.shape
        rows, columns = rows * pool, columns * pool
        dz = dy * SLOPE[activation](y)
        if winners is not None:
            pooled, dz = dz, np.empty((len(x), rows, columns, filters), x.dtype)
            Backend.max_pool_backward(self, winners, pooled, Window(pool, pool, pool), dz)
        if db is not None:
            db[...] = dz.sum(axis=(0, 1, 2))
        if dw is not None:
            for tap, pixels in enumerate(taps(padded(x, window, rows, columns)[0], window, rows, columns)):
                dw[:, tap // window.width, tap % window.width] = np.tensordot(dz, pixels, ((0, 1, 2), (0, 1, 2)))
        if dx is not None:
            canvas, inside = padded(np.zeros_like(x), window, rows, columns)
            for tap, pixels in enumerate(taps(canvas, window, rows, columns)):
                pixels += np.tensordot(dz, w[:, tap // window.width, tap % window.width], 1)
            dx[...] = inside

    # Pooling

    @recordable
    def max_pool(self, x: Array, window: Window, out: Array, winners: Array | None) -> None:
        """`winners` gets the place of each maximum in its window, the first of equals."""
        candidates = np.stack(list(taps(x, window, *out.shape[1:3])))
        out[...] = candidates.max(axis=0)
        if winners is not None:
            winners[...] = candidates.argmax(axis=0)

    @recordable
    def max_pool_backward(self, winners: Array, dy: Array, window: Window, dx: Array) -> None:
        dx[...] = 0
        for tap, pixels in enumerate(taps(dx, window, *dy.shape[1:3])):
            pixels += np.where(winners == tap, dy, 0)

    @recordable
    def sum_pool(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """Average pooling, and the gradient of upsampling."""
        out[...] = scale * sum(taps(x, window, *out.shape[1:3]))

    @recordable
    def spread(self, x: Array, window: Window, scale: float, out: Array) -> None:
        """The transpose of `sum_pool`: upsampling, and the gradient of average pooling."""
        out[...] = 0
        for pixels in taps(out, window, *x.shape[1:3]):
            pixels += scale * x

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
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, activation: str, out: Array
    ) -> None:
        out[...] = ACTIVATION[activation]((x - mean) * (gain / np.sqrt(variance + NORM_EPSILON)) + bias)

    @recordable
    def normalize_backward(
        self, x: Array, mean: Array, variance: Array, gain: Array, bias: Array, dy: Array, activation: str,
        measured: bool, dx: Array | None, dgain: Array, dbias: Array,
    ) -> None:  # fmt: skip
        """`measured` says that the mean and the variance are those of `x`, and so move with it."""
        inverse = 1 / np.sqrt(variance + NORM_EPSILON)
        standard = (x - mean) * inverse
        dz = dy * SLOPE[activation](ACTIVATION[activation](standard * gain + bias))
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

    @recordable
    def sparsity(self, x: Array, rho: float, weight: float, out: Array) -> None:
        mean = x.mean(axis=0).clip(1e-6, 1 - 1e-6)
        out[...] = weight * (rho * np.log(rho / mean) + (1 - rho) * np.log((1 - rho) / (1 - mean))).sum()

    @recordable
    def sparsity_backward(self, x: Array, rho: float, weight: float, upstream: Array, dx: Array) -> None:
        mean = x.mean(axis=0).clip(1e-6, 1 - 1e-6)
        dx[...] = weight * upstream * ((1 - rho) / (1 - mean) - rho / mean) / len(x)

    # Optimizers

    @recordable
    def add_squares(self, x: Array, out: Array) -> None:
        out += np.square(x).sum()

    @recordable
    def clip_factor(self, squares: Array, limit: float, out: Array) -> None:
        """What brings a gradient with this sum of squares within the norm `limit`."""
        out[...] = np.minimum(1, limit / (np.sqrt(squares) + 1e-6))

    @recordable
    def update(self, how: Update, pace: Array, factor: Array, dw: Array, w: Array, mean: Array, square: Array) -> None:
        """`pace` is the rate, then Adam's two bias corrections. `mean` and `square` are the rule's state."""
        rate, mean_correction, square_correction = pace
        g = factor * dw + how.l1 * np.sign(w) + how.l2 * w
        if how.rule in ("adam", "rmsprop"):
            square += (1 - how.memory) * (g * g - square)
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
