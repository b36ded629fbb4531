"""What the commands that answer do about a model's threshold, and about `--threshold`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from netapix.cli.output import print_note
from netapix.errors import ConfigError

if TYPE_CHECKING:
    from netapix.model.model import Model


def apply_threshold(model: Model, probability: float | None, weights: Path) -> Model:
    """The model with any `probability` as its threshold. It says which class that is for, as the user has not."""
    from netapix.features.threshold import UNSETTLED_WARNING

    if probability is not None:
        if math.isnan(probability):  # which click's range lets through
            raise click.BadParameter("it is not a number", param_hint="--threshold")
        try:
            model = model.with_threshold(probability)
        except ConfigError as error:
            raise ConfigError(f"{weights}: {error}") from None
    target = model.task.target
    description = target.describe_threshold()
    if description:
        print_note(description)
    elif target.has_unsettled_threshold:
        print_note(f"{weights}: {UNSETTLED_WARNING}", warning=True)
    return model
