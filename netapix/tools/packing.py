"""Converters that make training samples."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.data import decoding, layouts
from netapix.data.source import ReadOptions
from netapix.data.tables import TableSource
from netapix.errors import DataError, counted
from netapix.features.classes import as_targets
from netapix.features.image import FULL_RANGE
from netapix.features.task import Task
from netapix.formats import files, images, raw
from netapix.formats.description import Description, read_sidecar, sidecar, sidecar_bytes
from netapix.formats.files import AtomicDirectory, Listing
from netapix.formats.idx import IdxFile
from netapix.formats.text import read_numbers
from netapix.spec import Spec
from netapix.streams import progress

Size: TypeAlias = tuple[int, int]  # width, height


def write_samples(
    out: Path, samples: Iterable[tuple[str, Array]], description: Description | Callable[[], Description]
) -> int:
    """Write named rows to a packed file or to a folder, and return their number. The description may follow them."""
    described, count = description if callable(description) else lambda: description, 0
    if out.suffix.lower() == ".npt":
        with files.replacing(out) as file:
            for _, row in samples:
                file.write(raw.to_bytes(row))
                count += 1
        files.write_whole(sidecar(out), sidecar_bytes(described()))
        return count
    earlier = (
        {entry.name for entry in files.visible(out) if files.suffix(entry.name) == ".npt"} if out.is_dir() else set()
    )
    with AtomicDirectory(out) as directory:
        for name, row in samples:
            directory.write(f"{name}.npt", raw.to_bytes(row))
            earlier.discard(f"{name}.npt")
            count += 1
        if earlier and read_sidecar(out) != described():
            raise DataError(
                f"{out}: this folder holds {counted(len(earlier), 'sample')} of another shape or with other classes, "
                "which would be taken for these; delete them, or choose another folder with -o"
            )
        if earlier:
            notices.warn(f"{out}: {counted(len(earlier), 'sample')} from before stay among the new ones")
        directory.write(sidecar(out).name, sidecar_bytes(described()))
    return count


def images_to_npt(
    source: Path, targets: Path | None, out: Path, size: Size | None, channels: int | None, skip_bad: bool
) -> int:
    partners = find_targets(targets, out) if targets else None
    found = decoding.find_images(source if targets or not source.is_dir() else layouts.unwrapped(source), avoid=out)
    partners = partners and files.pair(found, partners)
    classes, labels = (None, []) if partners else layouts.class_folders(found, avoid=out)
    shape = _common_shape(found, size, channels)

    if partners is None:
        description = Description(shape, (len(classes or ()),), classes, "crop")

    elif files.suffix(partners.names[0]) in images.suffixes():
        description = Description(shape, _common_shape(partners, size, channels), None, "crop")
    else:
        description = Description(shape, read_numbers(partners.root / partners.names[0]).shape, None, "crop")

    def target(index: int) -> Array:
        if partners is None:
            return as_targets(labels[index], description.target_size)
        path = partners.root / partners.names[index]
        if Spec.of(*description.target_shape or ()).is_image:
            return images.read(path, description.target_shape).ravel()
        if len(numbers := read_numbers(path)) != description.target_size:
            raise DataError(
                f"{path}: it has {len(numbers)} numbers, but {partners.names[0]} has {description.target_size}"
            )
        return numbers

    def row(index: int) -> Array:
        nonlocal description
        if (picture := images.load(found.root / found.names[index])).is_deep:
            description = description.replace(levels=FULL_RANGE)  # training then measures the range that is in use
        return np.concatenate([raw.as_floats(picture.pixels(shape)).ravel(), target(index)])

    names = [""] * len(found.names) if out.suffix.lower() == ".npt" else _flat_names(found)
    return write_samples(
        out,
        ((names[index], values) for index, values in decoding.each_image(row, len(names), "Converting", skip_bad)),
        lambda: description,
    )


def find_targets(path: Path, out: Path) -> Listing:
    """Texts if there are any, which lets them share a folder with their images."""
    if path.is_dir() and (texts := files.names_under(path, {".txt"}, out)):
        return Listing(path, texts)
    return files.find(path, images.suffixes(), "texts (.txt) or images", out)


def _common_shape(found: Listing, size: Size | None, channels: int | None) -> tuple[int, int, int]:
    if size and channels:
        return size[1], size[0], channels
    outlines = decoding.outlines(found)
    sizes = {(outline.width, outline.height): names[0] for outline, names in outlines.items()}
    if size is None and len(sizes) > 1:
        first, second, *_ = (f"{name} is {width}x{height}" for (width, height), name in sizes.items())
        raise DataError(f"{found.root}: the images differ in size ({first}, {second}); choose one with --size WxH")
    width, height = size or next(iter(sizes))
    return height, width, channels or max(outline.channels for outline in outlines)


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
    pixels, labels = IdxFile(pixels_path), IdxFile(labels_path)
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
    description = Description(shape, (len(classes),), classes, "crop" if Spec.of(*shape).is_image else None)
    wanted = range(pixels.count)[keep or slice(None)]
    if not wanted:
        raise DataError(f"{pixels_path}: the range selects none of its {pixels.count:,} images")

    def samples() -> Iterator[tuple[str, Array]]:
        start = 0
        with progress("Converting", pixels.count) as advance:
            for block in pixels.blocks():
                if not (np.abs(block.astype(np.float64) if block.dtype.kind == "f" else 0) < 3e38).all():
                    raise DataError(f"{pixels_path}: it holds values that are not finite")
                values = block / np.float32(255) if block.dtype == np.uint8 else block
                for index in range(max(start, wanted.start), min(start + len(block), wanted.stop)):
                    yield (
                        str(index),
                        np.concatenate([values[index - start], as_targets(numbers[index], description.target_size)]),
                    )
                start += len(block)
                advance(len(block))

    return write_samples(out, samples(), description)


def table_to_npt(path: Path, target: str, ignore: str | None, classify: bool, out: Path) -> int:
    """Values keep their units. Training scales them, since the description names the columns."""
    source = TableSource(path, ReadOptions(target, ignore))
    if source.known.kinds:
        raise DataError(
            f"{path}: samples hold only numbers, and this table has words, dates or gaps; train on the table itself"
        )
    known, name = source.as_classes() if classify else source.known, re.sub(r"^\.+", "", path.stem)
    samples = source.load(Task.of(known, Spec.of(known.input_size), Spec.of(known.target_size)))
    rows = (
        np.concatenate([x, as_targets(t[0], known.target_size) if known.classes else t])
        for x, t in zip(samples.inputs, samples.targets, strict=True)
    )
    return write_samples(out, zip((f"{name}-{line}" for line in source.table.lines), rows, strict=True), known)
