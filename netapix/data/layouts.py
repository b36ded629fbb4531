"""What the subfolders of a data set mean: its parts, a wrapper around them, or its classes."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from netapix import limits
from netapix.data.pairing import IMAGES, MASKS, find_pairs, role_of
from netapix.errors import DataError, listing
from netapix.formats import files, tables
from netapix.formats.files import Listing

_PARTS = {
    "train": ("train", "training", "trn"),
    "validation": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "tst", "eval", "evaluation", "holdout"),
}
_OUR_SUFFIXES = {".npo", ".npi", ".npt", ".npw"}


class Parts(NamedTuple):
    train: Path | None = None
    validation: Path | None = None
    test: Path | None = None


def _words(name: str) -> set[str]:
    """`seg_train`, `TrainSet` and `train2017` all hold `train`."""
    return {
        word.lower().removesuffix("set").removesuffix("data")
        for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    }


def _subfolders(folder: Path) -> list[Path]:
    found = (Path(entry) for entry in files.visible(folder) if entry.is_dir())
    return sorted((path for path in found if not files.holds_a_run(path)), key=lambda path: files.natural(path.name))


def _holds_samples(folder: Path) -> bool:
    from netapix.formats import images

    wanted = {".npt", *images.suffixes()}
    return any(files.suffix(entry.name) in wanted and not entry.is_dir() for entry in files.visible(folder))


def unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """Past any lone folder around the content, as archives leave it. One of the model's `classes` is no wrapper."""
    for _ in range(limits.NESTING):
        inner = _subfolders(folder)
        if len(inner) != 1 or inner[0].name in classes or _holds_samples(folder) or not _subfolders(inner[0]):
            break
        folder = inner[0]
    return folder


def parts_of(folder: Path, classes: Collection[str] = ()) -> Parts | None:
    """None unless at least two subfolders are named as parts, since `train` alone can be a class beside `bus`."""
    if not folder.is_dir():
        return None
    folder = unwrapped(folder, classes)
    if parts := _table_parts(folder):
        return parts
    inner = [path for path in _subfolders(folder) if path.name not in classes]
    roles = [role_of(path.name) for path in inner]
    if any(role in MASKS for role, _ in roles) and (
        pictures := [path for path, (role, _) in zip(inner, roles, strict=True) if role in IMAGES]
    ):
        # Each part is named by its images, as images/train or train_images, and its masks are found from there.
        inner = pictures if len(pictures) > 1 else _subfolders(pictures[0])
    found = {part: [path for path in inner if _words(path.name) & set(words)] for part, words in _PARTS.items()}
    named = {path for paths in found.values() for path in paths}
    others_are_classes = any(_holds_samples(path) for path in set(inner) - named) and any(map(_holds_samples, named))
    if sum(map(bool, found.values())) < 2 or len(named) < 2 or others_are_classes:
        return None
    return _one_of_each(folder, found)


def _table_parts(folder: Path) -> Parts | None:
    """`train.csv`, and perhaps `val.csv` and `test.csv`, unless the folder is a data set without them."""
    entries = sorted(Path(entry) for entry in files.visible(folder) if not entry.is_dir())
    found_tables = [path for path in entries if tables.table_suffix(path) in tables.SUFFIXES]
    found = {part: [path for path in found_tables if _words(path.name) & set(words)] for part, words in _PARTS.items()}
    if not found["train"] or any(path.suffix == ".npt" for path in entries):
        return None
    part_words = {word for words in _PARTS.values() for word in words}
    subfolders = _subfolders(folder)
    class_count = sum(_holds_samples(path) and not _words(path.name) & part_words for path in subfolders)
    has_nested_samples = any(_holds_samples(inner) for path in subfolders for inner in _subfolders(path))
    if class_count > 1 or has_nested_samples or find_pairs(folder, None, None):
        return None
    return _one_of_each(folder, found)


def _one_of_each(folder: Path, found: dict[str, list[Path]]) -> Parts:
    for part, paths in found.items():
        if len(paths) > 1:
            raise DataError(
                f"{folder}: any of {listing([path.name for path in paths])} could be the {part} part; name one"
            )
    return Parts(*(paths[0] if paths else None for paths in found.values()))


def class_folders(found: Listing, avoid: Path | None = None) -> tuple[tuple[str, ...], list[int]]:
    """The class names, which are the subfolders, and each image's class."""
    root = found.root
    if loose := [name for name in found.names if "/" not in name]:
        raise DataError(f"{root}: images need one subfolder for each class, and these have none: {listing(loose)}")
    _refuse_masks(found)
    filled = {name.partition("/")[0] for name in found.names}
    empty = [path for path in _subfolders(root) if path.name not in filled and not _is_ours(path, avoid)]
    if empty:
        raise DataError(f"{root}: these class folders hold no images: {listing([path.name for path in empty])}")
    folders = sorted(filled, key=files.natural)
    nested = all(name.count("/") > 1 for name in found.names)
    if part := (parts_of(root) or Parts()).train or next(
        (root / name for name in folders if nested and name.lower() in _PARTS["train"]), None
    ):
        raise DataError(
            f"{root}: its subfolders ({listing(folders)}) look like parts of a data set, not classes; use {part}"
        )
    if len(folders) > limits.CLASSES:
        raise DataError(f"{root}: {len(folders):,} classes are more than the limit of {limits.CLASSES:,}")
    places = {name: place for place, name in enumerate(folders)}
    # macOS stores accents apart from their letters, and the same class must match across systems.
    names = tuple(unicodedata.normalize("NFC", name) for name in folders)
    return names, [places[name.partition("/")[0]] for name in found.names]


def _is_ours(folder: Path, avoid: Path | None) -> bool:
    """Whether a folder without images is one that netapix has written, or is about to."""
    written = folder.name in ("weights", "output") or (folder / ".lock").exists()
    return written or folder.resolve() == (avoid and avoid.resolve()) or bool(files.names_under(folder, _OUR_SUFFIXES))


def _refuse_masks(found: Listing) -> None:
    """A folder called images beside one called masks, at any depth. `with_mask` is a class."""
    folders = {name.rpartition("/")[0] for name in found.names}
    steps = {folder: {role_of(step)[0] for step in folder.split("/")} for folder in folders}
    pictures, masks = (sorted(folder for folder in folders if steps[folder] & words) for words in (IMAGES, MASKS))
    if masks and (pictures := [folder for folder in pictures if folder not in masks]):
        raise DataError(
            f"{found.root}: {pictures[0]} and {masks[0]} hold images and their masks, not classes; "
            f"to learn one from the other: netapix init {(found.root / pictures[0]).parent}"
        )
