"""`.npw`: the classic layers as the original stores them, or any other network in a form that the original refuses."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netapix import limits
from netapix.errors import WeightsError
from netapix.formats import sealed, tensors

CONVOLUTIONAL = 0
CONNECTED = 1
EXTENDED = 0x4E5058
ACTIVATIONS = ("softmax", "relu", "th", "logistic", "linear")
_COUNT = struct.Struct("<i")
_HEADER = struct.Struct("<15i")


class Header(NamedTuple):
    """A classic layer's 15 fields, in order."""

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


class Stored(NamedTuple):
    headers: list[Header] | None  # None for a network that is not classic, which `facts` then describes
    # By name. The classic layout and version 1 have none, and hold every weight in the network's order.
    weights: tensors.Tensors | NDArray[np.float32]
    facts: dict[str, Any]


def write_classic(path: Path, headers: list[Header], arrays: list[NDArray[np.float32]], facts: dict[str, Any]) -> None:
    """`arrays` are each layer's weights and biases."""
    body: list[bytes | memoryview] = [_COUNT.pack(len(headers))]
    for index, header in enumerate(headers):
        body += (
            _HEADER.pack(*header),
            *(np.ascontiguousarray(array, "<f4").data for array in arrays[2 * index : 2 * index + 2]),
        )
    sealed.write(path, body, facts)


def write_extended(path: Path, weights: tensors.Tensors, facts: dict[str, Any]) -> None:
    sealed.write(path, [_COUNT.pack(1), _HEADER.pack(*Header(EXTENDED)), tensors.to_bytes(weights)], facts)


def read(path: Path) -> Stored:
    body, facts, version = sealed.split(path)
    position = 0

    def take(size: int, what: str) -> memoryview:
        nonlocal position
        if position + size > len(body):
            raise WeightsError(
                f"{path}: this file is cut short: {what} needs {size:,} bytes, and {len(body) - position:,} are left"
            )
        position += size
        return body[position - size : position]

    (count,) = _COUNT.unpack(take(_COUNT.size, "the layer count"))
    if not 0 < count <= limits.LAYERS:
        raise WeightsError(f"{path}: this is not an .npw file: it starts with a layer count of {count}")
    headers: list[Header] = []
    arrays: list[NDArray[np.float32]] = []
    for number in range(1, count + 1):
        header = Header(*_HEADER.unpack(take(_HEADER.size, f"layer {number}")))
        if header.kind == EXTENDED and count == 1:
            if facts is None or len(body) % 4:
                raise WeightsError(f"{path}: this file is cut short or damaged: its trailer is missing")
            rest = bytes(body[position:])
            return Stored(None, tensors.from_bytes(rest, path) if version > 1 else np.frombuffer(rest, "<f4"), facts)
        shape, biases = header.sizes()
        if header.kind not in (CONVOLUTIONAL, CONNECTED) or header.activation not in range(len(ACTIVATIONS)):
            raise WeightsError(
                f"{path}: layer {number} has an unknown type ({header.kind}) or activation ({header.activation}); "
                "the file is damaged or not an .npw"
            )
        if min(shape) < 1:
            raise WeightsError(f"{path}: layer {number} claims weights of shape {shape}; the file is damaged")
        headers.append(header)
        arrays += (np.frombuffer(take(4 * size, f"layer {number}"), "<f4") for size in (math.prod(shape), biases))
    rest = bytes(body[position : position + len(sealed.START)])
    if rest and (facts is not None or sealed.START.startswith(rest)):
        raise WeightsError(f"{path}: this file is cut short or damaged after its last layer; use another copy")
    return Stored(headers, np.concatenate(arrays), facts or {})
