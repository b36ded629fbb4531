"""Class folders of `.txt` files, which are read as a table of two columns: each text, and its folder's name."""

import dataclasses
import unicodedata
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from netapix import notices
from netapix.data import layouts
from netapix.data.source import ReadOptions
from netapix.errors import DataError, format_list, pluralize
from netapix.formats import files

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

TEXT_COLUMN = "text"
TARGET_COLUMN = "label"
MAX_IMAGES_PER_TEXT = 0.1  # with more, the texts are the images' captions or annotations
_UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")


def find_text_folders(folder: Path, classes: tuple[str, ...] = ()) -> files.Listing | None:
    """The `.txt` files in a folder's subfolders, if that is what they hold. `classes` are a trained model's."""
    root = layouts.skip_wrappers(folder, classes)
    names = [name for name in files.list_names(root, {".txt"}) if "/" in name]
    if not names:
        return None
    from netapix.formats.image_files import image_suffixes

    image_count = len(files.list_names(root, image_suffixes()))
    return files.Listing(root, names) if image_count <= MAX_IMAGES_PER_TEXT * len(names) else None


def open_text_folders(listing: files.Listing, options: ReadOptions) -> tuple["DataTable", ReadOptions]:
    """The table, and the options that name its columns: as the model or the config does, if either has names."""
    from netapix.formats.tables.text_files import read_text_files

    task = options.task
    if task and not task.takes_one_text:
        raise DataError(f"{listing.root}: this folder holds texts, and the model does not take a text alone")
    settings = options.settings
    text_column = task.columns[0] if task else settings.texts or TEXT_COLUMN
    target_column = settings.target or TARGET_COLUMN

    layouts.check_class_folders(listing, ".txt files")
    listing = _without_unlabelled(listing, options.classes)
    _warn_of_other_files(listing)
    # macOS stores accents apart from their letters, and the same class must match across systems.
    labels = [unicodedata.normalize("NFC", _class_folder(name)) for name in listing.names]
    table = read_text_files(listing.root, listing.paths(), text_column, {target_column: labels}, options.skip_bad)
    settings = dataclasses.replace(settings, texts=text_column, target=target_column)
    return table, dataclasses.replace(options, settings=settings)


def _class_folder(name: str) -> str:
    return name.partition("/")[0]


def _without_unlabelled(listing: files.Listing, classes: tuple[str, ...]) -> files.Listing:
    counts = Counter(map(_class_folder, listing.names))
    unlabelled = [folder for folder in counts if folder.lower() in _UNLABELLED_FOLDERS and folder not in classes]
    if len(unlabelled) == len(counts):
        raise DataError(f"{listing.root}: texts need one subfolder for each class, and these have no labels")
    for folder in unlabelled:
        notices.warn(f"{listing.root / folder}: left out {pluralize(counts[folder], 'text')}; to use them, rename it")
    return listing._replace(names=[name for name in listing.names if _class_folder(name) not in unlabelled])


def _warn_of_other_files(listing: files.Listing) -> None:
    others = []
    for folder in dict.fromkeys(map(_class_folder, listing.names)):
        names = files.list_names(listing.root / folder, suffixes=None)
        others += [f"{folder}/{name}" for name in names if files.suffix(name) != ".txt"]
    if others:
        count = pluralize(len(others), "other")
        notices.warn(f"{listing.root}: only .txt files are read, and not {count}: {format_list(others)}")
