"""Converters that make training samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import decoding, layouts
from netapix.data.source import ReadOptions
from netapix.errors import DataError, counted, listing
from netapix.features import legacy
from netapix.features.array import ArrayInput
from netapix.features.classes import Classes, to_one_hot
from netapix.features.image import FULL_RANGE, ImageInput
from netapix.features.numbers import Numbers
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats import files, images, raw
from netapix.formats.files import AtomicDirectory, Listing
from netapix.formats.idx import IdxFile
from netapix.formats.text import read_numbers
from netapix.spec import Spec
from netapix.streams import progress

Size: TypeAlias = tuple[int, int]  # width, height


def write_samples(out: Path, samples: Iterable[tuple[str, Array]], task: Task | Callable[[], Task]) -> int:
    """Write named rows to a packed file or to a folder, and return their number. The task may follow them."""
    get_task = task if callable(task) else lambda: task
    count = 0
    if out.suffix.lower() == ".npt":
        with files.replacing(out) as file:
            for _, row in samples:
                file.write(raw.to_bytes(row))
                count += 1
        files.write_whole(legacy.description_path(out), legacy.description_bytes(get_task()))
        return count
    earlier = (
        {entry.name for entry in files.visible(out) if files.suffix(entry.name) == ".npt"} if out.is_dir() else set()
    )
    with AtomicDirectory(out) as directory:
        for name, row in samples:
            directory.write(f"{name}.npt", raw.to_bytes(row))
            earlier.discard(f"{name}.npt")
            count += 1
        if earlier and legacy.read_description(out).summary() != get_task().summary():
            raise DataError(
                f"{out}: this folder holds {counted(len(earlier), 'sample')} of another shape or with other classes, "
                "which would be taken for these; delete them, or choose another folder with -o"
            )
        if earlier:
            notices.warn(f"{out}: {counted(len(earlier), 'sample')} from before stay among the new ones")
        directory.write(legacy.description_path(out).name, legacy.description_bytes(get_task()))
    return count


def images_to_npt(
    source: Path, targets: Path | None, out: Path, size: Size | None, channels: int | None, skip_bad: bool
) -> int:
    partners = decoding.find_targets(targets, out) if targets else None
    found = decoding.find_images(
        source if targets or not source.is_dir() else layouts.skip_wrappers(source), exclude=out
    )
    partners = partners and files.pair(found, partners)
    classes, labels = (None, []) if partners else layouts.class_folders(found, exclude=out)
    shape = _common_shape(found, size, channels)

    if partners is None:
        target: Target = Classes.named(classes or ())
    elif files.suffix(partners.names[0]) in images.suffixes():
        target = Numbers(spec=Spec.of(*_common_shape(partners, size, channels)))
    else:
        target = Numbers(spec=Spec.of(len(read_numbers(partners.root / partners.names[0]))))
    task = Task.of(ImageInput(spec=Spec.of(*shape), resize="crop"), target=target)

    def read_target(index: int) -> Array:
        if partners is None:
            return to_one_hot(labels[index], target.spec.size)
        path = partners.root / partners.names[index]
        if target.spec.is_image:
            return images.read(path, target.spec.shape).ravel()
        if len(numbers := read_numbers(path)) != target.spec.size:
            raise DataError(f"{path}: it has {len(numbers)} numbers, but {partners.names[0]} has {target.spec.size}")
        return numbers

    def row(index: int) -> Array:
        nonlocal task
        picture = images.load(found.root / found.names[index])
        if picture.is_deep:  # training then measures the range that is in use
            task = task.with_inputs(task.input.replace(levels=FULL_RANGE))
        return np.concatenate([raw.as_floats(picture.pixels(shape)).ravel(), read_target(index)])

    names = [""] * len(found.names) if out.suffix.lower() == ".npt" else _flat_names(found)
    return write_samples(
        out,
        ((names[index], values) for index, values in decoding.each_image(row, len(names), "Converting", skip_bad)),
        lambda: task,
    )


def _common_shape(found: Listing, size: Size | None, channels: int | None) -> tuple[int, int, int]:
    if size and channels:
        return size[1], size[0], channels
    pairs = zip(found.names, decoding.read_shapes(found.paths()), strict=True)
    outlines = {name: outline for name, outline in pairs if outline}
    sizes: dict[Size, str] = {}
    for name, outline in outlines.items():
        sizes.setdefault((outline.width, outline.height), name)
    if size is None and len(sizes) > 1:
        first, second, *_ = (f"{name} is {width}x{height}" for (width, height), name in sizes.items())
        raise DataError(f"{found.root}: the images differ in size ({first}, {second}); choose one with --size WxH")
    width, height = size or next(iter(sizes))
    return height, width, channels or max(outline.channels for outline in outlines.values())


def _flat_names(found: Listing) -> list[str]:
    """The original reads one flat folder, so subfolders become part of the names."""
    names = [stem.replace("/", "_") for stem in found.stems()]
    return (
        names
        if len({name.lower() for name in names}) == len(names)
        else [f"{index}_{name}" for index, name in enumerate(names)]
    )


def idx_to_npt(
    pixels_path: Path, labels_path: Path, out: Path, classes: tuple[str, ...] | None = None, keep: slice | None = None
) -> int:
    """Bytes become value / 255. `keep` selects a stretch of the samples."""
    pixels = IdxFile(pixels_path)
    labels = IdxFile(labels_path)
    if labels.shape or not pixels.shape or labels.dtype.kind == "f":
        raise DataError(
            f"{labels_path}: expected images and then whole-number labels, "
            f"but the items have shapes {pixels.shape} and {labels.shape}"
        )
    if pixels.count != labels.count:
        raise DataError(f"{pixels_path} has {pixels.count:,} images, but {labels_path} has {labels.count:,} labels")
    numbers = np.concatenate(list(labels.blocks())).ravel()
    most = len(classes) if classes else limits.CLASSES
    if numbers.min() < 0 or numbers.max() >= most:
        raise DataError(f"{labels_path}: labels must be from 0 to {most - 1}, not {numbers.min()} to {numbers.max()}")
    classes = classes or tuple(map(str, range(max(2, int(numbers.max()) + 1))))
    shape = (*pixels.shape, 1) if len(pixels.shape) == 2 else pixels.shape
    spec = Spec.of(*shape)
    source = ImageInput(spec=spec, resize="crop") if spec.is_image else ArrayInput(spec=spec)
    task = Task.of(source, target=Classes.named(classes))
    wanted = range(pixels.count)[keep or slice(None)]
    if not wanted:
        raise DataError(f"{pixels_path}: the range selects none of its {pixels.count:,} images")

    def samples() -> Iterator[tuple[str, Array]]:
        start = 0
        with progress("Converting", pixels.count) as advance:
            for block in pixels.blocks():
                if block.dtype.kind == "f" and not (np.abs(block.astype(np.float64)) < limits.LARGEST_FLOAT).all():
                    raise DataError(f"{pixels_path}: it holds values that are not finite")
                values = block / np.float32(255) if block.dtype == np.uint8 else block
                for index in range(max(start, wanted.start), min(start + len(block), wanted.stop)):
                    yield (
                        str(index),
                        np.concatenate([values[index - start], to_one_hot(numbers[index], len(classes))]),
                    )
                start += len(block)
                advance(len(block))

    return write_samples(out, samples(), task)


def table_to_npt(path: Path, target: str, ignore: str | None, classify: bool, out: Path) -> int:
    """Values keep their units. Training scales them, since the description names the columns."""
    from netapix.data.table_rows import open_table
    from netapix.data.tables import TableSource

    options = ReadOptions(Settings(target=target, ignore=ignore))
    source = TableSource(open_table(path, options), options)
    if source.task.input.has_schema:
        raise DataError(
            f"{path}: samples hold only numbers, and this table has words, dates or gaps; train on the table itself"
        )
    task = source.as_classes() if classify else source.task
    samples = source.load(task)
    inputs = samples.first_input
    targets = to_one_hot(samples.targets[:, 0], task.target.spec.size) if task.classes else samples.targets
    names = [*task.columns, *(() if task.classes else task.target.columns)]
    if rounded := [name for name, column in zip(names, [*inputs.T, *targets.T], strict=False) if _loses_digits(column)]:
        notices.warn(f"{path}: samples are float32, which blurs {listing(rounded)}; train on the table itself")
    stem = re.sub(r"^\.+", "", path.stem)
    stems = (f"{stem}-{line}" for line in source.table.lines)
    return write_samples(out, zip(stems, map(np.concatenate, zip(inputs, targets, strict=True)), strict=True), task)


def _loses_digits(values: Array) -> bool:
    return bool(abs(values.astype(np.float32) - values).max() > 1e-3 * values.std() > 0)
