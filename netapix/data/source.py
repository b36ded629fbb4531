"""`Source`, the interface of every form of data, and the options that it is read with."""

import abc
from dataclasses import dataclass, field

from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.features.task import Task


@dataclass(frozen=True)
class ReadOptions:
    """How to read and interpret the data."""

    settings: Settings = field(default_factory=Settings)  # for `target`, `ignore` and the other keys about data
    skip_bad: bool = False
    task: Task | None = None  # a trained model's, whose schema is applied in place of fitting a new one
    images_alone: bool = False  # set when resuming a run that took only images, even if its config lists other columns

    # Hints from the config's layers, for data that can be read in several ways; see `training.request.read_options`.
    binary: bool = False  # the network ends in independent probabilities
    reads_text: bool = False  # it has a layer for texts
    convolutional: bool = False  # it has no layer that could turn an image into a class

    @property
    def autoencoder(self) -> bool:
        return self.settings.target == "input"

    @property
    def classes(self) -> tuple[str, ...]:
        """The trained model's class names, if there are any."""
        if self.task is None or self.task.classes is None:
            return ()
        return self.task.classes


class Source(abc.ABC):
    """A data set before it is loaded. It proposes a `task`, by which a network is sized, and is then loaded for it."""

    name: str
    task: Task  # as far as the data tells; nothing in it is fitted
    has_numbered_classes = False  # its classes are mere numbers, so a network may have more of them

    def as_classes(self, binary: bool = False) -> Task:
        """The task with its target taken as classes, even if those are written as numbers."""
        return self.task

    @abc.abstractmethod
    def load(self, task: Task) -> Samples:
        """The samples with a task's shapes, classes and columns, in the user's units."""
