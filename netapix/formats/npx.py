"""`.npx`: sections of `key=value` lines. Section names repeat and their order matters, which rules out configparser."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from netapix import limits
from netapix.errors import ConfigError
from netapix.formats.text import lines, read_text

_VALUE = re.compile(r'"((?:[^"]|"")*)"\s*(?:[#;].*)?')
_COMMENT = re.compile(r"#|(?:^|(?<=\s));")
MOST_PROBLEMS = 30


class Value(NamedTuple):
    text: str
    line: int = 0


@dataclass
class Section:
    name: str
    values: dict[str, Value] = field(default_factory=dict)
    line: int = 0


class Problems:
    """Collects a file's mistakes, to report them all at once."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.found: dict[tuple[int, str], None] = {}

    def add(self, line: int, message: str) -> None:
        self.found[line, message] = None

    def check(self) -> None:
        found = sorted(self.found, key=lambda problem: problem[0])
        messages = [
            f"{self.source}, line {line}: {message}" if line else f"{self.source}: {message}" for line, message in found
        ]
        if len(messages) > MOST_PROBLEMS:
            messages[MOST_PROBLEMS:] = [f"and {len(messages) - MOST_PROBLEMS:,} more mistakes"]
        if messages:
            raise ConfigError("\n".join(messages))


def read(path: Path) -> str:
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise ConfigError(f"{path}: a config may have {limits.CONFIG_BYTES:,} bytes at most; is this the right file?")
    return read_text(path)


def parse(text: str, problems: Problems) -> list[Section]:
    """Names and keys come back in lower case."""
    sections: list[Section] = []
    for number, raw in enumerate(lines(text), start=1):
        line = _COMMENT.split(raw, 1)[0].strip()
        key, equals, value = (part.strip() for part in line.partition("="))
        key = key.lower()
        if quoted := _VALUE.fullmatch(raw.partition("=")[2].strip()):
            value = quoted[1].replace('""', '"')
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1].strip().lower(), line=number))
        elif not (equals and key):
            problems.add(number, f"'{line[:60]}' is neither a [section] nor key=value")
        elif not sections:
            problems.add(number, f"'{line[:60]}' comes before any section; start the file with [config]")
        elif earlier := sections[-1].values.get(key):
            problems.add(number, f"'{key}' is set twice in [{sections[-1].name}], here and on line {earlier.line}")
        else:
            sections[-1].values[key] = Value(value, number)
    return sections


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[#;"]|^\s|\s$', text) else text


def dump(sections: list[Section]) -> str:
    blocks = (
        [f"[{section.name}]", *(f"{key}={quoted(value.text)}" for key, value in section.values.items())]
        for section in sections
    )
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def section(name: str, /, **values: object) -> Section:
    return Section(name, {key: Value(str(value)) for key, value in values.items() if value is not None})
