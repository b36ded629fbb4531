"""Image files as inputs; and a folder of class folders or, for an auto-encoder, of any images."""

import statistics
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Shape
from netapix.data import decoding, layouts
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.features.classes import Classes
from netapix.features.image import FULL_RANGE, ImageInput
from netapix.features.task import Task
from netapix.formats.description import Description
from netapix.formats.files import Listing
from netapix.spec import Spec

NOTABLE_CROP = 0.4  # of an image, cut away; ordinary photos lose a quarter or a third to a square


class Photos:
    """Some image files, with what the headers of an even sample of them say."""

    def __init__(self, found: Listing, source: str, skip_bad: bool) -> None:
        self.files, self._source, self._skip_bad = found, source, skip_bad
        self.outlines = [own for own, names in decoding.outlines(found, most=200).items() for _ in names]
        height, width = (statistics.median_low(outline[axis] for outline in self.outlines) for axis in (0, 1))
        self.usual = Spec.of(height, width, max(outline.channels for outline in self.outlines))

    @property
    def shape(self) -> Shape | None:
        """If they all have one."""
        return self.usual.shape if len({outline[:2] for outline in self.outlines}) == 1 else None

    def cropped_share(self, height: int, width: int, share_of_images: float = 0.5) -> float:
        """The most that a crop to this aspect cuts away from such a share of the images."""
        ratios = [(own.width / own.height) / (width / height) for own in self.outlines]
        return float(np.quantile([1 - min(ratio, 1 / ratio) for ratio in ratios], share_of_images))

    def read(self, reader: ImageInput) -> tuple[decoding.Pixels, list[int]]:
        """The pixels, and the indices of the files that they are from."""
        (root, names), spec = self.files, reader.spec
        if (
            spec.is_image
            and reader.resize in (None, "crop")
            and (lost := self.cropped_share(*spec.shape[:2])) > NOTABLE_CROP
        ):
            notices.warn(
                f"{self._source}: cropping to {spec.shape[1]}x{spec.shape[0]} cuts away {lost:.0%} of a typical image; "
                "resize=pad or resize=stretch in [config] keeps its edges"
            )
        return decoding.read_all(
            lambda index: reader.read(root / names[index]), len(names), "Reading images", self._skip_bad
        )

    def samples(self, source: Source, task: Task, targets: Array | None) -> tuple[Samples, Array]:
        """With a row of `targets` for each file, or else as their own; and the index of each one's file."""
        pixels, kept = self.read(task.image_input)
        if pixels.values.dtype != np.uint8:
            source.known = source.known.replace(levels=FULL_RANGE)
        inputs, (root, names) = pixels.rows(), self.files
        samples = Samples.checked(source.name, inputs, inputs if targets is None else targets[kept])
        places = np.array(kept)
        samples.name_of = lambda row: str(root / names[places[row]])
        return samples, places


class ImageSource(Source):
    def __init__(self, path: Path, reading: ReadOptions) -> None:
        self.name = str(path)
        root = path if reading.autoencoder else layouts.unwrapped(path, reading.classes)
        found = decoding.find_images(root, what=".npt files or images")
        classes, self._labels = (None, []) if reading.autoencoder else layouts.class_folders(found)
        self.photos = Photos(found, self.name, reading.skip_bad)
        self.known = Description(self.photos.shape, (len(classes),) if classes else self.photos.shape, classes, "crop")

    def load(self, task: Task) -> Samples:
        if not self.known.classes:
            return self.photos.samples(self, task, None)[0]
        target = task.target if isinstance(task.target, Classes) else Classes(task.target.spec)
        return self.photos.samples(self, task, target.numbers_of(self.known.classes, self.name)[self._labels, None])[0]
