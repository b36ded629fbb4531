"""IDX, the format of MNIST, plain or gzipped."""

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

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
BLOCK_BYTES = 2**20
MOST_ITEM_VALUES = 2**24


class IdxFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            zeros, code, axes = struct.unpack(">HBB", self._read(file, 4))
            if zeros or code not in _TYPES or not 1 <= axes <= 4:
                raise DataError(f"{path}: this is not an IDX file")
            self.count, *shape = struct.unpack(f">{axes}I", self._read(file, 4 * axes))
        self.shape = tuple(shape)
        self.dtype = np.dtype(_TYPES[code])
        if self.count == 0 or not 0 < math.prod(shape) <= MOST_ITEM_VALUES:
            raise DataError(f"{path}: its header claims {self.count:,} items of shape {self.shape}")

    def blocks(self) -> Iterator[NDArray[Any]]:
        """The items, some at a time, as [item, value]."""
        size = math.prod(self.shape)
        step = max(1, BLOCK_BYTES // size)
        with self._open() as file:
            self._read(file, 8 + 4 * len(self.shape))
            for start in range(0, self.count, step):
                content = self._read(file, min(step, self.count - start) * size * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(-1, size)
            if file.read(1):  # reading to the end also makes gzip verify its checksum
                raise DataError(
                    f"{self.path}: there is more in it than the {self.count:,} items that its header claims"
                )

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise DataError(f"{self.path}: this archive is damaged: {error}") from None

    def _read(self, file: IO[bytes] | gzip.GzipFile, size: int) -> bytes:
        if len(content := file.read(size)) < size:
            raise DataError(f"{self.path}: this file is cut short")
        return content
