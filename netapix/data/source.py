"""What every form of DATA does. It first tells what it knows, so that a network can be sized, and is then loaded."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field

from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.features.task import Task
from netapix.formats.description import Description


@dataclass(frozen=True)
class ReadOptions:
    """How to take the data."""

    target: str | None = None  # as in [config]
    ignore: str | None = None
    skip_bad: bool = False
    classes: tuple[str, ...] = ()  # that a model already has
    settings: Settings = field(default_factory=Settings)  # for the keys about tables
    task: Task | None = None  # whose columns are to be read, in place of those that the table suggests

    binary: bool = False  # the network ends in independent probabilities
    reads_text: bool = False  # it has a layer for texts
    convolutional: bool = False  # it has no layer that could turn an image into a class

    @property
    def autoencoder(self) -> bool:
        return self.target == "input"


class Source(abc.ABC):
    name: str
    known: Description
    numbered = False  # its classes are mere numbers, so a network may have more of them

    def as_classes(self, binary: bool = False) -> Description:
        """What it knows if its targets are to be classes, also where they are written as numbers."""
        return self.known

    @abc.abstractmethod
    def load(self, task: Task) -> Samples:
        """The samples in a task's shapes, classes and columns, and in the user's units."""

    def cells(self, row: int, names: Sequence[str]) -> dict[str, str]:
        """Of a table, as they were written."""
        return {}
