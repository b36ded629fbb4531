"""Reads IDX, the format of MNIST, plain or gzipped."""

import contextlib
import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from netapix.errors import DataError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
BLOCK_VALUES = 2**20
MAX_ITEM_SIZE = 2**24  # values in one item
_GZIP_MAGIC = b"\x1f\x8b"


class IdxFile:
    """An IDX file of `count` items, each of one `shape` and `dtype`. Opening it reads only the header.

    The header is two zero bytes, a type code, the number of axes, and each axis' length as a big-endian uint32.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            zeros, type_code, ndim = struct.unpack(">HBB", self._read_exactly(file, 4))
            if zeros or type_code not in _DTYPES or not 1 <= ndim <= 4:
                raise DataError(f"{path}: this is not an IDX file")
            self.count, *shape = struct.unpack(f">{ndim}I", self._read_exactly(file, 4 * ndim))
        self.shape = tuple(shape)
        self.dtype = np.dtype(_DTYPES[type_code])
        if self.count == 0 or not 0 < math.prod(shape) <= MAX_ITEM_SIZE:
            raise DataError(f"{path}: its header claims {self.count:,} items of shape {self.shape}")

    def blocks(self) -> Iterator[NDArray[Any]]:
        """The items in blocks of about a million values, each of shape [item, value]."""
        item_size = math.prod(self.shape)
        items_per_block = max(1, BLOCK_VALUES // item_size)
        with self._open() as file:
            self._read_exactly(file, 8 + 4 * len(self.shape))  # skips the header
            for start in range(0, self.count, items_per_block):
                item_count = min(items_per_block, self.count - start)
                content = self._read_exactly(file, item_count * item_size * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(-1, item_size)
            if file.read(1):  # reading to the end also makes gzip verify its checksum
                raise DataError(
                    f"{self.path}: there is more in it than the {self.count:,} items that its header claims"
                )

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        with self.path.open("rb") as file:
            try:
                is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
                yield gzip.GzipFile(fileobj=file) if is_gzipped else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise DataError(f"{self.path}: this archive is damaged: {error}") from None

    def _read_exactly(self, file: IO[bytes] | gzip.GzipFile, size: int) -> bytes:
        content = file.read(size)
        if len(content) < size:
            raise DataError(f"{self.path}: this file is cut short")
        return content
