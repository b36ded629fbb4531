"""What this process may use of the computer: cores, memory and a cache folder."""

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@functools.cache  # reading it takes as long as a small prediction
def usable_memory() -> float:
    """Bytes of memory within this process's limits; infinite where the system does not say."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int((_CGROUP / "memory.max").read_text()))
    with contextlib.suppress(ImportError):
        import resource

        limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def cache_folder() -> Path:
    """Where compiled kernels are kept. It may be missing or read-only."""
    if chosen := os.environ.get("NETAPIX_CACHE"):
        return Path(chosen)
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    # Unlike Path.home(), expanduser does not raise for a user without a home.
    return Path(root or os.path.expanduser("~/.cache")) / "netapix"  # noqa: PTH111
