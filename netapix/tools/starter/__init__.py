"""`netapix init`: looks at some data, and writes down a recipe for it, with every decision in the config."""

import dataclasses
from pathlib import Path

from netapix.data.pairs import PairSource
from netapix.data.photos import ImageSource
from netapix.data.source import Reading
from netapix.data.sources import is_table, open_source, training_parts
from netapix.errors import ConfigError, DataError, listing
from netapix.model.config import checked_settings, parse_config
from netapix.tools.starter import photos, plain, unet
from netapix.tools.starter.duration import duration
from netapix.tools.starter.recipe import Recipe, Wishes


def starter_config(data: Path, wishes: Wishes) -> tuple[str, str]:
    """The config, and how long it will train."""
    recipe = _recipe(data, wishes)
    text = recipe.text(data, wishes.keys)
    return text, duration(parse_config(text, "the new config"), recipe)


def _recipe(data: Path, wishes: Wishes) -> Recipe:
    part, validation = training_parts(data)
    settings = checked_settings(wishes.keys)
    wishes = wishes._replace(has_validation=validation is not None, task=wishes.task or settings.task)
    if is_table(data) and wishes.target != "input":
        from netapix.tools.starter import tables

        return tables.recipe(data, wishes)
    if settings.time:
        raise ConfigError(f"{data}: --time is for a table")
    settings = dataclasses.replace(settings, task=wishes.task)
    source = open_source(
        part, Reading(wishes.target, wishes.ignore, wishes.skip_bad, settings=settings, convolutional=True)
    )
    if source.known.classes and len(source.known.classes) < 2:
        raise DataError(
            f"{data}: there is only one class, {listing(source.known.classes)}, so there is nothing to learn"
        )
    if isinstance(source, PairSource):
        return unet.recipe(source, wishes)
    if isinstance(source, ImageSource):
        if wishes.task not in (None, "classes" if source.known.classes else "images"):
            raise ConfigError(f"{source.name}: a folder of class folders can only be learnt as classes")
        found = photos.recipe(source.photos, source.known, wishes)
        return found._replace(lines=["task=classes", *found.lines]) if wishes.task == "classes" else found
    if wishes.start or wishes.size:
        raise ConfigError(f"{data}: --start and --size are for images")
    return plain.recipe_for_samples(source, wishes)
