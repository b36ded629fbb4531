"""Writes the three reference pages from the code: `make docs`. A test fails when one is out of date."""

import dataclasses
import inspect
from pathlib import Path

import click

import netapix as nx
from netapix import sklearn
from netapix.cli import main
from netapix.config.section_keys import BlockKeys, CommonKeys, LossKeys, UseKeys
from netapix.config.settings import Settings
from netapix.nn.layer import SECTIONS, Layer

NOTICE = "<!-- Written by `make docs`. Edit the code or docs/generate.py. -->"

CONFIG = """# The config language

An `.npx` file is `[config]`, then the layers in order, then `[loss]`. Each section holds `key=value` lines.

```ini
[config]
width=28
height=28
channels=1
learning=adam
epochs=5

[convolutional]
name=stem
channels=16
padding=same
activation=relu

[convolutional]
channels=16
padding=same

[add]  # the layer above, plus the stem
from=stem
activation=relu

[connected]
output=10
activation=softmax
```

Sections, keys and words may be in any case; layer and column names are as written. `#` starts a comment, as does `;`
at the start of a line or after a blank. Put a value in double quotes if it holds either. Sizes are inferred, and
`netapix inspect FILE` shows them. Shapes are printed as width x height x channels.
"""

COMMANDS = """# Commands

| Exit code | Meaning |
|---|---|
| 0 | Done |
| 1 | Bad input or a failed run. The message on stderr names the file, the place and the cause |
| 2 | Wrong usage |
| 130 | Interrupted |

Results go to stdout; notes, warnings and the bars of long work go to stderr. [Data and training](training.md) says what
DATA can be, and what a run writes.
"""

PYTHON = """# Python reference

These are all the public names; anything else may change. The [guide](python.md) shows them in use.

```python
import netapix as nx
from netapix import functional as F, nn, optim
```
"""

# The promised members of each class. Others have no underscore only because our own packages call them.
MEMBERS = {
    nx.Model: "classes columns precision predict answers with_threshold with_precision forecast prepare",
    nx.Tensor: "data shape ndim size dtype device numpy item backward detach to abs exp log sqrt tanh sin cos clip sum "
    "mean max min argmax reshape flatten transpose T broadcast_to take",
    nx.nn.Module: "forward parameters zero_grad to flat_weights flat_gradients set_flat_weights set_flat_gradients",
    nx.nn.Network: "input_shape output_shape device forward with_penalty predict transposed",
    nx.nn.Template: "input_shape create repeat",
    nx.optim.LBFGS: "minimize zero_grad",
    nx.optim.Optimizer: "step zero_grad",
}
OPERATORS = {
    nx.Tensor: "Also `+ - * / ** @` with broadcasting, `abs`, NumPy's indexing, `len`, `float` and `np.asarray`. "
    "`< <= > >= == !=` give NumPy booleans. The attributes `grad` and `requires_grad` can be set.",
    nx.nn.Template: "Its operators are in the [guide](python.md#operators).",
}


def doc(thing):
    """A docstring. A class's must be its own, and not one that it inherits."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else inspect.getdoc(thing)
    return inspect.cleandoc(text or "")


def cell(text):
    return " ".join(str(text).split()).replace("|", r"\|")


def default_cell(default):
    if default is dataclasses.MISSING:
        return "required"
    if default is None:
        return ""
    return f"`{int(default) if isinstance(default, bool) else default}`"


def key_table(kind, leave_out=()):
    """The lines of a table of a section's keys, or none if it has no keys."""
    rows = []
    for name, field in kind.key_fields().items():
        if name not in leave_out:
            values = cell(field.metadata["kind"])
            rows.append(f"| `{name}` | {values} | {default_cell(field.default)} | {cell(field.metadata['doc'])} |")
    if not rows:
        return []
    return ["| Key | Value | Default | Meaning |", "|---|---|---|---|", *rows]


def config_page():
    def entry(title, kind, table):
        return [f"## {title}", doc(kind), "\n".join(table)]

    common = key_table(CommonKeys) + key_table(SECTIONS["identity"])[2:]
    parts = [
        CONFIG.rstrip(),
        *entry("`[config]`", Settings, key_table(Settings)),
        *entry("Every layer", CommonKeys, common),
    ]
    parts.append(
        "`th` is tanh, `leaky` has a slope of 0.01 below zero, `softmax` spans the layer's whole output, and "
        "`channel_softmax` each pixel or position."
    )
    for name, kind in sorted(SECTIONS.items()):
        joins = " Its inputs are named by `from=a,b`; one name means the layer above and that one."
        title, text, table = entry(f"`[{name}]`", kind, key_table(kind, ["activation", *Layer.key_fields()]))
        parts += [title, text + joins if kind.arity[0] > 1 else text, table]
    for title, kind in (("`[block]` ... `[end]`", BlockKeys), ("`[use]`", UseKeys), ("`[loss]`", LossKeys)):
        parts += entry(title, kind, key_table(kind))
    return parts


def commands_page(command=main, parent=None):
    context = click.Context(
        command, parent, command.name if parent else "netapix", terminal_width=100, help_option_names=[]
    )
    if isinstance(command, click.Group):
        parts = [] if parent else [COMMANDS.rstrip()]
        for child in command.commands.values():
            parts += commands_page(child, context)
        return parts
    return [f"## {context.command_path.removeprefix('netapix ')}", f"```text\n{command.get_help(context)}\n```"]


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`"


def python_page():
    parts = [PYTHON.rstrip()]
    for prefix, module in (("nx", nx), ("nn", nx.nn), ("F", nx.functional), ("optim", nx.optim)):
        rows = []
        classes = []
        for name in module.__all__:
            thing = getattr(module, name)
            title = f"{prefix}.{name}"
            if inspect.ismodule(thing):
                continue
            if thing in SECTIONS.values():
                rows.append((call(title, thing), f"[`[{thing.section}]`](config.md#{thing.section})"))
            elif inspect.isclass(thing) and issubclass(thing, Exception):
                rows.append((f"`{title}`", doc(thing)))
            elif thing in MEMBERS:
                classes.append((title, thing))
            else:
                rows.append((call(title, thing), doc(thing)))
        parts += [f"## {prefix}", table_of(rows)]
        for title, kind in classes:
            members = {name: getattr(kind, name) for name in MEMBERS[kind].split()}
            rows = [(call(title, kind), "")] if kind in (nx.Tensor, nx.optim.LBFGS) else []
            for name, member in members.items():
                rows.append((call(name, member) if callable(member) else f"`{name}`", doc(member)))
            parts += [f"### {title}", doc(kind), OPERATORS.get(kind), table_of(rows)]
    estimators = {name: getattr(sklearn, name) for name in sklearn.__all__}
    rows = [(call(name, estimator), doc(estimator)) for name, estimator in estimators.items()]
    return [*parts, "## netapix.sklearn", doc(sklearn), table_of(rows)]


def table_of(rows):
    return "\n".join(["| Name | Meaning |", "|---|---|", *(f"| {cell(name)} | {cell(text)} |" for name, text in rows)])


def pages():
    makers = {"config.md": config_page, "commands.md": commands_page, "python-reference.md": python_page}
    return {
        Path(__file__).with_name(name): "\n\n".join([NOTICE, *filter(None, make())]) + "\n"
        for name, make in makers.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
