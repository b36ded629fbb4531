"""Finding, pairing and safely writing files."""

import contextlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from netapix.errors import DataError, counted, listing
from netapix.machine import cache_folder

DRAFT = ".netapix-draft-"  # starts the name of a file or folder that is still being written
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}


def _draft_beside(path: Path) -> Path:
    return path.parent / f"{DRAFT}{os.urandom(6).hex()}"


def _behind_links(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextlib.contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Make a system error name the file that the user knows, not a draft or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or DRAFT in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that, whenever the process dies, `path` holds either its old or its whole new content.

    A link is written through, and so is a pipe or a device. A file keeps its permissions.
    """
    if path.exists() and not path.is_file():
        with blamed_on(path), path.open("wb") as file:
            yield file
        return
    target = _behind_links(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_beside(target)
    try:
        with blamed_on(path):
            with draft.open("wb") as file:
                with contextlib.suppress(OSError):
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.writelines(parts)


class AtomicDirectory:
    """Files for a folder that arrive together or, after an error, not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = _draft_beside(_behind_links(folder) / "file")

    def __enter__(self) -> "AtomicDirectory":
        self._new = not self.folder.exists()
        with blamed_on(self.folder):
            self.draft.mkdir(parents=True)
        return self

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        path = self.draft / name
        with blamed_on(self.folder / name):
            if "/" in name:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                yield file

    def write(self, name: str, content: bytes | memoryview) -> None:
        with self.open(name) as file:
            file.write(content)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                _merge(self.draft, self.folder)
        finally:
            shutil.rmtree(self.draft, ignore_errors=True)
            if failure and self._new:
                with contextlib.suppress(OSError):
                    self.folder.rmdir()


def _merge(source: Path, target: Path) -> None:
    for name in os.listdir(source):  # noqa: PTH208 (names take less memory than paths)
        if (source / name).is_dir() and (target / name).is_dir():
            _merge(source / name, target / name)
        elif (target / name).is_symlink() and (source / name).is_file():
            write_whole(target / name, (source / name).read_bytes())
        else:
            with blamed_on(target / name):
                (source / name).replace(target / name)


class Listing(NamedTuple):
    """Files under a root, by their relative names with forward slashes."""

    root: Path
    names: list[str]

    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]

    def stems(self) -> list[str]:
        """The names without their suffixes. Names that differ in nothing else keep them."""
        stems = [stem(name) for name in self.names]
        repeated = {stem for stem, count in Counter(stem.lower() for stem in stems).items() if count > 1}
        return [name if stem.lower() in repeated else stem for name, stem in zip(self.names, stems, strict=True)]


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (many times faster than a Path)


def stem(name: str) -> str:
    return name[: len(name) - len(suffix(name))]


def natural(name: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def visible(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, without what systems and editors leave behind."""
    with os.scandir(folder) as entries:
        yield from (entry for entry in entries if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER)


def holds_a_run(folder: Path) -> bool:
    return (folder / "params" / "config.npx").exists() or (folder / "resume.state").exists()


def names_under(folder: Path, suffixes: Collection[str], avoid: Path | None = None) -> list[str]:
    """Files at any depth, in natural order, outside the subfolder `avoid`."""
    names = []
    waiting = [("", {folder.resolve(), *([avoid.resolve()] if avoid else [])})]
    while waiting:
        prefix, barred = waiting.pop()
        for entry in visible(folder / prefix):
            if not entry.is_dir():
                if suffix(entry.name) in suffixes:
                    names.append(prefix + entry.name)
            elif (real := Path(entry).resolve()) not in barred and not holds_a_run(real):  # a link may lead back up
                waiting.append((f"{prefix}{entry.name}/", barred | {real}))
    names.sort(key=natural)
    return names


def find(path: Path, suffixes: Collection[str], what: str, avoid: Path | None = None) -> Listing:
    """One file of any name, or the files of a kind in a folder."""
    if not path.is_dir():
        path.stat()
        return Listing(path.parent, [path.name])
    if not (names := names_under(path, suffixes, avoid)):
        raise DataError(f"{path}: this folder holds no {what}")
    return Listing(path, names)


def pair(left: Listing, right: Listing) -> Listing:
    """The files of `right` in the order of their namesakes in `left`. Two single files always pair."""
    if len(left.names) == len(right.names) == 1:
        return right
    partners = {stem(name): name for name in right.names}
    if len(partners) < len(right.names):
        twins = [name for name in right.names if partners[stem(name)] != name]
        raise DataError(
            f"{right.root}: {listing([f'{name} and {partners[stem(name)]}' for name in twins])} have the same name; "
            "keep one"
        )
    wanted = {stem(name) for name in left.names}
    problems = [
        f"{side.root}: {counted(len(lonely), 'file')} without a partner in {other.root}: {listing(lonely)}"
        for side, other, known in ((left, right, partners), (right, left, wanted))
        if (lonely := [name for name in side.names if stem(name) not in known])
    ]
    if problems:
        raise DataError("\n".join(problems))
    return Listing(right.root, [partners[stem(name)] for name in left.names])


def scratch_file() -> IO[bytes]:
    """A nameless file. It lies in the cache folder if possible, since the temporary folder is often in memory."""
    if folder := cache_folder():
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return tempfile.TemporaryFile(dir=folder)
    return tempfile.TemporaryFile()
