"""Several labels at once, each with its own probability."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.features import scores
from netapix.features.base import Target
from netapix.features.classes import probability_cells


def listed(cell: str, separator: str) -> list[str]:
    """The labels in one cell, also as Python or JSON writes a list."""
    inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "()", "{}") else cell
    return [label for piece in inner.split(separator) if (label := piece.strip().strip("'\""))]


@dataclass(frozen=True)
class Labels(Target):
    """Each is a column of its own or, with a `separator`, one column lists them."""

    main = "f1"

    labels: tuple[str, ...] = ()
    separator: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    def described(self) -> dict[str, Any]:
        return super().described() | {"labels": self.labels, "label_separator": self.separator}

    def compare(self, outputs: Array, targets: Array) -> Array:
        return np.hstack([targets, outputs])

    def terms(self, compared: Array) -> Array:
        truth, said = np.hsplit(compared > 0.5, 2)
        return np.hstack([truth & said, truth, said])

    def main_figure(self, means: Array) -> float:
        return scores.mean_f1(*np.split(means, 3))

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        """`accuracy` is the share of the samples that get every label right."""
        truth, chances = np.hsplit(compared, 2)
        return {
            "accuracy": float((self.badness(compared) == 0).mean()),
            "auc": scores.mean_auc(chances, truth > 0.5),
            **scores.by_class(self.names, *np.split(self.terms(compared).sum(axis=0), 3)),
        }

    def badness(self, compared: Array) -> Array:
        truth, chances = np.hsplit(compared, 2)
        return (((truth > 0.5) != (chances > 0.5)) * abs(chances - truth)).sum(axis=1)

    def mistake(self, compared: Array) -> dict[str, Any]:
        truth, chances = np.split(compared, 2)
        return {"truth": self._chosen(truth), "prediction": self._chosen(chances)}

    def trivial(self, targets: Array) -> tuple[str, Array]:
        return "the labels that most samples have", super().trivial(targets)[1]

    def answer(self, output: Array) -> dict[str, Any]:
        chances = dict(zip(self.names, output.ravel().tolist(), strict=True))
        return {"labels": self._chosen(output), "probabilities": chances}

    def cells(self, output: Array) -> dict[str, Any]:
        return {"prediction": "; ".join(self._chosen(output))} | probability_cells(self.names, output.ravel())

    def in_words(self, output: Array, file: object) -> str:
        answer = self.answer(output)
        return ", ".join(f"{name} ({answer['probabilities'][name]:.1%})" for name in answer["labels"]) or "no label"

    def _chosen(self, chances: Array) -> list[str]:
        return [name for name, chance in zip(self.names, chances.ravel(), strict=True) if chance > 0.5]
