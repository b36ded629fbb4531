"""Finds and decodes many images in parallel, and reports or skips those that cannot be read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Shape
from netapix.errors import DataError, format_list, pluralize
from netapix.features.image_loading import read_image_shape
from netapix.formats import files, images
from netapix.formats.files import Listing
from netapix.formats.image_files import BadImageError, image_suffixes
from netapix.formats.raw import as_floats
from netapix.streams import parallel_map, spill_to_disk

R = TypeVar("R")
MAX_LISTED = 20  # unreadable images that an error names
MAX_PLOT_CANDIDATES = 20  # PNG files that are opened to see whether they are our plots


def find_images(path: Path, exclude: Path | None = None, description: str = "images") -> Listing:
    """The images under `path`. Top-level PNGs that netapix plotted are skipped, unless there is nothing else."""
    image_files = files.find(path, image_suffixes(), description, exclude)
    top_level_pngs = [name for name in image_files.names if "/" not in name and files.suffix(name) == ".png"]
    if len(top_level_pngs) == len(image_files.names):
        return image_files
    plots = {name for name in top_level_pngs[:MAX_PLOT_CANDIDATES] if images.is_our_plot(path / name)}
    return image_files._replace(names=[name for name in image_files.names if name not in plots])


def find_targets(path: Path, exclude: Path) -> Listing:
    """The target files under `path`: its .txt files if it has any, since images may be inputs; else its images."""
    text_names = files.list_names(path, {".txt"}, exclude) if path.is_dir() else []
    if text_names:
        return Listing(path, text_names)
    return files.find(path, image_suffixes(), "texts (.txt) or images", exclude)


def each_image(
    function: Callable[[int], R], count: int, progress_label: str, skip_bad: bool
) -> Iterator[tuple[int, R]]:
    """Yield `(index, function(index))` for every index below `count`, in order, computed on all cores.

    Unreadable images are skipped with `skip_bad`. Otherwise all of them are found, and then reported in one error.
    """

    def result_or_error(index: int) -> R | BadImageError:
        try:
            return function(index)
        except BadImageError as error:
            return BadImageError(error.path, error.cause)  # without the traceback, and the pixels that it holds

    errors: list[BadImageError] = []
    for index, result in enumerate(parallel_map(result_or_error, range(count), count, progress_label)):
        if isinstance(result, BadImageError):
            errors.append(result)
        elif skip_bad or not errors:
            yield index, result
    if errors:
        _report_bad_images(errors, count, skip_bad)


def _report_bad_images(errors: list[BadImageError], image_count: int, skip_bad: bool) -> None:
    has_good_images = len(errors) < image_count
    if skip_bad and has_good_images:
        paths = [error.path for error in errors]
        notices.warn(f"skipped {pluralize(len(errors), 'image')} that cannot be read: {format_list(paths)}")
        return

    lines = [str(error) for error in errors[:MAX_LISTED]]
    if len(errors) > MAX_LISTED:
        lines.append(f"and {len(errors) - MAX_LISTED:,} more")
    if has_good_images:
        lines.append(f"{len(errors):,} of {image_count:,} images cannot be read; remove them, or pass --skip-bad")
    raise DataError("\n".join(lines))


def read_shapes(sources: Sequence[Any]) -> list[images.ImageShape | None]:
    """The shape of each path or in-memory image, or None for one that cannot be read. Raises if none can."""

    def shape_or_none(image: Any) -> images.ImageShape | None:
        try:
            return read_image_shape(image)
        except BadImageError:
            return None  # reported when the image is decoded

    def shape_at(index: int) -> images.ImageShape:
        return read_image_shape(sources[index])

    shapes = list(parallel_map(shape_or_none, sources, len(sources), "Measuring images"))
    if not any(shapes):  # a second pass raises, with each image's cause
        list(each_image(shape_at, len(sources), "Measuring images", skip_bad=False))
    return shapes


@dataclass
class PackedImages:
    """Decoded images of any sizes, back to back in one memory-mapped array."""

    values: Array
    shapes: list[Shape]

    def rows(self) -> Array:
        """The images as [sample, value]. They must all have one size."""
        return self.values.reshape(len(self.shapes), -1)

    def images(self) -> list[Array]:
        """A view of each image in its own shape."""
        pieces = np.split(self.values, np.cumsum([math.prod(shape) for shape in self.shapes]))
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=False)]


class _HighBitDepthError(Exception):
    """Raised when an image has more than 8 bits to a channel, to start over in float32."""


def read_all(
    read: Callable[[int], Array], count: int, progress_label: str, skip_bad: bool
) -> tuple[PackedImages, list[int]]:
    """The pixels of `read(index)` for every index, and the indices of the images that were not skipped.

    They are stored as uint8 or, if any image has a higher bit depth, all as float32.
    """

    def read_as(dtype: type[np.generic]) -> tuple[PackedImages, list[int]]:
        indices = []
        shapes = []
        interned_shapes: dict[Shape, Shape] = {}  # so that equal shapes share one tuple

        def arrays() -> Iterator[Array]:
            for index, pixels in each_image(read, count, progress_label, skip_bad):
                if dtype is np.uint8 and pixels.dtype != np.uint8:
                    raise _HighBitDepthError
                indices.append(index)
                shapes.append(interned_shapes.setdefault(pixels.shape, pixels.shape))
                yield pixels if dtype is np.uint8 else as_floats(pixels)

        values = spill_to_disk(arrays(), 1, dtype).reshape(-1)
        return PackedImages(values, shapes), indices

    try:
        return read_as(np.uint8)
    except _HighBitDepthError:
        return read_as(np.float32)
