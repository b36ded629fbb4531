"""What this process may use of the computer: cores, memory and a cache folder."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_FIRST_PROCESS = os.getpid()


def is_forked() -> bool:
    """Whether this process is a fork of the one that imported netapix."""
    return os.getpid() != _FIRST_PROCESS


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of all above it, any of which may set a limit."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names none
                root = CGROUPS / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (root / folder for folder in (group, *group.parents))


def _limit(group: Path, *names: str) -> float:
    """The number in these files or, if they hold two, the first over the second. Infinite where none is set."""
    try:
        amount, *period = (int(word) for name in names for word in (group / name).read_text().split())
    except (OSError, ValueError):
        return math.inf
    return amount / math.prod(period) if amount > 0 else math.inf


def usable_cores() -> int:
    """The cores that this process may run on, within the quota of its container or its job."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = (
        min(_limit(group, "cpu.max"), _limit(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        for group in _control_groups("cpu")
    )
    return math.ceil(min([cores, *quotas]))


@functools.cache  # reading it takes as long as a small prediction
def usable_memory() -> float:
    """Bytes of memory within this process's limits; infinite where the system does not say."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = [math.inf, *(_limit(group, name) for group in _control_groups("memory") for name in names)]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ImportError):
        import resource

        limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(limit for limit in limits if limit > 0)


def cache_folder() -> Path | None:
    """The user's cache, which may be missing or read-only. A user without a home has none."""
    import platformdirs

    if chosen := os.environ.get("NETAPIX_CACHE"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (a Path would raise without a home)
    if root := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(root) / "netapix"
    with contextlib.suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("netapix", appauthor=False)).is_absolute():
            return folder
    return None
