"""Recipes for photos with a class, labels or numbers, from class folders or from a table of paths."""

import math
import re

from netapix import notices
from netapix.data.photos import NOTABLE_CROP, Photos
from netapix.errors import ConfigError, counted
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.pretrained import sources
from netapix.recipes import plain
from netapix.recipes.recipe import InitOptions, Recipe, batch_for, chosen_start, head, outcome, section
from netapix.spec import Spec

START, PATCH = "facebook/dinov2-small", 14
SIDES = {300: 224, 2000: 168, 6000: 140, math.inf: 112}  # for up to so many images, which keeps the time within reason
SMALLEST_PHOTO = {
    1: 48,
    3: 32,
}  # by channels. Below this side they are glyphs or icons, which a small network learns well
SCRATCH_SIDE = 64
_SIDED = re.compile(r"(?i)left|right|clockwise|east|west|mirror")  # in a name that a mirror would make wrong
SCRATCH_SAMPLES = 70_000  # that a network sees in all, unless an epoch has more than a tenth of that


def recipe(photos: Photos, known: Description, options: InitOptions) -> Recipe:
    usual, count, has_target = photos.usual, len(photos.files.names), bool(known.classes or known.target_columns)
    height, width, _ = usual.shape
    is_photo = max(options.size or usual.shape[:2]) >= SMALLEST_PHOTO[usual.channels] and min(height, width) >= 8
    if has_target and (start := chosen_start(options, START, is_photo)):
        return _pretrained(photos, known, start, options)
    if options.start:
        raise ConfigError("--start needs classes to learn")
    if has_target and (is_photo or known.image_column):
        return _from_scratch(photos, known, options, is_photo)
    scale = min(1, SCRATCH_SIDE / max(height, width))
    if not (known.input_shape and scale == 1):
        height, width = (max(8, round(side * scale / 8) * 8) for side in (height, width))
    shape = *(options.size[::-1] if options.size else (height, width)), usual.channels
    known = known.replace(input_shape=shape, target_shape=known.target_shape if known.classes else shape)
    return plain.recipe(known, count, known.classes is not None, options)


def _finished(photos: Photos, known: Description, x: Spec, lines: list[str]) -> Recipe:
    count = len(photos.files.names)
    return Recipe(count, f"{counted(count, 'sample')}, each from a {x} image to {outcome(known)}", lines)


def _input(photos: Photos, known: Description, side: int, unit: int, options: InitOptions) -> tuple[Spec, list[str]]:
    """About `side` squared pixels, in multiples of `unit`: a square for ordinary photos, else their own aspect."""
    usual = photos.usual
    aspect = usual.shape[1] / usual.shape[0]
    alike = photos.cropped_share(usual.shape[0], usual.shape[1], share_of_images=0.9) < 0.1
    if not (alike or photos.cropped_share(1, 1) > NOTABLE_CROP):
        aspect = 1
    width, height = options.size or (
        max(2, round(side * min(max(aspect, 1 / 9), 9) ** power / unit)) * unit for power in (0.5, -0.5)
    )
    # A camera on a line or a scanner gives one aspect, and what matters may lie at the very edge.
    # A label or a number may be about any part.
    whole = alike or not known.classes or photos.cropped_share(height, width) > NOTABLE_CROP
    rule = (
        "stretch  # keeps the edges; `crop` and `pad` keep the proportions"
        if whole
        else "crop  # around the centre; `pad` and `stretch` keep the edges"
    )
    lines = [f"width={width}", f"height={height}", f"channels={usual.channels}", f"resize={rule}", "fast_decoding=1"]
    return Spec.of(height, width, usual.channels), lines


def _pretrained(photos: Photos, known: Description, start: str, options: InitOptions) -> Recipe:
    usual, count = photos.usual, len(photos.files.names)
    side = next(side for most, side in SIDES.items() if count <= most)
    if start != START:
        side, unit = 224 if count <= 2000 else 160, 16
    else:
        side, unit = min(side, max(112, 2 * round(math.sqrt(usual.size / usual.channels)))), PATCH
    x, lines = _input(photos, known, side, unit, options)
    end = (
        "token_and_mean"
        if start == START or "token_and_mean" in sources.open_backbone(start, x).aliases
        else "features"
    )
    batch = batch_for(count, 64)
    epochs = min(60, max(10, round(400 * batch / count)))
    lines += [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    if options.has_validation or count < 10:
        lines += ["validation=0"]
    else:
        lines += ["folds=5  # five last layers, each validated on another fifth; the model is their average"]
    lines += ["best=last", "learning=adamw", "eta=0.003  # the peak learning rate", "schedule=cosine"]
    lines += [f"decay={min(2, 800 * batch / count / epochs):.1g}"]
    lines += section(
        "pretrained  # it runs once over the images, and only the layers below it train",
        "name=body", f"model={npx.quoted(start)}", f"end={end}",
        "frozen=1  # for images unlike any photo, add unfreeze=2 and eta_factor=0.02, and take folds away",
    )  # fmt: skip
    lines += section("normalize  # measured on the training images")
    lines += [*section("dropout", f"rate={0.5 if known.classes or known.labels else 0.1}"), *head(known)]
    notices.note(
        f"Starting from {start}, frozen, at {x.shape[1]}x{x.shape[0]} pixels: with {count:,} photos, "
        "that beats any network trained from nothing."
    )
    return _finished(photos, known, x, lines)


def _from_scratch(photos: Photos, known: Description, options: InitOptions, is_photo: bool) -> Recipe:
    usual, count, names = photos.usual, len(photos.files.names), known.classes or known.labels
    x, lines = _input(photos, known, min(SCRATCH_SIDE, round(math.sqrt(usual.size / usual.channels))), 8, options)
    epochs = min(150, max(10, SCRATCH_SAMPLES // count))
    lines += [f"epochs={epochs}  # passes over the data", f"batch={batch_for(count, 32 if count < 10_000 else 64)}"]
    lines += ["validation=10%" if count >= 20 else "validation=0  # too few images to hold any out"]
    lines += ["best=last", "learning=adamw", "eta=0.004  # the peak learning rate", "decay=0.1", "decay_biases=0"]
    lines += ["schedule=onecycle"]
    # Class folders of photos are seldom sided. Labels often say where something is, and a number may mean anything.
    steady = bool(known.classes) and is_photo and not _SIDED.search(" ".join(names or ()))
    if steady:
        lines += ["flip=1  # set 0 if a mirror image is another class, as with text or arrows"]
        lines += ["zoom=0.4", "rotate=15", "colour=0.2"] if epochs >= 30 else ["zoom=0.15"]
    else:
        lines += ["flip=0  # mirroring, zooming or tinting could change the target; turn on what cannot"]
    lines += section("normalize  # measured on the training images")
    side, channels = min(x.shape[:2]), 32
    while side >= 8:
        lines += section("convolutional", f"channels={channels}", "padding=same", "bias=0")
        lines += ["[maxpool]", "[batchnorm]", "activation=relu"]
        side, channels = side // 2, min(128, 2 * channels)
    lines += [*section("convolutional", "channels=128", "padding=same", "bias=0"), "[batchnorm]", "activation=relu"]
    if names:
        lines += [*section("avgpool", "size=global"), *section("dropout", "rate=0.2")]
    else:
        lines += section("connected  # unlike a pool, it keeps where things are", "output=64", "activation=relu")
    return _finished(photos, known, x, [*lines, *(head(known, "smoothing=0.1") if known.classes else head(known))])
