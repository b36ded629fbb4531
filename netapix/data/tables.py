"""A table as samples. Some columns are the target; the others are numbers, categories, dates, texts or images."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import schema
from netapix.data.photos import Photos
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, counted, listing
from netapix.features.base import UNKNOWN, Input
from netapix.features.classes import Classes
from netapix.features.decimals import settle_decimals
from netapix.features.findings import MAX_ERRORS_SHOWN, TableFindings
from netapix.features.image import ImageInput, guess_image_column, images_in, is_file
from netapix.features.labels import Labels, guess_separator
from netapix.features.numbers import Numbers
from netapix.features.table.spelling import read_labels
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats.tables import LayoutHints
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.reading import read_table
from netapix.formats.tables.table import Table
from netapix.formats.tables.totals import drop_totals
from netapix.spec import Spec


def open_table(data: Any, options: ReadOptions) -> Table:
    """A file or a frame, without any rows of totals. A `Table` is taken as it is."""
    if not isinstance(data, Path):
        return from_frame(data)
    settings = options.settings
    expected = [] if options.autoencoder else [name.strip() for name in (settings.target or "").split(",")]
    expected += options.task.table_columns if options.task else ()
    hints = LayoutHints(settings.separator, settings.header, list(filter(None, expected)), settings.sheet)
    return drop_totals(read_table(data, hints))


def with_targets(table: Table, names: tuple[str, ...], kind: type[Target] = Numbers) -> Table:
    """A training table without the rows that lack a target."""
    return _filter_labelled(table, names, kind.has_value(table, names), notices.note)


def _filter_labelled(table: Table, names: tuple[str, ...], has_value: Array, report: Callable[[str], None]) -> Table:
    if not has_value.any():
        raise DataError(f"{table.source}: no row has a value for {listing(names)}")
    if skipped := int((~has_value).sum()):
        report(f"{table.source}: skipped {counted(skipped, 'row')} without a value for {listing(names)}")
    return table.filter(has_value)


class TableSource(Source):
    """A sample for each row of `table` that has a target."""

    photos: Photos | None = None

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.name = str(table.source)
        self._options = options
        self._warnings: list[str] = []  # of rows that a trained model is not scored on
        if options.settings.target is None:
            raise DataError(
                f"{self.name}: say which column to predict, with target= in [config]; "
                f"the columns are {listing(table.names, 20)}"
            )
        targets = () if options.autoencoder else table.resolve_list(options.settings.target)
        left_out = {*targets, *table.resolve_list(options.settings.ignore)}
        image_column = _image_column(table, options)
        if image_column in table.resolve_list(options.settings.ignore):  # released configs may, so it is no error
            notices.warn(f"ignore= lists '{image_column}', but it holds the images, which the network still takes")
        others = [name for name in table.names if name not in left_out and name != image_column]
        kind = _target_kind(table, targets, options, has_images=image_column is not None)
        self.table = self._labelled(table, targets, kind)
        images = self._open_images(image_column) if image_column else None
        if options.task:
            inputs = self._apply_schema(options.task, images, others, targets)
        else:
            inputs = self._settle_schema(images, others, targets)
        self.task = Task.of(*inputs, target=Numbers(), autoencoder=options.autoencoder)
        self.task = self.task.replace(target=self._target(kind, targets))

    def _labelled(self, table: Table, targets: tuple[str, ...], kind: type[Target]) -> Table:
        """The rows that have a target. A trained model tells which do by its own schema."""
        task = self._options.task
        if task is None:
            return with_targets(table, targets, kind)
        if task.target.is_generic:
            has_value = kind.has_value(table, targets)
        else:
            has_value = task.target.replace(columns=targets).labelled_rows(table)
        return _filter_labelled(table, targets, has_value, self._warnings.append)

    # The schema

    def _settle_schema(self, images: Input | None, others: list[str], targets: tuple[str, ...]) -> list[Input]:
        settings = self._options.settings
        split_keys = [self.table.resolve(name) for name in (settings.split_group, settings.split_time) if name]
        if images and not self._takes_columns_beside_images(set(others) - set(split_keys)):
            others = []
        used = [*others, *targets, *split_keys]
        self.table = settle_decimals(self.table, used, schema.stated_decimal(settings))
        inputs = schema.fit_inputs(self.table, others, self._options) if others or not images else []
        if images and inputs and not images.spec.size:
            raise DataError(f"{self.name}: these images differ in size; set width and height in [config]")
        return [*inputs, *filter(None, [images])]

    def _takes_columns_beside_images(self, candidates: set[str]) -> bool:
        """True if the config names its images, and lists the kind of one of these columns."""
        options = self._options
        listed = [name for name in schema.declared_kinds(self.table, options.settings) if name in candidates]
        may_take = options.settings.images and not (options.autoencoder or options.images_alone)
        if listed and not may_take:
            notices.warn(f"{self.name}: this network takes the images alone, and not {listing(listed)}")
        return bool(listed and may_take)

    def _apply_schema(
        self, task: Task, images: Input | None, others: list[str], targets: tuple[str, ...]
    ) -> list[Input]:
        if stated := schema.stated_decimal(self._options.settings):
            self.table = settle_decimals(self.table, [*task.table_columns, *self.table.names], stated)
        elif task.columns:
            self.table = task.with_target(columns=targets).apply_decimals(self.table, with_target=True)
        else:  # the model has no marks to go by
            self.table = settle_decimals(self.table, targets if images else [*others, *targets])
        if task.table_columns:
            return list(task.inputs.values())
        return [images] if images else schema.fit_inputs(self.table, others, self._options)

    def _target(self, kind: type[Target], names: tuple[str, ...]) -> Target:
        if not names:
            return Numbers(spec=self.task.input_spec)
        if self._options.task and not self._options.task.target.is_generic:
            return self._options.task.target.replace(columns=names)
        return kind.from_table(self.table, names)

    def as_classes(self, binary: bool = False) -> Task:
        target = self.task.target
        if len(target.columns) != 1 or not target.is_generic:
            return self.task
        return self.task.replace(target=Classes.from_table(self.table, target.columns))

    # Images

    def _open_images(self, column: str) -> Input:
        images = images_in(self.table, column, TableFindings(self.table))
        is_missing = np.array([image is None or (isinstance(image, Path) and not is_file(image)) for image in images])
        if is_missing.any():
            self._report_missing(images, is_missing)
            self.table = self.table.filter(~is_missing)
        self.photos = Photos(list(itertools.compress(images, ~is_missing)), self.name)
        settings = self._options.settings
        spec = self.photos.common_spec or UNKNOWN
        if settings.width and settings.height:
            channels = settings.channels or (spec.channels if spec.is_image else 1)
            spec = Spec.of(settings.height, settings.width, channels)
        return ImageInput.for_files(spec, column=column)

    def _report_missing(self, images: list[Any], is_missing: Array) -> None:
        rows = np.flatnonzero(is_missing).tolist()
        finding = f"{len(rows):,} of {counted(len(images), 'image')} are missing"
        if self._options.skip_bad and not is_missing.all():
            names = [images[row] or self.table.position(row) for row in rows]
            report = self._warnings.append if self._options.task else notices.warn
            report(f"{self.name}: {finding}, and are skipped: {listing(names)}")
            return
        lines = [
            f"{self.name}, {self.table.position(row)}: "
            + (f"there is no file {images[row]}" if images[row] else "it names no image")
            for row in (rows[:MAX_ERRORS_SHOWN] if is_missing.all() else rows)
        ]
        advice = "paths start from the table's folder" if is_missing.all() else "correct the table, or pass --skip-bad"
        raise DataError("\n".join([*lines, f"{finding}; {advice}"]))

    # Loading

    def load(self, task: Task) -> Samples:
        findings = TableFindings(self.table, self._options.skip_bad)
        findings.is_training = self._options.task is None
        rows = self._reader_for(task).read_table(self.table, findings)
        targets = None if task.autoencoder else self._target_for(task).read_table(self.table, findings)
        findings.check()
        if self.photos and task.image_name:
            self.photos.warn_of_cropping(task.inputs[task.image_name])
        inputs = {name: values.load() for name, values in zip(task.inputs, rows.values(), strict=True)}
        findings.check()
        if targets is None and task.input_spec.size != task.target.spec.size:
            raise DataError(
                f"{self.name}: the network has {task.target.spec.size} outputs, but {task.input_spec.size} inputs"
            )

        table = self.table
        if findings.failed.any():
            is_kept = ~findings.failed
            table = table.filter(is_kept)
            inputs = {name: values[is_kept] for name, values in inputs.items()}
            targets = None if targets is None else targets[is_kept]
        samples = Samples(self.name, inputs, next(iter(inputs.values())) if targets is None else targets)
        samples.packed_dtype = None if self.photos and len(inputs) == 1 else np.float64
        samples.warnings = [*self._warnings, *findings.summary()]
        samples.table = table if self._options.task else None  # training must not keep it alive
        samples.name_of = self._namer(table, ~findings.failed, len(inputs))
        _add_split_keys(samples, table, self._options.settings)
        return samples.check(input_gaps=True)

    def _namer(self, table: Table, is_kept: Array, input_count: int) -> Any:
        source = self.name
        lines = table.lines
        if self.photos and input_count == 1 and all(isinstance(image, Path) for image in self.photos.images):
            return list(map(str, itertools.compress(self.photos.images, is_kept))).__getitem__
        return lambda row: f"{source}:{lines[row]}"

    def _reader_for(self, task: Task) -> Task:
        """A network that knows no names takes the columns that are found here, in order."""
        if task.table_columns:
            return task
        if self.photos:
            return task.with_inputs(task.image_input.replace(column=self.task.table_columns[0]))
        return task.with_inputs(self.task.input.replace(spec=task.input.spec, scaling=task.input.scaling, fitted=True))

    def _target_for(self, task: Task) -> Target:
        """A network that does not name its classes takes those that are found here."""
        target = task.target.replace(columns=self.task.target.columns)
        if target.is_generic and (self.task.classes or task.classes) and len(target.columns) == 1:
            return self.as_classes().target.replace(spec=target.spec)
        return target


def _image_column(table: Table, options: ReadOptions) -> str | None:
    if task := options.task:
        images = task.inputs.get(ImageInput.kind)
        return images.column_in(table) if isinstance(images, ImageInput) else None
    settings = options.settings
    if settings.images:
        return table.resolve(settings.images)
    has_too_few_cells = settings.width * settings.height > len(table.names)  # for them to be the pixels
    return guess_image_column(table, table.names) if has_too_few_cells else None


def _target_kind(table: Table, names: tuple[str, ...], options: ReadOptions, has_images: bool) -> type[Target]:
    """Whether numbers stand for classes is left to the network, which asks through `as_classes`."""
    if options.task and not options.task.target.is_generic:
        return type(options.task.target)
    if not names:
        return Numbers
    asked = options.settings.task
    if asked not in (None, Classes.kind, Numbers.kind):
        return Target.kinds[asked]
    if has_images and options.binary and not asked and (len(names) > 1 or guess_separator(table, names[0])):
        return Labels
    return Classes if len(names) == 1 and not table[names[0]].is_numeric else Numbers


def _add_split_keys(samples: Samples, table: Table, settings: Settings) -> None:
    if settings.split_group:
        name = table.resolve(settings.split_group)
        samples.groups, _ = read_labels(table[name], table.decimals.get(name))
    elif settings.split_time:
        column = schema.time_column(table, table.resolve(settings.split_time), settings.column_options)
        findings = TableFindings(table)
        samples.times = np.nan_to_num(column.transform(table, findings)[:, 0], nan=-np.inf)
        findings.check()
