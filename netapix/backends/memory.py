"""Aligned buffers that are recycled, because touching fresh pages costs more than most kernels do."""

import math
import threading
import weakref
from collections import deque

import numpy as np

from netapix.backends.types import Array, Shape

ALIGNMENT = 64  # bytes: one cache line, and the widest vector


def aligned(size: int) -> Array:
    """`size` uninitialised bytes that start on a cache line."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


class Pool:
    """Lends float32 buffers, and takes each back when its last view dies. Keeps at most `limit` idle bytes."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._idle: list[Array] = []
        # A buffer can die in any thread at any moment, even inside `lend`, so returns queue up without the lock.
        self._returned: deque[int] = deque()
        self._lent: dict[int, tuple[Array, weakref.ref[Array]]] = {}

    def lend(self, shape: Shape) -> Array:
        count = math.prod(shape)
        with self._lock:
            self._collect()
            block = self._take(4 * count)
            # NumPy makes every view of this array keep it alive, since its own base is no array.
            lease = np.frombuffer(block.data, np.float32, count)
            ticket, give_back = id(lease), self._returned.append
            self._collect()  # a lease that has just died may have had the same id
            self._lent[ticket] = block, weakref.ref(lease, lambda _: give_back(ticket))
        return lease.reshape(shape)

    def keep(self, buffer: Array) -> Array:
        """What to hold so that a buffer's memory lives on, yet can be lent again if it is this pool's."""
        block, lease = self._lent.get(id(buffer.base), (buffer, None))
        return block if lease and lease() is buffer.base else buffer

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._lent.pop(self._returned.popleft())[0])

    def _take(self, size: int) -> Array:
        # The block returned last is the likeliest to be in cache still.
        for index in reversed(range(len(self._idle))):
            if size <= self._idle[index].size <= 2 * size:
                return self._idle.pop(index)
        idle = sum(block.size for block in self._idle)
        while idle > self._limit or (len(self._idle) > 256 and self._limit < math.inf):
            idle -= self._idle.pop(0).size
        return aligned(size)
