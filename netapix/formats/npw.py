"""Reads and writes `.npw` weight files.

The *classic* layout comes from the C program that netapix replaces: a layer count, then each layer's header, weights
and biases. A network that does not fit it has the *extended* layout: one dummy header, which the C program refuses, and
then safetensors. We end both layouts with a trailer of metadata, which the C program's own files lack.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netapix import limits
from netapix.errors import WeightsError
from netapix.formats import tensors, trailer

# The values of a header's `kind`.
CONVOLUTIONAL = 0
CONNECTED = 1
EXTENDED = 0x4E5058  # "NPX" in ASCII
ACTIVATIONS = ("softmax", "relu", "th", "logistic", "linear")  # in the order of their codes
_COUNT = struct.Struct("<i")
_HEADER = struct.Struct("<15i")


class LayerHeader(NamedTuple):
    """The 15 int32 fields of a classic layer, in order. A field that does not apply is -1."""

    kind: int
    input_width: int = -1
    input_height: int = -1
    input_depth: int = -1
    output_width: int = -1
    output_height: int = -1
    input_length: int = -1
    output_length: int = -1
    activation: int = -1
    filter_width: int = -1
    filter_height: int = -1
    padding: int = -1
    stride: int = -1
    filters: int = -1
    loss: int = 2

    def sizes(self) -> tuple[tuple[int, ...], int]:
        """The shape of the weights, and the number of biases."""
        if self.kind == CONNECTED:
            return (self.input_length, self.output_length), self.output_length
        return (self.filters, self.filter_height, self.filter_width, self.input_depth), self.filters


class WeightsFile(NamedTuple):
    """The content of an `.npw`."""

    headers: list[LayerHeader] | None  # None for the extended layout, whose metadata describes the network
    # By name. The classic layout and version 1 have no names: one flat array holds every weight in the network's order.
    weights: tensors.Tensors | NDArray[np.float32]
    metadata: dict[str, Any]


def write_classic(
    path: Path, headers: list[LayerHeader], arrays: list[NDArray[np.float32]], metadata: dict[str, Any]
) -> None:
    """Write the classic layout. `arrays` has each layer's weights and then its biases."""
    body: list[bytes | memoryview] = [_COUNT.pack(len(headers))]
    for index, header in enumerate(headers):
        body.append(_HEADER.pack(*header))
        for array in arrays[2 * index : 2 * index + 2]:
            body.append(np.ascontiguousarray(array, "<f4").data)
    trailer.write(path, body, metadata)


def write_extended(path: Path, weights: tensors.Tensors, metadata: dict[str, Any]) -> None:
    body = [_COUNT.pack(1), _HEADER.pack(*LayerHeader(EXTENDED)), tensors.to_bytes(weights)]
    trailer.write(path, body, metadata)


class _Cursor:
    """Reads a file's body from front to back."""

    def __init__(self, path: Path, body: memoryview) -> None:
        self._path = path
        self.remaining = body

    def take(self, size: int, description: str) -> memoryview:
        if size > len(self.remaining):
            raise WeightsError(
                f"{self._path}: this file is cut short: {description} needs {size:,} bytes, "
                f"and {len(self.remaining):,} are left"
            )
        content = self.remaining[:size]
        self.remaining = self.remaining[size:]
        return content


def read(path: Path) -> WeightsFile:
    """Read either layout, of any format version. Raises `WeightsError` if the file is damaged."""
    body, metadata, version = trailer.read(path)
    cursor = _Cursor(path, body)
    (layer_count,) = _COUNT.unpack(cursor.take(_COUNT.size, "the layer count"))
    if not 0 < layer_count <= limits.LAYERS:
        raise WeightsError(f"{path}: this is not an .npw file: it starts with a layer count of {layer_count}")

    headers: list[LayerHeader] = []
    arrays: list[NDArray[np.float32]] = []
    for number in range(1, layer_count + 1):
        header = LayerHeader(*_HEADER.unpack(cursor.take(_HEADER.size, f"layer {number}")))
        if header.kind == EXTENDED and layer_count == 1:
            is_whole_floats = len(body) % 4 == 0
            if metadata is None or not is_whole_floats:
                raise WeightsError(f"{path}: this file is cut short or damaged: its trailer is missing")
            content = bytes(cursor.remaining)
            weights = tensors.from_bytes(content, path) if version > 1 else np.frombuffer(content, "<f4")
            return WeightsFile(headers=None, weights=weights, metadata=metadata)

        _check_header(path, number, header)
        headers.append(header)
        weight_shape, bias_count = header.sizes()
        for count in (math.prod(weight_shape), bias_count):
            arrays.append(np.frombuffer(cursor.take(4 * count, f"layer {number}"), "<f4"))

    # Extra bytes are ignored only in a file without a trailer, and only if they are not the start of one.
    extra = bytes(cursor.remaining[: len(trailer.START)])
    has_trailer = metadata is not None
    if extra and (has_trailer or trailer.START.startswith(extra)):
        raise WeightsError(f"{path}: this file is cut short or damaged after its last layer; use another copy")
    return WeightsFile(headers, np.concatenate(arrays), metadata or {})


def _check_header(path: Path, number: int, header: LayerHeader) -> None:
    if header.kind not in (CONVOLUTIONAL, CONNECTED) or header.activation not in range(len(ACTIVATIONS)):
        raise WeightsError(
            f"{path}: layer {number} has an unknown type ({header.kind}) or activation ({header.activation}); "
            "the file is damaged or not an .npw"
        )
    weight_shape, _ = header.sizes()
    if min(weight_shape) < 1:
        raise WeightsError(f"{path}: layer {number} claims weights of shape {weight_shape}; the file is damaged")
