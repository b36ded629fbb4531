"""NumPy helpers of the reference kernels: losses, sliding windows, recurrent cells, hashing and image warps."""

from collections.abc import Iterator

import numpy as np

from netapix.backends.functions import logistic, softplus
from netapix.backends.types import COLOUR, ERASED, ERASED_GREY, SOURCE, Array, Loss, Shape, View, Window


def log_softmax(x: Array) -> Array:
    """ln(softmax(x)) along each row."""
    shifted_logits = x - x.max(axis=1, keepdims=True)
    return shifted_logits - np.log(np.exp(shifted_logits).sum(axis=1, keepdims=True))


def loss_and_gradient(loss: Loss, y: Array, target: Array) -> tuple[Array, Array]:
    """Each row's loss, and its gradient with respect to that row.

    `entropy` and `binary` take logits. `loss.cap` limits the cross-entropy that is reported, but not its gradient.
    """
    size = y.shape[1]
    if loss.kind == "entropy":
        target = target * (1 - loss.smoothing) + loss.smoothing / size
        log_probabilities = log_softmax(y)
        gradient = np.exp(log_probabilities) * target.sum(axis=1, keepdims=True) - target
        return (target * np.minimum(-log_probabilities, loss.cap)).sum(axis=1), gradient
    if loss.kind == "binary":
        target = target * (1 - loss.smoothing) + loss.smoothing / 2
        return (softplus(y) - y * target).mean(axis=1), (logistic(y) - target) / size
    if loss.kind == "mae":
        return np.abs(y - target).mean(axis=1), np.sign(y - target) / size
    return np.square(y - target).mean(axis=1), 2 * (y - target) / size


def strided_view(buffer: Array, shape: Shape, view: View) -> Array:
    byte_strides = [stride * buffer.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(buffer.reshape(-1)[view.offset :], shape, byte_strides)


def hash32(bits: Array) -> Array:
    """MurmurHash3's finaliser on uint32: each input bit flips about half of the output."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


# Sliding windows


def pad_images(images: Array, window: Window, out_height: int, out_width: int, value: float = 0) -> tuple[Array, Array]:
    """The images with enough padding for an output of this size, and the view of that array's unpadded interior."""
    batch_size, height, width, channels = images.shape
    span = window.extent()
    bottom = window.top + height  # `top` and `left` are the padding on those sides
    right = window.left + width
    padded_height = max(bottom, (out_height - 1) * window.stride + span.height)
    padded_width = max(right, (out_width - 1) * window.stride + span.width)
    padded = np.full_like(images, value, shape=(batch_size, padded_height, padded_width, channels))
    interior = padded[:, window.top : bottom, window.left : right]
    interior[...] = images
    return padded, interior


def tap_views(padded: Array, window: Window, out_height: int, out_width: int) -> Iterator[Array]:
    """For each tap (position in the window), row by row, a view of the pixel under it for every output."""
    for row in range(window.height):
        for column in range(window.width):
            pixels = padded[:, row * window.dilation :: window.stride, column * window.dilation :: window.stride]
            yield pixels[:, :out_height, :out_width]


def split_groups(values: Array, groups: int) -> Array:
    """Rearrange [..., channel] to [group, everything else, channel within the group]."""
    return values.reshape(-1, groups, values.shape[-1] // groups).swapaxes(0, 1)


# Recurrent cells. `input_gates` is x·W + b, and `hidden_gates` is h·U + b.


def lstm_cell(input_gates: Array, hidden_gates: Array, c: Array, is_active: Array | bool) -> tuple[Array, Array, Array]:
    """The new hidden state, the activated gates and the new cell state, which stays `c` unless `is_active`."""
    i, f, g, o = np.split(input_gates + hidden_gates, 4, axis=1)
    i = logistic(i)
    f = logistic(f)
    g = np.tanh(g)
    o = logistic(o)
    c = np.where(is_active, f * c + i * g, c)
    return o * np.tanh(c), np.hstack([i, f, g, o]), c


def lstm_cell_backward(gates: Array, c: Array, previous_c: Array, dh: Array, dc: Array) -> tuple[Array, Array]:
    """The gradients of the gates before their activations, and of the previous cell state."""
    i, f, g, o = np.split(gates, 4, axis=1)
    tanh_c = np.tanh(c)
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    di = dc * g * i * (1 - i)
    df = dc * previous_c * f * (1 - f)
    dg = dc * i * (1 - g * g)
    do = dh * tanh_c * o * (1 - o)
    return np.hstack([di, df, dg, do]), dc * f


def gru_cell(input_gates: Array, hidden_gates: Array, h: Array) -> tuple[Array, Array, Array]:
    """The new hidden state, the activated gates, and the hidden state's contribution to the candidate."""
    input_r, input_z, input_n = np.split(input_gates, 3, axis=1)
    hidden_r, hidden_z, hidden_n = np.split(hidden_gates, 3, axis=1)
    r = logistic(input_r + hidden_r)
    z = logistic(input_z + hidden_z)
    n = np.tanh(input_n + r * hidden_n)
    return n + z * (h - n), np.hstack([r, z, n]), hidden_n


def gru_cell_backward(gates: Array, hidden_n: Array, previous_h: Array, dh: Array) -> tuple[Array, Array, Array]:
    """The gradients of `input_gates`, of `hidden_gates`, and of the previous state along its direct path z·h."""
    r, z, n = np.split(gates, 3, axis=1)
    dn = dh * (1 - z) * (1 - n * n)
    dz = dh * (previous_h - n) * z * (1 - z)
    dr = dn * hidden_n * r * (1 - r)
    return np.hstack([dr, dz, dn]), np.hstack([dr, dz, dn * r]), dh * z


# Augmentation. An `augmentation` is one image's row of parameters, of which `SOURCE`, `COLOUR` and `ERASED` are slices.


def warp_image(image: Array, augmentation: Array, nearest: bool) -> Array:
    """An affine warp, sampled bilinearly or from the nearest pixel, with zeros beyond the outer pixels' edges."""
    size = np.reshape(image.shape[:2], (2, 1, 1))
    matrix = augmentation[SOURCE].reshape(2, 3, 1, 1)  # maps an output's (row, column, 1) to where it is sampled
    rows, columns = np.indices(image.shape[:2]).astype(image.dtype)
    coordinates = matrix[:, 0] * rows + matrix[:, 1] * columns + matrix[:, 2]
    is_inside = ((coordinates >= -0.5) & (coordinates <= size - 0.5)).all(axis=0)
    coordinates = coordinates.clip(0, size - 1)
    if nearest:
        coordinates = np.rint(coordinates)

    floors = coordinates.astype(int)
    top, left = floors
    bottom, right = np.minimum(floors + 1, size - 1)
    y_fraction, x_fraction = (coordinates - floors)[..., None]
    upper = image[top, left] + x_fraction * (image[top, right] - image[top, left])
    lower = image[bottom, left] + x_fraction * (image[bottom, right] - image[bottom, left])
    return np.where(is_inside[..., None], upper + y_fraction * (lower - upper), 0)


def recolour_image(image: Array, augmentation: Array) -> Array:
    """Colour jitter, and then random erasing."""
    gain, mix, offset = augmentation[COLOUR]
    top, left, bottom, right = augmentation[ERASED].astype(int)
    result = gain * image + mix * image.mean(axis=2, keepdims=True) + offset
    result[top:bottom, left:right] = ERASED_GREY
    return result
