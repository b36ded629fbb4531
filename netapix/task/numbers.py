"""Numbers to predict."""

import math
from typing import Any, Self

import numpy as np

from netapix.backends.types import Array
from netapix.task.base import Target, blocks, measure, rows_of

MOST_SHOWN = 12  # of an output's values


class Numbers(Target):
    def measured(self, values: Array, rows: Array) -> Self:
        return self.replace(scaling=measure(rows_of(values, rows)))

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        """`r2` is the share of the targets' variance that the model explains, if they vary."""
        (absolute, squared), centre = compared.T, targets.mean(axis=0, dtype=np.float64)
        spread = sum(np.square(targets[block] - centre).mean(axis=1).sum() for block in blocks(*targets.shape))
        r2 = float(1 - squared.sum() / spread) if spread > 0 else None
        return {"mae": absolute.mean(), "rmse": math.sqrt(squared.mean()), "r2": r2}

    def in_words(self, output: Array, file: object) -> str:
        values = [f"{value:.7g}" for value in output.ravel()[:MOST_SHOWN].tolist()]
        if output.size > MOST_SHOWN:
            return f"{' '.join(values)} ... ({output.size:,} values, in {file})"
        if self.columns and len(self.columns) == output.size:
            return ", ".join(f"{name} {value}" for name, value in zip(self.columns, values, strict=True))
        return " ".join(values)
