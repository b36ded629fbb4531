"""One class for each sample."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.task.base import Target
from netapix.task.spelling import respelled

MOST_CONFUSED = 2000  # classes, above which the matrix is left out


def classes_of(rows: Array) -> Array:
    """The class that each row stands for, be it of outputs, of targets or of one class number."""
    if rows.dtype == np.int32:
        return rows[:, 0]
    return rows.argmax(axis=1) if rows.shape[1] > 1 else (rows[:, 0] > 0.5).astype(np.intp)


def as_targets(labels: Array | int, size: int) -> Array:
    """Class numbers as rows with a 1 at each."""
    return (np.asarray(labels)[..., None] == np.arange(size)).astype(np.float32)


@dataclass(frozen=True)
class Classes(Target):
    """Two classes may share one output, which then stands for the second."""

    given_names: tuple[str, ...] | None = None
    logits: bool = False  # the outputs come before their softmax

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The original stored none, so its classes are numbers."""
        return self.given_names or tuple(map(str, range(max(2, self.spec.size))))

    def described(self) -> dict[str, Any]:
        return super().described() | {"classes": self.given_names, "logits": self.logits or None}

    def numbers_of(self, found: Sequence[str], source: str) -> Array:
        """Our number for each of the data's classes, which may be fewer or in another order."""
        names, size = self.given_names or tuple(found), self.spec.size
        places = {name: place for place, name in enumerate(names)}
        if self.columns and (strangers := [name for name in found if name not in places]):
            places |= {name: places[known] for name, known in respelled(strangers, names).items()}
        if unknown := [name for name in found if name not in places]:
            raise DataError(
                f"{source}: the network does not know the classes {listing(unknown)}; it has {listing(names)}"
            )
        if size != len(names) and (size, len(names)) != (1, 2):
            raise DataError(
                f"{source}: there are {len(names)} classes ({listing(names)}), but the network has {size} outputs"
            )
        return np.array([places[name] for name in found], np.int32)

    def compare(self, outputs: Array, targets: Array) -> Array:
        return np.stack([classes_of(targets), classes_of(outputs)], axis=1)

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        """A class that is never said has a precision of 0, and one that never occurs a recall of 0."""
        (truth, said), count = compared.T, len(self.names)
        hits, occurring, claimed = (np.bincount(own, minlength=count) for own in (truth[truth == said], truth, said))
        figures = {
            "accuracy": hits.sum() / len(truth),
            "classes": list(self.names),
            "support": occurring.tolist(),
            "precision": (hits / np.maximum(claimed, 1)).tolist(),
            "recall": (hits / np.maximum(occurring, 1)).tolist(),
        }
        if count <= MOST_CONFUSED:
            figures["confusion"] = np.bincount(truth * count + said, minlength=count**2).reshape(count, count).tolist()
        return figures

    def answer(self, output: Array) -> dict[str, Any]:
        output = np.exp(log_softmax(output.reshape(1, -1))) if self.logits else output
        chances = output.ravel() if output.size > 1 else np.array([1 - output.item(), output.item()])
        return {"label": self.names[chances.argmax()], "probability": min(1.0, max(0.0, float(chances.max())))}

    def in_words(self, output: Array, file: object) -> str:
        return "{label} ({probability:.1%})".format_map(self.answer(output))
