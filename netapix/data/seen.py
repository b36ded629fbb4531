"""A digest of every input that a run has seen, kept in its folder, so that `evaluate` can tell a leak."""

import zlib
from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.formats import files
from netapix.streams import blocks

FILE = "params/inputs.crc"


def digest(values: Array) -> int:
    """Two checksums, since one would make a million rows collide by chance."""
    content = np.ascontiguousarray(values).data
    return zlib.crc32(content) << 32 | zlib.adler32(content)


def digests(samples: Samples) -> Array:
    if isinstance(crops := samples.first_input, Crops):
        return np.fromiter(map(digest, crops.images), "<u8")
    rows = (row for block in blocks(len(samples), samples.width) for row in samples.packed(block))
    return np.fromiter(map(digest, rows), "<u8")


def write(folder: Path, samples: Samples) -> None:
    files.write_whole(folder / FILE, np.unique(digests(samples)).tobytes())


def read(folder: Path) -> Array | None:
    return np.fromfile(folder / FILE, "<u8") if (folder / FILE).is_file() else None
