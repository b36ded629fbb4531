"""`netapix init`: looks at some data, and writes down a recipe for it, with every decision in the config."""

from pathlib import Path

from netapix.data.source import Reading
from netapix.data.sources import is_table, open_source, training_parts
from netapix.errors import ConfigError, DataError, listing
from netapix.model.config import parse_config
from netapix.tools.starter import plain
from netapix.tools.starter.duration import duration
from netapix.tools.starter.recipe import Recipe, Wishes


def starter_config(data: Path, wishes: Wishes) -> tuple[str, str]:
    """The config, and how long it will train."""
    recipe = _recipe(data, wishes)
    text = recipe.text(data, wishes.keys)
    return text, duration(parse_config(text, "the new config"), recipe)


def _recipe(data: Path, wishes: Wishes) -> Recipe:
    part, validation = training_parts(data)
    wishes = wishes._replace(has_validation=validation is not None)
    if is_table(data) and wishes.target != "input":
        from netapix.tools.starter import tables

        _refuse_image_wishes(data, wishes)
        return tables.recipe(data, wishes)
    source = open_source(part, Reading(wishes.target, wishes.ignore))
    if source.known.classes and len(source.known.classes) < 2:
        raise DataError(
            f"{data}: there is only one class, {listing(source.known.classes)}, so there is nothing to learn"
        )
    from netapix.data.photos import ImageSource

    if isinstance(source, ImageSource):
        from netapix.tools.starter import photos

        return photos.recipe(source, wishes)
    _refuse_image_wishes(data, wishes)
    return plain.recipe_for_samples(source, wishes)


def _refuse_image_wishes(data: Path, wishes: Wishes) -> None:
    if wishes.start or wishes.size:
        raise ConfigError(f"{data}: --start and --size are for a folder of images")
