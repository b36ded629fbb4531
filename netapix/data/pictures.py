"""Reading many images: their classes, their common shape, and what to do about those that cannot be read."""

import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.data.streams import in_parallel
from netapix.errors import DataError, counted, listing
from netapix.formats import files, images
from netapix.formats.files import Listing
from netapix.formats.images import BadImageError

R = TypeVar("R")
MOST_LISTED = 20


def find_images(path: Path, avoid: Path | None = None) -> Listing:
    return files.find(path, images.suffixes(), "images", avoid)


def class_folders(found: Listing, avoid: Path | None = None) -> tuple[tuple[str, ...], list[int]]:
    """The class names, which are the subfolders, and each image's class."""
    root = found.root
    if loose := [name for name in found.names if "/" not in name]:
        raise DataError(f"{root}: images need one subfolder for each class, and these have none: {listing(loose)}")
    entries = (
        entry
        for entry in files.visible(root)
        if entry.is_dir() and not (avoid and Path(entry).resolve() == avoid.resolve())
    )
    folders = sorted((entry.name for entry in entries), key=files.natural)
    places = {name: place for place, name in enumerate(folders)}
    labels = [places[name.partition("/")[0]] for name in found.names]
    if empty := [folders[place] for place in sorted(set(places.values()) - set(labels))]:
        raise DataError(f"{root}: these class folders hold no images: {listing(empty)}")
    if "train" in places and all(name.count("/") > 1 for name in found.names):
        raise DataError(
            f"{root}: its subfolders ({listing(folders)}) look like parts of a data set, not classes; "
            f"use {root / 'train'}"
        )
    if len(folders) > limits.CLASSES:
        raise DataError(f"{root}: {len(folders):,} classes are more than the limit of {limits.CLASSES:,}")
    # macOS stores accents apart from their letters, and the same class must match across systems.
    return tuple(unicodedata.normalize("NFC", name) for name in folders), labels


def each_image(work: Callable[[int], R], count: int, doing: str, skip_bad: bool) -> Iterator[tuple[int, R]]:
    """`work` for every index, on all cores. Unreadable images are all found before the error, or are skipped."""

    def attempt(index: int) -> R | BadImageError:
        try:
            return work(index)
        except BadImageError as error:
            return BadImageError(error.path, error.cause)  # without the traceback, and the pixels that it holds

    bad: list[BadImageError] = []
    for index, result in enumerate(in_parallel(attempt, range(count), count, doing)):
        if isinstance(result, BadImageError):
            bad.append(result)
        elif skip_bad or not bad:
            yield index, result
    if bad and skip_bad and len(bad) < count:
        notices.warn(
            f"skipped {counted(len(bad), 'image')} that cannot be read: {listing([error.path for error in bad])}"
        )
    elif bad:
        more = [f"and {len(bad) - MOST_LISTED:,} more"] * (len(bad) > MOST_LISTED)
        advice = [f"{len(bad):,} of {count:,} images cannot be read; remove them, or pass --skip-bad"] * (
            len(bad) < count
        )
        raise DataError("\n".join([*map(str, bad[:MOST_LISTED]), *more, *advice]))


def outlines(found: Listing, most: int | None = None) -> dict[images.Outline, list[str]]:
    """The shapes among the readable images, or among an even sample of them, each with its images' names."""
    names = found.names[:: max(1, len(found.names) // (most or len(found.names)))]

    def look(name: str) -> images.Outline | None:
        try:
            return images.outline(found.root / name)
        except BadImageError:
            return None  # reported when the image is decoded

    shapes: dict[images.Outline, list[str]] = {}
    for name, shape in zip(names, in_parallel(look, names, len(names), "Measuring images"), strict=True):
        if shape:
            shapes.setdefault(shape, []).append(name)
    if not shapes:
        list(each_image(lambda index: images.outline(found.root / names[index]), len(names), "Measuring images", False))
    return shapes


def for_network(path: Path, shape: tuple[int, ...]) -> Array:
    """An image as a network's input. A network that knows only its input's length takes images of exactly that."""
    if len(shape) == 3 and shape[2] in (1, 3):
        return images.read(path, shape)
    image = images.load(path)
    channels, rest = divmod(shape[0], image.width * image.height)
    if len(shape) == 3 or rest or channels not in (1, 3):
        takes = (
            f"images of {shape[2]} channels"
            if len(shape) == 3
            else f"{shape[0]} values and has no image size to resize to"
        )
        raise DataError(
            f"{path}: this image is {image.width}x{image.height}, but the network takes {takes}; "
            "set width, height and channels in its config, or resize the image"
        )
    return images.to_pixels(image, (image.height, image.width, channels))
