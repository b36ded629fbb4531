"""Dataclasses that store themselves as `{"kind": ..., field: value, ...}`, and are checked when they are read back.

Fields may be numbers, strings, bytes (for an asset such as a tokenizer), tuples, lists, dicts with string
keys, `Spec`s, other dataclasses, and any of those or None.
"""

import base64
import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from netapix import limits
from netapix.errors import ConfigError
from netapix.spec import Spec

T = TypeVar("T")
TRANSIENT = {"transient": True}  # the metadata of a field that is not stored
_MAX_FLOAT = 1e39  # just above the range of float32
_FIELD_TYPES: dict[type, dict[str, Any]] = {}


class UnknownKindError(ValueError):
    """A file names a kind that no imported module defines."""


class Registered:
    """The base of a family of stored classes. The family's root has a dict `kinds`, of its subclasses by `kind`."""

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            cls.kinds[cls.kind] = cls

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def validate(self) -> None:
        """Raise ValueError if fields that were read from a file contradict each other."""


def to_dict(instance: Any) -> dict[str, Any]:
    """A dataclass's stored fields as JSON values, with its `kind` if it is registered."""
    fields = {}
    if isinstance(instance, Registered):
        if instance.kinds.get(instance.kind) is not type(instance):
            raise ConfigError(f"{type(instance).__name__} needs a `kind` of its own, or it would load as another class")
        fields["kind"] = instance.kind
    for name in _field_types(type(instance)):
        fields[name] = _to_json(getattr(instance, name))
    return fields


def _to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return to_dict(value)
    if isinstance(value, Spec):
        return list(value.shape)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {name: _to_json(item) for name, item in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple | list):
        are_scalars = set(map(type, value)) <= {str, int, float}  # a fast path for long vocabularies
        return list(value) if are_scalars else list(map(_to_json, value))
    return value


def from_dict(cls: type[T], data: Any) -> T:
    """The inverse of `to_dict`: an instance of `cls`, or of the kind that `data` names.

    Raises ValueError for anything malformed.
    """
    if not isinstance(data, dict):
        raise ValueError(f"its {cls.__name__} is not a JSON object")
    if issubclass(cls, Registered):
        kind = data.get("kind")
        if not isinstance(kind, str):
            raise ValueError(f"its {cls.__name__} has no kind")
        if kind not in cls.kinds or not issubclass(cls.kinds[kind], cls):
            raise UnknownKindError(f"it has a feature of the unknown kind '{kind[:40]}'")
        cls = cls.kinds[kind]
    fields = {name: from_json(hint, data[name], name) for name, hint in _field_types(cls).items() if name in data}
    try:
        instance = cls(**fields)
    except TypeError:
        raise ValueError(f"its {cls.__name__} lacks a field") from None
    if hasattr(instance, "validate"):
        instance.validate()
    return instance


def _field_types(cls: Any) -> dict[str, Any]:
    """The type of each stored field. It is cached, since hints are slow and a table may have many columns."""
    if cls not in _FIELD_TYPES:
        hints = typing.get_type_hints(cls)
        names = [field.name for field in dataclasses.fields(cls) if field.metadata != TRANSIENT]
        field_types = {name: hints[name] for name in names}
        for name, hint in field_types.items():
            if not _is_storable(hint):
                raise ConfigError(f"{cls.__name__}.{name} cannot be stored as {hint}; use numbers, strings or tuples")
        _FIELD_TYPES[cls] = field_types
    return _FIELD_TYPES[cls]


def _without_none(hints: tuple[Any, ...]) -> list[Any]:
    return [hint for hint in hints if hint is not types.NoneType]


def _is_storable(hint: Any) -> bool:
    """Whether `from_json` can read this type back."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        members = _without_none(arguments)
        return len(members) == 1 and _is_storable(members[0])
    if origin is dict:
        return arguments[0] is str and _is_storable(arguments[1])
    if origin in (tuple, list):
        return all(_is_storable(argument) for argument in arguments if argument is not ...)
    return hint in (bool, int, float, str, bytes, Spec) or dataclasses.is_dataclass(hint)


def from_json(hint: Any, value: Any, name: str) -> Any:
    """Convert a JSON value to the type `hint`. Raises ValueError, with the field's `name`, if it does not fit."""
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # only `X | None`
        return None if value is None else from_json(_without_none(arguments)[0], value, name)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_dict(hint, value)
    if origin is dict and isinstance(value, dict):
        return {key: from_json(arguments[1], item, name) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [from_json(arguments[0], item, name) for item in value]
    if origin is tuple and isinstance(value, list):
        return _tuple_from_json(arguments, value, name)
    if hint is Spec:
        shape = from_json(tuple[int, ...], value, name)
        if 0 < len(shape) <= 3 and min(shape) > 0 and math.prod(shape) <= limits.TENSOR_VALUES:
            return Spec.of(*shape)
    elif hint is bytes and isinstance(value, str):
        return base64.b64decode(value, validate=True)
    elif hint is float and type(value) in (int, float):
        if abs(value) < _MAX_FLOAT:
            return float(value)
    elif type(value) is hint:
        return value
    raise ValueError(f"its '{name}' is malformed")


def _tuple_from_json(hints: tuple[Any, ...], items: list[Any], name: str) -> tuple[Any, ...]:
    has_fixed_length = hints[-1] is not ...
    if has_fixed_length:
        if len(items) != len(hints):
            raise ValueError(f"its '{name}' has the wrong length")
        return tuple(from_json(hint, item, name) for hint, item in zip(hints, items, strict=True))
    hint = hints[0]
    if hint in (str, int) and set(map(type, items)) <= {hint}:  # a fast path for long vocabularies
        return tuple(items)
    return tuple(from_json(hint, item, name) for item in items)
