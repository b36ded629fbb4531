"""Images with their masks, or with the images that they should become."""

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
from netapix.errors import DataError
from netapix.features.image import ImageInput
from netapix.features.image_target import ImageTarget
from netapix.features.mask import Coding, Mask
from netapix.features.task import Task
from netapix.formats import images, masks
from netapix.streams import blocks

LEAST_RARE = 1 / 3  # of the crops: those that show more than the background are repeated up to this share
MOST_REPEATS = 20


class PairSource(Source):
    def __init__(self, path: Path, pairs: Pairs, options: ReadOptions) -> None:
        self.name = str(path)
        self.pairs = matched(pairs, options.skip_bad)
        self.shares: list[float] = []  # of the pixels, by class
        self._skip_bad = options.skip_bad
        coding = self._checked(options)
        self.photos = Photos(self.pairs.inputs.paths(), self.name)
        spec = self.photos.usual
        if coding:
            target: ImageTarget = Mask(spec=spec.with_channels(len(coding.codes)), coding=coding)
        else:
            target = ImageTarget(spec=spec.with_channels(Photos(self.pairs.targets.paths(), self.name).usual.channels))
        self.task = Task.of(ImageInput.for_files(spec, "stretch" if coding else "tiles"), target=target)

    def paths(self, index: int) -> tuple[Path, Path]:
        inputs, targets, _ = self.pairs
        return inputs.root / inputs.names[index], targets.root / targets.names[index]

    def _checked(self, options: ReadOptions) -> Coding | None:
        """Every target must have its image's size. Masks are surveyed, unless a model knows its classes already."""
        known = options.task and isinstance(options.task.target, Mask) and options.task.target.coding
        surveys = self.pairs.are_masks and not known
        kept = []

        def look(index: int) -> survey.Census | None:
            path, partner = self.paths(index)
            own = images.outline(path)
            other = images.outline(partner)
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
            coding, self.shares = survey.coding_of(censuses(), options.settings, self.pairs.targets.root)
        else:
            list(censuses())
        inputs, targets = (side._replace(names=[side.names[index] for index in kept]) for side in self.pairs[:2])
        self.pairs = self.pairs._replace(inputs=inputs, targets=targets)
        return coding

    def load(self, task: Task) -> Samples:
        self._check_network(task)
        reader = task.image_input
        target = task.pixel_target
        inputs, kept = self.photos.read(reader, self._skip_bad)
        paths = [self.paths(index) for index in kept]
        targets, _ = decoding.read_all(
            lambda index: target.read_resized(paths[index][1], reader), len(kept), "Reading targets", False
        )
        if reader.resize != "tiles":
            named_inputs = dict.fromkeys(task.inputs, inputs.rows())
            return Samples(self.name, named_inputs, targets.rows(), lambda row: str(paths[row][0])).check()

        height, width, _ = reader.spec.shape
        windows = Crops.grid(inputs.shapes, height, width)
        windows = _with_rare_repeated(Crops(targets.images(), windows, height, width, target.pads_with_zeros), target)
        input_crops = Crops(inputs.images(), windows, height, width)
        target_crops = Crops(targets.images(), windows, height, width, target.pads_with_zeros)
        samples = Samples(self.name, dict.fromkeys(task.inputs, cast(Array, input_crops)), cast(Array, target_crops))
        samples.name_of = lambda row: str(paths[windows[row, 0]][0])
        if len(kept) > 1:  # crops of one image must not lie in both parts
            samples.groups = windows[:, 0]
        return samples.check()

    def _check_network(self, task: Task) -> None:
        wanted = task.pixel_target.channel_mismatch() if task.keeps_size else "as many channels as the targets need"
        if wanted:
            raise DataError(
                f"{self.name}: these pairs need a network whose output is as wide and high as its input, "
                f"with {wanted}; this one turns {task.input.spec} into {task.target.spec}"
            )


def _with_rare_repeated(crops: Crops, target: ImageTarget) -> Array:
    """Else a large image with one small defect would teach little but its background."""
    is_rare = np.concatenate([target.is_foreground(crops[block]) for block in blocks(*crops.shape)])
    wanted = LEAST_RARE / (1 - LEAST_RARE) * (~is_rare).sum() / max(1, is_rare.sum())
    return np.repeat(crops.windows, np.where(is_rare, min(MOST_REPEATS, max(1, round(wanted))), 1), axis=0)
