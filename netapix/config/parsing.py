"""Parses a config's sections into a `Config`. Every key is checked, and all the errors are raised together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import netapix.config.pretrained  # noqa: F401 (importing it registers it, and the layers of nn, in SECTIONS)
from netapix.config.overrides import override_layers, override_settings
from netapix.config.section_keys import BlockKeys, CommonKeys, LossKeys, UseKeys
from netapix.config.settings import Settings
from netapix.errors import ConfigError, suggestion
from netapix.formats import npx
from netapix.formats.npx import Problems, Section
from netapix.nn.keys import Keyed
from netapix.nn.layer import SECTIONS, Layer

K = TypeVar("K", bound=Keyed)
NON_LAYER_SECTIONS = ("config", "loss", "block", "end", "use")


class Entry(NamedTuple):
    """A parsed layer section or `[use]` section. `common` holds the keys that any layer takes, such as `name`."""

    section: Section
    content: Layer | UseKeys
    common: CommonKeys

    def line(self, key: str) -> int:
        """The line that a key is on, or the section's own line if the key is not set."""
        return self.section.values[key].line if key in self.section.values else self.section.line


@dataclass
class Config:
    """A checked config, whose blocks are not yet expanded."""

    source: str  # the config's name in messages
    sections: list[Section]  # [config] first, and with any overrides in place
    settings: Settings
    entries: list[Entry]  # the entries outside any block
    blocks: dict[str, list[Entry]]
    loss: LossKeys
    loss_section: Section


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    problems = Problems(str(path))
    return _parse_sections(npx.parse(npx.read(path), problems), problems, overrides)


def parse_config(text: str, source: str, overrides: Mapping[str, Any] | None = None) -> Config:
    problems = Problems(source)
    return _parse_sections(npx.parse(text, problems), problems, overrides)


def checked_settings(overrides: Mapping[str, Any]) -> Settings:
    """Validated `Settings` from overrides alone, without a file."""
    problems = Problems("the settings")
    settings = _parse_settings(override_settings(Section("config"), overrides), problems)
    problems.raise_if_errors()
    return settings


class _SectionParser:
    """Sorts a config's sections, one at a time, into layers, blocks, `[config]` and `[loss]`."""

    def __init__(self, problems: Problems) -> None:
        self.entries: list[Entry] = []
        self.blocks: dict[str, list[Entry]] = {}
        self.singletons: dict[str, Section] = {}  # [config] and [loss]
        self._problems = problems
        self._open_block: Section | None = None
        self._block_entries: list[Entry] = []

    def add(self, section: Section) -> None:
        if section.name in ("config", "loss"):
            self._add_singleton(section)
        elif section.name == "block":
            self._begin_block(section)
        elif section.name == "end":
            self._end_block(section)
        else:
            self._add_entry(section)

    def finish(self) -> None:
        if self._open_block:
            self._problems.add(self._open_block.line, "this [block] has no [end]")

    def _add_singleton(self, section: Section) -> None:
        first = self.singletons.setdefault(section.name, section)
        if first is not section:
            self._problems.add(section.line, f"[{section.name}] appears twice, here and on line {first.line}")

    def _begin_block(self, section: Section) -> None:
        if self._open_block:
            self._problems.add(
                section.line, f"the [block] on line {self._open_block.line} has no [end] before this one"
            )
        self._open_block = section
        self._block_entries = []
        keys = _parse_keys(BlockKeys, section, self._problems)
        if keys is None:
            return
        if keys.name in self.blocks:
            self._problems.add(section.line, f"there are two blocks called '{keys.name}'")
        else:
            self.blocks[keys.name] = self._block_entries

    def _end_block(self, section: Section) -> None:
        _parse_keys(Keyed, section, self._problems)  # reports any keys, since it takes none
        if not self._open_block:
            self._problems.add(section.line, "this [end] has no [block]")
        self._open_block = None

    def _add_entry(self, section: Section) -> None:
        entry = _parse_entry(section, self._problems)
        if entry is None:
            return
        if self._open_block:
            self._block_entries.append(entry)
            return
        loss = self.singletons.get("loss")
        if loss:
            self._problems.add(
                section.line, f"[{section.name}] comes after the [loss] on line {loss.line}, which must be last"
            )
        self.entries.append(entry)


def _parse_sections(sections: list[Section], problems: Problems, overrides: Mapping[str, Any] | None) -> Config:
    """Apply the overrides to the sections, and parse them into a `Config`. All errors are raised together."""
    overrides = overrides or {}
    layer_overrides = {name: value for name, value in overrides.items() if "." in name}
    setting_overrides = {name: value for name, value in overrides.items() if "." not in name}

    sections = override_layers(sections, layer_overrides)
    parser = _SectionParser(problems)
    for section in sections:
        parser.add(section)
    parser.finish()

    config_section = override_settings(parser.singletons.get("config", Section("config")), setting_overrides)
    settings = _parse_settings(config_section, problems)
    loss_section = parser.singletons.get("loss", Section("loss"))
    loss = _parse_keys(LossKeys, loss_section, problems)
    if not parser.entries and not problems.errors:
        problems.add(0, "there are no layers; add one, such as [connected]")
    problems.raise_if_errors()
    assert loss is not None

    sections = [config_section, *(section for section in sections if section.name != "config")]
    return Config(
        source=problems.source,
        sections=sections,
        settings=settings,
        entries=parser.entries,
        blocks=parser.blocks,
        loss=loss,
        loss_section=loss_section,
    )


def _parse_settings(section: Section, problems: Problems) -> Settings:
    settings = _parse_keys(Settings, section, problems) or Settings()
    for name, message in settings.conflicts().items():
        problems.add(section.values[name].line, message)
    return settings


def _parse_entry(section: Section, problems: Problems) -> Entry | None:
    section_types: dict[str, type[Layer | UseKeys]] = {**SECTIONS, "use": UseKeys}
    if section.name not in section_types:
        problems.add(
            section.line,
            f"unknown section [{section.name[:60]}]; {suggestion(section.name, [*SECTIONS, *NON_LAYER_SECTIONS])}",
        )
        return None
    section_type = section_types[section.name]
    content = _parse_keys(section_type, section, problems, other_class=CommonKeys)
    common = _parse_keys(CommonKeys, section, problems, other_class=section_type)
    return Entry(section, content, common) if content and common else None


def _parse_keys(key_class: type[K], section: Section, problems: Problems, other_class: type[Keyed] = Keyed) -> K | None:
    """A `key_class` from a section's values, or None after an error. Keys of `other_class` are allowed, and skipped."""
    fields = key_class.key_fields()
    values = {}
    is_valid = True
    for key, (text, line) in section.values.items():
        if key in fields:
            try:
                values[fields[key].name] = key_class.parse(key, text)
            except ConfigError as error:
                problems.add(line, str(error))
                is_valid = False
        elif key not in other_class.key_fields():
            if key in Settings.key_fields() and key_class is not Settings:
                advice = "it belongs in [config]"
            else:
                advice = suggestion(key, sorted([*fields, *other_class.key_fields()]))
            problems.add(line, f"[{section.name}] has no key '{key[:60]}'; {advice}")

    for key, field in fields.items():
        if field.default is MISSING and key not in section.values:
            problems.add(section.line, f"[{section.name}] needs {key}=")
            is_valid = False
    if not is_valid:
        return None

    try:
        return key_class(**values)
    except ConfigError as error:
        problems.add(section.line, str(error))
        return None
