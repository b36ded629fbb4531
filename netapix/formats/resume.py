"""The state that `--resume` needs: float32 arrays back to back, then a trailer with the counters."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netapix.errors import WeightsError
from netapix.formats import sealed


def write(path: Path, arrays: list[NDArray[np.float32]], facts: dict[str, Any]) -> None:
    sealed.write(path, [np.ascontiguousarray(array, "<f4").data for array in arrays], facts)


def read(path: Path) -> tuple[NDArray[np.float32], dict[str, Any]]:
    body, facts = sealed.split(path)
    if facts is None or len(body) % 4:
        raise WeightsError(f"{path}: this file is cut short or damaged; start a new run from last.npw")
    return np.frombuffer(body, "<f4"), facts
