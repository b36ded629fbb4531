"""The public surface as plain data. At a release, `python -m tests.surface` prints the record to keep."""

import dataclasses
import inspect
import json

import click

import netapix as nx
from docs.generate import MEMBERS
from netapix.cli import main
from netapix.config.section_keys import BlockKeys, CommonKeys, LossKeys, UseKeys
from netapix.config.settings import Settings
from netapix.nn.layer import SECTIONS

MODULES = {"nx": nx, "nn": nx.nn, "F": nx.functional, "optim": nx.optim}
OTHER_SECTIONS = {"config": Settings, "loss": LossKeys, "block": BlockKeys, "use": UseKeys, "any layer": CommonKeys}
ATTRIBUTES = ["grad", "requires_grad", "l1", "l2"]
OPERATORS = {
    nx.Tensor: "add sub mul truediv pow matmul radd rsub rmul rtruediv rpow rmatmul neg abs lt le gt ge "
    "getitem setitem len float array",
    nx.nn.Template: "rshift pow or and add mul matmul",
    nx.nn.Module: "call",
}
# A key's parser is probed with these, since what it makes of a value is promised too.
PROBES = ["0", "1", "2", "1024", "0.5", "20%", "0.5,2", "yes", "same", "global", "input"]


def parameters(function):
    """Each as `name`, `*name` or `**name`, with its default. `name:` can be given only by keyword."""
    forms = {"VAR_POSITIONAL": "*{}", "VAR_KEYWORD": "**{}", "KEYWORD_ONLY": "{}:"}
    entries = []
    for parameter in inspect.signature(function).parameters.values():
        name = forms.get(parameter.kind.name, "{}").format(parameter.name)
        entries.append(name if parameter.default is parameter.empty else f"{name}={parameter.default!r}")
    return entries


def python_names():
    entries = {}
    for prefix, module in MODULES.items():
        for name in module.__all__:
            exported = getattr(module, name)
            title = f"{prefix}.{name}"
            if inspect.isclass(exported) and issubclass(exported, Exception):
                entries |= {f"{title} is a {base.__name__}": [] for base in exported.__mro__[:-3]}
            elif callable(exported):
                entries[title] = parameters(exported)
            if inspect.isclass(exported) and not issubclass(exported, Exception):
                operators = [f"__{word}__" for word in OPERATORS.get(exported, "").split()]
                for member in dir(exported):
                    value = getattr(exported, member)
                    if member in MEMBERS.get(exported, "").split() or member in operators or member in ATTRIBUTES:
                        entries[f"{title}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return entries


def command_options(command=main, path="netapix"):
    entries = {path: []}
    for position, parameter in enumerate(command.params):
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        promises = [f"default {default or None}", *(f"takes {word}" for word in getattr(parameter.type, "choices", ()))]
        if not parameter.required:
            promises.append("optional")
        if isinstance(parameter, click.Argument):
            entries[f"{path} argument {position + 1}"] = promises
        else:
            entries |= {
                f"{path} {flag}": [*promises, "flag" if parameter.is_flag else "value"] for flag in parameter.opts
            }
    entries[path] = [f"needs {p.opts[0]}" for p in command.params if isinstance(p, click.Option) and p.required]
    for name, child in getattr(command, "commands", {}).items():
        entries |= command_options(child, f"{path} {name}")
    return entries


def config_keys():

    entries = {}
    for section, keyed in (SECTIONS | OTHER_SECTIONS).items():
        fields = keyed.key_fields()
        entries[f"[{section}]"] = [f"needs {name}" for name in fields if fields[name].default is dataclasses.MISSING]
        for name, field in fields.items():
            promises = [] if field.default is dataclasses.MISSING else [f"default {field.default!r}"]
            for probe in [*PROBES, *getattr(field.metadata["kind"], "words", ())]:
                try:
                    promises.append(f"{probe} is {keyed.parse(name, probe)!r}")
                except nx.ConfigError:
                    continue
            entries[f"[{section}] {name}"] = list(dict.fromkeys(promises))
    return entries


def surface():
    return {"python": python_names(), "commands": command_options(), "config": config_keys()}


def signature_holds(old, new):
    """Old calls still bind the same: positions keep their names and defaults, and whatever is new is optional."""

    def split(listed):
        named = {entry.partition("=")[0].rstrip(":"): entry.partition("=")[2] for entry in listed}
        return named, [name for name, entry in zip(named, listed, strict=True) if entry.partition("=")[0] == name]

    old_defaults, old_order = split(old)
    new_defaults, new_order = split(new)
    added = {name: default for name, default in new_defaults.items() if name not in old_defaults}
    return (
        new_order[: len(old_order)] == old_order
        and all(name in new_defaults and default in ("", new_defaults[name]) for name, default in old_defaults.items())
        and all(default or name.startswith("*") for name, default in added.items())
    )


def breaches(released, current):
    """Yield each way in which the `current` surface breaks a promise of the `released` one."""
    for part, entries in released.items():
        for name, old in entries.items():
            new = current[part].get(name)
            if new is None:
                yield f"{name} is gone"
            elif part == "python":
                if old and not signature_holds(old, new):
                    yield f"{name} took {old}, and now takes {new}"
            else:
                yield from (
                    f"{name}: lost '{promise}'"
                    for promise in old
                    if promise not in new and not promise.startswith("needs")
                )
                yield from (
                    f"{name}: now {promise}" for promise in new if promise not in old and promise.startswith("needs")
                )


def as_text(record):
    """The record as JSON, with one line for each entry."""
    parts = []
    for part, entries in record.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(promises)}" for name, promises in entries.items()]
        parts.append(f'"{part}": {{\n' + ",\n".join(lines))
    return "{\n" + "\n},\n".join(parts) + "\n}\n}"


if __name__ == "__main__":
    print(as_text(surface()))
