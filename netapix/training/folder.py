"""A run's output folder: its lock, its log, and the earlier runs that it may hold."""

import contextlib
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from netapix import notices
from netapix.data import leakage
from netapix.errors import TrainingError
from netapix.formats.atomic import DRAFT_PREFIX, reporting_errors_as, retrying

STATE = "resume.state"
LOG = "train.log"
LOCK = ".lock"
CONFIG = "params/config.npx"
INITIAL = "0.npw"
BEST = "best.npw"
LAST = "last.npw"
_RUN_FILE = re.compile(rf"[0-9]+\.npw|{re.escape(BEST)}|{re.escape(LAST)}|{re.escape(LOG)}")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Create and lock the folder, and delete the half-written temporary files that a killed run left in it.

    The system releases the lock when the process dies, however it dies.
    """
    try:
        path.mkdir(parents=True, exist_ok=True)
        file = (path / LOCK).open("ab")
    except OSError as error:
        raise TrainingError(
            f"{path}: cannot write to this folder ({error.strerror}); choose another with --out"
        ) from None
    with file:
        try:
            _lock(file)
        except (BlockingIOError, PermissionError):
            raise TrainingError(
                f"{path}: another run is writing to this folder; wait for it, or choose another with --out"
            ) from None
        except OSError:
            notices.warn(f"{path}: this file system has no locks, so start no other run here")
        for draft in (*path.glob(f"{DRAFT_PREFIX}*"), *path.glob(f"params/{DRAFT_PREFIX}*")):
            with contextlib.suppress(OSError):  # it is a folder, or in use
                draft.unlink()
        yield


def _lock(file: BinaryIO) -> None:
    """Take an exclusive lock, or raise at once."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_run_file(name: str) -> bool:
    """True for the name of a model or of the log, as a run writes them."""
    return _RUN_FILE.fullmatch(name) is not None


def starting_weights(path: Path) -> Path | None:
    """The folder's copy of the weights that its run began from, if there were any."""
    return min(path.glob("params/*.npw"), default=None)


def archive_earlier_run(path: Path) -> Path | None:
    """Move an earlier run's files, if there are any, into a new subfolder, and return it. Other files stay."""
    names = [STATE]  # moved first, so that an interrupted move leaves no mixture of two runs to resume
    names += [entry.name for entry in path.iterdir() if is_run_file(entry.name)]
    names += [CONFIG, leakage.FILE, leakage.LEARNT_FILE]
    names += [f"params/{entry.name}" for entry in path.glob("params/*.npw")]
    names = [name for name in names if (path / name).is_file()]
    if not names:
        return None
    candidates = (path / f"earlier-{number}" for number in itertools.count(1))
    archive = next(candidate for candidate in candidates if not candidate.exists())
    with contextlib.ExitStack() as undo:  # the earlier run stays whole if one of its files cannot be moved
        for subfolder in sorted({archive, *((archive / name).parent for name in names)}):
            subfolder.mkdir()
            undo.callback(subfolder.rmdir)
        for name in names:
            try:
                retrying(functools.partial((path / name).rename, archive / name))
            except PermissionError:
                raise TrainingError(
                    f"{path / name}: this file of an earlier run cannot be moved aside; "
                    "close any program that has it open, or choose another folder with --out"
                ) from None
            undo.callback((archive / name).rename, path / name)
        undo.pop_all()
    return archive


class LogFile:
    """The log, opened for appending. It is first truncated to `size` bytes, its length at the checkpoint."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._file: BinaryIO = path.open("ab", buffering=0)
        self._file.truncate(min(size, path.stat().st_size))

    def write(self, text: str) -> None:
        content = memoryview(text.encode())
        with reporting_errors_as(self._path):
            while content:  # an unbuffered write may be partial
                content = content[self._file.write(content) :]

    def sync(self) -> int:
        """Flush the file to disk, and return its size."""
        with reporting_errors_as(self._path):
            os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
