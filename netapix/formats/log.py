"""Reads and writes the training log, in the format of the C program that netapix replaces. "Error" is a loss.

Iteration:12  Error:0.295977
Epoch:1  Iteration:50  Cross Validation Error:0.201140  Accuracy:0.9310  Rate:0.001
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

from netapix.errors import DataError
from netapix.formats.text import read_text, split_lines

_NUMBER = r"([-+]?(?:nan|inf|\d+(?:[.,]\d*)?(?:e[-+]?\d+)?))"
_STEP = re.compile(rf"Iteration:\s*(\d{{1,15}})\s+Error:\s*{_NUMBER}", re.IGNORECASE | re.ASCII)
_EPOCH = re.compile(
    rf"Epoch:\s*(\d{{1,15}})\s+Iteration:\s*(\d{{1,15}})\s+Cross Validation Error:\s*{_NUMBER}",
    re.IGNORECASE | re.ASCII,
)
_ACCURACY = re.compile(rf"Accuracy:\s*{_NUMBER}", re.IGNORECASE | re.ASCII)
_RATE = re.compile(rf"Rate:\s*{_NUMBER}", re.IGNORECASE | re.ASCII)
_OVERFLOW = 1e39  # past the range of float32


class Epoch(NamedTuple):
    """The record of one epoch: its validation loss, validation accuracy and learning rate."""

    number: int
    iteration: int
    loss: float
    accuracy: float | None = None
    rate: float | None = None

    def line(self) -> str:
        accuracy = "" if self.accuracy is None else f"  Accuracy:{self.accuracy:.4f}"
        rate = "" if self.rate is None else f"  Rate:{self.rate:.6g}"
        loss = f"Cross Validation Error:{self.loss:.6f}"
        return f"Epoch:{self.number}  Iteration:{self.iteration}  {loss}{accuracy}{rate}\n"


class Log(NamedTuple):
    """A parsed log. `losses` has the training loss at each of the `iterations`."""

    iterations: list[int]
    losses: list[float]
    epochs: list[Epoch]


def step_lines(first_iteration: int, losses: list[float]) -> str:
    """The log lines of consecutive updates, given their training losses."""
    numbered_losses = enumerate(losses, first_iteration)
    return "".join([f"Iteration:{iteration}  Error:{loss:.6f}\n" for iteration, loss in numbered_losses])


def read(path: Path) -> Log:
    """Parse a log. Other text is ignored, apart from the C program's line about a new learning rate."""
    log = Log(iterations=[], losses=[], epochs=[])
    for line in split_lines(read_text(path)):
        _parse_line(line, log)
    if not (log.iterations or log.epochs):
        raise DataError(f"{path}: this is not a training log: no line is like 'Iteration:12  Error:0.295977'")
    return log


def _parse_line(line: str, log: Log) -> None:
    """Add what one line says to the log."""
    epoch_match = _EPOCH.search(line)
    if epoch_match:
        number, iteration, loss = epoch_match.groups()
        accuracy = _search_number(_ACCURACY, line)
        rate = _search_number(_RATE, line)
        log.epochs.append(Epoch(int(number), int(iteration), _parse_number(loss), accuracy=accuracy, rate=rate))
        return

    step_match = _STEP.search(line)
    if step_match:
        iteration, loss = step_match.groups()
        log.iterations.append(int(iteration))
        log.losses.append(_parse_number(loss))
    elif log.epochs and "learning rate" in line:
        rate = _search_number(_RATE, line)
        if rate is not None:
            log.epochs[-1] = log.epochs[-1]._replace(rate=rate)


def _search_number(pattern: re.Pattern[str], line: str) -> float | None:
    match = pattern.search(line)
    return _parse_number(match[1]) if match else None


def _parse_number(text: str) -> float:
    """A number with either decimal mark, or NaN if it is not a finite float32."""
    value = float(text.replace(",", "."))
    return value if abs(value) < _OVERFLOW else math.nan
