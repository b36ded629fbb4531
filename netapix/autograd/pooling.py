"""Ops that shrink or grow images, and maxout, which pools channels."""

from typing import Literal, TypeAlias

from netapix.autograd.operands import Buffers, checked, tracked, whole
from netapix.autograd.tensor import Operand, Tensor, derive
from netapix.backends.types import Array, Shape, Window
from netapix.errors import ShapeError

PoolSize: TypeAlias = int | Literal["global"]


def pooled(shape: Shape, size: PoolSize, stride: int | None) -> tuple[Window, Shape]:
    """A pool's window on one image, and the shape that it gives."""
    height, width, channels = shape
    if size == "global":
        return Window(height, width, 1), (1, 1, channels)
    size, stride = whole(size, "size"), whole(size if stride is None else stride, "stride")
    if size > min(height, width):
        raise ShapeError(f"a {size}x{size} pool does not fit a {width}x{height} image")
    return Window(size, size, stride), ((height - size) // stride + 1, (width - size) // stride + 1, channels)


def max_pool(x: Operand, size: PoolSize = 2, stride: int | None = None) -> Tensor:
    """The maximum of each window. `stride` defaults to `size`."""
    x = checked(x, "images", 4)
    return _maxima(x, *pooled(x.shape[1:], size, stride))


def maxout(x: Operand, pieces: int = 2) -> Tensor:
    """The maximum of each group of `pieces` neighbours along the last axis."""
    x, pieces = checked(x, "the input"), whole(pieces, "pieces")
    if x.ndim == 0 or x.shape[-1] % pieces:
        raise ShapeError(f"the last axis of shape {x.shape} does not divide into groups of {pieces}")
    groups = x.shape[-1] // pieces
    maxima = _maxima(x.reshape(-1, 1, x.shape[-1], 1), Window(1, pieces, pieces), (1, groups, 1))
    return maxima.reshape(*x.shape[:-1], groups)


def _maxima(x: Tensor, window: Window, shape: Shape) -> Tensor:
    make, before = Buffers(x), x.shape
    y = make.new((len(x), *shape))
    winners = make.new(y.shape) if tracked(x) else None
    make.backend.max_pool(x.data, window, y, winners)

    def backward(dy: Array) -> list[Array]:
        assert winners is not None
        dx = make.new(before)
        make.backend.max_pool_backward(winners, dy, window, dx)
        return [dx]

    return derive(y, make.backend, [x], backward, fresh=True)


def avg_pool(x: Operand, size: PoolSize = 2, stride: int | None = None) -> Tensor:
    """The mean of each window. `stride` defaults to `size`."""
    x = checked(x, "images", 4)
    window, shape = pooled(x.shape[1:], size, stride)
    return _resample(x, window, 1 / (window.height * window.width), shape, shrink=True)


def upsample(x: Operand, size: int = 2) -> Tensor:
    """Repeat each pixel `size` times in both directions."""
    x, size = checked(x, "images", 4), whole(size, "size")
    _, height, width, channels = x.shape
    return _resample(x, Window(size, size, size), 1, (height * size, width * size, channels), shrink=False)


def _resample(x: Tensor, window: Window, scale: float, shape: Shape, shrink: bool) -> Tensor:
    """Summing windows and spreading over them are each other's gradient."""
    make, before = Buffers(x), x.shape

    def apply(values: Array, shrink: bool, shape: Shape) -> Array:
        out = make.new(shape)
        (make.backend.sum_pool if shrink else make.backend.spread)(values, window, scale, out)
        return out

    y = apply(x.data, shrink, (len(x), *shape))
    return derive(y, make.backend, [x], lambda dy: [apply(dy, not shrink, before)], fresh=True)
