"""`Task`: the one statement of what a model takes and gives, which every command goes by."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.base import Input, Target
from netapix.features.classes import Classes
from netapix.features.image import ImageInput, ImageTarget, is_picture
from netapix.features.labels import Labels
from netapix.features.mask import Coding, Mask
from netapix.features.numbers import Numbers
from netapix.features.series import Forecast, Series, SeriesInput
from netapix.features.table import TableInput, columns_of
from netapix.formats.description import Description
from netapix.formats.frames import is_frame
from netapix.formats.raw import as_floats
from netapix.spec import Spec


class Task(NamedTuple):
    input: Input
    target: Target
    autoencoder: bool = False  # the target is the input

    @staticmethod
    def of(facts: Description, takes: Spec, gives: Spec, softmax: bool = False) -> Task:
        """The task of a network with these ends, as far as the `facts` tell. All of it counts as settled."""
        given: dict[str, Any] = {
            "spec": takes,
            "scaling": facts.input_scaling,
            "columns": facts.columns,
            "settled": True,
        }
        if facts.series:
            source: Input = SeriesInput(
                **given, decimal=facts.decimal, series=Series.of(facts.series, facts.input_size)
            )
        elif facts.columns:
            source = TableInput(**given, kinds=columns_of(facts), decimal=facts.decimal)
        elif facts.resize or takes.is_image:
            source = ImageInput(
                **given,
                resize=facts.resize,
                levels=facts.levels,
                fast_decoding=bool(facts.fast_decoding),
                shrink=facts.shrink or 1,
                column=facts.image_column,
            )
        else:
            source = Input(**given)
        given = {"spec": gives, "scaling": facts.target_scaling, "columns": facts.target_columns, "settled": True}
        if facts.mask:
            target: Target = Mask(**given, coding=Coding.of(facts.mask))
        elif facts.series:
            target = Forecast(**given)
        elif facts.labels:
            target = Labels(**given, labels=facts.labels, separator=facts.label_separator)
        elif facts.classes or (softmax and gives.is_vector and gives.size > 1):
            target = Classes(**given, given_names=facts.classes, logits=bool(facts.logits))
        else:
            target = ImageTarget(**given) if gives.is_image else Numbers(**given)
        return Task(source, target, bool(facts.autoencoder))

    def description(self) -> Description:
        return Description(**self.input.described(), **self.target.described(), autoencoder=self.autoencoder or None)

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.target.names if isinstance(self.target, Classes) else None

    @property
    def keeps_size(self) -> bool:
        """Whether an image of any size is answered pixel for pixel."""
        takes, gives = self.input.spec, self.target.spec
        aligned = takes.is_image and gives.is_image and takes.shape[:2] == gives.shape[:2]
        return aligned and self.image_input.resize not in (None, "crop")

    @property
    def image_input(self) -> ImageInput:
        """How an image is read. Any network can be given one."""
        return self.input if isinstance(self.input, ImageInput) else ImageInput(self.input.spec, settled=True)

    @property
    def table_input(self) -> TableInput:
        return self.input if isinstance(self.input, TableInput) else TableInput(self.input.spec, settled=True)

    def values_of(self, x: Any) -> Array:
        """Whatever a program hands to `predict`, in the user's units."""
        if is_frame(x) and (self.input.columns or not hasattr(x, "columns")):
            from netapix.formats.tables import from_frame

            return self.table_input.read(from_frame(x))
        if self.input.columns and isinstance(x, str | os.PathLike):
            from netapix.formats.tables import Layout, read

            return self.table_input.read(read(Path(x), Layout(expected=self.input.columns)))
        if is_picture(x):
            return self.image_input.pixels_of(x)
        if isinstance(x, list | tuple) and x and all(map(is_picture, x)):
            return np.stack([self.image_input.pixels_of(item) for item in x])
        return as_floats(np.asarray(x)) if self.image_input.resize else np.asarray(x)

    def with_classes(self, names: tuple[str, ...] | None = None) -> Task:
        """With these names, or else with numbers."""
        target = Classes(self.target.spec, None, self.target.columns, True, names)
        return self._replace(target=target.replace(given_names=target.names))

    def in_tiles(self) -> Task:
        tiled = self._replace(input=self.image_input.replace(resize="tiles", scaling=self.input.scaling))
        if not tiled.keeps_size:
            raise DataError("tiles need a network whose output is an image as wide and high as its input")
        return tiled
