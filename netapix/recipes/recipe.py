"""What `init` is asked for, and what it answers."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from netapix import notices
from netapix.errors import UnavailableError, counted, listing
from netapix.features.table import KINDS
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.notices import printable
from netapix.spec import Spec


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
    known: Description | None = None  # what the config leaves to the data

    def text(self, data: object, keys: Mapping[str, str]) -> str:
        """With the user's own `keys` in place of the recipe's."""
        end = next(place for place, line in enumerate(self.lines) if line.startswith("["))
        keys = {
            name: value for name, value in keys.items() if name not in (kind.key for kind in KINDS.values())
        }  # it has merged those
        general = [line for line in self.lines[:end] if line.partition("=")[0] not in keys]
        own = [f"{name}={npx.quoted(str(value))}" for name, value in keys.items()]
        return (
            "\n".join([printable(f"# For {data}: {self.summary}."), "[config]", *own, *general, *self.lines[end:]])
            + "\n"
        )


def section(name: str, *lines: str) -> list[str]:
    """`name` may end in a comment."""
    title, *comment = name.split("  ", 1)
    return ["", "  ".join([f"[{title}]", *comment]), *lines]


def summary(known: Description, count: int, classify: bool) -> str:
    inputs, outputs = (
        counted(spec.size, "number") if spec.is_vector else f"a {spec} {spec.kind}"
        for spec in (Spec.of(*known.input_shape or ()), Spec.of(*known.target_shape or ()))
    )
    if classify:
        outputs = f"one of {known.target_size} classes" + (f" ({listing(known.classes, 6)})" if known.classes else "")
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


def head(known: Description, *keys: str, sized: bool = True) -> list[str]:
    """The last layer and the loss, for a vector of targets. Unless it is `sized`, the data supplies its size."""
    activation, loss = (
        ("logistic", "binary") if known.labels else ("softmax", "entropy") if known.classes else ("linear", "msqe")
    )
    lines = section("connected", *([f"output={known.target_size}"] if sized else []), f"activation={activation}")
    return lines + section("loss", f"activation={loss}", *keys)


def outcome(known: Description) -> str:
    if known.classes:
        return f"one of {len(known.classes)} classes ({listing(known.classes, 6)})"
    return (
        f"any of {counted(len(known.labels), 'label')} ({listing(known.labels, 6)})"
        if known.labels
        else listing(known.target_columns or ())
    )
