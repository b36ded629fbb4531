"""The state that `--resume` needs: named arrays, then a trailer with the counters."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netapix.errors import WeightsError
from netapix.formats import sealed, tensors


def write(path: Path, arrays: tensors.Tensors, facts: dict[str, Any]) -> None:
    sealed.write(path, [tensors.to_bytes(arrays)], facts)


def read(path: Path) -> tuple[tensors.Tensors | NDArray[np.float32], dict[str, Any], int]:
    """The arrays, the counters and the format version. Version 1 has no names: its arrays lie back to back."""
    body, facts, version = sealed.split(path)
    if facts is None or len(body) % 4:
        raise WeightsError(f"{path}: this file is cut short or damaged; start a new run from last.npw")
    arrays = tensors.from_bytes(bytes(body), path) if version > 1 else np.frombuffer(body, "<f4")
    return arrays, facts, version
