"""Tells the paths of `.txt` files from texts, so that a file's name is never classified in place of its content."""

import os
from collections.abc import Sequence
from pathlib import Path

from netapix.errors import DataError
from netapix.features.image_column import is_file
from netapix.features.task import Task


def find_text_files(values: Sequence[object], task: Task) -> list[Path] | None:
    """The files that these arguments of `predict` name, or None if they are texts. Raises if that is in doubt."""
    are_files = [_has_suffix(value) and is_file(Path(str(value))) for value in values]
    as_texts = f"to classify a string as it is, pass {{'{task.columns[0]}': ...}}"
    if not task.reads_text_files:
        if all(are_files):
            raise DataError(f"{values[0]}: this model takes texts, and not their files, so read them first; {as_texts}")
        return None
    if all(are_files):
        return [Path(str(value)) for value in values]
    if any(are_files) or all(map(_looks_like_path, values)):
        raise DataError(f"{values[are_files.index(False)]}: this is no .txt file that exists; {as_texts}")
    return None


def _has_suffix(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and str(value).lower().endswith(".txt")


def _looks_like_path(value: object) -> bool:
    """True for a `Path`, a folder, or a mistyped `.txt`. A bare word is a text, even if a folder has that name."""
    if not isinstance(value, str) or "://" in value:
        return isinstance(value, os.PathLike)
    parent = os.path.dirname(value).rstrip("/\\")  # noqa: PTH120 (unlike a Path's, these take any text)
    is_in_folder = os.path.isdir(parent)  # noqa: PTH112
    if _has_suffix(value):
        return is_in_folder or len(value.split()) == 1
    return is_in_folder and os.path.isdir(value)  # noqa: PTH112
