"""Reads and writes the checkpoint that `--resume` needs: named arrays, then a trailer with the counters."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netapix.errors import WeightsError
from netapix.formats import tensors, trailer


def write(path: Path, arrays: tensors.Tensors, metadata: dict[str, Any]) -> None:
    trailer.write(path, [tensors.to_bytes(arrays)], metadata)


def read(path: Path) -> tuple[tensors.Tensors | NDArray[np.float32], dict[str, Any], int]:
    """The arrays, the metadata and the format version. Version 1 has no names: its arrays come as one flat array."""
    body, metadata, version = trailer.read(path)
    if metadata is None or len(body) % 4:
        raise WeightsError(f"{path}: this file is cut short or damaged; start a new run from last.npw")
    arrays = tensors.from_bytes(bytes(body), path) if version > 1 else np.frombuffer(body, "<f4")
    return arrays, metadata, version
