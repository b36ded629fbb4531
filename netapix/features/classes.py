"""One class for each sample."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.features import scores
from netapix.features.base import Target, blocks
from netapix.features.spelling import respelled
from netapix.formats.raw import as_floats

MOST_CONFUSED = 2000  # classes, above which the matrix is left out


def classes_of(rows: Array) -> Array:
    """The class that each row stands for, be it of outputs, of targets or of one class number."""
    if rows.dtype == np.int32:
        return rows[:, 0]
    return rows.argmax(axis=1) if rows.shape[1] > 1 else (rows[:, 0] > 0.5).astype(np.intp)


def as_targets(labels: Array | int, size: int) -> Array:
    """Class numbers as rows with a 1 at each."""
    return (np.asarray(labels)[..., None] == np.arange(size)).astype(np.float32)


def probability_cells(names: Sequence[str], chances: Array) -> dict[str, Any]:
    return {f"probability_{name}": chance for name, chance in zip(names, chances, strict=True)}


@dataclass(frozen=True)
class Classes(Target):
    """Two classes may share one output, which then stands for the second."""

    main = "accuracy"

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

    def probabilities(self, outputs: Array) -> Array:
        """[sample, class]"""
        outputs = outputs.reshape(-1, self.spec.size)
        outputs = np.exp(log_softmax(outputs)) if self.logits else outputs
        return outputs if self.spec.size > 1 else np.hstack([1 - outputs, outputs])

    def compare(self, outputs: Array, targets: Array) -> Array:
        """The true class, the one that is said, the probability of each of the two, and then those of all."""
        truth, chances = classes_of(targets), self.probabilities(outputs)
        columns = truth, chances.argmax(axis=1), chances[np.arange(len(truth)), truth], chances.max(axis=1)
        return np.column_stack([*columns, chances] if len(self.names) <= scores.MOST_RANKED else columns)

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        (truth, said), chances, count = compared[:, :2].T.astype(int), compared[:, 4:], len(self.names)
        hits, occurring, claimed = (np.bincount(own, minlength=count) for own in (truth[truth == said], truth, said))
        figures = {
            "accuracy": hits.sum() / len(truth),
            "auc": scores.mean_auc(chances, truth[:, None] == np.arange(chances.shape[1])),
            **scores.by_class(self.names, hits, occurring, claimed),
        }
        if count <= MOST_CONFUSED:
            figures["confusion"] = np.bincount(truth * count + said, minlength=count**2).reshape(count, count).tolist()
        if count == 2:
            figures["thresholds"] = list(scores.at_thresholds(chances[:, 1], truth == 1))
        return figures

    def terms(self, compared: Array) -> Array:
        return compared[:, :1] == compared[:, 1:2]

    def badness(self, compared: Array) -> Array:
        """The surest mistakes are the worst."""
        return (compared[:, 0] != compared[:, 1]) * (1 + compared[:, 3] - compared[:, 2])

    def mistake(self, compared: Array) -> dict[str, Any]:
        truth, said, _, probability = compared[:4].tolist()
        return {"truth": self.names[int(truth)], "prediction": self.names[int(said)], "probability": probability}

    def trivial(self, targets: Array) -> tuple[str, Array]:
        labels = np.concatenate([classes_of(as_floats(targets[block])) for block in blocks(*targets.shape)])
        shares = np.bincount(labels, minlength=len(self.names))[-self.spec.size :] / len(labels)
        return "the commonest class", np.log(shares + 1e-30) if self.logits else shares

    def answer(self, output: Array) -> dict[str, Any]:
        (chances,) = self.probabilities(output)
        return {"label": self.names[chances.argmax()], "probability": min(1.0, max(0.0, float(chances.max())))}

    def cells(self, output: Array) -> dict[str, Any]:
        (chances,) = self.probabilities(output)
        return {"prediction": self.names[chances.argmax()]} | probability_cells(self.names, chances)

    def in_words(self, output: Array, file: object) -> str:
        return "{label} ({probability:.1%})".format_map(self.answer(output))
