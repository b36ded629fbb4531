"""`Task`: the one statement of what a model takes and gives, which every command goes by."""

from __future__ import annotations

from typing import Any, NamedTuple

from netapix.formats.description import Description
from netapix.spec import Spec
from netapix.task.base import Input, Target
from netapix.task.classes import Classes
from netapix.task.image import ImageInput, ImageTarget
from netapix.task.numbers import Numbers
from netapix.task.table import TableInput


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
        if facts.columns:
            source: Input = TableInput(**given)
        elif facts.resize or takes.is_image:
            source = ImageInput(
                **given, resize=facts.resize, levels=facts.levels, fast_decoding=bool(facts.fast_decoding)
            )
        else:
            source = Input(**given)
        given = {"spec": gives, "scaling": facts.target_scaling, "columns": facts.target_columns, "settled": True}
        if facts.classes or (softmax and gives.is_vector and gives.size > 1):
            target: Target = Classes(**given, given_names=facts.classes, logits=bool(facts.logits))
        else:
            target = ImageTarget(**given) if gives.is_image else Numbers(**given)
        return Task(source, target, bool(facts.autoencoder))

    def description(self) -> Description:
        return Description(**self.input.described(), **self.target.described(), autoencoder=self.autoencoder or None)

    @property
    def classes(self) -> tuple[str, ...] | None:
        return self.target.names if isinstance(self.target, Classes) else None

    @property
    def image_input(self) -> ImageInput:
        """How an image is read. Any network can be given one."""
        return self.input if isinstance(self.input, ImageInput) else ImageInput(self.input.spec, settled=True)

    @property
    def table_input(self) -> TableInput:
        return self.input if isinstance(self.input, TableInput) else TableInput(self.input.spec, settled=True)

    def with_classes(self, names: tuple[str, ...] | None = None) -> Task:
        """With these names, or else with numbers."""
        target = Classes(self.target.spec, None, self.target.columns, True, names)
        return self._replace(target=target.replace(given_names=target.names))
