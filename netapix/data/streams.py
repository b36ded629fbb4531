"""Long work on many items: on all cores, in order, in bounded memory, with its progress reported."""

import contextlib
import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import IO, TypeAlias, TypeVar

import numpy as np

from netapix.backends.types import Array
from netapix.formats.files import blamed_on
from netapix.machine import cache_folder, usable_cores

T = TypeVar("T")
R = TypeVar("R")
Advance: TypeAlias = Callable[[int], None]
Meter: TypeAlias = Callable[[str, int], contextlib.AbstractContextManager[Advance]]

meter: ContextVar[Meter | None] = ContextVar("meter", default=None)  # the command line sets one; a library is silent


def progress(doing: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    shown = meter.get()
    return shown(doing, total) if shown else contextlib.nullcontext(lambda done: None)


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def in_parallel(function: Callable[[T], R], items: Iterable[T], total: int, doing: str) -> Iterator[R]:
    """`map` on threads, which is enough because image decoders release the GIL."""
    if total == 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    cores = usable_cores()
    pool, pending = ThreadPoolExecutor(cores), deque[Future[list[R]]]()
    try:
        with progress(doing, total) as advance:
            for batch in itertools.chain(batched(items, max(1, min(16, total // (4 * cores)))), [None]):
                if batch:
                    pending.append(pool.submit(lambda batch: list(map(function, batch)), batch))
                while len(pending) > (2 * cores if batch else 0):
                    results = pending.popleft().result()
                    advance(len(results))
                    yield from results
    finally:
        pool.shutdown(cancel_futures=True)


def spill(rows: Iterable[Array], width: int) -> Array:
    """Rows, singly or in blocks, as [sample, value] on a nameless file, whose pages the system can take back."""
    with _scratch_file() as file, blamed_on(cache_folder()):
        for row in rows:
            file.write(np.ascontiguousarray(row, np.float32).data)
        file.flush()
        return (
            np.asarray(np.memmap(file, np.float32, "r")).reshape(-1, width)
            if file.tell()
            else np.empty((0, width), np.float32)
        )


def _scratch_file() -> IO[bytes]:
    """In the cache folder if possible, since the temporary folder is often in memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:
        return tempfile.TemporaryFile()
