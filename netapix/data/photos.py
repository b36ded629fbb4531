"""Image files as inputs; and a folder of class folders or, for an auto-encoder, of any images."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import decoding, layouts
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.features.base import UNKNOWN, Input
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.image_target import ImageTarget
from netapix.features.task import Task
from netapix.spec import Spec

NOTABLE_CROP = 0.4  # of an image, cut away; ordinary photos lose a quarter or a third to a square
SAMPLE_SIZE = 200  # images whose headers are read


class Photos:
    """Some images, with what the headers of an even sample of them say."""

    def __init__(self, images: Sequence[Any], source: str) -> None:
        self.images = images
        self._source = source
        sample = images[:: max(1, len(images) // SAMPLE_SIZE)]
        self.outlines = list(filter(None, decoding.outlines(sample)))
        self.usual = Spec.of(
            statistics.median_low(outline.height for outline in self.outlines),
            statistics.median_low(outline.width for outline in self.outlines),
            max(outline.channels for outline in self.outlines),
        )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def common_spec(self) -> Spec | None:
        """If they all have one size."""
        return self.usual if len({outline[:2] for outline in self.outlines}) == 1 else None

    def cropped_share(self, height: int, width: int, share_of_images: float = 0.5) -> float:
        """The most that a crop to this aspect cuts away from such a share of the images."""
        ratios = [(outline.width / outline.height) / (width / height) for outline in self.outlines]
        return float(np.quantile([1 - min(ratio, 1 / ratio) for ratio in ratios], share_of_images))

    def warn_of_cropping(self, reader: Input) -> None:
        if not (isinstance(reader, ImageInput) and reader.spec.is_image and reader.resize in (None, "crop")):
            return
        height, width, _ = reader.spec.shape
        if (lost := self.cropped_share(height, width)) > NOTABLE_CROP:
            notices.warn(
                f"{self._source}: cropping to {width}x{height} cuts away {lost:.0%} of a typical image; "
                "resize=pad or resize=stretch in [config] keeps its edges"
            )

    def read(self, reader: ImageInput, skip_bad: bool) -> tuple[decoding.Pixels, list[int]]:
        """The pixels, and the indices of the images that they are from."""
        self.warn_of_cropping(reader)
        return decoding.read_all(lambda index: reader.read(self.images[index]), len(self), "Reading images", skip_bad)


class ImageSource(Source):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name = str(path)
        self._skip_bad = options.skip_bad
        root = path if options.autoencoder else layouts.unwrapped(path, options.classes)
        found = decoding.find_images(root, what=".npt files or images")
        classes, self._labels = ((), []) if options.autoencoder else layouts.class_folders(found)
        self.photos = Photos(found.paths(), self.name)
        spec = self.photos.common_spec or UNKNOWN
        target = Classes.named(classes) if classes else ImageTarget(spec=spec)
        self.task = Task.of(ImageInput.for_files(spec), target=target, autoencoder=options.autoencoder)

    def load(self, task: Task) -> Samples:
        targets: Array | None = None
        if classes := self.task.classes:
            targets = Classes.of(task.target).indices_of(classes, self.name)[self._labels, None]
        pixels, kept = self.photos.read(task.image_input, self._skip_bad)
        inputs = pixels.rows()
        paths = self.photos.images
        samples = Samples(self.name, dict.fromkeys(task.inputs, inputs), inputs if targets is None else targets[kept])
        samples.name_of = lambda row: str(paths[kept[row]])
        return samples.check()
