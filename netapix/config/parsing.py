"""A config's sections, checked key by key."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import netapix.config.pretrained  # noqa: F401 (it and the layers of nn enter SECTIONS)
from netapix.config.settings import BlockKeys, CommonKeys, LossKeys, Settings, UseKeys
from netapix.errors import ConfigError, listing, suggestion
from netapix.formats import npx
from netapix.formats.npx import Problems, RawValue, Section
from netapix.nn.keys import Keyed
from netapix.nn.layer import SECTIONS, Layer

K = TypeVar("K", bound=Keyed)
OTHER_SECTIONS = ("config", "loss", "block", "end", "use")


class Entry(NamedTuple):
    """A layer or a `[use]`, as written."""

    section: Section
    content: Layer | UseKeys
    common: CommonKeys

    def line(self, key: str) -> int:
        return self.section.values[key].line if key in self.section.values else self.section.line


@dataclass
class Config:
    source: str
    sections: list[Section]  # with any overrides in place
    settings: Settings
    entries: list[Entry]
    blocks: dict[str, list[Entry]]
    loss: LossKeys
    loss_section: Section


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    problems = Problems(str(path))
    return interpret(npx.parse(npx.read(path), problems), problems, overrides)


def parse_config(text: str, source: str, overrides: Mapping[str, Any] | None = None) -> Config:
    problems = Problems(source)
    return interpret(npx.parse(text, problems), problems, overrides)


def checked_settings(overrides: Mapping[str, Any]) -> Settings:
    """Settings without a file."""
    problems = Problems("the settings")
    settings = _settings(_overridden(Section("config"), overrides), problems)
    problems.check()
    return settings


def interpret(sections: list[Section], problems: Problems, overrides: Mapping[str, Any] | None = None) -> Config:
    sections = _with_layers_set(sections, {name: value for name, value in (overrides or {}).items() if "." in name})
    singles: dict[str, Section] = {}
    blocks: dict[str, list[Entry]] = {}
    entries: list[Entry] = []
    open_blocks: list[tuple[Section, list[Entry]]] = []
    for section in sections:
        if section.name in ("config", "loss"):
            if (first := singles.setdefault(section.name, section)) is not section:
                problems.add(section.line, f"[{section.name}] appears twice, here and on line {first.line}")
        elif section.name == "block":
            if open_blocks:
                problems.add(
                    section.line, f"the [block] on line {open_blocks[-1][0].line} has no [end] before this one"
                )
            open_blocks = [(section, [])]
            if (keys := _keys(BlockKeys, section, problems)) and blocks.setdefault(
                keys.name, open_blocks[0][1]
            ) is not open_blocks[0][1]:
                problems.add(section.line, f"there are two blocks called '{keys.name}'")
        elif section.name == "end":
            _keys(Keyed, section, problems)
            if not open_blocks:
                problems.add(section.line, "this [end] has no [block]")
            open_blocks = []
        elif entry := _entry(section, problems):
            if "loss" in singles and not open_blocks:
                problems.add(
                    section.line,
                    f"[{section.name}] comes after the [loss] on line {singles['loss'].line}, which must be last",
                )
            (open_blocks[0][1] if open_blocks else entries).append(entry)
    for section, _ in open_blocks:
        problems.add(section.line, "this [block] has no [end]")

    general = _overridden(
        singles.get("config", Section("config")),
        {name: value for name, value in (overrides or {}).items() if "." not in name},
    )
    settings = _settings(general, problems)
    loss_section = singles.get("loss", Section("loss"))
    loss = _keys(LossKeys, loss_section, problems)
    if not entries and not problems.errors:
        problems.add(0, "there are no layers; add one, such as [connected]")
    problems.check()
    assert loss is not None
    sections = [general, *(section for section in sections if section.name != "config")]
    return Config(problems.source, sections, settings, entries, blocks, loss, loss_section)


def addresses(sections: Sequence[Section]) -> dict[str, int]:
    """What `--set` may call each section: its name, its type if no other has that, or its type and number."""
    found = dict[str, int]()
    counts = Counter(section.name for section in sections)
    named = Counter(section.values["name"].text for section in sections if "name" in section.values)
    so_far = Counter[str]()
    for place, section in enumerate(sections):
        so_far[section.name] += 1
        if "name" in section.values and named[name := section.values["name"].text] == 1:
            found[name] = place
        if counts[section.name] == 1:
            found.setdefault(section.name, place)
        found.setdefault(f"{section.name}{so_far[section.name]}", place)
    return found


def _with_layers_set(sections: list[Section], overrides: Mapping[str, Any]) -> list[Section]:
    kinds: dict[str, type[Keyed]] = {**SECTIONS, "use": UseKeys, "loss": LossKeys}
    sections = list(sections)
    if any(path.startswith("loss.") for path in overrides) and all(section.name != "loss" for section in sections):
        sections.append(Section("loss"))
    places = {name: place for name, place in addresses(sections).items() if sections[place].name in kinds}
    for path, value in overrides.items():
        layer, _, name = path.strip().rpartition(".")
        if layer not in places:
            several = [own for own in places if re.fullmatch(rf"{re.escape(layer)}[0-9]+", own)]
            advice = (
                f"there are several: {listing(several)}"
                if several
                else f"no layer is called so; {suggestion(layer, places)}"
            )
            raise ConfigError(f"cannot set {path}={value}: {advice}")
        section = sections[places[layer]]
        name = name.lower()
        keys = {key: kind for kind in (CommonKeys, kinds[section.name]) for key in kind.key_fields()}
        if name not in keys:
            raise ConfigError(f"cannot set {path}={value}: [{section.name}] has no such key; {suggestion(name, keys)}")
        values = {key: own for key, own in section.values.items() if key != name}
        if value is not None:
            try:
                keys[name].parse(name, value)
            except ConfigError as error:
                raise ConfigError(f"cannot set {layer}.{error}") from None
            values[name] = RawValue(str(value), section.line)
        sections[places[layer]] = dataclasses.replace(section, values=values)
    return sections


def _overridden(section: Section, overrides: Mapping[str, Any]) -> Section:
    """An override's mistakes are its own, not the file's. None takes a key away."""
    values = dict(section.values)
    for name, value in overrides.items():
        name = name.strip().lower().rstrip("_")
        if name not in Settings.key_fields():
            raise ConfigError(
                f"cannot set {name}={value}: [config] has no such key; {suggestion(name, Settings.key_fields())}"
            )
        if value is None:
            values.pop(name, None)
            continue
        try:
            Settings.parse(name, value)
        except ConfigError as error:
            raise ConfigError(f"cannot set {error}") from None
        values[name] = RawValue(str(value))
    return dataclasses.replace(section, values=values)


def _settings(section: Section, problems: Problems) -> Settings:
    settings = _keys(Settings, section, problems) or Settings()
    for name, message in settings.conflicts().items():
        problems.add(section.values[name].line, message)
    return settings


def _entry(section: Section, problems: Problems) -> Entry | None:
    kinds: dict[str, type[Layer | UseKeys]] = {**SECTIONS, "use": UseKeys}
    if section.name not in kinds:
        problems.add(
            section.line,
            f"unknown section [{section.name[:60]}]; {suggestion(section.name, [*SECTIONS, *OTHER_SECTIONS])}",
        )
        return None
    kind = kinds[section.name]
    content = _keys(kind, section, problems, CommonKeys)
    common = _keys(CommonKeys, section, problems, kind)
    return Entry(section, content, common) if content and common else None


def _keys(kind: type[K], section: Section, problems: Problems, beside: type[Keyed] = Keyed) -> K | None:
    """A section's values for the keys of `kind`. It may also hold those of `beside`."""
    own = kind.key_fields()
    values = {}
    sound = True
    for name, (text, line) in section.values.items():
        if name in own:
            try:
                values[own[name].name] = kind.parse(name, text)
            except ConfigError as error:
                problems.add(line, str(error))
                sound = False
        elif name not in beside.key_fields():
            misplaced = name in Settings.key_fields() and kind is not Settings
            advice = "it belongs in [config]" if misplaced else suggestion(name, sorted([*own, *beside.key_fields()]))
            problems.add(line, f"[{section.name}] has no key '{name[:60]}'; {advice}")
    for name, field in own.items():
        if field.default is MISSING and name not in section.values:
            problems.add(section.line, f"[{section.name}] needs {name}=")
            sound = False
    try:
        return kind(**values) if sound else None
    except ConfigError as error:
        problems.add(section.line, str(error))
        return None
