"""Writes a first config that suits some data."""

import math
import statistics
from pathlib import Path

from netapix import notices
from netapix.backends.types import Shape
from netapix.data.photos import ImageSource
from netapix.data.source import Reading
from netapix.data.sources import is_table, open_source, training_parts
from netapix.data.tables import TableSource
from netapix.errors import DataError, counted, listing
from netapix.formats import npx, table
from netapix.formats.description import Description
from netapix.notices import printable
from netapix.spec import Spec
from netapix.task.task import Task

LARGEST_SIDE = 64  # that photos are resized to
MOST_NUMBERED_CLASSES = 10


def starter_config(data: Path, target: str | None, ignore: str | None) -> str:
    classify = False
    if is_table(data) and target != "input":
        target, classify = _table_target(table.read(data), target)
    source = open_source(training_parts(data)[0], Reading(target, ignore))
    known = source.as_classes() if classify else source.known
    if isinstance(source, ImageSource):
        shape = _photo_shape(source)
        known, count = (
            known.replace(input_shape=shape, target_shape=known.target_shape if known.classes else shape),
            len(source.files.names),
        )
        classify = known.classes is not None
    elif known.input_shape and known.target_shape:
        samples = source.load(Task.of(known, Spec.of(*known.input_shape), Spec.of(*known.target_shape)))
        count, classify = (
            len(samples),
            known.classes is not None
            or (samples.labels is not None and len(known.target_shape) == 1 < known.target_size),
        )
    else:
        raise DataError(
            f"{data}: these samples do not say where an input ends, as those from `netapix convert` do; "
            "copy a config and set its sizes"
        )
    if known.classes and len(known.classes) < 2:
        raise DataError(f"{data}: there is only one class, {listing(known.classes)}, so there is nothing to learn")

    assert known.input_shape and known.target_shape
    is_image = len(known.input_shape) == 3 and min(known.input_shape[:2]) >= 8
    lines = [printable(f"# For {data}: {_summary(known, count, classify)}."), "[config]"]
    if len(known.input_shape) == 3:
        height, width, channels = known.input_shape
        lines += [
            f"width={width}  # other images are cropped to this shape and resized",
            f"height={height}",
            f"channels={channels}",
        ]
    if isinstance(source, TableSource) or target == "input":
        lines += [f"{key}={npx.quoted(value)}" for key, value in (("target", target), ("ignore", ignore)) if value]
    if (
        is_image
        and len(known.target_shape) == 3
        and known.target_shape[:2] == known.input_shape[:2]
        and target != "input"
    ):
        lines += [*_training(count, 8, 2000, 0.003), *_image_to_image(known)]
    elif is_image and len(known.target_shape) == 1:
        shift = [
            f"shift={max(1, min(known.input_shape[:2]) // 16)}  # move images by up to so many pixels",
            "flip=0  # 1 also mirrors them: good for photos, bad for text",
        ]
        lines += [
            *_training(count, 32, 1000, 0.003),
            *(shift if classify else []),
            *_convolutions(known.input_shape),
            *_ending(known, classify),
        ]
    else:
        lines += [
            *_training(count, 32, 3000, 0.005 if known.input_size < 100 else 0.002),
            *_dense(known, target == "input"),
            *_ending(known, classify),
        ]
    return "\n".join(lines) + "\n"


def _summary(known: Description, count: int, classify: bool) -> str:
    inputs, outputs = (
        counted(shape[0], "number") if len(shape) == 1 else f"a {Spec.of(*shape)} image"
        for shape in (known.input_shape or (), known.target_shape or ())
    )
    if classify:
        outputs = f"one of {known.target_size} classes" + (f" ({listing(known.classes, 6)})" if known.classes else "")
    return f"{counted(count, 'sample')}, each from {inputs} to {outputs}"


def _table_target(found: table.Table, target: str | None) -> tuple[str, bool]:
    """The target, and whether its numbers are classes."""
    if target is None:
        target = found.names[-1]
        notices.note(f"Predicting the last column, '{target}'. Choose another with --target.")
    if "," in target and target not in found.names:
        return target, False
    target = found.resolve(target)
    labels = set(found.labels(target))
    few = len(labels) <= min(MOST_NUMBERED_CLASSES, len(found.lines) // 5) and all(
        label.lstrip("-").isdigit() for label in labels
    )
    if few:
        notices.note(f"'{target}' holds only {len(labels)} whole numbers, so they count as classes.")
    return target, few


def _photo_shape(source: ImageSource) -> Shape:
    """The images' own shape if they are small and alike, else their usual one, scaled down."""
    outlines = [outline for outline, names in source.outlines.items() for _ in names]
    height, width = (statistics.median_low(outline[axis] for outline in outlines) for axis in (0, 1))
    channels = max(outline.channels for outline in outlines)
    if source.known.input_shape and max(height, width) <= LARGEST_SIDE:
        return height, width, channels
    scale = min(1, LARGEST_SIDE / max(height, width))
    return max(8, round(height * scale / 8) * 8), max(8, round(width * scale / 8) * 8), channels


def _training(count: int, batch: int, updates: int, rate: float) -> list[str]:
    """About so many `updates`, within a sensible number of epochs."""
    batch = batch * 2 if count > 20_000 else min(batch, max(4, 2 ** int(math.log2(max(1, count // 8)))))
    epochs = min(100, max(5, round(updates * batch / count)))
    return [
        f"epochs={epochs}  # passes over the data",
        f"batch={batch}",
        "validation=15%  # held out, to choose best.npw"
        if count >= 20
        else "validation=0  # too few samples to hold any out",
        "learning=adamw",
        f"eta={rate}  # the peak learning rate",
        "schedule=onecycle",
    ]


def _convolutions(shape: Shape) -> list[str]:
    lines, side, channels = (
        ["", "[normalize]  # measured on the training images"],
        min(shape[:2]),
        16 if min(shape[:2]) > 32 else 32,
    )
    while side >= 8 or (side >= 6 and channels > 32):
        lines += [
            "",
            "[convolutional]",
            f"channels={channels}",
            "size=3",
            "padding=same",
            "bias=0",
            "[maxpool]",
            "[batchnorm]",
            "activation=relu",
        ]
        side, channels = side // 2, min(128, channels * 2)
    return [*lines, "", "[dropout]", "rate=0.3  # raise this if the validation error climbs"]


def _image_to_image(known: Description) -> list[str]:
    assert known.target_shape
    lines = []
    for channels, activation in (*[(32, "relu")] * 4, (known.target_shape[2], "linear")):
        lines += ["", "[convolutional]", f"channels={channels}", "size=3", "padding=same", f"activation={activation}"]
    if known.input_shape == known.target_shape:
        lines += ["", "[add]  # so the layers need only learn what to change", "from=input"]
    return [*lines, "", "[loss]", "activation=msqe"]


def _dense(known: Description, narrowing: bool) -> list[str]:
    width = 64 if known.input_size < 100 else 256
    lines = ["", "[connected]", f"input={known.input_size}", f"output={width}", "activation=relu"]
    if narrowing:
        lines += ["", "[connected]  # the code", f"output={max(1, min(32, known.input_size // 3))}"]
    return [*lines, "", "[connected]", f"output={width}", "activation=relu"]


def _ending(known: Description, classify: bool) -> list[str]:
    assert known.target_shape
    lines = ["", "[connected]", f"output={known.target_size}", f"activation={'softmax' if classify else 'linear'}"]
    if len(known.target_shape) == 3:
        lines += [
            "",
            "[reshape]",
            *(f"{key}={size}" for key, size in zip(("height", "width", "channels"), known.target_shape, strict=True)),
        ]
    return [*lines, "", "[loss]", f"activation={'entropy' if classify else 'msqe'}"]
