"""Renders the HTML templates. Every value that goes into one is escaped."""

import jinja2

from netapix.backends.types import Array
from netapix.features.metrics import format_share
from netapix.notices import printable


def _css_colour(colour: Array | None) -> str:
    return "transparent" if colour is None else "#" + bytes(round(255 * level) for level in colour).hex()


def _as_text(value: object) -> object:
    """A value on its way into a template, with a text's control characters made visible."""
    return printable(value) if type(value) is str else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("netapix.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {"share": format_share, "colour": _css_colour, "thousands": "{:,}".format}


def render(template: str, **values: object) -> bytes:
    return _ENVIRONMENT.get_template(template).render(**values).encode(errors="backslashreplace")
