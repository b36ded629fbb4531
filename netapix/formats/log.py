"""The training log, in the original's two kinds of line."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from netapix.errors import DataError
from netapix.formats.text import lines, read_text

_NUMBER = r"([-+]?(?:nan|inf|\d+(?:[.,]\d*)?(?:e[-+]?\d+)?))"
_STEP = re.compile(rf"Iteration:\s*(\d{{1,15}})\s+Error:\s*{_NUMBER}", re.IGNORECASE | re.ASCII)
_EPOCH = re.compile(
    rf"Epoch:\s*(\d{{1,15}})\s+Iteration:\s*(\d{{1,15}})\s+Cross Validation Error:\s*{_NUMBER}",
    re.IGNORECASE | re.ASCII,
)
_ACCURACY, _RATE = (re.compile(rf"{name}:\s*{_NUMBER}", re.IGNORECASE | re.ASCII) for name in ("Accuracy", "Rate"))


class Epoch(NamedTuple):
    number: int
    iteration: int
    error: float
    accuracy: float | None = None
    rate: float | None = None

    def line(self) -> str:
        accuracy = "" if self.accuracy is None else f"  Accuracy:{self.accuracy:.4f}"
        rate = "" if self.rate is None else f"  Rate:{self.rate:.6g}"
        error = f"Cross Validation Error:{self.error:.6f}"
        return f"Epoch:{self.number}  Iteration:{self.iteration}  {error}{accuracy}{rate}\n"


class Log(NamedTuple):
    iterations: list[int]
    errors: list[float]
    epochs: list[Epoch]


def step_lines(first: int, errors: list[float]) -> str:
    return "".join([f"Iteration:{iteration}  Error:{error:.6f}\n" for iteration, error in enumerate(errors, first)])


def read(path: Path) -> Log:
    """Other text is passed over, apart from the original's line about a new rate."""
    log = Log([], [], [])
    for line in lines(read_text(path)):
        if match := _EPOCH.search(line):
            extras = (_value(found[1]) if (found := extra.search(line)) else None for extra in (_ACCURACY, _RATE))
            log.epochs.append(Epoch(int(match[1]), int(match[2]), _value(match[3]), *extras))
        elif match := _STEP.search(line):
            log.iterations.append(int(match[1]))
            log.errors.append(_value(match[2]))
        elif log.epochs and "learning rate" in line and (match := _RATE.search(line)):
            log.epochs[-1] = log.epochs[-1]._replace(rate=_value(match[1]))
    if not (log.iterations or log.epochs):
        raise DataError(f"{path}: this is not a training log: no line is like 'Iteration:12  Error:0.295977'")
    return log


def _value(text: str) -> float:
    value = float(text.replace(",", "."))
    return value if abs(value) < 1e39 else math.nan
