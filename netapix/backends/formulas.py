"""The mathematics behind the reference kernels, as plain NumPy expressions."""

from collections.abc import Iterator

import numpy as np

from netapix.backends.functions import logistic, softplus
from netapix.backends.types import COLOUR, ERASED, SOURCE, Array, Loss, Shape, View, Window


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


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
            yield images[:, row * window.dilation :: window.stride, column * window.dilation :: window.stride][
                :, :rows, :columns
            ]


def padded(images: Array, window: Window, rows: int, columns: int, padding: float = 0) -> tuple[Array, Array]:
    """The images among enough padding for `rows` by `columns` windows, and a view of the images in there."""
    count, height, width, channels = images.shape
    window = window.spanned()
    bottom = window.top + height
    right = window.left + width
    full_height = max(bottom, (rows - 1) * window.stride + window.height)
    full_width = max(right, (columns - 1) * window.stride + window.width)
    canvas = np.full_like(images, padding, shape=(count, full_height, full_width, channels))
    inside = canvas[:, window.top : bottom, window.left : right]
    inside[...] = images
    return canvas, inside


def scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser on uint32: each input bit flips about half of the output."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def viewed(buffer: Array, shape: Shape, view: View) -> Array:
    strides = [stride * buffer.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(buffer.reshape(-1)[view.offset :], shape, strides)


def by_group(values: Array, groups: int) -> Array:
    """[..., channel] as [group, everything else, channel within the group]"""
    return values.reshape(-1, groups, values.shape[-1] // groups).swapaxes(0, 1)


def warped(image: Array, augmentation: Array, nearest: bool) -> Array:
    """Bilinear or from the nearest pixel, with zeros beyond the outer pixels' edges."""
    size = np.reshape(image.shape[:2], (2, 1, 1))
    matrix = augmentation[SOURCE].reshape(2, 3, 1, 1)
    rows, columns = np.indices(image.shape[:2]).astype(image.dtype)
    places = matrix[:, 0] * rows + matrix[:, 1] * columns + matrix[:, 2]
    inside = ((places >= -0.5) & (places <= size - 0.5)).all(axis=0)
    places = places.clip(0, size - 1)
    places = np.rint(places) if nearest else places
    top, left = before = places.astype(int)
    bottom, right = np.minimum(before + 1, size - 1)
    down, across = (places - before)[..., None]
    upper = image[top, left] + across * (image[top, right] - image[top, left])
    lower = image[bottom, left] + across * (image[bottom, right] - image[bottom, left])
    return np.where(inside[..., None], upper + down * (lower - upper), 0)


def recoloured(image: Array, augmentation: Array) -> Array:
    gain, mix, offset = augmentation[COLOUR]
    top, left, bottom, right = augmentation[ERASED].astype(int)
    result = gain * image + mix * image.mean(axis=2, keepdims=True) + offset
    result[top:bottom, left:right] = 0.5
    return result
