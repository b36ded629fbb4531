"""Converters that make `.npt` training samples from images, IDX files and tables.

A sample is one row of floats: its input, and then its target. A *packed* `.npt` holds all samples. The *description*
beside the samples is a JSON file with their *task*: the shapes and kinds of the input and the target. It keeps
the flat layout of format versions 1 and 2, and so is written by `features.legacy`.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import decoding, layouts
from netapix.data.source import ReadOptions
from netapix.errors import DataError, format_list, pluralize
from netapix.features import legacy
from netapix.features.array import ArrayInput
from netapix.features.classes import Classes, to_one_hot
from netapix.features.image import FULL_RANGE, ImageInput
from netapix.features.numbers import Numbers
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats import atomic, files, images, raw
from netapix.formats.atomic import AtomicDirectory
from netapix.formats.files import Listing
from netapix.formats.idx import IdxFile
from netapix.formats.image_files import image_suffixes
from netapix.formats.text import read_numbers
from netapix.spec import Spec
from netapix.streams import progress

Size: TypeAlias = tuple[int, int]  # width, height


def write_samples(out: Path, samples: Iterable[tuple[str, Array]], task: Task | Callable[[], Task]) -> int:
    """Write named rows, with their task's description, to a packed file or to a folder. Returns their number.

    If the task is only known once the samples have been read, pass a function that returns it.
    """
    get_task = task if callable(task) else lambda: task
    write = _write_packed if _is_packed(out) else _write_folder
    return write(out, samples, get_task)


def _is_packed(out: Path) -> bool:
    return out.suffix.lower() == ".npt"


def _write_packed(out: Path, samples: Iterable[tuple[str, Array]], get_task: Callable[[], Task]) -> int:
    count = 0
    with atomic.atomic_open(out) as file:
        for _, row in samples:
            file.write(raw.to_bytes(row))
            count += 1
    atomic.atomic_write(legacy.description_path(out), legacy.description_bytes(get_task()))
    return count


def _write_folder(out: Path, samples: Iterable[tuple[str, Array]], get_task: Callable[[], Task]) -> int:
    """Write a file for each sample. Samples already in the folder stay, so their description must match."""
    old_names = set()
    if out.is_dir():
        old_names = {entry.name for entry in files.visible_entries(out) if files.suffix(entry.name) == ".npt"}
    count = 0
    with AtomicDirectory(out) as directory:
        for name, row in samples:
            directory.write(f"{name}.npt", raw.to_bytes(row))
            old_names.discard(f"{name}.npt")
            count += 1
        if old_names:
            old_samples = pluralize(len(old_names), "sample")
            if legacy.read_description(out).summary() != get_task().summary():
                raise DataError(
                    f"{out}: this folder holds {old_samples} of another shape or with other classes, "
                    "which would be taken for these; delete them, or choose another folder with -o"
                )
            notices.warn(f"{out}: {old_samples} from before stay among the new ones")
        directory.write(legacy.description_path(out).name, legacy.description_bytes(get_task()))
    return count


def images_to_npt(
    source: Path, targets: Path | None, out: Path, size: Size | None, channels: int | None, skip_bad: bool
) -> int:
    """Make a sample of each image. Its target is its class folder, or the file of the same name in `targets`."""
    target_files = decoding.find_targets(targets, out) if targets else None
    if not targets and source.is_dir():
        source = layouts.skip_wrappers(source)
    image_files = decoding.find_images(source, exclude=out)
    target: Target
    if target_files:
        target_files = files.pair(image_files, target_files)
        shape = _common_shape(image_files, size, channels)
        target = _target_from_files(target_files, size, channels)
    else:
        classes, labels = layouts.class_folders(image_files, exclude=out)
        shape = _common_shape(image_files, size, channels)
        target = Classes.from_names(classes)
    task = Task.from_features(ImageInput(spec=Spec.of(*shape), resize="crop"), target=target)

    def read_row(index: int) -> Array:
        nonlocal task
        picture = images.load(image_files.root / image_files.names[index])
        if picture.is_deep:  # over 8 bits to a channel; training then fits the range of levels that is in use
            task = task.with_inputs(task.input.replace(levels=FULL_RANGE))
        x = raw.as_floats(picture.pixels(shape)).ravel()
        if target_files:
            y = _read_target_file(target_files, index, target.spec)
        else:
            y = to_one_hot(labels[index], target.spec.size)
        return np.concatenate([x, y])

    count = len(image_files.names)
    names = [""] * count if _is_packed(out) else _flat_names(image_files)
    samples = ((names[index], row) for index, row in decoding.each_image(read_row, count, "Converting", skip_bad))
    return write_samples(out, samples, lambda: task)  # `read_row` may still change the task


def _target_from_files(target_files: Listing, size: Size | None, channels: int | None) -> Numbers:
    """The target that some files hold: images of one shape, or as many numbers as the first has."""
    first_name = target_files.names[0]
    if files.suffix(first_name) in image_suffixes():
        return Numbers(spec=Spec.of(*_common_shape(target_files, size, channels)))
    return Numbers(spec=Spec.of(len(read_numbers(target_files.root / first_name))))


def _read_target_file(target_files: Listing, index: int, spec: Spec) -> Array:
    path = target_files.root / target_files.names[index]
    if spec.is_image:
        return images.read(path, spec.shape).ravel()
    numbers = read_numbers(path)
    if len(numbers) != spec.size:
        raise DataError(f"{path}: it has {len(numbers)} numbers, but {target_files.names[0]} has {spec.size}")
    return numbers


def _common_shape(image_files: Listing, size: Size | None, channels: int | None) -> tuple[int, int, int]:
    """The (height, width, channels) of the samples. What the options leave open comes from the files' headers."""
    if size and channels:
        width, height = size
        return height, width, channels
    headers = zip(image_files.names, decoding.read_shapes(image_files.paths()), strict=True)
    shapes = {name: shape for name, shape in headers if shape}
    example_by_size: dict[Size, str] = {}
    for name, shape in shapes.items():
        example_by_size.setdefault((shape.width, shape.height), name)
    if size is None and len(example_by_size) > 1:
        first, second, *_ = (f"{name} is {width}x{height}" for (width, height), name in example_by_size.items())
        raise DataError(
            f"{image_files.root}: the images differ in size ({first}, {second}); choose one with --size WxH"
        )
    width, height = size or next(iter(example_by_size))
    return height, width, channels or max(shape.channels for shape in shapes.values())


def _flat_names(image_files: Listing) -> list[str]:
    """A distinct name for each sample, with its subfolders in it, since the original C program reads a flat folder."""
    names = [stem.replace("/", "_") for stem in image_files.stems()]
    if len({name.lower() for name in names}) == len(names):
        return names
    return [f"{index}_{name}" for index, name in enumerate(names)]


def idx_to_npt(
    pixels_path: Path, labels_path: Path, out: Path, classes: tuple[str, ...] | None = None, keep: slice | None = None
) -> int:
    """Make samples from a pair of IDX files, as MNIST has. Bytes become value / 255, and `keep` selects a range."""
    image_file = IdxFile(pixels_path)
    label_file = IdxFile(labels_path)
    # A file's `shape` is that of one item, which for a label is ().
    if label_file.shape or not image_file.shape or label_file.dtype.kind == "f":
        raise DataError(
            f"{labels_path}: expected images and then whole-number labels, "
            f"but the items have shapes {image_file.shape} and {label_file.shape}"
        )
    if image_file.count != label_file.count:
        raise DataError(
            f"{pixels_path} has {image_file.count:,} images, but {labels_path} has {label_file.count:,} labels"
        )

    labels = np.concatenate(list(label_file.blocks())).ravel()
    max_classes = len(classes) if classes else limits.CLASSES
    if labels.min() < 0 or labels.max() >= max_classes:
        raise DataError(
            f"{labels_path}: labels must be from 0 to {max_classes - 1}, not {labels.min()} to {labels.max()}"
        )
    class_count = len(classes) if classes else max(2, int(labels.max()) + 1)
    classes = classes or tuple(str(label) for label in range(class_count))

    spec = Spec.of(*image_file.shape, 1) if len(image_file.shape) == 2 else Spec.of(*image_file.shape)
    feature = ImageInput(spec=spec, resize="crop") if spec.is_image else ArrayInput(spec=spec)
    task = Task.from_features(feature, target=Classes.from_names(classes))
    selected = range(image_file.count)[keep or slice(None)]
    if not selected:
        raise DataError(f"{pixels_path}: the range selects none of its {image_file.count:,} images")

    def samples() -> Iterator[tuple[str, Array]]:
        start = 0
        with progress("Converting", image_file.count) as advance:
            for block in image_file.blocks():
                if block.dtype.kind == "f" and not (np.abs(block.astype(np.float64)) < limits.LARGEST_FLOAT).all():
                    raise DataError(f"{pixels_path}: it holds values that are not finite")
                inputs = block / np.float32(255) if block.dtype == np.uint8 else block
                stop = start + len(block)
                for index in range(max(start, selected.start), min(stop, selected.stop)):
                    yield str(index), np.concatenate([inputs[index - start], to_one_hot(labels[index], class_count)])
                start = stop
                advance(len(block))

    return write_samples(out, samples(), task)


def table_to_npt(path: Path, target: str, ignore: str | None, classify: bool, out: Path) -> int:
    """Make a sample of each row, unscaled. The description marks them as table columns, which training scales."""
    from netapix.data.table_rows import open_table
    from netapix.data.tables import TableSource

    options = ReadOptions(Settings(target=target, ignore=ignore))
    source = TableSource(open_table(path, options), options)
    if source.task.input.has_schema:  # its columns need an encoding, which a description cannot store
        raise DataError(
            f"{path}: samples hold only numbers, and this table has words, dates or gaps; train on the table itself"
        )
    task = source.as_classes() if classify else source.task
    samples = source.load(task)
    inputs = samples.first_input
    targets = to_one_hot(samples.targets[:, 0], task.target.spec.size) if task.classes else samples.targets
    numeric_names = task.columns if task.classes else (*task.columns, *task.target.columns)
    columns = [*inputs.T, *targets.T]
    # For classes, the names end before the one-hot columns, which need no check.
    rounded = [name for name, column in zip(numeric_names, columns, strict=False) if _loses_digits(column)]
    if rounded:
        notices.warn(f"{path}: samples are float32, which blurs {format_list(rounded)}; train on the table itself")

    stem = path.stem.lstrip(".")  # or the samples would be hidden files
    rows = zip(source.table.lines, inputs, targets, strict=True)
    return write_samples(out, ((f"{stem}-{line}", np.concatenate([x, y])) for line, x, y in rows), task)


def _loses_digits(values: Array) -> bool:
    """True if rounding to float32 moves a value by over a thousandth of the column's standard deviation."""
    rounding_error = abs(values.astype(np.float32) - values).max()
    tolerance = 1e-3 * values.std()
    return bool(tolerance > 0 and rounding_error > tolerance)
