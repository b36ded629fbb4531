"""The padding and the output size of a convolution's or a pool's sliding window."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from netapix.autograd.operands import checked_int
from netapix.backends.types import Window
from netapix.errors import ConfigError, ShapeError

# One amount for all sides; or (top and bottom, left and right); or (top, left, bottom, right).
Padding: TypeAlias = int | Literal["same"] | Sequence[int]


def padding_sides(padding: Padding, window: Window) -> tuple[int, int, int, int]:
    """The padding as (top, left, bottom, right). Where `same` needs an odd total, the extra one comes last."""
    if isinstance(padding, str) and padding == "same":
        span = window.extent()
        return (span.height - 1) // 2, (span.width - 1) // 2, span.height // 2, span.width // 2
    values = padding if isinstance(padding, tuple | list) else [padding]
    amounts = [checked_int(value, "padding", minimum=0) for value in values]
    if len(amounts) not in (1, 2, 4):
        raise ConfigError(f"padding is one number, or rows and columns, or top, left, bottom and right, not {padding}")
    top, left, bottom, right = amounts * (4 // len(amounts))
    return top, left, bottom, right


def window_geometry(height: int, width: int, window: Window, padding: Padding) -> tuple[Window, int, int]:
    """The window with its top and left padding filled in, and the height and the width of its output on an image."""
    top, left, bottom, right = padding_sides(padding, window)
    span = window.extent()
    padded_height = top + height + bottom
    padded_width = left + width + right
    if span.height > padded_height or span.width > padded_width:
        padding_note = f" padded by {padding}" if padding else ""
        raise ShapeError(f"a {span.width}x{span.height} window does not fit a {width}x{height} image{padding_note}")
    out_height = (padded_height - span.height) // window.stride + 1
    out_width = (padded_width - span.width) // window.stride + 1
    return window._replace(top=top, left=left), out_height, out_width


def sequence_padding(padding: Padding, size: int, dilation: int = 1) -> tuple[int, int, int, int]:
    """A sequence's padding as (top, left, bottom, right) of a one-row image. A pair means (before, after)."""
    if isinstance(padding, tuple | list) and len(padding) == 2:
        before, after = padding
        return padding_sides((0, before, 0, after), Window(1, size, stride=1))
    _, left, _, right = padding_sides(padding, Window(1, size, stride=1, dilation=dilation))
    return 0, left, 0, right
