"""A folder of class folders or, for an auto-encoder, of any images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import decoding, layouts
from netapix.data.samples import Samples
from netapix.data.source import Reading, Source
from netapix.data.streams import spill
from netapix.formats.description import Description
from netapix.formats.raw import as_floats
from netapix.task.classes import Classes
from netapix.task.image import FULL_RANGE
from netapix.task.task import Task

NOTABLE_CROP = 0.4  # of an image, cut away; ordinary photos lose a quarter or a third to a square


class _DeepImageError(Exception):
    """Bytes will not do."""


class ImageSource(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self._skip_bad = str(path), reading.skip_bad
        root = path if reading.autoencoder else layouts.unwrapped(path, reading.classes)
        self.files = decoding.find_images(root, what=".npt files or images")
        classes, self.labels = (None, []) if reading.autoencoder else layouts.class_folders(self.files)
        self.outlines = decoding.outlines(self.files, most=200)
        sizes, channels = {outline[:2] for outline in self.outlines}, max(outline.channels for outline in self.outlines)
        shape = (*sizes.pop(), channels) if len(sizes) == 1 else None
        self.known = Description(shape, (len(classes),) if classes else shape, classes, "crop")

    def load(self, task: Task) -> Samples:
        numbers = None
        if self.known.classes:
            target = task.target if isinstance(task.target, Classes) else Classes(task.target.spec)
            numbers = target.numbers_of(self.known.classes, self.name)
        self._note_cropping(task)
        try:
            pixels, kept = self._read(task, deep=False)
        except _DeepImageError:
            pixels, kept = self._read(task, deep=True)
            self.known = self.known.replace(levels=FULL_RANGE)
        return Samples.checked(self.name, pixels, pixels if numbers is None else numbers[self.labels][kept, None])

    def cropped_share(self, height: int, width: int, share_of_images: float = 0.5) -> float:
        """The most that a crop to this aspect cuts away from such a share of the images."""
        ratios = [(own.width / own.height) / (width / height) for own, names in self.outlines.items() for _ in names]
        return float(np.quantile([1 - min(ratio, 1 / ratio) for ratio in ratios], share_of_images))

    def _note_cropping(self, task: Task) -> None:
        spec = task.input.spec
        if (
            spec.is_image
            and task.image_input.resize in (None, "crop")
            and (lost := self.cropped_share(*spec.shape[:2])) > NOTABLE_CROP
        ):
            notices.warn(
                f"{self.name}: cropping to {spec.shape[1]}x{spec.shape[0]} cuts away {lost:.0%} of a typical image; "
                "resize=pad or resize=stretch in [config] keeps its edges"
            )

    def _read(self, task: Task, deep: bool) -> tuple[Array, list[int]]:
        (root, names), reader, kept = self.files, task.image_input, []

        def rows() -> Iterator[Array]:
            images = decoding.each_image(
                lambda index: reader.read(root / names[index]), len(names), "Reading images", self._skip_bad
            )
            for index, pixels in images:
                if not deep and pixels.dtype != np.uint8:
                    raise _DeepImageError
                kept.append(index)
                yield as_floats(pixels) if deep else pixels

        return spill(rows(), task.input.spec.size, np.float32 if deep else np.uint8), kept
