"""Helpers for long work on many items: progress reports, blocks, a parallel map, and arrays on disk."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from netapix.backends.types import Array
from netapix.formats.atomic import reporting_errors_as, scratch_file
from netapix.machine import cache_folder, usable_cores

T = TypeVar("T")
R = TypeVar("R")
Advance: TypeAlias = Callable[[int], None]  # it takes the number of further items that are done
Meter: TypeAlias = Callable[[str, int], contextlib.AbstractContextManager[Advance]]  # from a description and a total

BLOCK_VALUES = 2**20  # array elements in one block of rows
MIN_SECONDS_FOR_THREADS = 0.0007  # seconds for one item, above which threads are faster
TIMED_ITEMS = 5  # threads start once this many items in a row have been that slow
MAX_ITEMS_PER_BATCH = 8  # that one thread takes at a time

meter: ContextVar[Meter | None] = ContextVar("meter", default=None)  # the command line sets one; a library is silent


def progress(description: str | None, total: int) -> contextlib.AbstractContextManager[Advance]:
    """A progress bar for `total` items, if a `meter` is set and there is a `description`."""
    open_bar = meter.get()
    if open_bar and description:
        return open_bar(description, total)
    return contextlib.nullcontext(lambda count: None)


def batch_slices(count: int, size: int) -> Iterator[slice]:
    """Slices that cover `count` rows, `size` at a time."""
    return (slice(start, start + size) for start in range(0, count, size))


def block_slices(count: int, width: int, values: int = BLOCK_VALUES) -> Iterator[slice]:
    """Slices that cover `count` rows of some `width`, each with about `values` values."""
    return batch_slices(count, max(1, values // width))


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Like `itertools.batched` of Python 3.12, but it yields lists."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def parallel_map(
    function: Callable[[T], R], items: Iterable[T], total: int, description: str | None = None
) -> Iterator[R]:
    """`map` on all cores, in order. Threads are enough, because image decoders release the GIL.

    It starts on the calling thread, and moves to a pool only if items are slow. Quick ones, such as thumbnails, would
    spend longer passing the GIL around than decoding.
    """
    items = iter(items)
    durations = deque[float](maxlen=TIMED_ITEMS)
    with progress(description, total) as advance:
        for item in items:
            started = time.perf_counter()
            result = function(item)
            durations.append(time.perf_counter() - started)
            advance(1)
            yield result
            if len(durations) == durations.maxlen and min(durations) > MIN_SECONDS_FOR_THREADS:
                quarter_core_share = total // (4 * usable_cores())
                batch_size = max(1, min(MAX_ITEMS_PER_BATCH, quarter_core_share))
                yield from _map_on_threads(function, batched(items, batch_size), advance)


def _map_on_threads(function: Callable[[T], R], batches: Iterator[list[T]], advance: Advance) -> Iterator[R]:
    """Map over all `batches`, with two for each core in flight, so that memory stays bounded."""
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


def spill_to_disk(rows: Iterable[Array], width: int, dtype: DTypeLike = np.float32) -> Array:
    """Collect rows, single or in blocks, into a [sample, value] array that is memory-mapped on a temporary file."""
    import tempfile

    with scratch_file() as file, reporting_errors_as(cache_folder() or Path(tempfile.gettempdir())):
        for row in rows:
            file.write(np.ascontiguousarray(row, dtype).data)
        file.flush()
        if file.tell() == 0:  # an empty file cannot be mapped
            return np.empty((0, width), dtype)
        return np.asarray(np.memmap(file, dtype, "r")).reshape(-1, width)
