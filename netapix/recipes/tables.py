"""The recipe for a table: what each column is, and then a network for them."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from netapix import notices
from netapix.config.parsing import checked_settings
from netapix.config.settings import Settings
from netapix.data import listed
from netapix.data.kinds import guess_kind, why_useless
from netapix.data.rows import RowSource, are_flags, label_separator, open_table, with_targets
from netapix.data.source import ReadOptions
from netapix.data.tables import TableSource
from netapix.errors import ConfigError, DataError, counted, listing
from netapix.features.columns.base import Column
from netapix.features.columns.category import Category
from netapix.features.columns.text import FreeText
from netapix.features.table import KINDS, columns_of
from netapix.features.task import Task
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.formats.table import Table
from netapix.recipes.ensemble import ensemble, for_texts
from netapix.recipes.leaks import warn_of_leaks
from netapix.recipes.recipe import InitOptions, Recipe, outcome
from netapix.spec import Spec

MOST_NUMBERED_CLASSES = 10
SHORT_TEXT = 50  # words
MOST_LISTED = 200  # columns that get a line each


def recipe(data: Any, options: InitOptions) -> Recipe:
    settings = checked_settings(options.keys)
    table = open_table(data, ReadOptions(options.target, settings=settings))
    if options.task in ("masks", "images"):
        raise ConfigError(f"{table.source}: {options.task} are learnt from folders, not from a table")
    if settings.time:
        from netapix.recipes import series

        return series.recipe(table, settings, options)
    ignored = table.resolve_list(options.ignore)
    pictured = settings.images or _image_column(
        table, set(table.names) - {*ignored, *table.resolve_list(options.target)}
    )
    others = [name for name in table.names if name != pictured and name not in ignored] or table.names
    if options.target:
        targets = table.resolve_list(options.target)
    elif pictured and len(flags := [name for name in others if are_flags(table, [name])]) > 1:
        targets = tuple(flags)
    else:
        targets = (others[-1],)
        notices.note(f"Predicting the last column, '{targets[0]}'. Choose another with --target.")
    keys = {"target": ",".join(targets)} | ({"task": "labels"} if _is_labels(table, targets, options.task) else {})
    if pictured:
        return _for_images(table, keys | {"images": pictured}, settings, options)
    if options.start or options.size:
        raise ConfigError(f"{table.source}: --start and --size are for images")
    return _for_columns(table if "task" in keys else with_targets(table, targets), keys, settings, options)


def _image_column(table: Table, among: Collection[str]) -> str | None:
    """Beside other inputs, names of files that are not there are just ids."""
    column = listed.image_column(table, among)
    if column and len(among) > 2 and listed.missing_rows(listed.images_of(table, column)).all():
        notices.note(f"'{column}' names images, but none of them is there, so the other columns are the input.")
        return None
    return column


def _is_labels(table: Table, targets: tuple[str, ...], task: str | None) -> bool:
    if task:
        return task == "labels"
    if len(targets) > 1:
        found = are_flags(table, targets)
    else:
        found = not table.is_numeric(targets[0]) and label_separator(table, targets[0]) is not None
    if found:
        notices.note(f"{listing(targets)}: a row may have several labels at once; --task overrules that.")
    return found


def _with_target_kind(source: RowSource, task: str | None) -> Description:
    table, targets = source.table, source.known.target_columns or ()
    known = source.as_classes() if not source.known.labels and _is_classes(table, targets, task) else source.known
    if known.classes and len(known.classes) < 2:
        raise DataError(
            f"{table.source}: there is only one class, {listing(known.classes)}, so there is nothing to learn"
        )
    if known.classes and task == "numbers":
        raise DataError(f"{table.source}: '{targets[0]}' holds words, not numbers")
    return known


def _lines(keys: Mapping[str, str]) -> list[str]:
    return [f"{name}={npx.quoted(str(value))}" for name, value in keys.items()]


def _for_images(table: Table, keys: dict[str, Any], settings: Settings, options: InitOptions) -> Recipe:
    from netapix.recipes import photos

    reading = ReadOptions(keys["target"], skip_bad=options.skip_bad, settings=dataclasses.replace(settings, **keys))
    source = listed.ListedSource(table, keys["images"], reading)
    known = _with_target_kind(source, options.task)
    notices.note(f"From the images in '{keys['images']}' to {outcome(known)}. No other column is used.")
    found = photos.recipe(source.photos, known, options)
    return found._replace(lines=[*_lines(keys), *found.lines])


def _for_columns(table: Table, keys: dict[str, Any], settings: Settings, options: InitOptions) -> Recipe:
    targets = table.resolve_list(keys["target"])
    kinds, left_out = column_kinds(table, targets, settings, options)
    keys = keys | {"ignore": ",".join(left_out)}
    keys |= {kind.key: ",".join(name for name in kinds if kinds[name] is kind) for kind in KINDS.values()}
    keys = {name: value for name, value in keys.items() if value}
    if texts := [name for name in kinds if kinds[name] is FreeText]:
        keys |= {name: value for name, value in _gram_keys(table, texts).items() if name not in options.keys}
    source = TableSource(
        table, ReadOptions(keys["target"], keys.get("ignore"), settings=dataclasses.replace(settings, **keys))
    )
    known = _with_target_kind(source, options.task)
    samples = source.load(Task.of(known, Spec.of(known.input_size), Spec.of(known.target_size)))
    columns, rows = columns_of(known) or (), len(source.table)
    _list_columns(source.table, columns, left_out)
    if not known.labels:
        warn_of_leaks(samples, columns[: len(columns) - len(texts)], targets[0])
    lines = _lines(keys) + (
        for_texts(rows, known, settings) if len(texts) == len(columns) else ensemble(rows, columns, known, settings)
    )
    return Recipe(
        rows, f"{counted(rows, 'row')}, each from {counted(len(columns), 'column')} to {outcome(known)}", lines, known
    )


def _gram_keys(table: Table, names: list[str]) -> dict[str, int]:
    """Letters make up for the few words of a short text, and for its spelling. In a long one they only cost time."""
    from netapix.formats import ngrams

    words = sum(float(ngrams.word_counts(table.text(name).head(2000)).mean()) for name in names)
    return {"word_grams": 2, "letter_grams": 5 if words <= SHORT_TEXT and len(table) * words < 2e6 else 0}


def column_kinds(
    table: Table, targets: Collection[str], settings: Settings, options: InitOptions
) -> tuple[dict[str, type[Column]], dict[str, str]]:
    """The kind of each input; and the columns that are left out, each with the reason."""
    left_out = dict.fromkeys(table.resolve_list(options.ignore), "as asked")
    if settings.split_group:
        left_out.setdefault(table.resolve(settings.split_group), "the group")
    kinds = {name: kind for kind in KINDS.values() for name in table.resolve_list(getattr(settings, kind.key))}
    for name in table.names:
        if name not in kinds and name not in left_out and name not in targets:
            kinds[name] = guess_kind(table, name)
            with contextlib.suppress(DataError):  # the source says all that is wrong at once
                if reason := why_useless(table, name, kinds[name]):
                    left_out[name] = reason
    if set(kinds) <= set(left_out):  # a poor input beats none, and names or codes have telling letters
        kinds = {
            name: FreeText if kind is Category and left_out[name] != "constant" else kind
            for name, kind in kinds.items()
        }
        left_out = {name: reason for name, reason in left_out.items() if name not in kinds}
    return {name: kind for name, kind in kinds.items() if name not in left_out}, left_out


def _is_classes(table: Table, targets: tuple[str, ...], task: str | None) -> bool:
    if task == "classes" and len(targets) > 1:
        raise DataError(f"{table.source}: classes come from one column, not from {listing(targets)}")
    if task or len(targets) > 1 or not table.is_numeric(targets[0]):
        return task == "classes"
    values = table.numbers(targets[0]).values
    count = len(np.unique(values))
    if count > max(50, len(table) // 2) or (np.nan_to_num(values) % 1).any():
        return False
    if table.text(targets[0]).str.contains(r"^0[0-9]|^[0-9]{13}").any() and count <= len(table) // 5:
        notices.note(f"'{targets[0]}' holds codes, so they count as classes.")
        return True
    if few := count <= min(MOST_NUMBERED_CLASSES, max(2, len(table) // 5)):
        notices.note(
            f"'{targets[0]}' holds only {count} whole numbers, so they count as classes; --task numbers overrules that."
        )
    return few


def _list_columns(table: Table, columns: tuple[Column, ...], left_out: dict[str, str]) -> None:
    said = {name: f"left out: {reason}" for name, reason in left_out.items()}
    for column in columns:
        gaps = (
            0
            if isinstance(column, Category | FreeText)
            else int(np.isnan(column.read(table).reshape(len(table), -1)[:, 0]).sum())
        )
        said[column.name] = (
            f"category, of {len(column.values)} that recur" if isinstance(column, Category) else column.kind
        )
        if isinstance(column, FreeText):
            said[column.name] += f", with {len(column.grams):,} n-grams that recur"
        said[column.name] += f", with {counted(gaps, 'gap')}" if gaps else ""
    shown = [name for place, name in enumerate(table.names) if place < MOST_LISTED or name in left_out]
    width = min(30, max(map(len, shown)))
    for name in shown:
        notices.note(f"  {name:<{width}}  {said.get(name, 'the target')}")
    if len(shown) < len(table.names):
        notices.note(f"  and {len(table.names) - len(shown):,} more, which the config lists")
