"""Named float32 arrays to and from the safetensors format."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from netapix.errors import WeightsError

Tensors = dict[str, NDArray[np.float32]]

_FLOAT_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}


def to_bytes(tensors: Mapping[str, NDArray[np.float32]]) -> bytes:
    import safetensors.numpy

    return safetensors.numpy.save({name: np.asarray(array, "<f4", order="C") for name, array in tensors.items()})


def from_bytes(content: bytes, path: Path) -> Tensors:
    """A safetensors file's floats of 16 bits or more, as float32. The rest, such as integer counters, is dropped."""
    import safetensors

    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise WeightsError(f"{path}: this file is damaged: {error}") from None
    tensors = {}
    for name, entry in entries:
        if entry["dtype"] == "BF16":  # the upper half of a float32, which NumPy has no type for
            values = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        elif entry["dtype"] in _FLOAT_DTYPES:
            values = np.frombuffer(entry["data"], _FLOAT_DTYPES[entry["dtype"]]).astype(np.float32, copy=False)
        else:
            continue
        tensors[name] = values.reshape(entry["shape"])
    return tensors
