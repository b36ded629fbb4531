"""Aligned buffers that are recycled, because touching fresh pages costs more than most kernels do."""

import math
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from netapix.backends.types import Array, Shape

ALIGNMENT = 64  # bytes: one cache line, and the widest vector
SIZES_PER_DOUBLING = 8  # a power of two


def aligned(size: int) -> Array:
    """`size` uninitialised bytes that start on a cache line."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


def _size_class(size: int) -> tuple[int, int]:
    """The least size of block that holds `size` bytes, and the step to the next size."""
    step = max(ALIGNMENT, 2 ** (size - 1).bit_length() // (2 * SIZES_PER_DOUBLING))
    return max(1, -(-size // step)) * step, step


class Pool:
    """Lends float32 buffers, and takes each back when its last view dies. Keeps about `limit` idle bytes at most.

    It takes no lock, which a fork could leave taken: each change is one operation on a list, a deque or a dict.
    """

    def __init__(self, limit: float = math.inf) -> None:
        self.size = 0  # bytes in all of its blocks
        self._limit = limit
        self._idle: dict[int, list[Array]] = defaultdict(list)  # by size
        self._lent: dict[int, tuple[Array, weakref.ref[Any]]] = {}  # by the reference's id
        self._returned: deque[weakref.ref[Any]] = deque()

    def lend(self, shape: Shape) -> Array:
        count = math.prod(shape)
        self._collect()
        block = self._take(4 * count)
        lease = self._lease(block, count)
        # The callback is no Python function, since a Ctrl-C that fell inside one would be lost.
        reference = weakref.ref(lease, self._returned.append)
        self._lent[id(reference)] = block, reference
        return lease.reshape(shape)

    def keep(self, buffer: Array) -> Array:
        """What to hold so that a buffer's memory lives on, yet can be lent again if it is this pool's."""
        for reference in weakref.getweakrefs(buffer if buffer.base is None else buffer.base):
            if loan := self._lent.get(id(reference)):
                return loan[0]
        return buffer

    def _allocate(self, size: int) -> Array:
        return aligned(size)

    def _lease(self, block: Array, count: int) -> Array:
        """An array on the block's memory that every view of it keeps alive, as its own base is no array."""
        return np.frombuffer(block.data, np.float32, count)

    def _collect(self) -> None:
        while self._returned:
            try:
                block, _ = self._lent.pop(id(self._returned.popleft()))
            except LookupError:  # another thread was first, or an interrupt cut the loan short
                continue
            self._idle[block.size].append(block)

    def _take(self, size: int) -> Array:
        least, step = _size_class(size)
        for candidate in range(least, 2 * least + 1, step):
            if blocks := self._idle.get(candidate):
                try:
                    return blocks.pop()  # the block returned last is the likeliest to be in cache still
                except IndexError:
                    continue
        if self.size > self._limit:
            self._trim()
        block = self._allocate(least)
        self.size += block.size
        return block

    def _trim(self) -> None:
        idle = sum(block.size for blocks in list(self._idle.values()) for block in blocks[:])
        if idle > self._limit:
            self._idle, self.size = defaultdict(list), self.size - idle
