"""Renders the HTML templates. Every value that goes into one is escaped."""

import base64

import jinja2

from netapix.notices import printable

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("netapix.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters["printable"] = printable


def render(template: str, **values: object) -> bytes:
    return _ENVIRONMENT.get_template(template).render(**values).encode(errors="backslashreplace")


def data_uri(content: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
