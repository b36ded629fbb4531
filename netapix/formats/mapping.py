"""Noticing that a file which is mapped into memory has been written over."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from netapix.errors import DataError

_REMEDY = "was written over while it was in use. Whatever was saved before is whole"


class MappedFile:
    """It follows the file and not its name, since putting a new file in its place does no harm."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._before = path.stat()

    def check(self) -> None:
        with contextlib.suppress(OSError):
            now = self.path.stat()
            before = self._before
            if os.path.samestat(now, before) and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise DataError(f"{self.path}: this file {_REMEDY}")


@contextlib.contextmanager
def explaining_bus_errors(files: Sequence[MappedFile]) -> Iterator[None]:
    """Reading a page that has been cut off a file raises SIGBUS, from which there is no way back: say why, and exit.

    Python's own handlers run too late for that, so this one is given to the C library.
    """
    if not files or not hasattr(signal, "SIGBUS"):
        yield
        return
    message = os.fsencode(f"Error: {' or '.join(str(file.path) for file in files)}: this file {_REMEDY}\n")
    first = iter([True])  # several threads may fault together

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(number: int) -> None:
        if next(first, False):
            try:
                os.write(2, message)
            finally:
                os._exit(1)

    install = ctypes.CDLL(None).signal
    install.argtypes = [ctypes.c_int, ctypes.c_void_p]
    install.restype = ctypes.c_void_p
    before = install(signal.SIGBUS, handler)
    try:
        yield
    finally:
        install(signal.SIGBUS, before)
