"""The mathematics behind the reference kernels, as plain NumPy expressions."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from netapix.backends.types import LEAK, Array, Loss, Window

_erf = np.frompyfunc(math.erf, 1, 1)


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * np.asarray(_erf(x / math.sqrt(2)), x.dtype)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


ACTIVATION: dict[str, Callable[[Array], Array]] = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x: np.where(x > 0, x, LEAK * x),
    "logistic": logistic,
    "th": np.tanh,
    "softplus": softplus,
    "gelu": lambda x: x * _normal_cdf(x),
}

# In terms of the output y; only GELU needs its input x.
SLOPE: dict[str, Callable[[Array], Array]] = {
    "linear": np.ones_like,
    "relu": lambda y: y > 0,
    "leaky": lambda y: np.where(y > 0, 1, LEAK).astype(y.dtype),
    "logistic": lambda y: y * (1 - y),
    "th": lambda y: 1 - y * y,
    "softplus": lambda y: -np.expm1(-y),
    "gelu": lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
}


def losses(loss: Loss, y: Array, target: Array) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to that row."""
    size = y.shape[1]
    if loss.kind == "entropy":
        target = target * (1 - loss.smoothing) + loss.smoothing / size
        log_p = log_softmax(y)
        gradient = np.exp(log_p) * target.sum(axis=1, keepdims=True) - target
        return (target * np.minimum(-log_p, loss.cap)).sum(axis=1), gradient
    if loss.kind == "binary":
        target = target * (1 - loss.smoothing) + loss.smoothing / 2
        return (softplus(y) - y * target).mean(axis=1), (logistic(y) - target) / size
    if loss.kind == "mae":
        return np.abs(y - target).mean(axis=1), np.sign(y - target) / size
    return np.square(y - target).mean(axis=1), 2 * (y - target) / size


def taps(images: Array, window: Window, rows: int, columns: int) -> Iterator[Array]:
    """For each place in the window, row by row, a view of the pixels that it covers as the window slides."""
    for row in range(window.height):
        for column in range(window.width):
            yield images[:, row :: window.stride, column :: window.stride][:, :rows, :columns]


def padded(images: Array, window: Window, rows: int, columns: int) -> tuple[Array, Array]:
    """The images among enough zeros for `rows` by `columns` windows, and a view of the images in there."""
    count, height, width, channels = images.shape
    bottom, right = window.top + height, window.left + width
    full_height = max(bottom, (rows - 1) * window.stride + window.height)
    full_width = max(right, (columns - 1) * window.stride + window.width)
    canvas = np.zeros_like(images, shape=(count, full_height, full_width, channels))
    inside = canvas[:, window.top : bottom, window.left : right]
    inside[...] = images
    return canvas, inside


def scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser on uint32: each input bit flips about half of the output."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
