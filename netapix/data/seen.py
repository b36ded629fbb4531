"""A digest of every input that a run has seen, kept in its folder, so that `evaluate` can tell a leak."""

import zlib
from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.features.base import blocks
from netapix.formats import files

FILE = "params/inputs.crc"


def digest(values: Array) -> int:
    """Two checksums, since one would make a million rows collide by chance."""
    content = np.ascontiguousarray(values).data
    return zlib.crc32(content) << 32 | zlib.adler32(content)


def digests(inputs: Array | Crops) -> Array:
    rows = (
        inputs.images
        if isinstance(inputs, Crops)
        else (row for block in blocks(*inputs.shape) for row in inputs[block])
    )
    return np.fromiter(map(digest, rows), "<u8")


def write(folder: Path, inputs: Array) -> None:
    files.write_whole(folder / FILE, np.unique(digests(inputs)).tobytes())


def read(folder: Path) -> Array | None:
    return np.fromfile(folder / FILE, "<u8") if (folder / FILE).is_file() else None
