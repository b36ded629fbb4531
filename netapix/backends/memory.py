"""A caching allocator of aligned buffers, since touching fresh pages costs more than most kernels do."""

import math
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from netapix.backends.types import Array, Shape

ALIGNMENT = 64  # bytes: one cache line, and the widest vector
SIZES_PER_DOUBLING = 8  # block sizes from one power of two to the next; must itself be a power of two

_FLOAT_BYTES = 4


def aligned_bytes(size: int) -> Array:
    """`size` uninitialised bytes that start on a cache line."""
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size]


def _size_class(size: int) -> tuple[int, int]:
    """The smallest block size that holds `size` bytes, and the step to the next block size."""
    next_power_of_two = 2 ** (size - 1).bit_length()
    step = max(ALIGNMENT, next_power_of_two // (2 * SIZES_PER_DOUBLING))
    return max(1, math.ceil(size / step)) * step, step


class Pool:
    """Allocates float32 buffers from blocks of bytes, and reuses a block once the last view of its buffer has died.

    It takes no lock, which a fork could leave taken: each change is one operation on a list, a deque or a dict.
    """

    def __init__(self, max_idle_bytes: float = math.inf) -> None:
        self.size = 0  # bytes in all blocks, used or idle
        self._max_idle_bytes = max_idle_bytes
        self._idle_blocks: dict[int, list[Array]] = defaultdict(list)  # by size
        self._used_blocks: dict[int, tuple[Array, weakref.ref[Any]]] = {}  # by the id of the reference to the buffer
        self._dead_references: deque[weakref.ref[Any]] = deque()

    def allocate(self, shape: Shape) -> Array:
        """An uninitialised buffer."""
        count = math.prod(shape)
        self._reclaim_blocks()
        block = self._take_block(_FLOAT_BYTES * count)
        buffer = self._wrap_block(block, count)
        # The callback is no Python function, since a Ctrl-C that fell inside one would be lost.
        reference = weakref.ref(buffer, self._dead_references.append)
        self._used_blocks[id(reference)] = (block, reference)
        return buffer.reshape(shape)

    def storage_of(self, buffer: Array) -> Array:
        """The block under one of this pool's buffers, or else the buffer itself.

        Holding a block keeps its memory alive, but unlike holding the buffer, does not stop the pool from reusing it.
        """
        base = buffer if buffer.base is None else buffer.base
        for reference in weakref.getweakrefs(base):
            entry = self._used_blocks.get(id(reference))
            if entry is not None:
                block, _ = entry
                return block
        return buffer

    def _new_block(self, size: int) -> Array:
        return aligned_bytes(size)

    def _wrap_block(self, block: Array, count: int) -> Array:
        """A float32 array on the block's memory. Its own base is no array, so every view of it keeps it alive."""
        return np.frombuffer(block.data, np.float32, count)

    def _reclaim_blocks(self) -> None:
        while self._dead_references:
            try:
                block, _ = self._used_blocks.pop(id(self._dead_references.popleft()))
            except LookupError:  # another thread was first, or an interrupt cut the allocation short
                continue
            self._idle_blocks[block.size].append(block)

    def _take_block(self, size: int) -> Array:
        """An idle block of up to twice the size class, or else a new one."""
        min_size, step = _size_class(size)
        for block_size in range(min_size, 2 * min_size + 1, step):
            blocks = self._idle_blocks.get(block_size)
            if blocks:
                try:
                    return blocks.pop()  # the block returned last is the likeliest to be in cache still
                except IndexError:  # another thread was first
                    continue
        if self.size > self._max_idle_bytes:
            self._release_idle_blocks()
        block = self._new_block(min_size)
        self.size += block.size
        return block

    def _release_idle_blocks(self) -> None:
        """Drop all idle blocks, if together they exceed the limit."""
        idle_bytes = 0
        for blocks in list(self._idle_blocks.values()):  # copies, since other threads may change them
            idle_bytes += sum(block.size for block in list(blocks))
        if idle_bytes > self._max_idle_bytes:
            self._idle_blocks = defaultdict(list)
            self.size -= idle_bytes
