"""Recipes for photos with a class, labels or numbers, from class folders or from a table of paths.

A *recipe* is the config that `netapix init` writes, as lines. A *task* describes the model's inputs and target.
A target has `names` if it is classes or labels, and none if it is numbers.
"""

import math
import re
from typing import NamedTuple

from netapix import notices
from netapix.data.photos import MAX_HARMLESS_CROP, ImageSet
from netapix.errors import ConfigError, pluralize
from netapix.features.classes import Classes
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats import npx
from netapix.pretrained import sources
from netapix.recipes import plain
from netapix.recipes.precision import precision_keys
from netapix.recipes.recipe import (
    MIN_SAMPLES_TO_VALIDATE,
    InitOptions,
    Recipe,
    choose_batch_size,
    choose_pretrained,
    head_lines,
    novelty_keys,
    section,
    size_for_aspect,
)
from netapix.spec import Spec

DEFAULT_BACKBONE = "facebook/dinov2-small"
PATCH_SIZE = 14
# The input's side, by the largest number of images that it is for. More images get a smaller one, to save time.
SIDE_BY_IMAGE_COUNT = {300: 224, 2000: 168, 6000: 140, math.inf: 112}
OTHER_SIDE_BY_IMAGE_COUNT = {2000: 224, math.inf: 160}  # for any backbone but the default
OTHER_SIDE_MULTIPLE = 16
MIN_BACKBONE_SIDE = 112  # the default backbone's input side is at most twice a typical image's, or else this
# The longer side, by channel count, below which images are glyphs or icons, which a small network learns well.
MIN_PHOTO_SIDE = {1: 48, 3: 32}
MIN_PHOTO_SHORT_SIDE = 8
MAX_ASPECT = 9  # of the input's longer side to its shorter one
MAX_CROP_FOR_ONE_ASPECT = 0.1  # images share an aspect if 90% lose less than this in a crop to the typical one
MIN_IMAGES_FOR_FOLDS = 10
MIN_EPOCHS = 10
MAX_FROZEN_EPOCHS = 60
MAX_SCRATCH_EPOCHS = 150
FROZEN_UPDATES = 400  # the updates to aim for, on a frozen backbone's features
DECAY_BUDGET = 800  # the weight decay times the number of updates, on a frozen backbone's features
MAX_WEIGHT_DECAY = 2
MIN_EPOCHS_FOR_STRONG_AUGMENTATION = 30
MIN_POOLED_SIDE = 8  # a feature map is halved for as long as its shorter side is at least this
SCRATCH_SIDE = 64  # of the input, for a network that is trained from scratch
SCRATCH_SIDE_MULTIPLE = 8
SCRATCH_SAMPLE_BUDGET = 70_000  # samples that such a network sees in all, within the limits on epochs
_DIRECTION_WORDS = re.compile(r"(?i)left|right|clockwise|east|west|mirror")  # in class names, these rule out flips


class ImageBranch(NamedTuple):
    """The part of a config that turns an image into features."""

    spec: Spec
    input_keys: list[str]
    training_keys: list[str]
    layers: list[str]
    frozen_start: str | None  # the pretrained model, unless the branch is trained from scratch

    @property
    def is_frozen(self) -> bool:
        return self.frozen_start is not None


def recipe(image_set: ImageSet, task: Task, options: InitOptions) -> Recipe:
    """A classifier or regressor for photos, or else the plain recipe for small images or an auto-encoder."""
    target = task.target
    image_count = len(image_set)
    if task.autoencoder:
        if options.pretrained:
            raise ConfigError("--start needs classes to learn")
        return _small_image_recipe(image_set, task, options)
    branch = image_branch(image_set, target, options, dropout=0.5 if target.names else 0.1)
    is_from_table = bool(task.table_columns)
    if not (branch.is_frozen or _are_photos(image_set, options) or is_from_table):
        return _small_image_recipe(image_set, task, options)
    smoothing = ["smoothing=0.1"] if task.classes and not branch.is_frozen else []
    keys = [*branch.input_keys, *branch.training_keys, *novelty_keys(task, branch.is_frozen)]
    keys += precision_keys([branch.frozen_start] if branch.frozen_start else [], target)
    lines = [*keys, *branch.layers, *head_lines(target, *smoothing)]
    summary = f"{pluralize(image_count, 'sample')}, each from a {branch.spec} image to {target.describe()}"
    return Recipe(image_count, summary, lines)


def image_branch(image_set: ImageSet, target: Target, options: InitOptions, dropout: float) -> ImageBranch:
    """A pretrained branch if one suits, with this `dropout` on its features, or else a small CNN."""
    backbone = choose_pretrained(options, DEFAULT_BACKBONE, _are_photos(image_set, options))
    if backbone:
        return _pretrained_branch(image_set, target, backbone, options, dropout)
    return _scratch_branch(image_set, target, options)


def _are_photos(image_set: ImageSet, options: InitOptions) -> bool:
    """True if the images are large enough to be photos, and not glyphs or icons."""
    sides = image_set.typical_spec.shape[:2]
    long_side = max(options.size or sides)
    return long_side >= MIN_PHOTO_SIDE[image_set.typical_spec.channels] and min(sides) >= MIN_PHOTO_SHORT_SIDE


def _small_image_recipe(image_set: ImageSet, task: Task, options: InitOptions) -> Recipe:
    """The plain recipe, at the size asked for or else the images' own, shrunk to at most `SCRATCH_SIDE`."""
    height, width, channels = image_set.typical_spec.shape
    scale = min(1, SCRATCH_SIDE / max(height, width))
    if options.size:
        width, height = options.size
    elif scale < 1 or not image_set.uniform_spec:  # they are too large, or differ in size, and so are resized anyway
        height = _round_side(height * scale)
        width = _round_side(width * scale)
    task = task.with_inputs(task.input.replace(spec=Spec.of(height, width, channels)))
    if task.autoencoder:
        task = task.with_target(spec=task.input.spec)
    return plain.recipe(task, len(image_set), is_classification=not task.autoencoder, options=options)


def _round_side(side: float) -> int:
    """The nearest positive multiple of `SCRATCH_SIDE_MULTIPLE`."""
    return max(1, round(side / SCRATCH_SIDE_MULTIPLE)) * SCRATCH_SIDE_MULTIPLE


def _choose_input(
    image_set: ImageSet, target: Target, side: int, multiple: int, options: InitOptions
) -> tuple[Spec, list[str]]:
    """The input's spec and config keys, at about side² pixels. It is square for photos of mixed, mild aspects."""
    typical_height, typical_width, channels = image_set.typical_spec.shape
    # `cropped_share` is how much of an image, by default the median one, a crop to an aspect cuts away.
    have_one_aspect = image_set.cropped_share(typical_height, typical_width, quantile=0.9) < MAX_CROP_FOR_ONE_ASPECT
    aspect = 1.0
    if have_one_aspect or image_set.cropped_share(height=1, width=1) > MAX_HARMLESS_CROP:
        aspect = min(max(typical_width / typical_height, 1 / MAX_ASPECT), MAX_ASPECT)
    width, height = options.size or size_for_aspect(side, aspect, multiple)

    # A fixed camera or a scanner gives one aspect, and what matters may lie at the very edge.
    # A multi-label or regression target may depend on any part of the image.
    edges_matter = have_one_aspect or not isinstance(target, Classes)
    if edges_matter or image_set.cropped_share(height, width) > MAX_HARMLESS_CROP:
        rule = "stretch  # keeps the edges; `crop` and `pad` keep the proportions"
    else:
        rule = "crop  # around the centre; `pad` and `stretch` keep the edges"
    lines = [f"width={width}", f"height={height}", f"channels={channels}", f"resize={rule}", "fast_decoding=1"]
    return Spec.of(height, width, channels), lines


def _typical_side(image_set: ImageSet) -> int:
    """The side of a square with as many pixels as a typical image."""
    height, width, _ = image_set.typical_spec.shape
    return round(math.sqrt(height * width))


def _pretrained_branch(
    image_set: ImageSet, target: Target, backbone: str, options: InitOptions, dropout: float
) -> ImageBranch:
    """A frozen backbone, on whose features only the last layer is trained."""
    image_count = len(image_set)
    side, multiple = _backbone_side(image_set, backbone)
    input_spec, input_keys = _choose_input(image_set, target, side, multiple, options)
    # Only a transformer has the output `token_and_mean`: its class token beside the mean of its patches.
    is_transformer = (
        backbone == DEFAULT_BACKBONE or "token_and_mean" in sources.open_backbone(backbone, input_spec).aliases
    )
    end = "token_and_mean" if is_transformer else "features"
    training_keys = _frozen_training_keys(image_count, options)

    layers = section(
        "pretrained",
        "name=body",
        f"model={npx.quote(backbone)}",
        f"end={end}",
        "frozen=1  # for images unlike any photo, add unfreeze=2 and eta_factor=0.02, and take folds away",
        comment="it runs once over the images, and only the layers below it train",
    )
    layers += section("normalize", comment="measured on the training images")
    layers += section("dropout", f"rate={dropout}")
    height, width, _ = input_spec.shape
    notices.note(
        f"Starting from {backbone}, frozen, at {width}x{height} pixels: with {image_count:,} photos, "
        "that beats any network trained from nothing."
    )
    return ImageBranch(input_spec, input_keys, training_keys, layers, frozen_start=backbone)


def _backbone_side(image_set: ImageSet, backbone: str) -> tuple[int, int]:
    """The side of a square input for a backbone, and the number that its width and height are multiples of."""
    image_count = len(image_set)
    if backbone == DEFAULT_BACKBONE:
        side = next(side for max_count, side in SIDE_BY_IMAGE_COUNT.items() if image_count <= max_count)
        max_side = max(MIN_BACKBONE_SIDE, 2 * _typical_side(image_set))
        return min(side, max_side), PATCH_SIZE
    side = next(side for max_count, side in OTHER_SIDE_BY_IMAGE_COUNT.items() if image_count <= max_count)
    return side, OTHER_SIDE_MULTIPLE


def _frozen_training_keys(image_count: int, options: InitOptions) -> list[str]:
    """The keys for training a last layer on a frozen backbone's features."""
    batch_size = choose_batch_size(image_count, max_size=64)
    wanted_epochs = round(FROZEN_UPDATES * batch_size / image_count)
    epochs = min(MAX_FROZEN_EPOCHS, max(MIN_EPOCHS, wanted_epochs))
    weight_decay = min(MAX_WEIGHT_DECAY, DECAY_BUDGET * batch_size / image_count / epochs)

    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}"]
    if options.has_validation or image_count < MIN_IMAGES_FOR_FOLDS:
        lines += ["validation=0"]
    else:
        lines += ["folds=5  # five last layers, each validated on another fifth; the model is their average"]
    lines += ["best=last", "learning=adamw", "eta=0.003  # the peak learning rate", "schedule=cosine"]
    return [*lines, f"decay={weight_decay:.1g}"]


def _scratch_branch(image_set: ImageSet, target: Target, options: InitOptions) -> ImageBranch:
    """A small CNN, trained from scratch."""
    side = min(SCRATCH_SIDE, _typical_side(image_set))
    input_spec, input_keys = _choose_input(image_set, target, side, multiple=SCRATCH_SIDE_MULTIPLE, options=options)
    training_keys = _scratch_training_keys(image_set, target, options)
    layers = _scratch_layers(input_spec, target)
    return ImageBranch(input_spec, input_keys, training_keys, layers, frozen_start=None)


def _scratch_training_keys(image_set: ImageSet, target: Target, options: InitOptions) -> list[str]:
    """The keys for training the small CNN, with augmentation only where it is unlikely to change the target."""
    image_count = len(image_set)
    batch_size = choose_batch_size(image_count, max_size=32 if image_count < 10_000 else 64)
    wanted_epochs = SCRATCH_SAMPLE_BUDGET // image_count
    epochs = min(MAX_SCRATCH_EPOCHS, max(MIN_EPOCHS, wanted_epochs))

    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}"]
    if image_count >= MIN_SAMPLES_TO_VALIDATE:
        lines += ["validation=10%"]
    else:
        lines += ["validation=0  # too few images to hold any out"]
    lines += ["best=last", "learning=adamw", "eta=0.004  # the peak learning rate", "decay=0.1", "decay_biases=0"]
    lines += ["schedule=onecycle"]

    # A photo's class seldom changes in a mirror. Labels often say where something is, and a number may be anything.
    names_a_direction = _DIRECTION_WORDS.search(" ".join(target.names or ()))
    if isinstance(target, Classes) and _are_photos(image_set, options) and not names_a_direction:
        lines += ["flip=1  # set 0 if a mirror image is another class, as with text or arrows"]
        is_long_run = epochs >= MIN_EPOCHS_FOR_STRONG_AUGMENTATION
        lines += ["zoom=0.4", "rotate=15", "colour=0.2"] if is_long_run else ["zoom=0.15"]
    else:
        lines += ["flip=0  # mirroring, zooming or tinting could change the target; turn on what cannot"]
    return lines


def _scratch_layers(input_spec: Spec, target: Target) -> list[str]:
    """Convolutions that halve the image, and then a global pool for classes or labels, or a dense layer for numbers."""
    layers = section("normalize", comment="measured on the training images")
    side = min(input_spec.shape[:2])
    channels = 32
    while side >= MIN_POOLED_SIDE:
        layers += section("convolutional", f"channels={channels}", "padding=same", "bias=0")
        layers += ["[maxpool]", "[batchnorm]", "activation=relu"]
        side = side // 2
        channels = min(128, 2 * channels)
    layers += [*section("convolutional", "channels=128", "padding=same", "bias=0"), "[batchnorm]", "activation=relu"]
    if target.names:
        layers += [*section("avgpool", "size=global"), *section("dropout", "rate=0.2")]
    else:
        layers += section(
            "connected", "output=64", "activation=relu", comment="unlike a pool, it keeps where things are"
        )
    return layers
