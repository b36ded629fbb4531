"""Parses NumPy-style indices into the strided views and integer arrays that the primitives take."""

import math
import operator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netapix.autograd.storage import TensorBase
from netapix.backends.types import Array, Shape, View

Index: TypeAlias = tuple[Any, ...]  # what stands between the brackets, with an item for each comma-separated part

_MAX_INDEX = 2**62  # safely within int64


class BasicIndex(NamedTuple):
    """An index of integers, slices, None and an ellipsis, resolved against a shape."""

    ranges: tuple[range, ...]  # the selected positions on each axis of the input
    shape: Shape  # of the result: an integer drops its axis, and None adds one

    @property
    def lengths(self) -> Shape:
        return tuple(map(len, self.ranges))

    def view(self, input_shape: Shape) -> View:
        """The offset and strides of the selected values within a contiguous input."""
        axes = list(zip(self.ranges, View.contiguous(input_shape).strides, strict=True))
        offset = sum(positions.start * stride for positions, stride in axes)
        strides = tuple(positions.step * stride for positions, stride in axes)
        return View(offset, strides)


def is_basic(item: Any) -> bool:
    """True for an integer, a slice, None or an ellipsis; False for what NumPy calls an advanced index."""
    if item is None or item is ... or isinstance(item, slice):
        return True
    is_scalar = not getattr(item, "ndim", 0)
    is_bool = isinstance(item, bool) or getattr(item, "dtype", int) == np.bool_
    return hasattr(item, "__index__") and is_scalar and not is_bool


def is_boolean(item: Any) -> bool:
    """True for a mask. A tensor stores booleans as ones and zeros, so it has a flag in place of a bool dtype."""
    if isinstance(item, TensorBase):
        return item._is_mask
    return np.asarray(item).dtype == bool


def expand_ellipsis(index: Index, ndim: int) -> list[Any]:
    """The index with an item for every axis. Full slices replace the ellipsis, or else are added at the end."""
    missing_count = ndim - sum(item is not None and item is not ... for item in index)
    ellipses = [position for position, item in enumerate(index) if item is ...]
    if missing_count < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of {ndim} axes")
    position = ellipses[0] if ellipses else len(index)
    full_slices = [slice(None)] * missing_count
    return [*index[:position], *full_slices, *index[position + 1 :]]


def parse_basic_index(index: Index, shape: Shape) -> BasicIndex:
    """Resolve an index of integers, slices, None and an ellipsis into a range for each axis."""
    ranges: list[range] = []
    output_shape: list[int] = []
    for item in expand_ellipsis(index, len(shape)):
        if item is None:
            output_shape.append(1)
            continue
        axis = len(ranges)
        length = shape[axis]
        if isinstance(item, slice):
            positions = range(length)[item]
            ranges.append(positions)
            output_shape.append(len(positions))
        else:
            position = operator.index(item)
            if not -length <= position < length:
                raise IndexError(f"index {position} is out of bounds for axis {axis} with size {length}")
            start = position % length
            ranges.append(range(start, start + 1))
    return BasicIndex(tuple(ranges), tuple(output_shape))


def check_indices(indices: Array, axis: int, length: int) -> Array:
    """The indices as int32. Raises `IndexError` unless all are integers within an axis of this length."""
    indices = _to_integers(indices)
    out_of_bounds = indices[(indices < -length) | (indices >= length)]
    if out_of_bounds.size:
        raise IndexError(f"index {out_of_bounds[0]} is out of bounds for axis {axis} with size {length}")
    return indices.astype(np.int32)


def to_numpy_index(index: Index) -> Index:
    """The index with each tensor replaced by an array of booleans or integers."""
    return tuple(_to_index_array(item) if isinstance(item, TensorBase) else item for item in index)


def flat_indices(shape: Shape) -> Array:
    """An array of this shape in which each element is its own offset."""
    return np.arange(math.prod(shape)).reshape(shape)


def _to_index_array(tensor: TensorBase) -> Array:
    values = tensor.numpy()
    return values.astype(bool) if tensor._is_mask else _to_integers(values)


def _to_integers(indices: Array) -> Array:
    """The indices as int64. Floats are accepted if they are whole, since a tensor may hold its indices as floats."""
    if indices.dtype.kind not in "biuf" or not (abs(indices) < _MAX_INDEX).all() or (indices % 1).any():
        raise IndexError("indices must be whole numbers")
    return indices.astype(np.int64)
