"""Long work on many items: on all cores, in order, in bounded memory, with its progress reported."""

import contextlib
import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends.types import Array
from netapix.formats.files import blamed_on, scratch_file
from netapix.machine import cache_folder, usable_cores

T = TypeVar("T")
R = TypeVar("R")
Advance: TypeAlias = Callable[[int], None]
Meter: TypeAlias = Callable[[str, int], contextlib.AbstractContextManager[Advance]]

BLOCK_VALUES = 2**20
WORTH_THREADS = 0.0007  # seconds an item

meter: ContextVar[Meter | None] = ContextVar("meter", default=None)  # the command line sets one; a library is silent


def progress(doing: str | None, total: int) -> contextlib.AbstractContextManager[Advance]:
    shown = meter.get()
    return shown(doing, total) if shown and doing else contextlib.nullcontext(lambda done: None)


def blocks(count: int, width: int, values: int = BLOCK_VALUES) -> Iterator[slice]:
    """Slices of `count` rows, each with about so many `values`."""
    step = max(1, values // width)
    return (slice(start, start + step) for start in range(0, count, step))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def in_parallel(function: Callable[[T], R], items: Iterable[T], total: int, doing: str | None = None) -> Iterator[R]:
    """`map` on all cores. Threads are enough, because image decoders release the GIL.

    Items as quick as thumbnails spend longer passing the GIL around than decoding, so they stay on this thread.
    """
    items = iter(items)
    times = deque[float](maxlen=5)
    with progress(doing, total) as advance:
        for item in items:
            started = time.perf_counter()
            result = function(item)
            times.append(time.perf_counter() - started)
            advance(1)
            yield result
            if len(times) == times.maxlen and min(times) > WORTH_THREADS:
                yield from _on_threads(function, batched(items, max(1, min(8, total // (4 * usable_cores())))), advance)


def _on_threads(function: Callable[[T], R], batches: Iterator[list[T]], advance: Advance) -> Iterator[R]:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(usable_cores())
    futures = (pool.submit(list, map(function, batch)) for batch in batches)
    try:
        pending = deque(itertools.islice(futures, 2 * usable_cores()))
        while pending:
            results = pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
            advance(len(results))
            yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def spill(rows: Iterable[Array], width: int, dtype: DTypeLike = np.float32) -> Array:
    """Rows, singly or in blocks, as [sample, value] on a nameless file, whose pages the system can take back."""
    with scratch_file() as file, blamed_on(cache_folder() or Path(tempfile.gettempdir())):
        for row in rows:
            file.write(np.ascontiguousarray(row, dtype).data)
        file.flush()
        return (
            np.asarray(np.memmap(file, dtype, "r")).reshape(-1, width) if file.tell() else np.empty((0, width), dtype)
        )
