"""Reading many images: their common shape, and what to do about those that cannot be read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Shape
from netapix.errors import DataError, counted, listing
from netapix.features.image import outline_of
from netapix.formats import files, images
from netapix.formats.files import Listing
from netapix.formats.images import BadImageError
from netapix.formats.raw import as_floats
from netapix.streams import in_parallel, spill

R = TypeVar("R")
MOST_LISTED = 20


def find_images(path: Path, avoid: Path | None = None, what: str = "images") -> Listing:
    """Without our own plots, where those lie beside subfolders."""
    found = files.find(path, images.suffixes(), what, avoid)
    loose = [name for name in found.names if "/" not in name and files.suffix(name) == ".png"]
    plots = (
        {name for name in loose[:MOST_LISTED] if images.is_our_plot(path / name)}
        if len(loose) < len(found.names)
        else ()
    )
    return found._replace(names=[name for name in found.names if name not in plots])


def find_targets(path: Path, out: Path) -> Listing:
    """Texts if there are any, which lets them share a folder with their images."""
    if path.is_dir() and (texts := files.names_under(path, {".txt"}, out)):
        return Listing(path, texts)
    return files.find(path, images.suffixes(), "texts (.txt) or images", out)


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
        lines = [str(error) for error in bad[:MOST_LISTED]]
        if len(bad) > MOST_LISTED:
            lines.append(f"and {len(bad) - MOST_LISTED:,} more")
        if len(bad) < count:
            lines.append(f"{len(bad):,} of {count:,} images cannot be read; remove them, or pass --skip-bad")
        raise DataError("\n".join(lines))


def outlines(found: Sequence[Any]) -> list[images.Outline | None]:
    """Each image's shape, or None for one that cannot be read. It is an error if none can."""

    def measure(image: Any) -> images.Outline | None:
        try:
            return outline_of(image)
        except BadImageError:
            return None  # reported when the image is decoded

    shapes = list(in_parallel(measure, found, len(found), "Measuring images"))
    if not any(shapes):
        list(each_image(lambda index: outline_of(found[index]), len(found), "Measuring images", False))
    return shapes


@dataclass
class Pixels:
    """Images of any sizes, back to back in a mapped file."""

    values: Array
    shapes: list[Shape]

    def rows(self) -> Array:
        """[sample, value], if they have one size."""
        return self.values.reshape(len(self.shapes), -1)

    def images(self) -> list[Array]:
        pieces = np.split(self.values, np.cumsum([math.prod(shape) for shape in self.shapes]))
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=False)]


class _DeepImageError(Exception):
    """Bytes will not do."""


def read_all(read: Callable[[int], Array], count: int, doing: str, skip_bad: bool) -> tuple[Pixels, list[int]]:
    """As bytes or, if any image is deep, all as floats; and the indices of those that were kept."""

    def attempt(deep: bool) -> tuple[Pixels, list[int]]:
        kept = []
        shapes = []
        known = dict[Shape, Shape]()

        def each() -> Iterator[Array]:
            for index, pixels in each_image(read, count, doing, skip_bad):
                if not deep and pixels.dtype != np.uint8:
                    raise _DeepImageError
                kept.append(index)
                shapes.append(known.setdefault(pixels.shape, pixels.shape))
                yield as_floats(pixels) if deep else pixels

        return Pixels(spill(each(), 1, np.float32 if deep else np.uint8).reshape(-1), shapes), kept

    try:
        return attempt(deep=False)
    except _DeepImageError:
        return attempt(deep=True)
