"""Checksummed files in the cache folder. One that is missing, damaged or writable by others is a cache miss."""

import contextlib
import hashlib
import math
import os
import stat
from pathlib import Path

from netapix.machine import cache_folder

_DIGEST_SIZE = hashlib.sha256().digest_size


def _digest(name: str, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(name.encode())  # so that no file can be renamed into another's place
    digest.update(content)
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    """True if the user owns this file or folder, and nobody else can write to it.

    The cache holds machine code, so whoever can write to it could act as this user.
    """
    if not hasattr(os, "geteuid"):
        return True  # on Windows, the profile's access list keeps others out
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _path(name: str) -> Path:
    root = cache_folder()
    if root is None:
        raise FileNotFoundError(name)
    return root / name


def read(name: str) -> bytes | None:
    """The content of a cache entry, or None on a miss. `name` is `subfolder/file`."""
    try:
        path = _path(name)
        if not _is_private(path.parent.stat()):
            return None
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):  # asked of the open file, which cannot be swapped any more
                return None
            digest = file.read(_DIGEST_SIZE)
            content = file.read()
    except OSError:
        return None
    return content if digest == _digest(name, content) else None


def write(name: str, content: bytes | memoryview, max_bytes: float = math.inf) -> None:
    """Store a cache entry, if the folder allows. The oldest entries are evicted to keep its subfolder in the limit."""
    import tempfile

    with contextlib.suppress(OSError):
        path = _path(name)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return

        descriptor, temporary_name = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([_digest(name, content), content])
            Path(temporary_name).replace(path)
        finally:
            Path(temporary_name).unlink(missing_ok=True)

        if max_bytes < math.inf:
            _evict_oldest(path.parent, max_bytes)


def _evict_oldest(folder: Path, max_bytes: float) -> None:
    newest_first = sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime)
    total_bytes = 0
    for path in newest_first:
        total_bytes += path.stat().st_size
        if total_bytes > max_bytes:
            path.unlink()
