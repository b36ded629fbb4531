"""`netapix init`: looks at some data, and writes down a recipe for it, with every decision in the config."""

import dataclasses
from pathlib import Path

from netapix.config.parsing import checked_settings, parse_config
from netapix.data.pairs import PairSource
from netapix.data.photos import ImageSource
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source, training_parts
from netapix.errors import ConfigError, DataError
from netapix.formats.tables import is_table_file
from netapix.recipes import photos, plain, unet
from netapix.recipes.duration import duration
from netapix.recipes.recipe import InitOptions, Recipe


def starter_config(data: Path, options: InitOptions) -> tuple[str, str]:
    """The config, and how long it will train."""
    options = _with_keys_as_flags(options)
    recipe = _recipe(data, options)
    text = recipe.text(data, options.keys)
    return text, duration(parse_config(text, "the new config"), recipe)


def _with_keys_as_flags(options: InitOptions) -> InitOptions:
    """`--set target=x` means what `--target x` does, and so do the other keys that have a flag."""
    settings = checked_settings(options.keys)
    flags = {}
    for name in ("target", "ignore", "task"):
        flag = getattr(options, name)
        key = getattr(settings, name)
        if flag and key and flag != key:
            raise ConfigError(f"--{name} {flag} and --set {name}={key} disagree; give one of them")
        flags[name] = flag or key
    keys = {name: value for name, value in options.keys.items() if name not in ("target", "ignore")}
    return options._replace(**flags, keys=keys)


def _recipe(data: Path, options: InitOptions) -> Recipe:
    part, validation = training_parts(data)
    options = options._replace(has_validation=validation is not None)
    if is_table_file(Path(str(part))) and options.target != "input":
        from netapix.recipes import tables

        return tables.recipe(part, options)
    settings = checked_settings(options.keys)
    if settings.time:
        raise ConfigError(f"{data}: --time is for a table")
    settings = dataclasses.replace(settings, target=options.target, ignore=options.ignore, task=options.task)
    source = open_source(part, ReadOptions(settings, options.skip_bad, convolutional=True))
    classes = source.task.classes
    if classes and len(classes) < 2:
        raise DataError(f"{data}: there is only one class, {classes[0]}, so there is nothing to learn")
    if isinstance(source, PairSource):
        return unet.recipe(source, options)
    if isinstance(source, ImageSource):
        if options.task not in (None, source.task.target.kind):
            raise ConfigError(f"{source.name}: a folder of class folders can only be learnt as classes")
        found = photos.recipe(source.photos, source.task, options)
        return found._replace(lines=["task=classes", *found.lines]) if options.task == "classes" else found
    if options.start or options.size:
        raise ConfigError(f"{data}: --start and --size are for images")
    return plain.recipe_for_samples(source, options)
