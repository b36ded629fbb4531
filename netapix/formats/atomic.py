"""Atomic writing of files and folders, and scratch files.

Content goes to a *draft*, a hidden file or folder beside its destination, which is renamed once it is complete.
Windows cannot rename or replace a file that any program has open, which is then *in use*.
"""

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

from netapix.errors import NetapixError
from netapix.machine import cache_folder

DRAFT_PREFIX = ".netapix-draft-"  # starts the name of a file or folder that is still being written
IN_USE_SECONDS = 3.0  # the wait for a file in use; enough for our own readers, and for a virus scanner
_RETRY_SECONDS = 0.01
T = TypeVar("T")


class FileInUseError(NetapixError):
    """A file could not be replaced. Its new content is in the file `spare`."""

    def __init__(self, path: Path, spare: Path) -> None:
        super().__init__(
            f"{path}: another program has this file open, or it is read-only, so the new one is {spare.name}, beside it"
        )
        self.spare = spare


def retrying(action: Callable[[], T]) -> T:
    """Call `action`. On Windows, repeat it for a while if it finds a file in use."""
    if sys.platform == "win32":
        deadline = time.monotonic() + IN_USE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(PermissionError):
                return action()
            time.sleep(_RETRY_SECONDS)
    return action()


def replace(draft: Path, target: Path) -> None:
    """Rename `draft` to `target`. If that stays in use, give the draft a free name, and raise `FileInUseError`."""
    try:
        retrying(lambda: draft.replace(target))
    except PermissionError:
        if sys.platform != "win32" or not target.is_file():
            raise
        candidates = (target.with_stem(f"{target.stem}-new{number}") for number in itertools.count(1))
        spare = next(candidate for candidate in candidates if not candidate.exists())
        draft.rename(spare)
        raise FileInUseError(target, spare) from None


def _draft_path(path: Path) -> Path:
    """A fresh, hidden name in the same folder as `path`."""
    return path.parent / f"{DRAFT_PREFIX}{os.urandom(6).hex()}"


def _resolve_symlink(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextlib.contextmanager
def reporting_errors_as(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` that names a draft, or no file at all, with the `path` that the user knows."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextlib.contextmanager
def atomic_open(path: Path) -> Iterator[BinaryIO]:
    """Open a file for atomic writing: whenever the process dies, `path` holds its old or its whole new content.

    A link is written through, and so is a pipe or a device. A file keeps its permissions.
    """
    if path.exists() and not path.is_file():
        with reporting_errors_as(path), path.open("wb") as file:
            yield file
        return
    target = _resolve_symlink(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_path(target)
    try:
        with reporting_errors_as(path):
            with draft.open("wb") as file:
                with contextlib.suppress(OSError):
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            replace(draft, target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def atomic_write(path: Path, *parts: bytes | memoryview) -> None:
    """Atomically replace a file's content with the concatenation of `parts`."""
    with atomic_open(path) as file:
        file.writelines(parts)


class AtomicDirectory:
    """A context manager that collects files in a draft inside `folder`, and moves them up only on a clean exit."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = _draft_path(_resolve_symlink(folder) / "file")  # beside a dummy file, and so inside the folder

    def __enter__(self) -> "AtomicDirectory":
        self._is_new_folder = not self.folder.exists()
        with reporting_errors_as(self.folder):
            self.draft.mkdir(parents=True)
        return self

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        path = self.draft / name
        with reporting_errors_as(self.folder / name):
            if "/" in name:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self.open(name) as file:
            file.write(content)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            in_use = [] if error_type else _move_contents(self.draft, self.folder)
            if in_use:
                raise NetapixError("\n".join(map(str, in_use)))
        finally:
            shutil.rmtree(self.draft, ignore_errors=True)
            if error_type and self._is_new_folder:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()


def _move_contents(source: Path, target: Path) -> list[FileInUseError]:
    """Move everything in `source` into `target`, merging subfolders and writing through links.

    A file in use does not stop the others. Its error is returned.
    """
    in_use = []
    for name in os.listdir(source):  # noqa: PTH208 (names take less memory than paths)
        try:
            if (source / name).is_dir() and (target / name).is_dir():
                in_use += _move_contents(source / name, target / name)
            elif (target / name).is_symlink() and (source / name).is_file():
                atomic_write(target / name, (source / name).read_bytes())
            else:
                with reporting_errors_as(target / name):
                    replace(source / name, target / name)
        except FileInUseError as error:
            in_use.append(error)
    return in_use


def scratch_file() -> IO[bytes]:
    """An anonymous temporary file, in the cache folder if possible, since the temporary folder is often in memory."""
    import tempfile

    folder = cache_folder()
    if folder:
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=folder)
    return tempfile.TemporaryFile()
