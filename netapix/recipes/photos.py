"""Recipes for photos with a class, labels or numbers, from class folders or from a table of paths."""

import math
import re
from typing import NamedTuple

from netapix import notices
from netapix.data.photos import MAX_HARMLESS_CROP, ImageSet
from netapix.errors import ConfigError, counted
from netapix.features.classes import Classes
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats import npx
from netapix.pretrained import sources
from netapix.recipes import plain
from netapix.recipes.recipe import InitOptions, Recipe, batch_for, chosen_start, head, section
from netapix.spec import Spec

START = "facebook/dinov2-small"
PATCH = 14
SIDES = {300: 224, 2000: 168, 6000: 140, math.inf: 112}  # for up to so many images, which keeps the time within reason
SMALLEST_PHOTO = {
    1: 48,
    3: 32,
}  # by channels. Below this side they are glyphs or icons, which a small network learns well
SCRATCH_SIDE = 64
_SIDED = re.compile(r"(?i)left|right|clockwise|east|west|mirror")  # in a name that a mirror would make wrong
SCRATCH_SAMPLES = 70_000  # that a network sees in all, unless an epoch has more than a tenth of that


class Branch(NamedTuple):
    """The part of a config that turns an image into features."""

    spec: Spec
    input_keys: list[str]
    training_keys: list[str]
    layers: list[str]
    is_frozen: bool


def recipe(photos: ImageSet, task: Task, options: InitOptions) -> Recipe:
    target = task.target
    count = len(photos)
    if task.autoencoder:
        if options.start:
            raise ConfigError("--start needs classes to learn")
        return _for_small_images(photos, task, options)
    found = branch(photos, target, options, dropout=0.5 if target.names else 0.1)
    if not (found.is_frozen or _are_photos(photos, options) or task.table_columns):
        return _for_small_images(photos, task, options)
    smoothing = ["smoothing=0.1"] if task.classes and not found.is_frozen else []
    lines = [*found.input_keys, *found.training_keys, *found.layers, *head(target, *smoothing)]
    return Recipe(count, f"{counted(count, 'sample')}, each from a {found.spec} image to {target.describe()}", lines)


def branch(photos: ImageSet, target: Target, options: InitOptions, dropout: float) -> Branch:
    """`dropout` is for the features of a pretrained start."""
    start = chosen_start(options, START, _are_photos(photos, options))
    return _pretrained(photos, target, start, options, dropout) if start else _from_scratch(photos, target, options)


def _are_photos(photos: ImageSet, options: InitOptions) -> bool:
    sides = photos.typical_spec.shape[:2]
    return max(options.size or sides) >= SMALLEST_PHOTO[photos.typical_spec.channels] and min(sides) >= 8


def _for_small_images(photos: ImageSet, task: Task, options: InitOptions) -> Recipe:
    height, width, channels = photos.typical_spec.shape
    scale = min(1, SCRATCH_SIDE / max(height, width))
    if options.size:
        width, height = options.size
    elif scale < 1 or not photos.common_spec:
        height, width = (max(8, round(side * scale / 8) * 8) for side in (height, width))
    task = task.with_inputs(task.input.replace(spec=Spec.of(height, width, channels)))
    if task.autoencoder:
        task = task.with_target(spec=task.input.spec)
    return plain.recipe(task, len(photos), not task.autoencoder, options)


def _input(photos: ImageSet, target: Target, side: int, unit: int, options: InitOptions) -> tuple[Spec, list[str]]:
    """About `side` squared pixels, in multiples of `unit`: a square for ordinary photos, else their own aspect."""
    usual = photos.typical_spec
    aspect = usual.shape[1] / usual.shape[0]
    alike = photos.cropped_share(usual.shape[0], usual.shape[1], quantile=0.9) < 0.1
    if not (alike or photos.cropped_share(1, 1) > MAX_HARMLESS_CROP):
        aspect = 1
    width, height = options.size or (
        max(2, round(side * min(max(aspect, 1 / 9), 9) ** power / unit)) * unit for power in (0.5, -0.5)
    )
    # A camera on a line or a scanner gives one aspect, and what matters may lie at the very edge.
    # A label or a number may be about any part.
    whole = alike or not isinstance(target, Classes) or photos.cropped_share(height, width) > MAX_HARMLESS_CROP
    rule = (
        "stretch  # keeps the edges; `crop` and `pad` keep the proportions"
        if whole
        else "crop  # around the centre; `pad` and `stretch` keep the edges"
    )
    lines = [f"width={width}", f"height={height}", f"channels={usual.channels}", f"resize={rule}", "fast_decoding=1"]
    return Spec.of(height, width, usual.channels), lines


def _pretrained(photos: ImageSet, target: Target, start: str, options: InitOptions, dropout: float) -> Branch:
    usual = photos.typical_spec
    count = len(photos)
    side = next(side for most, side in SIDES.items() if count <= most)
    if start != START:
        side = 224 if count <= 2000 else 160
        unit = 16
    else:
        side = min(side, max(112, 2 * round(math.sqrt(usual.size / usual.channels))))
        unit = PATCH
    x, input_keys = _input(photos, target, side, unit, options)
    end = (
        "token_and_mean"
        if start == START or "token_and_mean" in sources.open_backbone(start, x).aliases
        else "features"
    )
    batch = batch_for(count, 64)
    epochs = min(60, max(10, round(400 * batch / count)))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    if options.has_validation or count < 10:
        lines += ["validation=0"]
    else:
        lines += ["folds=5  # five last layers, each validated on another fifth; the model is their average"]
    lines += ["best=last", "learning=adamw", "eta=0.003  # the peak learning rate", "schedule=cosine"]
    lines += [f"decay={min(2, 800 * batch / count / epochs):.1g}"]
    layers = section(
        "pretrained  # it runs once over the images, and only the layers below it train",
        "name=body", f"model={npx.quote(start)}", f"end={end}",
        "frozen=1  # for images unlike any photo, add unfreeze=2 and eta_factor=0.02, and take folds away",
    )  # fmt: skip
    layers += section("normalize  # measured on the training images")
    layers += section("dropout", f"rate={dropout}")
    notices.note(
        f"Starting from {start}, frozen, at {x.shape[1]}x{x.shape[0]} pixels: with {count:,} photos, "
        "that beats any network trained from nothing."
    )
    return Branch(x, input_keys, lines, layers, is_frozen=True)


def _from_scratch(photos: ImageSet, target: Target, options: InitOptions) -> Branch:
    usual = photos.typical_spec
    count = len(photos)
    names = target.names
    x, input_keys = _input(photos, target, min(SCRATCH_SIDE, round(math.sqrt(usual.size / usual.channels))), 8, options)
    epochs = min(150, max(10, SCRATCH_SAMPLES // count))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_for(count, 32 if count < 10_000 else 64)}"]
    lines += ["validation=10%" if count >= 20 else "validation=0  # too few images to hold any out"]
    lines += ["best=last", "learning=adamw", "eta=0.004  # the peak learning rate", "decay=0.1", "decay_biases=0"]
    lines += ["schedule=onecycle"]
    # Class folders of photos are seldom sided. Labels often say where something is, and a number may mean anything.
    steady = isinstance(target, Classes) and _are_photos(photos, options) and not _SIDED.search(" ".join(names or ()))
    if steady:
        lines += ["flip=1  # set 0 if a mirror image is another class, as with text or arrows"]
        lines += ["zoom=0.4", "rotate=15", "colour=0.2"] if epochs >= 30 else ["zoom=0.15"]
    else:
        lines += ["flip=0  # mirroring, zooming or tinting could change the target; turn on what cannot"]
    layers = section("normalize  # measured on the training images")
    side = min(x.shape[:2])
    channels = 32
    while side >= 8:
        layers += section("convolutional", f"channels={channels}", "padding=same", "bias=0")
        layers += ["[maxpool]", "[batchnorm]", "activation=relu"]
        side = side // 2
        channels = min(128, 2 * channels)
    layers += [*section("convolutional", "channels=128", "padding=same", "bias=0"), "[batchnorm]", "activation=relu"]
    if names:
        layers += [*section("avgpool", "size=global"), *section("dropout", "rate=0.2")]
    else:
        layers += section("connected  # unlike a pool, it keeps where things are", "output=64", "activation=relu")
    return Branch(x, input_keys, lines, layers, is_frozen=False)
