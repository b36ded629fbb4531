"""Ops that shrink or grow images, and maxout, which pools channels."""

from typing import Literal, TypeAlias

import numpy as np

from netapix.autograd.operands import Allocator, checked, tracked, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.autograd.windows import Padding, along_a_row, sides, slide
from netapix.backends.types import Array, Shape, Window
from netapix.errors import ConfigError, ShapeError

PoolSize: TypeAlias = int | Literal["global"]


def one_row(x: Tensor) -> Tensor:
    """Sequences as images."""
    return x.reshape(len(x), 1, *x.shape[1:]) if x.ndim == 3 else x


def pooled(shape: Shape, size: PoolSize, stride: int | None, padding: Padding = 0) -> tuple[Window, Shape]:
    """A pool's window on one image or sequence, and the image that it gives."""
    height, width, channels = shape if len(shape) == 3 else (1, *shape)
    if size == "global":
        if padding:
            raise ShapeError("a global pool takes no padding")
        return Window(height, width, 1), (1, 1, channels)
    window = Window(whole(size, "size"), size, whole(size if stride is None else stride, "stride"))
    if len(shape) == 2:
        window = window._replace(height=1)
        padding = along_a_row(padding, size)
    if max(sides(padding, window)) >= size:
        raise ShapeError(
            f"a {size}x{window.height} pool takes a padding of at most {size - 1}, or it would see nothing else"
        )
    if not padding and size > min(height, width):
        raise ShapeError(f"a {size}x{size} pool does not fit a {width}x{height} image")
    window, rows, columns = slide(height, width, window, padding)
    return window, (rows, columns, channels)


def _images_or_sequences(x: Operand) -> Tensor:
    x = checked(x, "images")
    return x if x.ndim == 3 else checked(x, "images", 4)


def _like(x: Tensor, y: Tensor) -> Tensor:
    return y.reshape(len(y), *y.shape[2:]) if x.ndim == 3 else y


def max_pool(x: Operand, size: PoolSize = 2, stride: int | None = None, *, padding: Padding = 0) -> Tensor:
    """The maximum of each window, of images or along sequences. `stride` defaults to `size`. The padding never wins."""
    x = _images_or_sequences(x)
    return _like(x, _maxima(one_row(x), *pooled(x.shape[1:], size, stride, padding)))


def maxout(x: Operand, pieces: int = 2) -> Tensor:
    """The maximum of each group of `pieces` neighbours along the last axis."""
    x = checked(x, "the input")
    pieces = whole(pieces, "pieces")
    if x.ndim == 0 or x.shape[-1] % pieces:
        raise ShapeError(f"the last axis of shape {x.shape} does not divide into groups of {pieces}")
    groups = x.shape[-1] // pieces
    maxima = _maxima(x.reshape(-1, 1, x.shape[-1], 1), Window(1, pieces, pieces), (1, groups, 1))
    return maxima.reshape(*x.shape[:-1], groups)


def _maxima(x: Tensor, window: Window, shape: Shape) -> Tensor:
    allocator = Allocator(x)
    before = x.shape
    y = allocator.empty((len(x), *shape))
    winners = allocator.empty(y.shape) if tracked(x) else None
    allocator.backend.max_pool(x.buffer, window, y, winners)

    def backward(dy: Array) -> list[Array]:
        assert winners is not None
        dx = allocator.empty(before)
        allocator.backend.max_pool_backward(winners, dy, window, dx)
        return [dx]

    return derive("max_pool", y, [x], backward, fresh=True, window=window)


def avg_pool(
    x: Operand, size: PoolSize = 2, stride: int | None = None, *, padding: Padding = 0, count_padding: bool = True
) -> Tensor:
    """The mean of each window. `stride` defaults to `size`. With `count_padding`, the padding counts as zeros."""
    given = _images_or_sequences(x)
    x = one_row(given)
    window, shape = pooled(given.shape[1:], size, stride, padding)
    y = _resample(x, window, 1 / (window.height * window.width), shape, shrink=True)
    if count_padding or not padding:
        return _like(given, y)

    def share_inside(axis: int) -> Array:
        starts = window.stride * np.arange(shape[axis]) - (window.top, window.left)[axis]
        return ((starts + window[axis]).clip(max=x.shape[1 + axis]) - starts.clip(min=0)) / window[axis]

    return _like(given, y / np.outer(share_inside(0), share_inside(1))[..., None])


def upsample(x: Operand, size: int = 2, *, mode: str = "nearest") -> Tensor:
    """Enlarge `size` times in both directions. `bilinear` is PyTorch's with `align_corners=False`."""
    x = checked(x, "images", 4)
    size = whole(size, "size")
    _, height, width, channels = x.shape
    if mode == "bilinear":
        return _stretched(_stretched(x, 2, size), 1, size)
    if mode != "nearest":
        raise ConfigError(f"the mode must be nearest or bilinear, not {mode!r}")
    return _resample(x, Window(size, size, size), 1, (height * size, width * size, channels), shrink=False)


def _stretched(x: Tensor, axis: int, times: int) -> Tensor:
    length = x.shape[axis]
    places = ((np.arange(length * times) + 0.5) / times - 0.5).clip(0, length - 1)
    before = x.take(np.floor(places), axis)
    after = x.take(np.ceil(places), axis)
    shares = (places % 1).reshape(-1, *[1] * (3 - axis))
    # Spelled out for each channel, the shares let the kernel sweep a whole row of pixels.
    return before + (after - before) * (shares.repeat(x.shape[3], 1) if axis == 2 else shares)


def _resample(x: Tensor, window: Window, scale: float, shape: Shape, shrink: bool) -> Tensor:
    """Summing windows and spreading over them are each other's gradient."""
    allocator = Allocator(x)
    before = x.shape

    def apply(values: Array, shrink: bool, shape: Shape) -> Array:
        out = allocator.empty(shape)
        (allocator.backend.sum_pool if shrink else allocator.backend.spread)(values, window, scale, out)
        return out

    y = apply(x.buffer, shrink, (len(x), *shape))
    name = "avg_pool" if shrink else "upsample"
    return derive(name, y, [x], lambda dy: [apply(dy, not shrink, before)], fresh=True, window=window)
