"""How a filter or a pool slides over an image."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from netapix.autograd.operands import whole
from netapix.backends.types import Window
from netapix.errors import ConfigError, ShapeError

# On every side; or (rows, columns) on both of their sides; or (top, left, bottom, right).
Padding: TypeAlias = int | Literal["same"] | Sequence[int]


def sides(padding: Padding, window: Window) -> tuple[int, int, int, int]:
    """Top, left, bottom and right. `same` puts an odd one last."""
    if isinstance(padding, str) and padding == "same":
        tall, wide = window.spanned()[:2]
        return (tall - 1) // 2, (wide - 1) // 2, tall // 2, wide // 2
    amounts = [whole(amount, "padding", 0) for amount in (padding if isinstance(padding, tuple | list) else [padding])]
    if len(amounts) not in (1, 2, 4):
        raise ConfigError(f"padding is one number, or rows and columns, or top, left, bottom and right, not {padding}")
    top, left, bottom, right = amounts * (4 // len(amounts))
    return top, left, bottom, right


def slide(height: int, width: int, window: Window, padding: Padding) -> tuple[Window, int, int]:
    """The window with its padding, and the rows and columns that it gives on an image."""
    top, left, bottom, right = sides(padding, window)
    tall, wide, stride = window.spanned()[:3]
    if tall > top + height + bottom or wide > left + width + right:
        padded = f" padded by {padding}" if padding else ""
        raise ShapeError(f"a {wide}x{tall} window does not fit a {width}x{height} image{padded}")
    rows = (top + height + bottom - tall) // stride + 1
    columns = (left + width + right - wide) // stride + 1
    return window._replace(top=top, left=left), rows, columns


def along_a_row(padding: Padding, size: int, dilation: int = 1) -> tuple[int, int, int, int]:
    """A sequence's padding, as that of an image of one row. Two numbers are what comes before it and after it."""
    if isinstance(padding, tuple | list) and len(padding) == 2:
        return sides((0, padding[0], 0, padding[1]), Window(1, size, 1))
    _, left, _, right = sides(padding, Window(1, size, 1, dilation=dilation))
    return 0, left, 0, right
