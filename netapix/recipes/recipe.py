"""What `init` is asked for, and what it answers."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from netapix import notices
from netapix.errors import UnavailableError, counted
from netapix.features.table.column import Column
from netapix.features.target import Target
from netapix.features.task import NO_TASK, Task
from netapix.formats import npx
from netapix.notices import printable


class InitOptions(NamedTuple):
    target: str | None = None
    ignore: str | None = None
    task: str | None = None
    start: str | None = None
    scratch: bool = False
    size: tuple[int, int] | None = None  # width, height
    keys: Mapping[str, str] = MappingProxyType({})  # of [config], which overrule any guess about a table
    has_validation: bool = False  # the data comes with a part for that
    skip_bad: bool = False


class Recipe(NamedTuple):
    samples: int
    summary: str
    lines: list[str]  # of the config, after [config]
    task: Task = NO_TASK  # what the config leaves to the data

    def text(self, data: object, keys: Mapping[str, str]) -> str:
        """With the user's own `keys` in place of the recipe's."""
        end = next(place for place, line in enumerate(self.lines) if line.startswith("["))
        merged = {kind.key for kind in Column.kinds.values()}  # into the recipe's own lists of columns
        keys = {name: value for name, value in keys.items() if name not in merged}
        general = [line for line in self.lines[:end] if line.partition("=")[0] not in keys]
        own = [f"{name}={npx.quote(str(value))}" for name, value in keys.items()]
        return (
            "\n".join([printable(f"# For {data}: {self.summary}."), "[config]", *own, *general, *self.lines[end:]])
            + "\n"
        )


def section(name: str, *lines: str) -> list[str]:
    """`name` may end in a comment."""
    title, *comment = name.split("  ", 1)
    return ["", "  ".join([f"[{title}]", *comment]), *lines]


def summary(task: Task, count: int, classify: bool) -> str:
    inputs, outputs = (
        counted(spec.size, "number") if spec.is_vector else f"a {spec} {spec.kind}"
        for spec in (task.input_spec, task.target.spec)
    )
    if classify:
        outputs = task.target.describe() if task.classes else f"one of {task.target.spec.size} classes"
    return f"{counted(count, 'sample')}, each from {inputs} to {outputs}"


def batch_for(count: int, most: int) -> int:
    """A power of two that leaves an epoch some updates."""
    return min(most, max(4, 2 ** int(math.log2(max(1, count // 8)))))


def chosen_start(options: InitOptions, usual: str, is_photo: bool) -> str | None:
    """The pretrained model to start from, fetched."""
    from netapix.pretrained import sources

    if options.start:
        sources.fetch(options.start)
        return options.start
    if options.scratch or not is_photo:
        why = "as asked" if options.scratch else "since images this small gain little from a pretrained model"
        notices.note(f"The network starts from nothing, {why}.")
        return None
    try:
        sources.fetch(usual)
    except UnavailableError as error:
        notices.warn(f"{error}. The network starts from nothing, which on photos is far less accurate.")
        return None
    return usual


def head(target: Target, *keys: str, sized: bool = True) -> list[str]:
    """The last layer and the loss, for a vector of targets. Unless it is `sized`, the data supplies its size."""
    size = [f"output={target.spec.size}"] if sized else []
    lines = section("connected", *size, f"activation={target.activation}")
    return lines + section("loss", f"activation={target.loss_name}", *keys)
