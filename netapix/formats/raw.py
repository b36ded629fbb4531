"""Reads and writes `.npi`, `.npo` and `.npt` files: little-endian float32 values with no header."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netapix import limits
from netapix.errors import DataError


def count_values(path: Path) -> int:
    """The number of float32 values in a file, from its size."""
    size = path.stat().st_size
    if size == 0 or size % 4:
        cause = "is empty" if size == 0 else f"has {size:,} bytes, which is no whole number of 4-byte values"
        raise DataError(f"{path}: this file {cause}")
    return size // 4


def read(path: Path, expected: int | None = None, explanation: str = "") -> NDArray[np.float32]:
    """One file's values. Raises if there are not `expected` many; `explanation` tells the user why that count."""
    size = path.stat().st_size
    if expected is not None and size != 4 * expected:
        raise DataError(f"{path}: expected {expected} values{explanation}, but found {size / 4:.15g}")
    if count_values(path) > limits.TENSOR_VALUES:
        raise DataError(f"{path}: {size // 4:,} values are too many for one sample")
    return np.frombuffer(path.read_bytes(), "<f4")


def map_packed(path: Path, width: int, explanation: str) -> NDArray[np.float32]:
    """Memory-map a file of samples, each of `width` values, as [sample, value]."""
    size = path.stat().st_size
    if size == 0 or size % (4 * width):
        raise DataError(
            f"{path}: expected samples of {width} values{explanation}, but found {size / 4:.15g} values, "
            "which is no whole number of them"
        )
    return np.asarray(np.memmap(path, "<f4", "r")).reshape(-1, width)


def to_bytes(values: NDArray[Any]) -> bytes:
    return values.astype("<f4", copy=False).tobytes()


def as_floats(values: NDArray[Any]) -> NDArray[Any]:
    """The values as floats. uint8 values are pixels, and are scaled to the range from 0 to 1."""
    return values / np.float32(255) if values.dtype == np.uint8 else values
