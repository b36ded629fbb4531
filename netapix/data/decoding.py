"""Reading many images: their common shape, and what to do about those that cannot be read."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from netapix import notices
from netapix.data.streams import in_parallel
from netapix.errors import DataError, counted, listing
from netapix.formats import files, images
from netapix.formats.files import Listing
from netapix.formats.images import BadImageError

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
