"""NumPy's indices, taken apart into what the primitives can do."""

import operator
from typing import Any, NamedTuple

from netapix.backends.types import Shape, View


class Selection(NamedTuple):
    """A basic index: what it keeps of each axis, and its result's shape."""

    ranges: tuple[range, ...]
    shape: Shape

    @property
    def lengths(self) -> Shape:
        return tuple(map(len, self.ranges))

    def view(self, shape: Shape) -> View:
        pairs = list(zip(self.ranges, View.whole(shape).strides, strict=True))
        return View(
            sum(kept.start * stride for kept, stride in pairs), tuple(kept.step * stride for kept, stride in pairs)
        )


def is_basic(part: Any) -> bool:
    whole = hasattr(part, "__index__") and not isinstance(part, bool) and not getattr(part, "ndim", 0)
    return part is None or part is ... or isinstance(part, slice) or (whole and getattr(part, "dtype", int) != bool)  # noqa: E721


def spelled_out(parts: tuple[Any, ...], ndim: int) -> list[Any]:
    """With a part for every axis, and no ellipsis."""
    missing = ndim - sum(part is not None and part is not ... for part in parts)
    places = [place for place, part in enumerate(parts) if part is ...] or [len(parts)]
    if missing < 0 or len(places) > 1:
        raise IndexError(f"too many indices for a tensor of {ndim} axes")
    return [*parts[: places[0]], *[slice(None)] * missing, *parts[places[0] + 1 :]]


def selection(parts: tuple[Any, ...], shape: Shape) -> Selection:
    ranges: list[range] = []
    lengths: list[int] = []
    for part in spelled_out(parts, len(shape)):
        if part is None:
            lengths.append(1)
        elif isinstance(part, slice):
            ranges.append(range(shape[len(ranges)])[part])
            lengths.append(len(ranges[-1]))
        else:
            index = operator.index(part)
            length = shape[len(ranges)]
            if not -length <= index < length:
                raise IndexError(f"index {index} is out of bounds for axis {len(ranges)} with size {length}")
            ranges.append(range(index % length, index % length + 1))
    return Selection(tuple(ranges), tuple(lengths))
