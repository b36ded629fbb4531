"""Applies overrides (`--set`, or keyword arguments in Python) to a config's sections, before they are checked.

A plain name is a key of `[config]`, and `layer.key` is a key of another section. The value None removes a key.
An invalid override raises at once, and does not join the config file's errors, which are reported by line.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from netapix.config.section_keys import CommonKeys, LossKeys, UseKeys
from netapix.config.settings import Settings
from netapix.errors import ConfigError, format_list, suggestion
from netapix.formats.npx import RawValue, Section
from netapix.nn.keys import Keyed
from netapix.nn.layer import SECTIONS


def sections_by_address(sections: Sequence[Section]) -> dict[str, int]:
    """The index of the section that each address in `--set ADDRESS.key` stands for.

    A section's addresses are its `name=` and its type, where those are unique, and its numbered type: `connected2`.
    """
    type_counts = Counter(section.name for section in sections)
    name_counts = Counter(section.values["name"].text for section in sections if "name" in section.values)
    ordinals = Counter[str]()
    indices: dict[str, int] = {}
    for index, section in enumerate(sections):
        name = section.values.get("name")
        if name and name_counts[name.text] == 1:
            indices[name.text] = index
        if type_counts[section.name] == 1:
            indices.setdefault(section.name, index)
        ordinals[section.name] += 1
        indices.setdefault(f"{section.name}{ordinals[section.name]}", index)
    return indices


def override_settings(section: Section, overrides: Mapping[str, Any]) -> Section:
    """A copy of the `[config]` section, with these keys set."""
    values = dict(section.values)
    for key, value in overrides.items():
        key = key.strip().lower().rstrip("_")  # as a Python argument, `lambda` is written `lambda_`
        if key not in Settings.key_fields():
            raise ConfigError(
                f"cannot set {key}={value}: [config] has no such key; {suggestion(key, Settings.key_fields())}"
            )
        if value is None:
            values.pop(key, None)
            continue
        try:
            Settings.parse(key, value)
        except ConfigError as error:
            raise ConfigError(f"cannot set {error}") from None
        values[key] = RawValue(str(value))
    return dataclasses.replace(section, values=values)


def override_layers(sections: list[Section], overrides: Mapping[str, Any]) -> list[Section]:
    """A copy of the sections, with these overrides of the form `layer.key` set."""
    section_types: dict[str, type[Keyed]] = {**SECTIONS, "use": UseKeys, "loss": LossKeys}
    sections = list(sections)
    sets_loss = any(path.startswith("loss.") for path in overrides)
    if sets_loss and all(section.name != "loss" for section in sections):
        sections.append(Section("loss"))
    indices = {
        address: index
        for address, index in sections_by_address(sections).items()
        if sections[index].name in section_types
    }

    for path, value in overrides.items():
        address, _, key = path.strip().rpartition(".")
        key = key.lower()
        if address not in indices:
            raise ConfigError(f"cannot set {path}={value}: {_explain_unknown_address(address, indices)}")

        section = sections[indices[address]]
        section_type = section_types[section.name]
        key_owners: dict[str, type[Keyed]] = dict.fromkeys(CommonKeys.key_fields(), CommonKeys)
        key_owners |= dict.fromkeys(section_type.key_fields(), section_type)
        if key not in key_owners:
            raise ConfigError(
                f"cannot set {path}={value}: [{section.name}] has no such key; {suggestion(key, key_owners)}"
            )

        values = dict(section.values)
        values.pop(key, None)
        if value is not None:
            try:
                key_owners[key].parse(key, value)
            except ConfigError as error:
                raise ConfigError(f"cannot set {address}.{error}") from None
            values[key] = RawValue(str(value), section.line)
        sections[indices[address]] = dataclasses.replace(section, values=values)
    return sections


def _explain_unknown_address(address: str, valid_addresses: Collection[str]) -> str:
    numbered = [valid for valid in valid_addresses if re.fullmatch(rf"{re.escape(address)}[0-9]+", valid)]
    if numbered:
        return f"there are several: {format_list(numbered)}"
    return f"no layer is called so; {suggestion(address, valid_addresses)}"
