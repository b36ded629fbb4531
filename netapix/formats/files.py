"""Lists the data files in a folder, and pairs them by name."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from netapix.errors import DataError, format_list, pluralize

_SYSTEM_FILES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"}
_NUMBER_WIDTH = 20  # digits to which the numbers in a name are padded for sorting


class Listing(NamedTuple):
    """Files under a root, by their relative names with forward slashes."""

    root: Path
    names: list[str]

    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]

    def stems(self) -> list[str]:
        """The names without their suffixes. Names that would then collide keep their suffixes."""
        stems = [stem(name) for name in self.names]
        counts = Counter(map(str.lower, stems))
        return [name if counts[short.lower()] > 1 else short for name, short in zip(self.names, stems, strict=True)]


def suffix(name: str) -> str:
    """A file name's extension in lower case, with its dot."""
    return os.path.splitext(name)[1].lower()  # noqa: PTH122 (many times faster than a Path)


def stem(name: str) -> str:
    """A file name without its extension. Any folders stay."""
    return name[: len(name) - len(suffix(name))]


def natural_sort_key(name: str) -> tuple[str, str]:
    """A sort key under which 2 comes before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(_NUMBER_WIDTH), name), name


def visible_entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """A folder's entries, without hidden files and those that systems and editors leave behind."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILES:
                yield entry


def is_run_folder(folder: Path) -> bool:
    """True if a training run has written its output to this folder."""
    return (folder / "params" / "config.npx").exists() or (folder / "resume.state").exists()


def list_names(folder: Path, suffixes: Collection[str] | None, exclude: Path | None = None) -> list[str]:
    """The relative names of the files with these suffixes, or with any, at any depth and in natural order.

    The folders of training runs are skipped, and so is the folder `exclude`.
    """
    excluded = {folder.resolve()}
    if exclude:
        excluded.add(exclude.resolve())

    names = []
    stack = [("", excluded)]  # each subfolder's prefix, and the real paths that must not be entered from it
    while stack:
        prefix, excluded = stack.pop()
        for entry in visible_entries(folder / prefix):
            if entry.is_dir():
                real_path = Path(entry).resolve()  # a link may lead back up
                if real_path not in excluded and not is_run_folder(real_path):
                    stack.append((f"{prefix}{entry.name}/", excluded | {real_path}))
            elif suffixes is None or suffix(entry.name) in suffixes:
                names.append(prefix + entry.name)
    names.sort(key=natural_sort_key)
    return names


def find(path: Path, suffixes: Collection[str], noun: str, exclude: Path | None = None) -> Listing:
    """The file at `path`, whatever its suffix; or a folder's files with these suffixes, which errors call `noun`."""
    if not path.is_dir():
        path.stat()  # raises if there is no such file
        return Listing(path.parent, [path.name])
    names = list_names(path, suffixes, exclude)
    if not names:
        raise DataError(f"{path}: this folder holds no {noun}")
    return Listing(path, names)


def pair(left: Listing, right: Listing) -> Listing:
    """The files of `right`, ordered to match those of `left` by stem. Two single files always pair."""
    if len(left.names) == len(right.names) == 1:
        return right

    right_by_stem = {stem(name): name for name in right.names}
    if len(right_by_stem) < len(right.names):
        duplicates = [name for name in right.names if right_by_stem[stem(name)] != name]
        collisions = [f"{name} and {right_by_stem[stem(name)]}" for name in duplicates]
        raise DataError(f"{right.root}: {format_list(collisions)} have the same name; keep one")

    problems = []
    for side, other in ((left, right), (right, left)):
        other_stems = {stem(name) for name in other.names}
        unpaired = [name for name in side.names if stem(name) not in other_stems]
        if unpaired:
            problems.append(
                f"{side.root}: {pluralize(len(unpaired), 'file')} without a partner in {other.root}: "
                f"{format_list(unpaired)}"
            )
    if problems:
        raise DataError("\n".join(problems))
    return Listing(right.root, [right_by_stem[stem(name)] for name in left.names])
