"""The recipe for a table: it decides the target and each column's kind, and takes a network from `ensemble.py`."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netapix import notices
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
from netapix.features.table.guessing import guess_kind, provisional_numbers, reason_to_drop
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import TextColumn
from netapix.formats.tables.table import DataTable
from netapix.recipes import ensemble, photos
from netapix.recipes.leaks import warn_of_leaks
from netapix.recipes.recipe import InitOptions, Recipe, key_lines

MAX_NUMBERED_CLASSES = 10  # a target of integers with no more values than this is taken as classes
MAX_SHORT_TEXT_WORDS = 50
MAX_COLUMNS_SHOWN = 200  # columns that get a line each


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
    if not image_column and (options.pretrained or options.size):
        raise ConfigError(f"{table.source}: --start and --size are for images")
    targets = _target_columns(table, image_column, options)
    keys = {"target": ",".join(targets), "task": _task_key(table, targets, options.task), "images": image_column}
    table = drop_unlabelled_rows(table, targets, Target.kinds[keys["task"] or Numbers.kind])

    kinds, drop_reasons = _column_kinds(
        table, {*targets, image_column}, settings, options, has_images=bool(image_column)
    )
    if kinds or not image_column:
        keys["ignore"] = ",".join(drop_reasons)
    for kind in COLUMN_KINDS:
        keys[kind.key] = ",".join(name for name in kinds if kinds[name] is kind)
    config_keys: dict[str, Any] = {name: value for name, value in keys.items() if value}
    text_columns = [name for name in kinds if kinds[name] is TextColumn]
    if text_columns:
        config_keys |= {
            name: value for name, value in _ngram_keys(table, text_columns).items() if name not in options.keys
        }

    # An image's size is the recipe's to choose, and any will do until then.
    placeholder_size: dict[str, Any] = {"width": 1, "height": 1} if image_column else {}
    read_settings = dataclasses.replace(settings, **config_keys, **placeholder_size)
    source = TableSource(table, ReadOptions(read_settings, options.skip_bad))
    task = _with_target_kind(source, options.task)
    _check_targets(source.table, task, options.skip_bad)
    _report_columns(source.table, task, drop_reasons)

    row_count = len(source.table)
    if source.image_set is None:
        lines = ensemble.table_lines(row_count, task, settings)
    elif kinds:
        notices.note(f"An answer will need all of these. To learn from the images alone: --ignore '{','.join(kinds)}'")
        task, lines = ensemble.table_lines_with_images(row_count, task, source.image_set, settings, options)
    else:
        image_recipe = photos.recipe(source.image_set, task, options)
        return image_recipe._replace(lines=[*key_lines(config_keys), *image_recipe.lines])
    summary = (
        f"{pluralize(row_count, 'row')}, each from {pluralize(len(task.columns), 'column')} to {task.target.describe()}"
    )
    return Recipe(row_count, summary, [*key_lines(config_keys), *lines], task)


# The target


def _target_columns(table: DataTable, image_column: str | None, options: InitOptions) -> tuple[str, ...]:
    """The columns that `--target` names; or else several columns of flags beside images; or the last one."""
    if options.target:
        return table.resolve_list(options.target)
    excluded = {image_column, *table.resolve_list(options.ignore)}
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
    """The source's task, with classes in place of a numeric target that stands for them."""
    table = source.table
    task = source.task
    if task.target.is_generic and _are_classes(table, task.target.columns, requested_kind):
        task = task.replace(target=Classes.from_table(table, task.target.columns))
    if task.classes and requested_kind == Numbers.kind:
        raise DataError(f"{table.source}: '{task.target.columns[0]}' holds words, not numbers")
    if task.classes and len(task.classes) < 2:
        raise DataError(f"{table.source}: there is only one class, {task.classes[0]}, so there is nothing to learn")
    return task


def _are_classes(table: DataTable, targets: tuple[str, ...], requested_kind: str | None) -> bool:
    """Whether some columns of numbers stand for classes."""
    if requested_kind or len(targets) > 1:
        return requested_kind == Classes.kind
    (name,) = targets
    if table[name].declared_kind == "category":
        return True
    values = provisional_numbers(table, name)
    count = len(np.unique(values))
    if count > max(50, len(table) // 2) or (np.nan_to_num(values) % 1).any():
        return False
    if count <= len(table) // 5 and table[name].text.str.contains(r"^0[0-9]|^[0-9]{13}").any():
        notices.note(f"'{name}' holds codes, so they count as classes.")
        return True
    has_few_values = count <= min(MAX_NUMBERED_CLASSES, max(2, len(table) // 5))
    if has_few_values:
        notices.note(
            f"'{name}' holds only {count} different values, so they count as classes; --task numbers overrules that."
        )
    return has_few_values


def _check_targets(table: DataTable, task: Task, skip_bad: bool) -> None:
    diagnostics = TableDiagnostics(table, skip_bad)
    targets = task.target.read_table(table, diagnostics)
    diagnostics.raise_if_errors()
    warn_of_leaks(table, task, targets)


# The inputs


def _image_column(table: DataTable, settings: Settings, options: InitOptions) -> str | None:
    """The column that names each row's image, if any. Beside other inputs, names of absent files are just ids."""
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


def _column_kinds(
    table: DataTable, excluded: Collection[str | None], settings: Settings, options: InitOptions, has_images: bool
) -> tuple[dict[str, type[Column]], dict[str, str]]:
    """The kind of each input; and the columns that are left out, each with the reason."""
    drop_reasons = dict.fromkeys(table.resolve_list(options.ignore), "as asked")
    if settings.split_group:
        drop_reasons.setdefault(table.resolve(settings.split_group), "the group")
    kinds = declared_kinds(table, settings)
    for name in table.names:
        if name not in kinds and name not in drop_reasons and name not in excluded:
            kinds[name] = guess_kind(table, name)
            reason = reason_to_drop(table, name, kinds[name])
            if reason:
                drop_reasons[name] = reason
            if has_images and guess_image_column(table, [name]):
                drop_reasons[name] = "a model takes one column of images"
    if has_images and settings.split_time and set(kinds) - set(drop_reasons) == {table.resolve(settings.split_time)}:
        drop_reasons[table.resolve(settings.split_time)] = "it only orders the images"
    if set(kinds) <= set(drop_reasons) and not has_images:  # a poor input beats none, and codes have telling letters
        for name, kind in kinds.items():
            if drop_reasons.pop(name) != "constant" and kind is Category:
                kinds[name] = TextColumn
    return {name: kind for name, kind in kinds.items() if name not in drop_reasons}, drop_reasons


def _ngram_keys(table: DataTable, names: list[str]) -> dict[str, int]:
    """The n-gram sizes. Letters make up for a short text's few words and its spelling, and only slow a long one."""
    from netapix.formats import ngrams

    mean_words = sum(float(ngrams.word_counts(table[name].text.head(2000)).mean()) for name in names)
    use_letters = mean_words <= MAX_SHORT_TEXT_WORDS and len(table) * mean_words < 2e6
    return {"word_grams": 2, "letter_grams": 5 if use_letters else 0}


def _report_columns(table: DataTable, task: Task, drop_reasons: Mapping[str, str]) -> None:
    roles = {name: f"left out: {reason}" for name, reason in drop_reasons.items()}
    for feature in task.inputs.values():
        roles |= feature.describe_columns(len(table))
    shown = [name for index, name in enumerate(table.names) if index < MAX_COLUMNS_SHOWN or name in drop_reasons]
    width = min(30, max(map(len, shown)))
    for name in shown:
        notices.note(f"  {name:<{width}}  {roles.get(name, 'the target')}")
    if len(shown) < len(table.names):
        notices.note(f"  and {len(table.names) - len(shown):,} more, which the config lists")
