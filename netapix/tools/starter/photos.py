"""Recipes for a folder of class folders."""

import math
import statistics

from netapix import notices
from netapix.data.photos import NOTABLE_CROP, ImageSource
from netapix.errors import ConfigError, UnavailableError
from netapix.formats import npx
from netapix.pretrained import sources
from netapix.spec import Spec
from netapix.tools.starter import plain
from netapix.tools.starter.recipe import Recipe, Wishes, batch_for, section, summary

START, PATCH = "facebook/dinov2-small", 14
SIDES = {300: 224, 2000: 168, 6000: 140, math.inf: 112}  # for up to so many images, which keeps the time within reason
SMALLEST_PHOTO = {
    1: 48,
    3: 32,
}  # by channels. Below this side they are glyphs or icons, which a small network learns well
SCRATCH_SIDE = 64
SCRATCH_SAMPLES = 70_000  # that a network sees in all, unless an epoch has more than a tenth of that


def recipe(source: ImageSource, wishes: Wishes) -> Recipe:
    if wishes.task not in (None, "classes" if source.known.classes else "images"):
        raise ConfigError(f"{source.name}: a folder of class folders can only be learnt as classes")
    outlines = [outline for outline, names in source.outlines.items() for _ in names]
    height, width = (statistics.median_low(outline[axis] for outline in outlines) for axis in (0, 1))
    usual, count = Spec.of(height, width, max(outline.channels for outline in outlines)), len(source.files.names)
    is_photo = max(wishes.size or usual.shape[:2]) >= SMALLEST_PHOTO[usual.channels] and min(height, width) >= 8
    if source.known.classes and (start := _start(wishes, is_photo)):
        return _pretrained(source, usual, count, start, wishes)
    if wishes.start:
        raise ConfigError("--start needs classes to learn")
    if source.known.classes and is_photo:
        return _from_scratch(source, usual, count, wishes)
    scale = min(1, SCRATCH_SIDE / max(height, width))
    if not (source.known.input_shape and scale == 1):
        height, width = (max(8, round(side * scale / 8) * 8) for side in (height, width))
    shape = *(wishes.size[::-1] if wishes.size else (height, width)), usual.channels
    known = source.known.replace(
        input_shape=shape, target_shape=source.known.target_shape if source.known.classes else shape
    )
    return plain.recipe(known, count, known.classes is not None, wishes)


def _start(wishes: Wishes, is_photo: bool) -> str | None:
    """The pretrained model to start from, fetched."""
    if wishes.start:
        sources.fetch(wishes.start)
        return wishes.start
    if wishes.scratch or not is_photo:
        why = "as asked" if wishes.scratch else "since images this small gain little from a pretrained model"
        notices.note(f"The network starts from nothing, {why}.")
        return None
    try:
        sources.fetch(START)
    except UnavailableError as error:
        notices.warn(f"{error}. The network starts from nothing, which on photos is far less accurate.")
        return None
    return START


def _input(source: ImageSource, usual: Spec, side: int, unit: int, wishes: Wishes) -> tuple[Spec, list[str]]:
    """About `side` squared pixels, in multiples of `unit`: a square for ordinary photos, else their own aspect."""
    aspect = usual.shape[1] / usual.shape[0]
    alike = source.cropped_share(usual.shape[0], usual.shape[1], share_of_images=0.9) < 0.1
    if not (alike or source.cropped_share(1, 1) > NOTABLE_CROP):
        aspect = 1
    width, height = wishes.size or (
        max(2, round(side * min(max(aspect, 1 / 9), 9) ** power / unit)) * unit for power in (0.5, -0.5)
    )
    # A camera on a line or a scanner gives one aspect, and what matters may lie at the very edge.
    whole = alike or source.cropped_share(height, width) > NOTABLE_CROP
    rule = (
        "stretch  # keeps the edges; `crop` and `pad` keep the proportions"
        if whole
        else "crop  # around the centre; `pad` and `stretch` keep the edges"
    )
    lines = [f"width={width}", f"height={height}", f"channels={usual.channels}", f"resize={rule}", "fast_decoding=1"]
    return Spec.of(height, width, usual.channels), lines


def _pretrained(source: ImageSource, usual: Spec, count: int, start: str, wishes: Wishes) -> Recipe:
    side = next(side for most, side in SIDES.items() if count <= most)
    if start != START:
        side, unit = 224 if count <= 2000 else 160, 16
    else:
        side, unit = min(side, max(112, 2 * round(math.sqrt(usual.size / usual.channels)))), PATCH
    x, lines = _input(source, usual, side, unit, wishes)
    end = (
        "token_and_mean"
        if start == START or "token_and_mean" in sources.open_backbone(start, x).aliases
        else "features"
    )
    batch = batch_for(count, 64)
    epochs = min(60, max(10, round(400 * batch / count)))
    lines += [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    if wishes.has_validation or count < 10:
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
    lines += [
        *section("normalize  # measured on the training images"),
        *section("dropout", "rate=0.5"),
        *_classifier(source, 0),
    ]
    notices.note(
        f"Starting from {start}, frozen, at {x.shape[1]}x{x.shape[0]} pixels: with {count:,} photos, "
        "that beats any network trained from nothing."
    )
    return Recipe(count, summary(source.known.replace(input_shape=x.shape), count, True), lines)


def _from_scratch(source: ImageSource, usual: Spec, count: int, wishes: Wishes) -> Recipe:
    x, lines = _input(source, usual, min(SCRATCH_SIDE, round(math.sqrt(usual.size / usual.channels))), 8, wishes)
    epochs = min(150, max(10, SCRATCH_SAMPLES // count))
    lines += [f"epochs={epochs}  # passes over the data", f"batch={batch_for(count, 32 if count < 10_000 else 64)}"]
    lines += ["validation=10%" if count >= 20 else "validation=0  # too few images to hold any out"]
    lines += [
        "best=last",
        "learning=adamw",
        "eta=0.004  # the peak learning rate",
        "decay=0.1",
        "decay_biases=0",
        "schedule=onecycle",
    ]
    lines += ["flip=1  # set 0 if a mirror image is another class, as with text or arrows"]
    lines += ["zoom=0.4", "rotate=15", "colour=0.2"] if epochs >= 30 else ["zoom=0.15"]
    lines += section("normalize  # measured on the training images")
    side, channels = min(x.shape[:2]), 32
    while side >= 8:
        lines += [
            *section("convolutional", f"channels={channels}", "padding=same", "bias=0"),
            "[maxpool]",
            "[batchnorm]",
            "activation=relu",
        ]
        side, channels = side // 2, min(128, 2 * channels)
    lines += [*section("convolutional", "channels=128", "padding=same", "bias=0"), "[batchnorm]", "activation=relu"]
    lines += [*section("avgpool", "size=global"), *section("dropout", "rate=0.2"), *_classifier(source, 0.1)]
    return Recipe(count, summary(source.known.replace(input_shape=x.shape), count, True), lines)


def _classifier(source: ImageSource, smoothing: float) -> list[str]:
    head = section("connected", f"output={source.known.target_size}", "activation=softmax")
    return head + section("loss", "activation=entropy", *([f"smoothing={smoothing}"] if smoothing else []))
