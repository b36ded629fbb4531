"""What every form of DATA does. It first proposes a task, so that a network can be sized, and is then loaded."""

import abc
from dataclasses import dataclass, field

from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.features.task import Task


@dataclass(frozen=True)
class ReadOptions:
    """How to take the data."""

    settings: Settings = field(default_factory=Settings)  # for `target`, `ignore` and the other keys about data
    skip_bad: bool = False
    task: Task | None = None  # of a model, whose schema is applied in place of one that the data suggests
    images_alone: bool = False  # a resumed run of images takes no other column, even one that its config lists

    # What a config that does not say all about its data implies by its layers; see `training.request.read_options`.
    binary: bool = False  # the network ends in independent probabilities
    reads_text: bool = False  # it has a layer for texts
    convolutional: bool = False  # it has no layer that could turn an image into a class

    @property
    def autoencoder(self) -> bool:
        return self.settings.target == "input"

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that the model already has."""
        return (self.task and self.task.classes) or ()


class Source(abc.ABC):
    name: str
    task: Task  # as far as the data tells; nothing in it is fitted
    numbered = False  # its classes are mere numbers, so a network may have more of them

    def as_classes(self, binary: bool = False) -> Task:
        """Its task if the targets are to be classes, also where they are written as numbers."""
        return self.task

    @abc.abstractmethod
    def load(self, task: Task) -> Samples:
        """The samples in a task's shapes, classes and columns, and in the user's units."""
