"""`netapix init`: looks at some data, and writes down a recipe for it, with every decision in the config."""

import dataclasses
from pathlib import Path

from netapix.config.parsing import checked_settings, parse_config
from netapix.data.pairs import PairSource
from netapix.data.photos import ImageSource
from netapix.data.source import ReadOptions
from netapix.data.sources import is_table, open_source, training_parts
from netapix.errors import ConfigError, DataError, listing
from netapix.recipes import photos, plain, unet
from netapix.recipes.duration import duration
from netapix.recipes.recipe import InitOptions, Recipe


def starter_config(data: Path, options: InitOptions) -> tuple[str, str]:
    """The config, and how long it will train."""
    recipe = _recipe(data, options)
    text = recipe.text(data, options.keys)
    return text, duration(parse_config(text, "the new config"), recipe)


def _recipe(data: Path, options: InitOptions) -> Recipe:
    part, validation = training_parts(data)
    settings = checked_settings(options.keys)
    options = options._replace(has_validation=validation is not None, task=options.task or settings.task)
    if is_table(data) and options.target != "input":
        from netapix.recipes import tables

        return tables.recipe(data, options)
    if settings.time:
        raise ConfigError(f"{data}: --time is for a table")
    settings = dataclasses.replace(settings, task=options.task)
    source = open_source(
        part, ReadOptions(options.target, options.ignore, options.skip_bad, settings=settings, convolutional=True)
    )
    if source.known.classes and len(source.known.classes) < 2:
        raise DataError(
            f"{data}: there is only one class, {listing(source.known.classes)}, so there is nothing to learn"
        )
    if isinstance(source, PairSource):
        return unet.recipe(source, options)
    if isinstance(source, ImageSource):
        if options.task not in (None, "classes" if source.known.classes else "images"):
            raise ConfigError(f"{source.name}: a folder of class folders can only be learnt as classes")
        found = photos.recipe(source.photos, source.known, options)
        return found._replace(lines=["task=classes", *found.lines]) if options.task == "classes" else found
    if options.start or options.size:
        raise ConfigError(f"{data}: --start and --size are for images")
    return plain.recipe_for_samples(source, options)
