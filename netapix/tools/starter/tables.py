"""The recipe for a table: what each column is, and then a network for them."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from netapix import notices
from netapix.data.kinds import guess_kind, why_useless
from netapix.data.source import Reading
from netapix.data.tables import TableSource, open_table, with_targets
from netapix.errors import DataError, counted, listing
from netapix.formats import npx
from netapix.formats.table import Table
from netapix.model.config import checked_settings
from netapix.spec import Spec
from netapix.task.columns.base import Column
from netapix.task.columns.category import Category
from netapix.task.table import KINDS, category_sizes, columns_of
from netapix.task.task import Task
from netapix.tools.starter.ensemble import ensemble
from netapix.tools.starter.leaks import warn_of_leaks
from netapix.tools.starter.recipe import Recipe, Wishes

MOST_NUMBERED_CLASSES = 10
MOST_LISTED = 200  # columns that get a line each


def recipe(data: Any, wishes: Wishes) -> Recipe:
    settings = checked_settings(wishes.keys)
    table = open_table(data, Reading(wishes.target, settings=settings))
    if wishes.target is None:
        notices.note(f"Predicting the last column, '{table.names[-1]}'. Choose another with --target.")
    targets = table.resolve_list(wishes.target or table.names[-1])
    table = with_targets(table, targets)
    left_out = dict.fromkeys(table.resolve_list(wishes.ignore), "as asked")
    if settings.split_group:
        left_out.setdefault(table.resolve(settings.split_group), "the group")
    kinds = {name: kind for kind in KINDS.values() for name in table.resolve_list(getattr(settings, kind.key))}
    for name in table.names:
        if name not in kinds and name not in left_out and name not in targets:
            kinds[name] = guess_kind(table, name)
            with contextlib.suppress(DataError):  # the source says all that is wrong at once
                if reason := why_useless(table, name, kinds[name]):
                    left_out[name] = reason
    if set(kinds) <= set(left_out):  # a poor input beats none
        left_out = {name: reason for name, reason in left_out.items() if name not in kinds}
    keys: dict[str, Any] = {"target": ",".join(targets), "ignore": ",".join(left_out)}
    keys |= {
        kind.key: ",".join(name for name in kinds if kinds[name] is kind and name not in left_out)
        for kind in KINDS.values()
    }
    keys = {name: value for name, value in keys.items() if value}
    source = TableSource(
        table, Reading(keys["target"], keys.get("ignore"), settings=dataclasses.replace(settings, **keys))
    )
    known = source.as_classes() if _is_classes(table, targets, wishes.task) else source.known
    if known.classes and (len(known.classes) < 2 or wishes.task == "numbers"):
        problem = f"there is only one class, {listing(known.classes)}, so there is nothing to learn"
        raise DataError(
            f"{table.source}: " + (problem if len(known.classes) < 2 else f"'{targets[0]}' holds words, not numbers")
        )
    samples = source.load(Task.of(known, Spec.of(known.input_size), Spec.of(known.target_size)))
    columns = columns_of(known) or ()
    _list_columns(table, columns, left_out)
    warn_of_leaks(samples, columns, targets[0])

    lines = [f"{name}={npx.quoted(value)}" for name, value in keys.items()]
    numbers = known.input_size - len(category_sizes(columns))
    lines += ensemble(len(table), numbers, known.classes is not None, settings)
    outcome = (
        f"one of {len(known.classes)} classes ({listing(known.classes, 6)})" if known.classes else listing(targets)
    )
    return Recipe(
        len(table),
        f"{counted(len(table), 'row')}, each from {counted(len(columns), 'column')} to {outcome}",
        lines,
        known,
    )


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
            0 if isinstance(column, Category) else int(np.isnan(column.read(table).reshape(len(table), -1)[:, 0]).sum())
        )
        said[column.name] = (
            f"category, of {len(column.values)} that recur" if isinstance(column, Category) else column.kind
        )
        said[column.name] += f", with {counted(gaps, 'gap')}" if gaps else ""
    shown = [name for place, name in enumerate(table.names) if place < MOST_LISTED or name in left_out]
    width = min(30, max(map(len, shown)))
    for name in shown:
        notices.note(f"  {name:<{width}}  {said.get(name, 'the target')}")
    if len(shown) < len(table.names):
        notices.note(f"  and {len(table.names) - len(shown):,} more, which the config lists")
