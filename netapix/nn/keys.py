"""Typed settings. One dataclass field gives a key's name, default, check, stored form and reference entry."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import MISSING
from typing import Any, Protocol, cast

from netapix import limits
from netapix.errors import ConfigError, suggestion

LARGEST = 2**31 - 1
_DECIMAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class Kind(Protocol):
    def __call__(self, value: Any) -> Any:
        """The value from its text or its Python form. A ValueError's message goes on from "KEY=VALUE: "."""


def _number(value: Any) -> float:
    if isinstance(value, str):
        if _DECIMAL.fullmatch(value.replace(",", ".", 1)) and "," in value:
            raise ValueError("write a point in place of the comma, and no thousands separator")
        value = float(value) if _DECIMAL.fullmatch(value) else None
    if not isinstance(value, numbers.Real) or not abs(cast(float, value)) < limits.LARGEST_FLOAT:
        raise ValueError("this is not a finite number")
    return float(value)


def _parts(value: Any) -> Any:
    if isinstance(value, str):
        return re.split(r"\s*,\s*|\s+", value)
    return [value] if isinstance(value, numbers.Real) else value


class Whole:
    def __init__(self, least: int = 1, word: str | None = None, most: int = LARGEST) -> None:
        self.least = least
        self.word = word
        self.most = most

    def __call__(self, value: Any) -> int | str:
        if self.word and str(value).lower() == self.word:
            return self.word
        try:
            number = _number(value)
        except ValueError:
            number = math.nan
        if not (number.is_integer() and number >= self.least):
            raise ValueError(f"it must be {self}")
        if number > self.most:
            raise ValueError(f"it must be at most {self.most:,}")
        return int(number)

    def __str__(self) -> str:
        return f"a whole number from {self.least}" + (f", or `{self.word}`" if self.word else "")


class Wholes:
    def __call__(self, value: Any) -> tuple[int | str, ...]:
        return tuple(map(Whole(most=2**16), _parts(value)))

    def __str__(self) -> str:
        return "whole numbers from 1, separated by commas"


class Sides:
    """Padding."""

    def __call__(self, value: Any) -> int | str | tuple[int | str, ...]:
        if len(parts := _parts(value)) == 1:
            return Whole(0, "same", limits.PADDING)(parts[0])
        if len(parts) not in (2, 4):
            raise ValueError(f"it must be {self}")
        return tuple(map(Whole(0, most=limits.PADDING), parts))

    def __str__(self) -> str:
        return "a whole number from 0; `rows,columns`; `top,left,bottom,right`; or `same`"


class Real:
    def __init__(self, positive: bool = False, below: float = math.inf) -> None:
        self.positive = positive
        self.below = below

    def __call__(self, value: Any) -> float:
        number = _number(value)
        if not 0 <= number < self.below or (self.positive and number == 0):
            raise ValueError(f"it must be {self}")
        return number

    def __str__(self) -> str:
        start = "a number above 0" if self.positive else "a number from 0"
        return f"{start} and below {self.below:g}" if self.below < math.inf else start


class Reals:
    def __init__(self, positive: bool = False) -> None:
        self.positive = positive

    def __call__(self, value: Any) -> tuple[float, ...]:
        found = tuple(map(_number, _parts(value)))
        if not found or (self.positive and min(found) < 1e-30):
            raise ValueError(f"it must be {self}")
        return found

    def __str__(self) -> str:
        return f"numbers{' above 0' if self.positive else ''}, separated by commas"


class Flag:
    def __call__(self, value: Any) -> bool:
        words = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
        if str(value).lower() not in words:
            raise ValueError(f"it must be {self}")
        return words[str(value).lower()]

    def __str__(self) -> str:
        return "0 or 1"


class Choice:
    def __init__(self, *words: str, spellings: Mapping[str, str] | None = None) -> None:
        self.words = {word: word for word in words} | dict(spellings or {})

    def __call__(self, value: Any) -> str:
        word = str(value).lower()
        if word not in self.words:
            raise ValueError(f"unknown word; {suggestion(word, self.words)}")
        return self.words[word]

    def __str__(self) -> str:
        return ", ".join(f"`{word}`" for word in self.words)


class Text:
    def __call__(self, value: Any) -> str:
        if not str(value):
            raise ValueError("it must not be empty")
        return str(value)

    def __str__(self) -> str:
        return "text"


def key(kind: Kind, doc: str, default: Any = MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "doc": doc})


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Keyed:
    """Settings that check themselves, whether they come from a config or from Python."""

    def __post_init__(self) -> None:
        for name, field in self.key_fields().items():
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                object.__setattr__(self, field.name, self.parse(name, value))

    @classmethod
    @functools.cache
    def key_fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """By their names in a config. A field named after a Python keyword ends in an underscore."""
        return {
            field.name.rstrip("_"): field
            for field in sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True)
        }

    @classmethod
    def parse(cls, name: str, value: Any) -> Any:
        try:
            return cls.key_fields()[name].metadata["kind"](value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{name}={value}: {error}") from None

    def chosen(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        values = ((name, getattr(self, field.name), field.default) for name, field in self.key_fields().items())
        return {name: value for name, value, default in values if value != default}

    def as_text(self) -> dict[str, str]:
        def text(value: Any) -> str:
            return (
                ",".join(map(str, value))
                if isinstance(value, tuple)
                else str(int(value) if isinstance(value, bool) else value)
            )

        return {name: text(value) for name, value in self.chosen().items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.chosen().items())})"
