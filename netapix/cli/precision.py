"""What the commands that answer do about `--precision`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netapix.cli.output import print_note

if TYPE_CHECKING:
    from netapix.model.model import Model


def apply_precision(model: Model, precision: str | None, device: str) -> Model:
    """The model with any `precision` in place of its own. It says if the `device` answers in float32 all the same."""
    from netapix.backends import get_backend

    precision = precision or model.precision
    if precision != "float32" and not get_backend(device).has_integer_products(precision):
        print_note(f"This device multiplies {precision} no faster than float32, so the answers are float32.")
    return model.with_precision(precision)
