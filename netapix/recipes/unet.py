"""Recipes for an image as the target: a U-Net, on whole images or on crops."""

import math

import numpy as np

from netapix import notices
from netapix.data.pairs import PairSource
from netapix.errors import ConfigError, counted, listing
from netapix.features.mask import Coding, Mask
from netapix.formats import masks, npx
from netapix.pretrained import sources
from netapix.recipes.recipe import InitOptions, Recipe, chosen_start, section
from netapix.spec import Spec

START, UNIT = "timm/resnet18.a1_in1k", 16  # the network halves an image four times
SIDES = (160, 192, 256)  # for whole images, of which the first that spares the masks is taken
CROP = {"masks": 160, "images": 64}
SURVIVING = 0.85  # the IoU of each class with itself, after the way to the network's size and back
UPDATES = 700, 6000  # the fewest and the most
BATCH_PIXELS = 8 * 160**2
MOST_TRIED = 60  # masks


def recipe(source: PairSource, options: InitOptions) -> Recipe:
    count = len(source.pairs.inputs.names)
    usual = source.photos.typical_spec
    target = source.task.target
    coding = target.coding if isinstance(target, Mask) else None
    if not coding:
        if options.start:
            raise ConfigError("--start is for classes, labels, numbers and masks")
        size = options.size or _crop(usual, CROP["images"], 1)
        shrink = 1
    else:
        _say_coding(coding, source.class_shares)
        size, shrink = (options.size, 0) if options.size else _size_for_masks(source, coding)
    if size[0] % UNIT or size[1] % UNIT:
        raise ConfigError(f"a U-Net halves its input, so --size takes multiples of {UNIT}")
    x = Spec.of(size[1], size[0], usual.channels)
    outputs = target.spec.channels
    samples = count * (
        math.ceil(usual.shape[0] / shrink / size[1]) * math.ceil(usual.shape[1] / shrink / size[0]) if shrink else 1
    )
    lines = [
        f"task={'masks' if coding else 'images'}",
        *([f"target={npx.quote(options.target)}"] if options.target else []),
    ]
    lines += [f"width={size[0]}", f"height={size[1]}", f"channels={x.channels}"]
    lines += ["resize=tiles  # it learns from crops, and answers in overlapping tiles" if shrink else "resize=stretch"]
    lines += [f"shrink={shrink}"] if shrink > 1 else []
    batch = max(2, min(8, samples // 2, round(BATCH_PIXELS / math.prod(size))))
    updates = min(UPDATES[1], max(UPDATES[0] if coding else 2000, 6 * samples // batch))
    lines += _mask_keys(coding) if coding else []
    lines += [f"iterations={updates}  # updates; more take longer, and mostly do better", f"batch={batch}"]
    lines += ["validation=10%" if count >= 10 and not options.has_validation else "validation=0", "best=last"]
    lines += ["learning=adamw", "eta=0.002  # the peak learning rate", "schedule=cosine", "warmup=0.05"]
    lines += ["flip=1  # set 0 if left and right matter"]
    if coding:
        lines += ["flip_vertical=1  # likewise for up and down"] if shrink or x.channels == 1 else []
        # Crops are answered at their own scale, and zooming would teach thicker lines than there are.
        lines += ["zoom=0.1" if shrink else "zoom=0.4", "colour=0.4"]
        lines += _segmenter(x, outputs, chosen_start(options, START, min(usual.shape[:2]) >= 32))
    else:
        lines += image_to_image(x, outputs)
    outcome = f"a mask of {outputs} classes" if coding else "another image"
    return Recipe(samples, f"{counted(count, 'image')}, each to {outcome}", lines, source.task)


def _say_coding(coding: Coding, shares: list[float]) -> None:
    kind = "a palette" if coding.indices else "colours" if max(coding.codes) >= masks.COLOURED else "grey values"
    classes = listing(
        [f"{name} ({share:.1%} of the pixels)" for name, share in zip(coding.names, shares, strict=True)], 30
    )
    notices.note(f"The masks hold {kind}, read as {len(coding.codes)} classes: {classes}.")
    if coding.soft:
        notices.note("Their edges are soft, so each pixel counts as the nearest class.")
    if coding.ignored:
        notices.note("The highest value marks pixels to ignore; --set mask_ignore=none makes it a class.")


def _mask_keys(coding: Coding) -> list[str]:
    return [f"mask_soft={coding.soft:d}  # whether values between the classes count as the nearest one"]


def _crop(usual: Spec, side: int, shrink: int) -> tuple[int, int]:
    height, width = (min(side, max(UNIT, length // shrink // UNIT * UNIT)) for length in usual.shape[:2])
    return width, height


def _size_for_masks(source: PairSource, coding: Coding) -> tuple[tuple[int, int], int]:
    """The network's width and height; and for crops, how many times smaller the image is first made, else 0."""
    usual = source.photos.typical_spec
    count = len(source.pairs.inputs.names)
    target = Mask(coding=coding)
    area = math.prod(usual.shape[:2])
    aspect = min(4, max(1 / 4, usual.shape[1] / usual.shape[0]))
    sides = sorted({min(side, math.sqrt(area)) for side in SIDES})
    wholes = [tuple(max(2, round(side * aspect**power / UNIT)) * UNIT for power in (0.5, -0.5)) for side in sides]
    shrinks = [times for times in (8, 4, 2) if area / times**2 > SIDES[-1] ** 2]
    totals = np.zeros((len(wholes) + len(shrinks), 2, len(coding.codes) + 1))  # each class's intersection and union
    for index in range(0, count, math.ceil(count / MOST_TRIED)):
        truth = target.read_file(source.paths(index)[1])[..., 0]
        sizes = [*(size[::-1] for size in wholes), *([-(-side // times) for side in truth.shape] for times in shrinks)]
        for total, size in zip(totals, sizes, strict=True):
            back = masks.fitted(masks.fitted(truth, *size), *truth.shape)
            hits, before, after = (
                np.bincount(own.ravel(), minlength=totals.shape[2]) for own in (truth[truth == back], truth, back)
            )
            total += hits, before + after - hits
    survival = ((totals[:, 0, 1:] + 1) / (totals[:, 1, 1:] + 1)).min(axis=1)
    choice = next((place for place, share in enumerate(survival) if share >= SURVIVING), None)
    if choice is not None and choice < len(wholes):
        width, height = wholes[choice]
        notices.note(
            f"It learns from whole images at {width}x{height}, where the masks keep an IoU of {survival[choice]:.2f}."
        )
        return (width, height), 0
    shrink = 1 if choice is None else shrinks[choice - len(wholes)]
    notices.note(
        f"It learns from crops, since shrinking whole images would leave thin things an IoU of {survival[0]:.2f}."
    )
    return _crop(usual, CROP["masks"], shrink), shrink


def _unit(channels: int, *keys: str, name: str | None = None) -> list[str]:
    lines = section("convolutional", f"channels={channels}", "padding=same", "bias=0", *keys)
    return [*lines, "[batchnorm]", "activation=relu", *([f"name={name}"] if name else [])]


def _segmenter(x: Spec, classes: int, start: str | None) -> list[str]:
    if start:
        if "stage3" not in sources.open_backbone(start, x).aliases:
            raise ConfigError(f"{start}: a U-Net starts from a ResNet, such as {START}")
        notices.note(f"The encoder is three stages of {start}, which go on learning.")
        lines = section("pretrained  # the encoder", "name=body", f"model={npx.quote(start)}", "end=stage3")
        skips = "body.stage2", "body.stage1", "body.stem"
    else:
        lines, skips = section("normalize  # measured on the training images"), ("level3", "level2", "level1")
        lines += _unit(32, "stride=2", name="level1")
        for channels, name in ((48, "level2"), (96, "level3"), (128, None)):
            lines += [*_unit(channels, "stride=2"), *_unit(channels, name=name)]
    lines += _unit(64)
    for channels, skip in zip((64, 32, 16), skips, strict=True):
        lines += [*section("upsample"), "[concat]", f"from={skip}", *_unit(channels)[1:]]
    lines += section("convolutional", f"channels={classes}  # one for each class", "size=1")
    lines += ["[upsample]", "mode=bilinear", "activation=channel_softmax"]
    return lines + section("loss", "activation=entropy", "dice=1  # so that a rare class counts")


def image_to_image(x: Spec, channels: int) -> list[str]:
    """A U-Net of three levels, without batch norm, whose statistics would tint the image."""

    def convolution(filters: int, *keys: str) -> list[str]:
        return section("convolutional", f"channels={filters}", "padding=same", "activation=relu", *keys)

    lines = convolution(32, "name=fine")
    lines += [*section("avgpool"), *convolution(48)[1:], *convolution(48, "name=middle")]
    lines += [*section("avgpool"), *convolution(64)[1:], *convolution(48)]
    lines += [*section("upsample"), "[add]", "from=middle", *convolution(32)[1:]]
    lines += [*section("upsample"), "[add]", "from=fine", *convolution(32)[1:]]
    lines += section("convolutional", f"channels={channels}", "padding=same")
    if channels == x.channels:
        lines += ["[scale]", "start=0.1"]
        lines += section("add  # so the layers need only learn what to change", "from=input")
    return lines + section("loss", "activation=msqe")
