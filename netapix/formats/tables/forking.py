"""Detects a forked process in which Polars would hang, since a fork does not inherit its parent's thread pool."""

import functools
import os
import threading

import polars as pl

from netapix import machine
from netapix.errors import UnavailableError

FORK_TIMEOUT = 2.0  # seconds


def require_polars_threads() -> None:
    """Raises if this process is a fork of one that had started Polars' threads, which Polars would wait for."""
    if machine.is_forked() and not _polars_responds(os.getpid()):
        raise UnavailableError(
            "tables cannot be read in a process that was forked after its parent had read one; "
            "start workers with multiprocessing.get_context('spawn')"
        )


@functools.cache
def _polars_responds(pid: int) -> bool:
    """True if a small parallel query finishes in time. The process id is only the key of the cache."""
    query = pl.LazyFrame({"cell": ["a", "b"]}).select(pl.first().unique().len(), size=pl.first().str.len_bytes().sum())
    probe = threading.Thread(target=query.collect, daemon=True)
    probe.start()
    probe.join(FORK_TIMEOUT)
    return not probe.is_alive()
