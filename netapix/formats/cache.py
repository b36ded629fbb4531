"""Files in the cache folder. One that is missing, damaged or not the user's own is as good as absent."""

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
    """The cache holds machine code, so whoever can write to it could act as this user."""
    if not hasattr(os, "geteuid"):
        return True  # on Windows, the profile's access list keeps others out
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _path(name: str) -> Path:
    if (root := cache_folder()) is None:
        raise FileNotFoundError(name)
    return root / name


def read(name: str) -> bytes | None:
    """`name` is a subfolder and a file in it."""
    with contextlib.suppress(OSError):
        path = _path(name)
        if _is_private(path.parent.stat()):
            with path.open("rb") as file:
                if _is_private(os.fstat(file.fileno())):  # of the open file, which cannot be swapped any more
                    digest = file.read(_DIGEST_SIZE)
                    content = file.read()
                    return content if digest == _digest(name, content) else None
    return None


def write(name: str, content: bytes | memoryview, most_bytes: float = math.inf) -> None:
    """The oldest files go, to keep the subfolder within `most_bytes`."""
    import tempfile

    with contextlib.suppress(OSError):
        path = _path(name)
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.parent.stat()):
            descriptor, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines([_digest(name, content), content])
                Path(draft).replace(path)
            finally:
                Path(draft).unlink(missing_ok=True)
            if most_bytes < math.inf:
                for file_path in sorted(path.parent.iterdir(), key=lambda own: -own.stat().st_mtime):
                    if (most_bytes := most_bytes - file_path.stat().st_size) < 0:
                        file_path.unlink()
