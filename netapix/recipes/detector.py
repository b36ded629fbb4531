"""The recipe for boxes: a grid of cells on a ResNet that goes on learning, or on a frozen vision transformer.

A *recipe* is the config that `netapix init` writes, as lines. The *stride* is the input pixels to a cell.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from netapix import notices
from netapix.config.parsing import checked_settings
from netapix.config.settings import Settings
from netapix.data.boxes.catalogue import BoxPart
from netapix.data.boxes.cleaning import LabelledImage
from netapix.data.boxes.reading import formats_of
from netapix.data.boxes.source import BoxSource
from netapix.data.source import ReadOptions
from netapix.data.sources import training_splits
from netapix.errors import ConfigError, pluralize
from netapix.formats import npx
from netapix.pretrained import sources
from netapix.recipes import detector_scale, photos, unet
from netapix.recipes.box_summary import report_boxes
from netapix.recipes.detector_scale import SIZE_MULTIPLE, DetectorScale
from netapix.recipes.precision import precision_keys
from netapix.recipes.recipe import (
    MIN_SAMPLES_TO_VALIDATE,
    InitOptions,
    Recipe,
    choose_pretrained,
    conv_bn_relu,
    input_keys,
    section,
)
from netapix.spec import Spec

RESNET = unet.DEFAULT_BACKBONE
TRANSFORMER = photos.DEFAULT_BACKBONE
HEAD_CHANNELS = 96
MAX_OBJECT_FOR_THREE_STAGES = 150  # input pixels; a larger one needs the reach of a ResNet's fourth stage

# The frozen transformer is for few colour photos of large things.
MAX_FROZEN_IMAGES = 300
MIN_FROZEN_OBJECT_SHARE = 0.15  # of an image's side, for the smallest class
FROZEN_SIDE = 224
CACHED_VIEWS = 2400  # of all images together
MAX_VIEWS = 24

# A network trains on about this many input pixels, within the limits on epochs.
PIXEL_BUDGET = 450_000_000
MAX_BUDGETS = 5
MIN_EPOCHS = 4
MAX_EPOCHS = 150
MIN_UPDATES = 300
BATCH_PIXELS = 8 * 224**2
MIN_BATCH_SIZE = 4
MAX_BATCH_SIZE = 8


def recipe(data: Path, options: InitOptions) -> Recipe:
    """A detector's config for these images with boxes."""
    if options.target:
        raise ConfigError(f"{data}: boxes take no --target")
    settings = dataclasses.replace(checked_settings(options.keys), task="boxes")
    read_options = ReadOptions(settings, options.skip_bad)
    train_part, validation_part = training_splits(data, read_options)
    assert isinstance(train_part, BoxPart)
    source = BoxSource(train_part, read_options)
    images = source.with_class_indices(source.classes)
    report_boxes(source, images, formats_of(train_part))

    typical = source.image_set.typical_spec
    is_grey = source.image_set.seem_grey()
    backbone = choose_pretrained(options, _default_backbone(images, is_grey, settings), is_photo=True)
    is_frozen = backbone is not None and _is_transformer(backbone, typical.channels)
    scale = _choose_scale(images, typical, options, settings, is_frozen)
    sample_count = sum(_crop_count(image, scale) for image in images)
    holds_out = validation_part is None and len(images) >= MIN_SAMPLES_TO_VALIDATE
    will_hold_out = bool(settings.validation) if "validation" in options.keys else holds_out

    lines = ["task=boxes", *_input_keys(scale, typical.channels)]
    lines += _length_keys(sample_count, scale, is_frozen)
    lines += ["validation=10%" if holds_out else "validation=0", "best=last"]
    if will_hold_out or validation_part:
        lines += ["threshold=f1  # the least probability that is reported; or a number, such as 0.5"]
    lines += ["learning=adamw", "eta=0.002  # the peak learning rate", "schedule=cosine", "warmup=0.1"]
    lines += ["decay=0.05", "decay_biases=0", "clip=10", "flip=1  # set 0 if left and right matter"]
    if is_grey or scale.shrink:  # scans, surfaces and views from above seldom have an up
        lines += ["flip_vertical=1  # likewise for up and down"]
    lines += ["zoom=0.25", "zoom_out=0.25", "colour=0.2"]
    if backbone and is_frozen:
        lines += precision_keys([backbone], source.task.target, has_large_trained_layers=True)
        lines += _frozen_layers(backbone)
    else:
        lines += _trained_layers(backbone, scale)
    channel_key = f"channels={source.task.box_target.channels}  # four for a box, and one for each class"
    lines += [*section("convolutional", channel_key, "size=1"), *section("loss", "activation=boxes")]
    summary = f"{pluralize(len(images), 'image')}, with boxes of {pluralize(len(source.classes), 'class')}"
    return Recipe(sample_count, summary, lines, source.task)


# The start and the sizes


def _default_backbone(images: Sequence[LabelledImage], is_grey: bool, settings: Settings) -> str:
    are_large = detector_scale.measure_boxes(images, in_shares=True).small >= MIN_FROZEN_OBJECT_SHARE
    are_few_photos = len(images) <= MAX_FROZEN_IMAGES and not is_grey
    return TRANSFORMER if are_large and are_few_photos and settings.resize != "tiles" else RESNET


def _is_transformer(backbone: str, channels: int) -> bool:
    """True for a vision transformer, and False for a ResNet. Raises for any other start."""
    if backbone in (RESNET, TRANSFORMER):
        return backbone == TRANSFORMER
    aliases = sources.open_backbone(backbone, Spec.of(FROZEN_SIDE, FROZEN_SIDE, channels)).aliases
    if "tokens" not in aliases and "stage3" not in aliases:
        raise ConfigError(f"{backbone}: a detector starts from a ResNet or a vision transformer, such as {RESNET}")
    return "tokens" in aliases


def _choose_scale(
    images: Sequence[LabelledImage], typical: Spec, options: InitOptions, settings: Settings, is_frozen: bool
) -> DetectorScale:
    """The scale that the options ask for, or else one that suits the boxes."""
    size = options.size or (settings.width, settings.height)
    lacks_a_side = any(size) and not all(size)
    is_off_grid = not is_frozen and any(side % SIZE_MULTIPLE for side in size)
    if lacks_a_side or is_off_grid:
        raise ConfigError(f"a detector needs both a width and a height, which are multiples of {SIZE_MULTIPLE}")
    if settings.resize == "tiles":
        shrink = settings.shrink if "shrink" in options.keys else detector_scale.choose_shrink(images)
        return detector_scale.scale_of_tiles(images, shrink, size if all(size) else None)
    if all(size):
        return detector_scale.scale_of_size(images, *size)
    if is_frozen:
        return detector_scale.scale_of_side(images, typical, FROZEN_SIDE, photos.PATCH_SIZE)
    return detector_scale.choose_scale(images, typical, may_tile="resize" not in options.keys)


def _crop_count(image: LabelledImage, scale: DetectorScale) -> int:
    if scale.shrink is None:
        return 1
    return math.ceil(image.height / scale.shrink / scale.height) * math.ceil(image.width / scale.shrink / scale.width)


def _input_keys(scale: DetectorScale, channels: int) -> list[str]:
    size = f"{scale.width}x{scale.height}"
    if scale.shrink is None:
        view = f"whole images at {size}"
    else:
        view = f"crops of {size}" + (f", from images made {scale.shrink} times smaller" if scale.shrink > 1 else "")
    notices.note(f"It learns from {view}, where the smallest class is about {scale.sizes.small:.0f} pixels wide.")
    return input_keys(scale.width, scale.height, channels, scale.shrink)


def _length_keys(sample_count: int, scale: DetectorScale, is_frozen: bool) -> list[str]:
    pixels = scale.width * scale.height
    batch_size = min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, round(BATCH_PIXELS / pixels)))
    affordable = PIXEL_BUDGET // pixels
    wanted = max(affordable, MIN_EPOCHS * sample_count)  # samples in all
    wanted = min(wanted, MAX_BUDGETS * affordable, MAX_EPOCHS * sample_count)
    updates = max(MIN_UPDATES, round(wanted // batch_size, -1))
    lines = [f"iterations={updates}  # updates; more take longer, and mostly do better", f"batch={batch_size}"]
    if is_frozen and scale.shrink is None:
        views = min(MAX_VIEWS, max(2, CACHED_VIEWS // sample_count))
        lines += [f"views={views}  # each image is augmented in so many ways, which the frozen layers see once"]
    return lines


# The layers


def _frozen_layers(backbone: str) -> list[str]:
    notices.note(
        f"Starting from {backbone}, frozen, which suits few photos of large things. "
        f"If classes differ only in small details, also try --start {RESNET}."
    )
    lines = section("pretrained", "name=body", f"model={npx.quote(backbone)}", "end=map", "frozen=1")
    lines += [*section("dropout", "rate=0.1"), *conv_bn_relu(128, "size=1")]
    return [*lines, *conv_bn_relu(128), *conv_bn_relu(128)]


def _trained_layers(backbone: str | None, scale: DetectorScale) -> list[str]:
    """A feature pyramid's top-down path, from the deepest stage that is needed to that of the stride."""
    last_stage = 3 if scale.sizes.large <= MAX_OBJECT_FOR_THREE_STAGES else 4
    first_stage = int(math.log2(scale.stride)) - 1  # stage n has a stride of 2^(n + 1)
    if backbone:
        notices.note(f"Starting from {last_stage} stages of {backbone}, which go on learning.")
        lines = section("pretrained", "name=body", f"model={npx.quote(backbone)}", f"end=stage{last_stage}")
    else:
        lines = [*section("normalize", comment="measured on the training images"), *conv_bn_relu(24, "stride=2")]
        for stage, channels in enumerate((48, 96, 160, 224)[:last_stage], 1):
            lines += [*conv_bn_relu(channels, "stride=2"), *conv_bn_relu(channels, name=f"stage{stage}")]
    notices.note(f"Its grid has a cell for every {scale.stride} pixels.")

    channels = HEAD_CHANNELS if scale.stride > 4 else HEAD_CHANNELS // 2  # four times the cells cost no more so
    lines += conv_bn_relu(channels, "size=1")
    for stage in range(last_stage - 1, first_stage - 1, -1):
        source = f"body.stage{stage}" if backbone else f"stage{stage}"
        lines += section("upsample", f"name=above{stage}")
        lines += section("convolutional", f"from={source}", f"channels={channels}", "size=1", "bias=0")
        lines += ["[batchnorm]", "[add]", f"from=above{stage}", "activation=relu"]
        if stage > first_stage:
            lines += conv_bn_relu(channels)
    return [*lines, *conv_bn_relu(channels), *conv_bn_relu(channels)]
