"""Numbers to predict."""

import math
from typing import Any, Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.base import Target, blocks, measure, rows_of

MOST_SHOWN = 12  # of an output's values


class Numbers(Target):
    def measured(self, values: Array, rows: Array) -> Self:
        return self.replace(scaling=measure(rows_of(values, rows)))

    def compare(self, outputs: Array, targets: Array) -> Array:
        """The mean absolute and squared error; then the first few targets, and their outputs."""
        misses = outputs.astype(np.float64) - targets
        return np.column_stack(
            [abs(misses).mean(1), (misses**2).mean(1), targets[:, :MOST_SHOWN], outputs[:, :MOST_SHOWN]]
        )

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        """`r2` is the share of the targets' variance that the model explains, if they vary."""
        (absolute, squared), centre = compared[:, :2].T, targets.mean(axis=0, dtype=np.float64)
        spread = sum(np.square(targets[block] - centre).mean(axis=1).sum() for block in blocks(*targets.shape))
        r2 = float(1 - squared.sum() / spread) if spread > 0 else None
        figures: dict[str, Any] = {"mae": absolute.mean(), "rmse": math.sqrt(squared.mean()), "r2": r2}
        if self.columns and 1 < len(self.columns) == self.spec.size <= MOST_SHOWN:  # they may differ in their units
            truth, said = np.hsplit(compared[:, 2:], 2)
            figures["mae_by_column"] = dict(zip(self.columns, abs(said - truth).mean(axis=0).tolist(), strict=True))
        return figures

    def mistake(self, compared: Array) -> dict[str, Any]:
        truth, said = (own.tolist() if len(own) > 1 else own.item() for own in np.split(compared[2:], 2))
        return {"truth": truth, "prediction": said, "error": float(compared[0])}

    def answer(self, output: Array) -> dict[str, Any]:
        named = self.columns and len(self.columns) == output.size
        return {"values": dict(zip(self.columns or (), output.ravel().tolist(), strict=True))} if named else {}

    def cells(self, output: Array) -> dict[str, Any]:
        names = self.columns if self.columns and len(self.columns) == output.size else range(1, output.size + 1)
        keys = ["prediction"] if output.size == 1 else [f"prediction_{name}" for name in names]
        return dict(zip(keys, output.ravel(), strict=True))

    def in_words(self, output: Array, file: object) -> str:
        values = [f"{value:.7g}" for value in output.ravel()[:MOST_SHOWN].tolist()]
        if output.size > MOST_SHOWN:
            return f"{' '.join(values)} ... ({output.size:,} values, in {file})"
        if self.columns and len(self.columns) == output.size:
            return ", ".join(f"{name} {value}" for name, value in zip(self.columns, values, strict=True))
        return " ".join(values)
