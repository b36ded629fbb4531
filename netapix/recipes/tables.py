"""The recipe for a table: it decides the target and each column's kind, and takes a network from `ensemble.py`.

A column's *kind* is its encoding, such as number, category or text. The target's kind, such as classes or numbers, is
what `--task` and `task=` name. A `Task` holds both the inputs and the target.
"""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.parsing import checked_settings
from netapix.config.settings import Settings
from netapix.data.schema import COLUMN_KINDS, declared_kinds
from netapix.data.source import ReadOptions
from netapix.data.table_rows import drop_unlabelled_rows, open_table
from netapix.data.tables import TableSource
from netapix.errors import ConfigError, DataError, format_list, pluralize
from netapix.features.classes import Classes
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.image_column import guess_image_column, images_in, is_file
from netapix.features.labels import Labels, are_flags, guess_separator
from netapix.features.numbers import Numbers
from netapix.features.table.category import Category
from netapix.features.table.column import Column
from netapix.features.table.guessing import (
    are_sentences,
    guess_kind,
    may_be_serial,
    provisional_numbers,
    reason_to_drop,
)
from netapix.features.table.number import Number
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import TextColumn
from netapix.features.tokens import TokenInput
from netapix.formats.tables.table import DataTable
from netapix.pretrained import sources
from netapix.recipes import ensemble, photos
from netapix.recipes.leaks import warn_of_leaks
from netapix.recipes.rare_classes import advise_on_rare_classes
from netapix.recipes.recipe import InitOptions, Recipe, key_lines
from netapix.recipes.texts import TextPlan, plan_texts

MAX_NUMBERED_CLASSES = 10  # a target of integers with no more values than this is taken as classes
MIN_ROWS_PER_CLASS = 5  # on average, for integers to be taken as classes
MAX_CODES = 50  # a target with more values than this, and than half its rows, is never taken as classes
_ID_LIKE = r"^0[0-9]|^[0-9]{13}"  # a leading zero, or 13 or more digits

MAX_COLUMNS_SHOWN = 200  # columns that get a line each


class _InputColumns(NamedTuple):
    kinds: dict[str, type[Column]]  # of the columns that are inputs, apart from any images
    drop_reasons: dict[str, str]  # of those that are left out


def recipe(data: Any, options: InitOptions) -> Recipe:
    """Choose a table's target, its image column and the kind of every other column, and write a config for them."""
    settings = dataclasses.replace(checked_settings(options.keys), target=options.target)
    table = open_table(data, ReadOptions(settings))
    if options.task in ("masks", "images"):
        raise ConfigError(f"{table.source}: {options.task} are learnt from folders, not from a table")
    if settings.time:
        from netapix.recipes import series

        return series.recipe(table, settings, options)

    image_column = _image_column(table, settings, options)
    if options.size and not image_column:
        raise ConfigError(f"{table.source}: --size is for images")
    targets = _target_columns(table, image_column, settings, options)
    task_key = _task_key(table, targets, options.task)
    target_type = Target.kinds[task_key or Numbers.kind]
    table = drop_unlabelled_rows(table, targets, target_type)

    columns = _input_columns(table, {*targets, image_column}, settings, options, has_images=bool(image_column))
    data_keys: dict[str, Any] = {"target": ",".join(targets), "task": task_key, "images": image_column}
    data_keys |= _column_keys(columns, has_images=bool(image_column))
    text_names = [name for name, kind in columns.kinds.items() if kind is TextColumn]
    named_encoder = _named_encoder(table, settings, options, has_texts=bool(text_names), has_images=bool(image_column))
    if named_encoder:  # any images get their default start
        options = options._replace(pretrained=None)
    text_plan = TextPlan()
    if text_names:
        has_other_inputs = bool(image_column) or len(columns.kinds) > len(text_names)
        text_plan = plan_texts(table, text_names, named_encoder, has_other_inputs, settings, options)
        text_keys = text_plan.config_keys(table, text_names)
        data_keys |= {name: value for name, value in text_keys.items() if name not in options.keys}
    data_keys = {name: value for name, value in data_keys.items() if value not in (None, "")}

    source = _open_source(table, settings, data_keys, text_plan, options.skip_bad)
    task = _with_target_kind(source, options.task)
    target_values = _check_targets(source.table, task, options.skip_bad)
    _report_columns(source.table, task, columns.drop_reasons)
    threshold_lines = advise_on_rare_classes(task.target, target_values, settings)
    network = _network_recipe(source, task, list(columns.kinds), text_plan, settings, options)
    return network._replace(lines=[*key_lines(data_keys), *threshold_lines, *network.lines])


def _named_encoder(
    table: DataTable, settings: Settings, options: InitOptions, has_texts: bool, has_images: bool
) -> TokenInput | None:
    """The input of the text encoder that `--start` names. None if that is left out, or is for the images."""
    if not options.pretrained:
        return None
    if not (has_texts or has_images):
        raise ConfigError(f"{table.source}: --start is for images, or a column of texts, which --set texts= can name")
    token_input = sources.open_text_input(options.pretrained, settings) if has_texts else None
    if not (token_input or has_images):
        raise ConfigError(
            f"{options.pretrained} is not a text encoder alone; to go on from a model of yours, give it to `train` "
            "after DATA"
        )
    return token_input


def _open_source(
    table: DataTable, settings: Settings, data_keys: Mapping[str, Any], text_plan: TextPlan, skip_bad: bool
) -> TableSource:
    """The table as the new config will read it."""
    settings = dataclasses.replace(settings, **data_keys)
    if "images" in data_keys:  # the source needs an image size now, and the real one is chosen with the network
        settings = dataclasses.replace(settings, width=1, height=1)
    options = ReadOptions(settings, skip_bad, needs_vocabulary=text_plan.has_bag, token_input=text_plan.token_input)
    return TableSource(table, options)


def _network_recipe(
    source: TableSource, task: Task, input_names: list[str], text_plan: TextPlan, settings: Settings,
    options: InitOptions,
) -> Recipe:  # fmt: skip
    """The training keys and the layers: for columns, for images, or for both."""
    row_count = len(source.table)
    if source.image_set is None:
        lines = ensemble.table_lines(row_count, task, text_plan, settings)
    elif input_names:
        notices.note(
            f"An answer will need all of these. To learn from the images alone: --ignore '{','.join(input_names)}'"
        )
        task, lines = ensemble.table_lines_with_images(row_count, task, source.image_set, text_plan, settings, options)
    else:
        return photos.recipe(source.image_set, task, options)
    inputs = pluralize(len(task.columns), "column")
    summary = f"{pluralize(row_count, 'row')}, each from {inputs} to {task.target.describe()}"
    return Recipe(row_count, summary, lines, task, text_plan.mean_tokens)


# The target


def _target_columns(
    table: DataTable, image_column: str | None, settings: Settings, options: InitOptions
) -> tuple[str, ...]:
    """The columns that `--target` names; or else several columns of flags beside images; or the last one."""
    if options.target:
        return table.resolve_list(options.target)
    excluded = {image_column, *table.resolve_list(options.ignore), settings.weight and table.resolve(settings.weight)}
    candidates = [name for name in table.names if name not in excluded] or table.names
    if image_column:
        flag_columns = [name for name in candidates if are_flags(table, [name])]
        if len(flag_columns) > 1:
            return tuple(flag_columns)
    notices.note(f"Predicting the last column, '{candidates[-1]}'. Choose another with --target.")
    return (candidates[-1],)


def _task_key(table: DataTable, targets: tuple[str, ...], requested_kind: str | None) -> str | None:
    """The value of `task=`. Classes and numbers need none, since the last layer tells them apart."""
    if requested_kind:
        return None if requested_kind in (Classes.kind, Numbers.kind) else requested_kind
    if len(targets) > 1:
        are_labels = are_flags(table, targets)
    else:
        are_labels = not table[targets[0]].is_numeric and guess_separator(table, targets[0]) is not None
    if are_labels:
        notices.note(f"{format_list(targets)}: a row may have several labels at once; --task overrules that.")
        return Labels.kind
    return None


def _with_target_kind(source: TableSource, requested_kind: str | None) -> Task:
    """The source's task, with a plain numeric target changed to `Classes` if its values are class labels."""
    table = source.table
    task = source.task
    if task.target.is_shape_only and _are_classes(table, task.target.columns, requested_kind):
        task = task.replace(target=Classes.from_table(table, task.target.columns))
    if task.classes and requested_kind == Numbers.kind:
        raise DataError(f"{table.source}: '{task.target.columns[0]}' holds words, not numbers")
    if task.classes and len(task.classes) < 2:
        raise DataError(f"{table.source}: there is only one class, {task.classes[0]}, so there is nothing to learn")
    return task


def _are_classes(table: DataTable, targets: tuple[str, ...], requested_kind: str | None) -> bool:
    """True if a numeric target holds class labels: as asked, by its dtype, or since it has ids or a few integers."""
    if requested_kind or len(targets) > 1:
        return requested_kind == Classes.kind
    (name,) = targets
    if table[name].declared_kind == "category":
        return True
    values = provisional_numbers(table, name)
    count = len(np.unique(values))
    has_too_many_values = count > max(MAX_CODES, len(table) // 2)
    has_fractions = (np.nan_to_num(values) % 1).any()
    if has_too_many_values or has_fractions:
        return False
    max_classes = len(table) // MIN_ROWS_PER_CLASS
    if count <= max_classes and table[name].text.str.contains(_ID_LIKE).any():
        notices.note(f"'{name}' holds codes, so they count as classes.")
        return True
    has_few_values = count <= min(MAX_NUMBERED_CLASSES, max(2, max_classes))
    if has_few_values:
        notices.note(
            f"'{name}' holds only {count} different values, so they count as classes; --task numbers overrules that."
        )
    return has_few_values


def _check_targets(table: DataTable, task: Task, skip_bad: bool) -> Array:
    """The targets that can be read. It warns of inputs that give them away."""
    diagnostics = TableDiagnostics(table, skip_bad)
    targets = task.target.read_table(table, diagnostics)
    diagnostics.raise_if_errors()
    warn_of_leaks(table, task, targets)
    return targets[~diagnostics.failed]


# The inputs


def _image_column(table: DataTable, settings: Settings, options: InitOptions) -> str | None:
    """The column of image paths, or None.

    A guessed column is rejected if none of its files exists, and at least two other columns are left. Without
    `--target`, the default target counts as one of those.
    """
    if settings.images:
        return table.resolve(settings.images)
    excluded = {
        *table.resolve_list(options.ignore),
        *table.resolve_list(options.target),
        *declared_kinds(table, settings),
    }
    candidates = set(table.names) - excluded
    column = guess_image_column(table, candidates)
    sparse_column = guess_image_column(table, candidates, skip_empty=True) if column is None else None
    if sparse_column:
        notices.warn(
            f"'{sparse_column}' names images, but most rows have none, so no image is read; "
            f"--set 'images={sparse_column}' --skip-bad learns from the rows that have one"
        )
    if column and len(candidates) > 2:
        images = images_in(table, column, TableDiagnostics(table))
        if not any(isinstance(image, Path) and is_file(image) for image in images):
            notices.note(f"'{column}' names images, but none of them is there, so the other columns are the input.")
            return None
    return column


def _input_columns(
    table: DataTable, excluded: Collection[str | None], settings: Settings, options: InitOptions, has_images: bool
) -> _InputColumns:
    """Guess the kind of each column that is not `excluded`, and leave out those that cannot help."""
    drop_reasons = dict.fromkeys(table.resolve_list(options.ignore), "as asked")
    if settings.split_group:
        drop_reasons.setdefault(table.resolve(settings.split_group), "the group")
    weight_name = settings.weight and table.resolve(settings.weight)
    if weight_name and weight_name not in excluded:
        drop_reasons[weight_name] = "the weight"
    kinds = declared_kinds(table, settings)
    for name in table.names:
        if name not in kinds and name not in drop_reasons and name not in excluded:
            kinds[name] = guess_kind(table, name)
            reason = reason_to_drop(table, name, kinds[name])
            if kinds[name] is Number and reason == "an id" and options.keeps_numbers:
                reason = None
            if reason:
                drop_reasons[name] = reason
            elif kinds[name] is Number and may_be_serial(table, name):
                notices.warn(
                    f"'{name}' counts up as an id does, which may flatter the model if the rows were numbered in some "
                    "order; unless it is a measurement or a time, leave it out with --ignore"
                )
            if has_images and guess_image_column(table, [name]):
                drop_reasons[name] = "a model takes one column of images"
    kept_names = set(kinds) - set(drop_reasons)
    if has_images and settings.split_time:
        time_name = table.resolve(settings.split_time)
        if kept_names == {time_name}:
            drop_reasons[time_name] = "it only orders the images"
    if len(kept_names) == 1 and not has_images:
        (name,) = kept_names
        is_guessed_category = kinds[name] is Category and name not in declared_kinds(table, settings)
        if is_guessed_category and are_sentences(table, name):  # as a category, no new sentence would get an answer
            kinds[name] = TextColumn
    if not kept_names and not has_images:
        # Every input would be dropped, so all are kept. Ids become texts, whose character n-grams may help.
        for name, kind in kinds.items():
            reason = drop_reasons.pop(name)
            if reason != "constant" and kind is Category:
                kinds[name] = TextColumn
    return _InputColumns({name: kind for name, kind in kinds.items() if name not in drop_reasons}, drop_reasons)


def _column_keys(columns: _InputColumns, has_images: bool) -> dict[str, Any]:
    """The config keys that list the ignored columns and those of each kind."""
    keys: dict[str, Any] = {}
    if columns.kinds or not has_images:  # with images as the only input, no other column is read
        keys["ignore"] = ",".join(columns.drop_reasons)
    for kind in COLUMN_KINDS:
        keys[kind.key] = ",".join(name for name in columns.kinds if columns.kinds[name] is kind)
    return keys


def _report_columns(table: DataTable, task: Task, drop_reasons: Mapping[str, str]) -> None:
    roles = {name: f"left out: {reason}" for name, reason in drop_reasons.items()}
    for feature in task.inputs.values():
        roles = feature.describe_columns(len(table)) | roles  # a bag says more than the encoder after it
    shown = [name for index, name in enumerate(table.names) if index < MAX_COLUMNS_SHOWN or name in drop_reasons]
    width = min(30, max(map(len, shown)))
    for name in shown:
        notices.note(f"  {name:<{width}}  {roles.get(name, 'the target')}")
    if len(shown) < len(table.names):
        notices.note(f"  and {len(table.names) - len(shown):,} more, which the config lists")
