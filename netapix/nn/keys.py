"""Typed config keys: a parser for each type of value, and dataclasses whose fields are keys.

One field gives a key's name, default, validation, stored form and reference entry. A parser's `__str__` describes
the values that it accepts, for messages and for the reference.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING
from typing import Any, Protocol, cast

from netapix import limits
from netapix.errors import ConfigError, suggestion

INT32_MAX = 2**31 - 1
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)

_MAX_LIST_INTEGER = 2**16
_MIN_POSITIVE = 1e-30  # its reciprocal still fits a float32
_FLAG_WORDS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


class Parser(Protocol):
    def __call__(self, value: Any) -> Any:
        """The value, from its text or its Python form. A `ValueError`'s message is shown after "KEY=VALUE: "."""


def _parse_number(value: Any) -> float:
    if isinstance(value, str):
        if "," in value and _DECIMAL.fullmatch(value.replace(",", ".", 1)):
            raise ValueError("write a point in place of the comma, and no thousands separator")
        value = float(value) if _DECIMAL.fullmatch(value) else None
    if not isinstance(value, numbers.Real) or not abs(cast(float, value)) < limits.LARGEST_FLOAT:
        raise ValueError("this is not a finite number")
    return float(value)


def _split_list(value: Any) -> Sequence[Any]:
    """The items of a text that commas or blanks separate, of a sequence, or of a single number."""
    if isinstance(value, str):
        return re.split(r"\s*,\s*|\s+", value)
    return [value] if isinstance(value, numbers.Real) else value


class Integer:
    """Parses an integer within inclusive bounds, or else one special `word`."""

    def __init__(self, minimum: int = 1, word: str | None = None, maximum: int = INT32_MAX) -> None:
        self.minimum = minimum
        self.word = word
        self.maximum = maximum

    def __call__(self, value: Any) -> int | str:
        if self.word and str(value).lower() == self.word:
            return self.word
        try:
            number = _parse_number(value)
        except ValueError:
            number = math.nan
        if not (number.is_integer() and number >= self.minimum):
            raise ValueError(f"it must be {self}")
        if number > self.maximum:
            raise ValueError(f"it must be at most {self.maximum:,}")
        return int(number)

    def __str__(self) -> str:
        description = f"a whole number from {self.minimum}"
        return f"{description}, or `{self.word}`" if self.word else description


class IntegerList:
    """Parses integers from `minimum` up."""

    def __init__(self, minimum: int = 1) -> None:
        self._minimum = minimum

    def __call__(self, value: Any) -> tuple[int | str, ...]:
        parse_item = Integer(self._minimum, maximum=_MAX_LIST_INTEGER)
        return tuple(parse_item(item) for item in _split_list(value))

    def __str__(self) -> str:
        return f"whole numbers from {self._minimum}, separated by commas"


class PaddingSides:
    """Parses a convolution's or a pool's padding."""

    def __call__(self, value: Any) -> int | str | tuple[int | str, ...]:
        items = _split_list(value)
        if len(items) == 1:
            return Integer(0, word="same", maximum=limits.PADDING)(items[0])
        if len(items) not in (2, 4):
            raise ValueError(f"it must be {self}")
        parse_item = Integer(0, maximum=limits.PADDING)
        return tuple(parse_item(item) for item in items)

    def __str__(self) -> str:
        return "a whole number from 0; `rows,columns`; `top,left,bottom,right`; or `same`"


class Real:
    """Parses a number in [0, below), or in (0, below) if it must be `positive`."""

    def __init__(self, positive: bool = False, below: float = math.inf) -> None:
        self.positive = positive
        self.below = below

    def __call__(self, value: Any) -> float:
        number = _parse_number(value)
        if not 0 <= number < self.below or (self.positive and number == 0):
            raise ValueError(f"it must be {self}")
        return number

    def __str__(self) -> str:
        description = "a number above 0" if self.positive else "a number from 0"
        return f"{description} and below {self.below:g}" if self.below < math.inf else description


class RealList:
    """Parses one or more numbers."""

    def __init__(self, positive: bool = False) -> None:
        self.positive = positive

    def __call__(self, value: Any) -> tuple[float, ...]:
        values = tuple(_parse_number(item) for item in _split_list(value))
        if not values or (self.positive and min(values) < _MIN_POSITIVE):
            raise ValueError(f"it must be {self}")
        return values

    def __str__(self) -> str:
        return f"numbers{' above 0' if self.positive else ''}, separated by commas"


class Flag:
    """Parses a boolean."""

    def __call__(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in _FLAG_WORDS:
            raise ValueError(f"it must be {self}")
        return _FLAG_WORDS[word]

    def __str__(self) -> str:
        return "0 or 1"


class Choice:
    """Parses one of `words`. `spellings` maps aliases to words."""

    def __init__(self, *words: str, spellings: Mapping[str, str] | None = None) -> None:
        self.words = {word: word for word in words}
        if spellings:
            self.words.update(spellings)

    def __call__(self, value: Any) -> str:
        word = str(value).lower()
        if word not in self.words:
            raise ValueError(f"unknown word; {suggestion(word, self.words)}")
        return self.words[word]

    def __str__(self) -> str:
        return ", ".join(f"`{word}`" for word in self.words)


class Text:
    """Parses a non-empty string."""

    def __call__(self, value: Any) -> str:
        if not str(value):
            raise ValueError("it must not be empty")
        return str(value)

    def __str__(self) -> str:
        return "text"


def key(parser: Parser, doc: str, default: Any = MISSING) -> Any:
    """A dataclass field that is a config key. Without a default, the key is required."""
    return dataclasses.field(default=default, metadata={"kind": parser, "doc": doc})


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Keyed:
    """A dataclass of `key` fields, which parses and validates them, whether they come from a config or from Python."""

    def __post_init__(self) -> None:
        for name, field in self.key_fields().items():
            value = getattr(self, field.name)
            is_unset = value is None and field.default is None
            if not is_unset:
                object.__setattr__(self, field.name, self.parse(name, value))

    @classmethod
    @functools.cache
    def key_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """The fields by their names in a config, positional ones first.

        A field that is named after a Python keyword ends in an underscore, which the config leaves out.
        """
        fields = sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
        return {field.name.rstrip("_"): field for field in fields}

    @classmethod
    def parse(cls, name: str, value: Any) -> Any:
        """The parsed value of the key `name`. Raises `ConfigError` if it is invalid."""
        parser = cls.key_fields()[name].metadata["kind"]
        try:
            return parser(value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{name}={value}: {error}") from None

    def non_default_settings(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        settings = {}
        for name, field in self.key_fields().items():
            value = getattr(self, field.name)
            if value != field.default:
                settings[name] = value
        return settings

    def as_text(self) -> dict[str, str]:
        """The settings that differ from their defaults, as a config spells them."""
        return {name: _format_value(value) for name, value in self.non_default_settings().items()}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.non_default_settings().items())
        return f"{type(self).__name__}({arguments})"


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(int(value))
    return str(value)
