"""The public surface as plain data. At a release, `python -m tests.surface` prints the record to keep."""

import dataclasses
import inspect
import json

import click

import netapix as nx
from docs.generate import MEMBERS
from netapix.cli import main
from netapix.config import settings
from netapix.nn.layer import SECTIONS

MODULES = {"nx": nx, "nn": nx.nn, "F": nx.functional, "optim": nx.optim}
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
    marks = {"VAR_POSITIONAL": "*{}", "VAR_KEYWORD": "**{}", "KEYWORD_ONLY": "{}:"}
    return [
        marks.get(own.kind.name, "{}").format(own.name) + ("" if own.default is own.empty else f"={own.default!r}")
        for own in inspect.signature(function).parameters.values()
    ]


def python_names():
    found = {}
    for prefix, module in MODULES.items():
        for name in module.__all__:
            thing = getattr(module, name)
            title = f"{prefix}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                found |= {f"{title} is a {base.__name__}": [] for base in thing.__mro__[:-3]}
            elif callable(thing):
                found[title] = parameters(thing)
            if inspect.isclass(thing) and not issubclass(thing, Exception):
                operators = [f"__{word}__" for word in OPERATORS.get(thing, "").split()]
                for member in dir(thing):
                    value = getattr(thing, member)
                    if member in MEMBERS.get(thing, "").split() or member in operators or member in ATTRIBUTES:
                        found[f"{title}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return found


def command_options(command=main, path="netapix"):
    found = {path: []}
    for place, parameter in enumerate(command.params):
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        facts = [f"default {default or None}", *(f"takes {word}" for word in getattr(parameter.type, "choices", ()))]
        if not parameter.required:
            facts.append("optional")
        if isinstance(parameter, click.Argument):
            found[f"{path} argument {place + 1}"] = facts
        else:
            found |= {f"{path} {flag}": [*facts, "flag" if parameter.is_flag else "value"] for flag in parameter.opts}
    found[path] = [f"needs {p.opts[0]}" for p in command.params if isinstance(p, click.Option) and p.required]
    for name, child in getattr(command, "commands", {}).items():
        found |= command_options(child, f"{path} {name}")
    return found


def config_keys():
    others = {
        "config": "Settings",
        "loss": "LossKeys",
        "block": "BlockKeys",
        "use": "UseKeys",
        "any layer": "CommonKeys",
    }
    found = {}
    for section, keyed in (SECTIONS | {name: getattr(settings, own) for name, own in others.items()}).items():
        fields = keyed.key_fields()
        found[f"[{section}]"] = [f"needs {name}" for name in fields if fields[name].default is dataclasses.MISSING]
        for name, field in fields.items():
            facts = [] if field.default is dataclasses.MISSING else [f"default {field.default!r}"]
            for probe in [*PROBES, *getattr(field.metadata["kind"], "words", ())]:
                try:
                    facts.append(f"{probe} is {keyed.parse(name, probe)!r}")
                except nx.ConfigError:
                    continue
            found[f"[{section}] {name}"] = list(dict.fromkeys(facts))
    return found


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
                    f"{name}: lost '{fact}'" for fact in old if fact not in new and not fact.startswith("needs")
                )
                yield from (f"{name}: now {fact}" for fact in new if fact not in old and fact.startswith("needs"))


def as_text(record):
    parts = (
        f'"{part}": {{\n' + ",\n".join(f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in own.items())
        for part, own in record.items()
    )
    return "{\n" + "\n},\n".join(parts) + "\n}\n}"


if __name__ == "__main__":
    print(as_text(surface()))
