"""Images with their masks, or with the images that they should become."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from netapix.backends.types import Array
from netapix.data import decoding, survey
from netapix.data.crops import Crops
from netapix.data.pairing import Pairs, matched
from netapix.data.photos import Photos
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, listing
from netapix.features.base import Target, blocks
from netapix.features.image import FULL_RANGE, ImageInput
from netapix.features.mask import Coding, Mask
from netapix.features.task import Task
from netapix.formats import images, masks, pictures
from netapix.formats.description import Description

LEAST_RARE = 1 / 3  # of the crops: those that show more than the background are repeated up to this share
MOST_REPEATS = 20


class PairSource(Source):
    def __init__(self, path: Path, pairs: Pairs, reading: ReadOptions) -> None:
        self.name, self.pairs, self._skip_bad = str(path), matched(pairs, reading.skip_bad), reading.skip_bad
        self.shares: list[float] = []  # of the pixels, by class
        coding = self._checked(reading)
        self.photos = Photos(self.pairs.inputs, self.name, reading.skip_bad)
        channels = len(coding.codes) if coding else Photos(self.pairs.targets, self.name, False).usual.channels
        height, width = self.photos.usual.shape[:2]
        self.known = Description(
            self.photos.usual.shape,
            (height, width, channels),
            resize="stretch" if coding else "tiles",
            mask=dataclasses.asdict(coding) if coding else None,
        )

    def paths(self, index: int) -> tuple[Path, Path]:
        inputs, targets, _ = self.pairs
        return inputs.root / inputs.names[index], targets.root / targets.names[index]

    def _checked(self, reading: ReadOptions) -> Coding | None:
        """Every target must have its image's size. Masks are surveyed, unless a model knows its classes already."""
        known = reading.task and isinstance(reading.task.target, Mask) and reading.task.target.coding
        surveys, kept = self.pairs.are_masks and not known, []

        def look(index: int) -> survey.Census | None:
            path, partner = self.paths(index)
            own, other = images.outline(path), images.outline(partner)
            if own[:2] != other[:2]:
                raise images.BadImageError(
                    partner, f"it is {other.width}x{other.height}, but its image {path} is {own.width}x{own.height}"
                )
            return survey.Census.of(*masks.read(partner)) if surveys else None

        def censuses() -> Iterator[survey.Census]:
            for index, census in decoding.each_image(
                look, len(self.pairs.inputs.names), "Checking pairs", self._skip_bad
            ):
                kept.append(index)
                yield from [census] if census else []

        coding = known or None
        if surveys:
            coding, self.shares = survey.coding_of(censuses(), reading.settings, self.pairs.targets.root)
        else:
            list(censuses())
        inputs, targets = (side._replace(names=[side.names[index] for index in kept]) for side in self.pairs[:2])
        self.pairs = self.pairs._replace(inputs=inputs, targets=targets)
        return coding

    def truth(self, index: int, target: Target) -> Array:
        """One target at its own size, as [row, column, channel]."""
        path = self.paths(index)[1]
        if isinstance(target, Mask):
            return target.coding.classes_of(masks.read(path)[0], path)[..., None]
        picture = images.load(path)
        return picture.pixels((*picture.size[::-1], target.spec.channels))

    def load(self, task: Task) -> Samples:
        self._check_network(task)
        inputs, kept = self.photos.read(task.image_input)
        if inputs.values.dtype != np.uint8:
            self.known = self.known.replace(levels=FULL_RANGE)
        targets, _ = decoding.read_all(
            lambda place: self._fitted(kept[place], task), len(kept), "Reading targets", False
        )
        names = [str(self.paths(index)[0]) for index in kept]
        if task.image_input.resize != "tiles":
            return Samples.checked(self.name, inputs.rows(), targets.rows()).named(names)
        height, width, _ = task.input.spec.shape
        windows, is_mask = Crops.grid(inputs.shapes, height, width), isinstance(task.target, Mask)
        if isinstance(task.target, Mask):
            windows = _with_rare_repeated(Crops(targets.images(), windows, height, width, True), task.target.coding)
        x, t = Crops(inputs.images(), windows, height, width), Crops(targets.images(), windows, height, width, is_mask)
        samples = Samples.checked(self.name, cast(Array, x), cast(Array, t)).named(
            [names[own] for own in windows[:, 0]]
        )
        if len(kept) > 1:  # crops of one image must not lie in both parts
            samples.groups = windows[:, 0]
        return samples

    def _check_network(self, task: Task) -> None:
        takes, gives = task.input.spec, task.target.spec
        channels = (len(task.target.names or ()),) if isinstance(task.target, Mask) else (1, 3)
        if not task.keeps_size or not (gives.channels in channels or (channels, gives.channels) == ((2,), 1)):
            wanted = (
                f"a channel for each class ({listing(task.target.names)})" if task.target.names else "1 or 3 channels"
            )
            raise DataError(
                f"{self.name}: these pairs need a network whose output is as wide and high as its input, "
                f"with {wanted}; "
                f"this one turns {takes} into {gives}"
            )

    def _fitted(self, index: int, task: Task) -> Array:
        """One target as the network is to give it."""
        reader, path = task.image_input, self.paths(index)[1]
        if not isinstance(task.target, Mask):
            plain = ImageInput(task.target.spec, resize=reader.resize, shrink=reader.shrink)
            return plain.read(path)
        classes = self.truth(index, task.target)[..., 0]
        height, width = reader.working_size(*classes.shape)
        left, top, wide, tall = (
            pictures.between_bars(classes.shape[::-1], (width, height))
            if reader.resize == "pad"
            else (0, 0, width, height)
        )
        framed = np.zeros((height, width, 1), np.uint8)
        framed[top : top + tall, left : left + wide, 0] = masks.fitted(classes, tall, wide)
        return framed


def _with_rare_repeated(crops: Crops, coding: Coding) -> Array:
    """Else a large image with one small defect would teach little but its background."""
    rare = np.concatenate(
        [
            ((own > 0) & (own != coding.background + 1)).any(axis=1)
            for own in (crops[block] for block in blocks(*crops.shape))
        ]
    )
    wanted = LEAST_RARE / (1 - LEAST_RARE) * (~rare).sum() / max(1, rare.sum())
    return np.repeat(crops.windows, np.where(rare, min(MOST_REPEATS, max(1, round(wanted))), 1), axis=0)
