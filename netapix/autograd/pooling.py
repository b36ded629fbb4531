"""Max and average pooling, upsampling, and maxout, which pools over channels."""

from typing import Literal, TypeAlias

import numpy as np

from netapix.autograd.operands import Allocator, as_float_tensor, checked_int, needs_grad
from netapix.autograd.tensor import Operand, Tensor, record_op
from netapix.autograd.windows import Padding, padding_sides, sequence_padding, window_geometry
from netapix.backends.types import Array, Shape, Window
from netapix.errors import ConfigError, ShapeError

PoolSize: TypeAlias = int | Literal["global"]


def sequences_as_images(x: Tensor) -> Tensor:
    """Reshape sequences, [sample, position, channel], to images of one row. Images are returned as they are."""
    return x.reshape(len(x), 1, *x.shape[1:]) if x.ndim == 3 else x


def images_as_sequences(x: Tensor) -> Tensor:
    """Reshape images of one row to sequences, [sample, position, channel]."""
    return x.reshape(len(x), *x.shape[2:])


def pool_geometry(shape: Shape, size: PoolSize, stride: int | None, padding: Padding = 0) -> tuple[Window, Shape]:
    """A pool's window on one image or sequence of `shape`, and its output's (height, width, channels)."""
    height, width, channels = shape if len(shape) == 3 else (1, *shape)
    if size == "global":
        if padding:
            raise ShapeError("a global pool takes no padding")
        return Window(height, width, stride=1), (1, 1, channels)

    window_height = checked_int(size, "size")
    stride = checked_int(size if stride is None else stride, "stride")
    window = Window(window_height, size, stride)
    is_sequence = len(shape) == 2
    if is_sequence:
        window = window._replace(height=1)
        padding = sequence_padding(padding, size)
    if max(padding_sides(padding, window)) >= size:
        raise ShapeError(
            f"a {size}x{window.height} pool takes a padding of at most {size - 1}, or it would see nothing else"
        )
    is_unpadded_image = not is_sequence and not padding  # `window_geometry` checks that the window fits any other input
    if is_unpadded_image and size > min(height, width):
        raise ShapeError(f"a {size}x{size} pool does not fit a {width}x{height} image")
    window, out_height, out_width = window_geometry(height, width, window, padding)
    return window, (out_height, out_width, channels)


def _as_images_or_sequences(x: Operand) -> Tensor:
    x = as_float_tensor(x, "images")
    return x if x.ndim == 3 else as_float_tensor(x, "images", ndim=4)


def max_pool(x: Operand, size: PoolSize = 2, stride: int | None = None, *, padding: Padding = 0) -> Tensor:
    """The maximum of each window, of images or along sequences. `stride` defaults to `size`. The padding never wins."""
    x = _as_images_or_sequences(x)
    window, output_shape = pool_geometry(x.shape[1:], size, stride, padding)
    y = _max_pool_images(sequences_as_images(x), window, output_shape)
    return images_as_sequences(y) if x.ndim == 3 else y


def maxout(x: Operand, pieces: int = 2) -> Tensor:
    """The maximum of each group of `pieces` neighbours along the last axis."""
    x = as_float_tensor(x, "the input")
    pieces = checked_int(pieces, "pieces")
    if x.ndim == 0 or x.shape[-1] % pieces:
        raise ShapeError(f"the last axis of shape {x.shape} does not divide into groups of {pieces}")
    group_count = x.shape[-1] // pieces
    images = x.reshape(-1, 1, x.shape[-1], 1)  # the last axis becomes the width
    maxima = _max_pool_images(images, Window(1, pieces, stride=pieces), (1, group_count, 1))
    return maxima.reshape(*x.shape[:-1], group_count)


def _max_pool_images(x: Tensor, window: Window, output_shape: Shape) -> Tensor:
    allocator = Allocator(x)
    input_shape = x.shape
    output = allocator.empty((len(x), *output_shape))
    argmax = allocator.empty(output.shape) if needs_grad(x) else None
    allocator.backend.max_pool(x.buffer, window, output, argmax)

    def backward(grad_output: Array) -> list[Array]:
        assert argmax is not None
        grad_input = allocator.empty(input_shape)
        allocator.backend.max_pool_backward(argmax, grad_output, window, grad_input)
        return [grad_input]

    return record_op("max_pool", output, [x], backward, owns_gradients=True, window=window)


def avg_pool(
    x: Operand, size: PoolSize = 2, stride: int | None = None, *, padding: Padding = 0, count_padding: bool = True
) -> Tensor:
    """The mean of each window. `stride` defaults to `size`. With `count_padding`, the padding counts as zeros."""
    x = _as_images_or_sequences(x)
    images = sequences_as_images(x)
    window, output_shape = pool_geometry(x.shape[1:], size, stride, padding)
    window_area = window.height * window.width
    y = _resample(images, window, output_shape, scale=1 / window_area, is_pooling=True)
    if padding and not count_padding:
        _, height, width, _ = images.shape
        out_height, out_width, _ = output_shape
        row_fractions = _unpadded_fractions(height, out_height, window.height, window.stride, window.top)
        column_fractions = _unpadded_fractions(width, out_width, window.width, window.stride, window.left)
        y = y / np.outer(row_fractions, column_fractions)[..., None]
    return images_as_sequences(y) if x.ndim == 3 else y


def _unpadded_fractions(length: int, out_length: int, size: int, stride: int, padding: int) -> Array:
    """For each window along one axis, the fraction of it that lies on the image."""
    starts = stride * np.arange(out_length) - padding
    return ((starts + size).clip(max=length) - starts.clip(min=0)) / size


def upsample(x: Operand, size: int = 2, *, mode: str = "nearest") -> Tensor:
    """Enlarge `size` times in both directions. `bilinear` is PyTorch's with `align_corners=False`."""
    x = as_float_tensor(x, "images", ndim=4)
    size = checked_int(size, "size")
    if mode == "bilinear":
        widened = _interpolate_linear(x, axis=2, factor=size)
        return _interpolate_linear(widened, axis=1, factor=size)
    if mode != "nearest":
        raise ConfigError(f"the mode must be nearest or bilinear, not {mode!r}")
    _, height, width, channels = x.shape
    output_shape = (height * size, width * size, channels)
    return _resample(x, Window(size, size, stride=size), output_shape, scale=1, is_pooling=False)


def _interpolate_linear(x: Tensor, axis: int, factor: int) -> Tensor:
    """Enlarge images along the rows (axis 1) or the columns (axis 2)."""
    length = x.shape[axis]
    coordinates = ((np.arange(length * factor) + 0.5) / factor - 0.5).clip(0, length - 1)
    lower = x.take(np.floor(coordinates), axis)
    upper = x.take(np.ceil(coordinates), axis)
    fractions = coordinates % 1
    # Repeated for each channel, the columns' weights let the kernel sweep a whole row of pixels.
    weights = fractions[:, None].repeat(x.shape[3], axis=1) if axis == 2 else fractions[:, None, None]
    return lower + (upper - lower) * weights


def _resample(x: Tensor, window: Window, output_shape: Shape, scale: float, is_pooling: bool) -> Tensor:
    """Sum each window if `is_pooling`, and else spread each pixel over its window. Both multiply by `scale`."""
    allocator = Allocator(x)
    input_shape = x.shape
    backend = allocator.backend
    forward_kernel = backend.sum_pool if is_pooling else backend.sum_unpool
    backward_kernel = backend.sum_unpool if is_pooling else backend.sum_pool
    output = allocator.empty((len(x), *output_shape))
    forward_kernel(x.buffer, window, scale, output)

    def backward(grad_output: Array) -> list[Array]:
        grad_input = allocator.empty(input_shape)
        backward_kernel(grad_output, window, scale, grad_input)
        return [grad_input]

    name = "avg_pool" if is_pooling else "upsample"
    return record_op(name, output, [x], backward, owns_gradients=True, window=window)
