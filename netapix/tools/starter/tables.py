"""The recipe for a table."""

from pathlib import Path

from netapix import notices
from netapix.data.source import Reading
from netapix.data.tables import TableSource
from netapix.errors import DataError, listing
from netapix.formats import npx, table
from netapix.tools.starter import plain
from netapix.tools.starter.recipe import Recipe, Wishes

MOST_NUMBERED_CLASSES = 10


def recipe(data: Path, wishes: Wishes) -> Recipe:
    target, classify = _table_target(table.read(data), wishes.target)
    source = TableSource(data, Reading(target, wishes.ignore))
    if wishes.task == "classes" or (classify and not wishes.task):
        source.known = source.as_classes()
    if source.known.classes and len(source.known.classes) < 2:
        raise DataError(
            f"{data}: there is only one class, {listing(source.known.classes)}, so there is nothing to learn"
        )
    found = plain.recipe_for_samples(source, wishes._replace(task="classes" if source.known.classes else "numbers"))
    keys = [f"{key}={npx.quoted(value)}" for key, value in (("target", target), ("ignore", wishes.ignore)) if value]
    return found._replace(lines=keys + found.lines)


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
