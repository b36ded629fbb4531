"""Detects that a memory-mapped file has been overwritten while it was in use."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from netapix.errors import DataError

_OVERWRITTEN = "was written over while it was in use. Whatever was saved before is whole"


class MappedFile:
    """Watches a memory-mapped file. It follows the inode, not the name, since replacing the file does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._initial_status = path.stat()

    def check(self) -> None:
        """Raise if the file has been modified in place."""
        initial = self._initial_status
        try:
            current = self.path.stat()
        except OSError:
            return
        is_modified = current.st_size != initial.st_size or current.st_mtime_ns != initial.st_mtime_ns
        if is_modified and os.path.samestat(current, initial):
            raise DataError(f"{self.path}: this file {_OVERWRITTEN}")


@contextlib.contextmanager
def explaining_bus_errors(files: Sequence[MappedFile]) -> Iterator[None]:
    """Within the block, a SIGBUS prints which files were overwritten, and exits the process.

    Reading a mapped page that has been truncated away raises SIGBUS, from which there is no way back.
    Python's own signal handlers run too late for that, so this one is given to the C library.
    """
    if not files or not hasattr(signal, "SIGBUS"):
        yield
        return
    paths = " or ".join(str(file.path) for file in files)
    message = os.fsencode(f"Error: {paths}: this file {_OVERWRITTEN}\n")
    first_fault = iter([True])  # an atomic flag, since several threads may fault together

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(signal_number: int) -> None:
        if next(first_fault, False):
            try:
                os.write(2, message)
            finally:
                os._exit(1)

    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes = [ctypes.c_int, ctypes.c_void_p]
    set_handler.restype = ctypes.c_void_p
    previous_handler = set_handler(signal.SIGBUS, handler)
    try:
        yield
    finally:
        set_handler(signal.SIGBUS, previous_handler)
