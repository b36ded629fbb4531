"""What this process may use of the computer: cores, memory and a cache folder."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_FIRST_PROCESS = os.getpid()


def is_forked() -> bool:
    """Whether this process is a fork of the one that imported netapix."""
    return os.getpid() != _FIRST_PROCESS


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of its ancestors, any of which may set a limit."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # cgroup version 2 lists no controllers
                root = CGROUPS / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (root / folder for folder in (group, *group.parents))


def _read_limit(group: Path, *file_names: str) -> float:
    """The number in a control group's files or, if they hold a quota and a period, their ratio. Infinite if unset."""
    try:
        words = [word for name in file_names for word in (group / name).read_text().split()]
        amount, *period = map(int, words)
    except (OSError, ValueError):  # as for the word "max"
        return math.inf
    return amount / math.prod(period) if amount > 0 else math.inf


def usable_cores() -> int:
    """The number of cores that this process may run on, within the quota of its container or its job."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits: list[float] = [core_count]
    for group in _control_groups("cpu"):
        limits.append(_read_limit(group, "cpu.max"))  # cgroup version 2
        limits.append(_read_limit(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"))  # version 1
    return math.ceil(min(limits))


def _windows_memory() -> int:
    """Bytes of physical memory, or 0 if Windows does not say."""
    import ctypes

    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
    ctypes.windll.kernel32.GlobalMemoryStatusEx(status)  # type: ignore[attr-defined,unused-ignore]
    return status[1]  # ullTotalPhys


@functools.cache  # reading it takes as long as a small prediction
def usable_memory() -> float:
    """Bytes of memory within this process's limits; infinite where the system does not say."""
    limits = [math.inf]
    for group in _control_groups("memory"):
        limits.append(_read_limit(group, "memory.max"))  # cgroup version 2
        limits.append(_read_limit(group, "memory.limit_in_bytes"))  # version 1
    if sys.platform == "win32":
        limits.append(_windows_memory())
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ImportError):
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(kind)
            limits.append(soft_limit)
    return min(limit for limit in limits if limit > 0)


def cache_folder() -> Path | None:
    """The folder for cached kernels and data, which may be missing or read-only. A user without a home has none."""
    import platformdirs

    override = os.environ.get("NETAPIX_CACHE")
    if override:
        return Path(os.path.expanduser(override))  # noqa: PTH111 (a Path would raise without a home)
    numba_cache = os.environ.get("NUMBA_CACHE_DIR")
    if numba_cache:
        return Path(numba_cache) / "netapix"
    try:
        folder = platformdirs.user_cache_path("netapix", appauthor=False)
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None
