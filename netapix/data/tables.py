"""`TableSource`: a table as samples. Its inputs are columns of numbers, categories, dates, texts or images.

A *task* describes a model's inputs and target. `options.task` is set only for a trained model, whose schema is then
applied and not fitted. A *shape-only* target has no kind yet: the network or the data may turn it into classes.

`self.task` is what this table implies, by which a network is sized. `load` is then given that network's task. A model
that was trained on arrays or on image folders names no columns, so its task borrows them from `self.task`.
"""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import schema
from netapix.data.photos import ImageSet
from netapix.data.row_weights import find_weight_column, read_row_weights
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.table_images import find_image_column, report_missing_images
from netapix.data.table_rows import drop_unlabelled_rows, filter_labelled
from netapix.errors import DataError, format_list
from netapix.features.base import UNKNOWN_SPEC, InputFeature
from netapix.features.classes import Classes
from netapix.features.decimals import infer_decimals
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.image import ImageInput
from netapix.features.image_column import images_in, is_file
from netapix.features.labels import Labels, guess_separator
from netapix.features.numbers import Numbers
from netapix.features.table.spelling import read_labels
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.formats.tables.table import DataTable
from netapix.spec import Spec


class TableSource(Source):
    """A sample for each row of `table` that has a target."""

    image_set: ImageSet | None = None

    def __init__(self, table: DataTable, options: ReadOptions) -> None:
        self.name = str(table.source)
        self._options = options
        self._warnings: list[str] = []  # about the rows that a trained model is not scored on
        if options.settings.target is None:
            raise DataError(
                f"{self.name}: say which column to predict, with target= in [config]; "
                f"the columns are {format_list(table.names, 20)}"
            )

        target_names = () if options.autoencoder else table.resolve_list(options.settings.target)
        ignored_names = table.resolve_list(options.settings.ignore)
        weight_name = find_weight_column(table, options)
        excluded = {*target_names, *ignored_names, weight_name}
        image_column = find_image_column(table, options)
        if image_column in ignored_names:  # released configs do this, so it is only a warning
            notices.warn(f"ignore= lists '{image_column}', but it holds the images, which the network still takes")
        input_names = [name for name in table.names if name not in excluded and name != image_column]

        target_kind = _target_kind(table, target_names, options, has_images=image_column is not None)
        self.table = self._labelled_rows(table, target_names, target_kind)
        self._weights: Array | None = None  # one for each row of `table`
        if weight_name:
            decimal = schema.configured_decimal(options.settings)
            self.table, self._weights = read_row_weights(self.table, weight_name, decimal, options.skip_bad)
        image_input = self._open_images(image_column) if image_column else None
        if options.task:
            inputs = self._apply_schema(options.task, image_input, input_names, target_names)
        else:
            inputs = self._fit_schema(image_input, input_names, target_names)
        # An auto-encoder's target takes its shape from the task, so the task comes first.
        self.task = Task.from_features(*inputs, target=Numbers(), autoencoder=options.autoencoder)
        used_names = set(self.task.table_columns)
        self.task = self.task.replace(
            target=self._fit_target(target_kind, target_names),
            column_order=tuple(name for name in table.names if name in used_names),
            weight_column=weight_name,
            reads_text_files=table.files is not None,
        )

    def _labelled_rows(self, table: DataTable, target_names: tuple[str, ...], kind: type[Target]) -> DataTable:
        """The rows that have a target value. For a trained model, its own target decides what counts as one."""
        task = self._options.task
        if task is None:
            return drop_unlabelled_rows(table, target_names, kind)
        if task.target.is_shape_only:
            has_value = kind.has_value(table, target_names)
        else:
            has_value = task.target.replace(columns=target_names).labelled_rows(table)
        return filter_labelled(table, target_names, has_value, self._warnings.append)

    # The schema

    def _fit_schema(
        self, image_input: InputFeature | None, input_names: list[str], target_names: tuple[str, ...]
    ) -> list[InputFeature]:
        """Fit new inputs to the table, after inferring its decimal marks.

        Where there are images, the other columns become inputs only if the config asks for that.
        """
        settings = self._options.settings
        split_names = [self.table.resolve(name) for name in (settings.split_group, settings.split_time) if name]
        if image_input and not self._takes_columns_beside_images(set(input_names) - set(split_names)):
            input_names = []
        used_names = [*input_names, *target_names, *split_names]
        self.table = infer_decimals(self.table, used_names, schema.configured_decimal(settings))
        if image_input is None:
            return schema.fit_inputs(self.table, input_names, self._options)

        inputs = schema.fit_inputs(self.table, input_names, self._options) if input_names else []
        is_image_size_unknown = not image_input.spec.size
        if inputs and is_image_size_unknown:
            raise DataError(f"{self.name}: these images differ in size; set width and height in [config]")
        return [*inputs, image_input]

    def _takes_columns_beside_images(self, candidates: set[str]) -> bool:
        """True if the config sets `images=`, and declares the kind of a candidate column, as with `numbers=`.

        An auto-encoder never takes columns, nor does a resumed run that took only images. Declared columns
        that are not taken get a warning.
        """
        options = self._options
        declared_names = [name for name in schema.declared_kinds(self.table, options.settings) if name in candidates]
        may_take_columns = options.settings.images and not (options.autoencoder or options.images_alone)
        if declared_names and not may_take_columns:
            notices.warn(f"{self.name}: this network takes the images alone, and not {format_list(declared_names)}")
        return bool(declared_names and may_take_columns)

    def _apply_schema(
        self, task: Task, image_input: InputFeature | None, input_names: list[str], target_names: tuple[str, ...]
    ) -> list[InputFeature]:
        """The inputs of a trained model's task, after resolving the table's decimal marks for them.

        A model that names no columns takes this table's images, or else its input columns.
        """
        decimal = schema.configured_decimal(self._options.settings)
        if decimal:
            self.table = infer_decimals(self.table, [*task.table_columns, *self.table.names], decimal)
        elif task.columns:
            self.table = task.with_target(columns=target_names).apply_decimals(self.table, with_target=True)
        else:  # the model stores no decimal marks
            self.table = infer_decimals(self.table, target_names if image_input else [*input_names, *target_names])

        if task.table_columns:
            return list(task.inputs.values())
        return [image_input] if image_input else schema.fit_inputs(self.table, input_names, self._options)

    def _fit_target(self, kind: type[Target], names: tuple[str, ...]) -> Target:
        """The target for these columns: a trained model's own unless it is shape-only, or else a new one of `kind`."""
        if not names:  # an auto-encoder
            return Numbers(spec=self.task.input_spec)
        if self._options.task and not self._options.task.target.is_shape_only:
            return self._options.task.target.replace(columns=names)
        return kind.from_table(self.table, names)

    def as_classes(self, binary: bool = False) -> Task:
        """The task with its target as classes, if that is one shape-only column, and else unchanged."""
        target = self.task.target
        if len(target.columns) != 1 or not target.is_shape_only:
            return self.task
        return self.task.replace(target=Classes.from_table(self.table, target.columns))

    # Images

    def _open_images(self, column: str) -> InputFeature:
        """Set `image_set` to a column's images, and return the image feature.

        A missing image is an error or, with `skip_bad`, drops its row with a warning.
        """
        images = images_in(self.table, column, TableDiagnostics(self.table))
        is_missing = np.array([image is None or (isinstance(image, Path) and not is_file(image)) for image in images])
        if is_missing.any():
            warn = self._warnings.append if self._options.task else notices.warn
            report_missing_images(self.table, images, is_missing, self._options.skip_bad, warn)
            self.table = self.table.filter(~is_missing)
            self._weights = None if self._weights is None else self._weights[~is_missing]
        self.image_set = ImageSet(list(itertools.compress(images, ~is_missing)), self.name)

        settings = self._options.settings
        spec = self.image_set.uniform_spec or UNKNOWN_SPEC
        if settings.width and settings.height:
            channels = settings.channels or (spec.channels if spec.is_image else 1)
            spec = Spec.of(settings.height, settings.width, channels)
        return ImageInput.for_files(spec, column=column)

    # Loading

    def load(self, task: Task) -> Samples:
        """Read the inputs and targets for `task`. Rows that fail raise an error or, with `skip_bad`, are dropped."""
        diagnostics = TableDiagnostics(self.table, self._options.skip_bad)
        diagnostics.is_training = self._options.task is None
        inputs, targets = self._read_all_rows(task, diagnostics)

        table = self.table
        if diagnostics.failed.any():
            is_kept = ~diagnostics.failed
            table = table.filter(is_kept)
            inputs = {name: values[is_kept] for name, values in inputs.items()}
            targets = None if targets is None else targets[is_kept]
        if targets is None:  # an auto-encoder's targets are its inputs
            targets = next(iter(inputs.values()))

        samples = Samples(self.name, inputs, targets)
        if self._weights is not None:
            weights = self._weights[~diagnostics.failed]
            samples.weights = (weights / weights.mean()).astype(np.float32).clip(np.finfo(np.float32).tiny)
        has_only_images = self.image_set and len(inputs) == 1
        samples.checksum_dtype = None if has_only_images else np.float64
        samples.warnings = [*self._warnings, *diagnostics.summary()]
        samples.table = table if self._options.task else None  # training must not keep it alive
        samples.name_of = self._sample_namer(table, ~diagnostics.failed, len(inputs))
        _set_groups_or_times(samples, table, self._options.settings)
        return samples.validate_and_fingerprint(allow_missing_inputs=True)

    def _read_all_rows(self, task: Task, diagnostics: TableDiagnostics) -> tuple[dict[str, Array], Array | None]:
        """The inputs by name, and the targets or None for an auto-encoder. `diagnostics` marks the rows to skip."""
        lazy_inputs = self._task_for_reading(task).read_table(self.table, diagnostics)
        targets = None if task.autoencoder else self._target_for(task).read_table(self.table, diagnostics)
        diagnostics.raise_if_errors()
        if self.image_set and task.image_name:
            self.image_set.warn_of_cropping(task.inputs[task.image_name])
        inputs = {name: values.load() for name, values in zip(task.inputs, lazy_inputs.values(), strict=True)}
        diagnostics.raise_if_errors()  # again, for the images that could not be decoded
        if targets is None and task.input_spec.size != task.target.spec.size:
            raise DataError(
                f"{self.name}: the network has {task.target.spec.size} outputs, but {task.input_spec.size} inputs"
            )
        return inputs, targets

    def _sample_namer(self, table: DataTable, is_kept: Array, input_count: int) -> Callable[[int], str]:
        """A function that names a sample: by its image file if that is all it has, else by its line."""
        if self.image_set and input_count == 1 and all(isinstance(image, Path) for image in self.image_set.images):
            paths = [str(path) for path in itertools.compress(self.image_set.images, is_kept)]
            return lambda row: paths[row]
        return table.row_namer()

    def _task_for_reading(self, task: Task) -> Task:
        """The task itself if it names its columns, or else a copy that takes this table's images, or its columns."""
        if task.table_columns:
            return task
        if self.image_set:
            return task.with_inputs(task.image_input.replace(column=self.task.table_columns[0]))
        return task.with_inputs(self.task.input.replace(spec=task.input.spec, scaling=task.input.scaling, fitted=True))

    def _target_for(self, task: Task) -> Target:
        """The task's target, read from this table's columns. A shape-only one may take this table's class names."""
        target = task.target.replace(columns=self.task.target.columns)
        if target.is_shape_only and (self.task.classes or task.classes) and len(target.columns) == 1:
            return self.as_classes().target.replace(spec=target.spec)
        return target


def _target_kind(table: DataTable, names: tuple[str, ...], options: ReadOptions, has_images: bool) -> type[Target]:
    """The kind of target. Whether numbers stand for classes is left to the network; see `as_classes`."""
    if options.task and not options.task.target.is_shape_only:
        return type(options.task.target)
    if not names:  # an auto-encoder
        return Numbers
    requested_kind = options.settings.task
    if requested_kind not in (None, Classes.kind, Numbers.kind):
        return Target.kinds[requested_kind]
    ends_in_sigmoids = options.binary
    may_be_multilabel = has_images and ends_in_sigmoids and not requested_kind
    if may_be_multilabel and (len(names) > 1 or guess_separator(table, names[0])):
        return Labels
    is_one_text_column = len(names) == 1 and not table[names[0]].is_numeric
    return Classes if is_one_text_column else Numbers


def _set_groups_or_times(samples: Samples, table: DataTable, settings: Settings) -> None:
    """Give the samples the groups or times by which the validation split is to be made."""
    if settings.split_group:
        name = table.resolve(settings.split_group)
        samples.groups, _ = read_labels(table[name], table.decimals.get(name))
    elif settings.split_time:
        column = schema.fit_time_column(table, table.resolve(settings.split_time), settings.column_options)
        diagnostics = TableDiagnostics(table)
        times = column.transform(table, diagnostics)[:, 0]
        samples.times = np.nan_to_num(times, nan=-np.inf)  # a row without a time counts as the earliest
        diagnostics.raise_if_errors()
