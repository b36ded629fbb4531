"""What a model's inputs and outputs mean. It travels in an `.npw`'s trailer, and in a JSON file beside `.npt` data."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from netapix import limits
from netapix.errors import DataError
from netapix.formats.text import read_text

RESIZE_RULES = ("crop", "pad", "stretch", "tiles")


class Scaling(NamedTuple):
    """The network sees (value - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def apply(self, values: NDArray[Any]) -> NDArray[np.float32]:
        return ((values - np.array(self.mean)) / self.std).astype(np.float32)

    def undo(self, values: NDArray[Any]) -> NDArray[np.float32]:
        return (values * np.array(self.std) + self.mean).astype(np.float32)


@dataclass(frozen=True)
class Description:
    """Whatever is not known is None."""

    input_shape: tuple[int, ...] | None = None
    target_shape: tuple[int, ...] | None = None
    classes: tuple[str, ...] | None = None  # two classes may share one output, which then stands for the second
    resize: str | None = None
    columns: tuple[str, ...] | None = None
    target_columns: tuple[str, ...] | None = None
    input_scaling: Scaling | None = None
    target_scaling: Scaling | None = None
    autoencoder: bool | None = None  # the target is the input
    # From format version 2 on:
    levels: tuple[float, float] | None = None  # black and white, for images of more than 8 bits
    fast_decoding: bool | None = None  # large JPEGs are decoded at a reduced size
    logits: bool | None = None  # a classifier's outputs come before their softmax
    kinds: tuple[dict[str, Any], ...] | None = None  # of the `columns`, each with what it keeps; else all are numbers
    decimal: str | None = None  # the mark that the table's numbers had
    shrink: int | None = None  # how many times smaller an image is made before it is cut into tiles
    image_column: str | None = None  # of a table, which names the images
    labels: tuple[str, ...] | None = None  # of which a sample may have several
    label_separator: str | None = None  # between them, where one cell lists them
    mask: dict[str, Any] | None = None  # which pixel values stand for which class
    series: dict[str, Any] | None = None  # how rows become windows

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape or (0,))

    @property
    def target_size(self) -> int:
        return math.prod(self.target_shape or (0,))

    def replace(self, **changes: Any) -> "Description":
        return dataclasses.replace(self, **changes)

    @property
    def version(self) -> int:
        """The first format version that has words for all of this."""
        later = set(self.to_json()) - {field.name for field in dataclasses.fields(self)[:9]}
        return 2 if later or self.resize not in (None, "crop") else 1

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @staticmethod
    def from_json(facts: Any) -> "Description":
        """Raises ValueError for anything malformed. Names that it does not know are left for later versions."""
        if not isinstance(facts, dict):
            raise ValueError("it is not a JSON object")
        found: dict[str, Any] = {}
        for name, (valid, convert) in _FIELDS.items():
            if (value := facts.get(name)) is not None:
                if not valid(value):
                    raise ValueError(f"its '{name}' is malformed")
                found[name] = convert(value)
        description = Description(**found)
        inputs, targets = description.input_size, description.target_size
        lengths = {
            "columns": [len(description.kinds) if description.kinds else inputs],
            "classes": [targets, 2] if targets == 1 else [targets],
            "labels": [targets],
            "input_scaling": [inputs],
            "target_scaling": [targets],
        }
        if description.series:
            del lengths["columns"]
        for name, allowed in lengths.items():
            if name in found and len(found[name].mean if name.endswith("scaling") else found[name]) not in allowed:
                raise ValueError(f"its '{name}' does not fit its shapes")
        return description


def _list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(type(item) is kind for item in value)


def _is_shape(value: Any) -> bool:
    return _list_of(int, value) and len(value) <= 3 and min(value) > 0 and math.prod(value) <= limits.TENSOR_VALUES


def _is_names(value: Any) -> bool:
    return _list_of(str, value) and len(set(value)) == len(value)


def _is_scaling(value: Any) -> bool:
    pair = isinstance(value, list | tuple) and len(value) == 2 and all(_list_of(float, part) for part in value)
    return (
        pair
        and len(value[0]) == len(value[1])
        and all(abs(mean) < 1e39 and 1e-39 < std < 1e39 for mean, std in zip(*value, strict=True))
    )


_FIELDS: dict[str, tuple[Callable[[Any], bool], Callable[[Any], Any]]] = {
    **dict.fromkeys(("input_shape", "target_shape"), (_is_shape, tuple)),
    **dict.fromkeys(("classes", "labels", "columns", "target_columns"), (_is_names, tuple)),
    **dict.fromkeys(("input_scaling", "target_scaling"), (_is_scaling, lambda pair: Scaling(*map(tuple, pair)))),
    **dict.fromkeys(("autoencoder", "fast_decoding", "logits"), (lambda flag: flag is True, bool)),
    "kinds": (lambda kinds: _list_of(dict, kinds), tuple),
    **dict.fromkeys(("image_column", "label_separator"), (lambda text: isinstance(text, str) and text != "", str)),
    **dict.fromkeys(("mask", "series"), (lambda own: isinstance(own, dict), dict)),
    "shrink": (lambda times: type(times) is int and 1 <= times <= 64, int),
    "decimal": (lambda mark: mark in (".", ","), str),
    "resize": (lambda rule: rule in RESIZE_RULES, str),
    "levels": (lambda pair: _list_of(float, pair) and len(pair) == 2 and 1e-30 < pair[1] - pair[0] < 1e39, tuple),
}


def sidecar(data: Path) -> Path:
    return data / "netapix.json" if data.is_dir() else data.with_name(data.name + ".json")


def sidecar_bytes(description: Description) -> bytes:
    fields = {"version": description.version} | description.to_json()
    return ("{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in fields.items()) + "\n}\n").encode()


def read_sidecar(data: Path) -> Description:
    """An empty description if there is no such file."""
    if not (path := sidecar(data)).is_file():
        return Description()
    try:
        if path.stat().st_size > limits.DESCRIPTION_BYTES:
            raise ValueError("it is too large")
        return Description.from_json(json.loads(read_text(path))).replace(
            input_scaling=None, target_scaling=None, autoencoder=None, mask=None, series=None
        )
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: this does not describe the data: {error}; correct it or delete it") from None
