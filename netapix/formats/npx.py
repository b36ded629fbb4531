"""Parses and writes `.npx` text: sections of `key=value` lines.

Section names repeat and their order matters, which rules out configparser.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from netapix import limits
from netapix.errors import ConfigError
from netapix.formats.text import read_text, split_lines

# A value in quotes, within which "" is one quote, and then an optional comment.
_QUOTED_VALUE = re.compile(r'"((?:[^"]|"")*)"\s*(?:[#;].*)?')
# A # starts a comment anywhere, and a ; only at the start or after whitespace.
_COMMENT = re.compile(r"#|(?:^|(?<=\s));")
MAX_PROBLEMS = 30  # errors that are reported together


class RawValue(NamedTuple):
    """A key's unparsed value, and the line that it is on. Line 0 stands for one that is not from a file."""

    text: str
    line: int = 0


@dataclass
class Section:
    name: str
    values: dict[str, RawValue] = field(default_factory=dict)
    line: int = 0


class Problems:
    """Collects the errors in a config, to report them all at once."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.errors: dict[tuple[int, str], None] = {}  # an ordered set of (line, message)

    def add(self, line: int, message: str) -> None:
        """Record an error. Line 0 stands for the whole file."""
        self.errors[line, message] = None

    def raise_if_errors(self) -> None:
        """Raise one `ConfigError` for all the errors so far, if there are any."""
        messages = []
        for line, message in sorted(self.errors, key=lambda error: error[0]):
            location = f"{self.source}, line {line}" if line else self.source
            messages.append(f"{location}: {message}")
        if len(messages) > MAX_PROBLEMS:
            messages[MAX_PROBLEMS:] = [f"and {len(messages) - MAX_PROBLEMS:,} more mistakes"]
        if messages:
            raise ConfigError("\n".join(messages))


def read(path: Path) -> str:
    """The text of a config file."""
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise ConfigError(f"{path}: a config may have {limits.CONFIG_BYTES:,} bytes at most; is this the right file?")
    return read_text(path)


def parse(text: str, problems: Problems) -> list[Section]:
    """The sections of a config, with their names and keys in lower case."""
    sections: list[Section] = []
    for number, raw_line in enumerate(split_lines(text), start=1):
        line = _COMMENT.split(raw_line, 1)[0].strip()
        if not line:
            continue
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1].strip().lower(), line=number))
            continue

        key, equals, value = line.partition("=")
        key = key.strip().lower()
        if not (equals and key):
            problems.add(number, f"'{line[:60]}' is neither a [section] nor key=value")
        elif not sections:
            problems.add(number, f"'{line[:60]}' comes before any section; start the file with [config]")
        elif key in sections[-1].values:
            first_line = sections[-1].values[key].line
            problems.add(number, f"'{key}' is set twice in [{sections[-1].name}], here and on line {first_line}")
        else:
            # Quotes may enclose a comment sign, so they are looked for in the whole line.
            quoted = _QUOTED_VALUE.fullmatch(raw_line.partition("=")[2].strip())
            value = quoted[1].replace('""', '"') if quoted else value.strip()
            sections[-1].values[key] = RawValue(value, number)
    return sections


def quote(text: str) -> str:
    """A value as a config must spell it: in quotes if it holds a comment sign or a quote, or has outer spaces."""
    if re.search(r'[#;"]|^\s|\s$', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def dump(sections: list[Section]) -> str:
    """The text that parses to these sections."""
    paragraphs = []
    for section in sections:
        key_lines = [f"{key}={quote(value.text)}" for key, value in section.values.items()]
        paragraphs.append("\n".join([f"[{section.name}]", *key_lines]))
    return "\n\n".join(paragraphs) + "\n"


def make_section(name: str, /, **values: object) -> Section:
    """A section with these keys, leaving out those that are None."""
    return Section(name, {key: RawValue(str(value)) for key, value in values.items() if value is not None})
