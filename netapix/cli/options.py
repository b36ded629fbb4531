"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Any

import click

from netapix import limits
from netapix.machine import usable_cores

# A missing file is bad input, with exit code 1, so click is not asked to check for it.
PATH = click.Path(path_type=Path, readable=False)
DEVICES = click.Choice(["cpu", "gpu", "reference"])

device = click.option("--device", type=DEVICES, default="cpu", help="Where to compute. `reference` is plain NumPy.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
skip_bad = click.option("--skip-bad", is_flag=True, help="Skip and count inputs that cannot be read.")
threads = click.option(
    "--threads", type=click.IntRange(0), default=0, metavar="N", help="CPU threads. By default, one for each core."
)
ignore = click.option("--ignore", metavar="COLUMNS", help="Table columns to leave out, with commas.")
threshold = click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Say the positive one of two classes, a label or a box from this probability on, in place of the model's own.",
)
precision = click.option(
    "--precision",
    type=click.Choice(["float32", "int16", "int8"]),
    help="How to multiply, in place of the model's own way. Integers are faster, and move the answers a little.",
)
sheet = click.option("--sheet", metavar="NAME", help="A workbook's sheet. By default the first visible table.")


class TaskChoice(click.Choice):  # type: ignore[type-arg,unused-ignore]
    """A kind of target. The kinds are imported only on demand, so that other commands start quickly."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> list[str]:  # type: ignore[override]
        from netapix.features.target import task_names

        return task_names()


class Size(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A size like 64x48, as (width, height)."""

    name = "WxH"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, int]:
        match = re.fullmatch(r"([1-9][0-9]{0,8})[x×]([1-9][0-9]{0,8})", str(value).lower())
        if not match or int(match[1]) * int(match[2]) > limits.IMAGE_PIXELS:
            self.fail(f"'{value}' is not a size like 64x48, of at most {limits.IMAGE_PIXELS:,} pixels", param, ctx)
        return int(match[1]), int(match[2])


def example(*commands: str) -> str:
    """A command's epilog. The leading backspace keeps click from rewrapping it."""
    return "\b\nExample:\n" + "\n".join(f"  netapix {command}" for command in commands)


def parse_pairs(context: click.Context, parameter: click.Parameter, arguments: tuple[str, ...]) -> dict[str, str]:
    """The callback of a repeated KEY=VALUE option, which returns the pairs as a dict."""
    pairs = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise click.BadParameter(f"'{argument}' is not KEY=VALUE")
        names_a_layer = "." in key  # layer names are case-sensitive
        key = key.strip() if names_a_layer else key.strip().lower()
        pairs[key] = value.strip()
    return pairs


overrides = click.option(
    "--set",
    "overrides",
    metavar="[LAYER.]KEY=VALUE",
    multiple=True,
    callback=parse_pairs,
    help="Override a key of [config], or of a layer: by its name, its type, or its type and number, "
    "as in connected2.output=64.",
)


def thread_count(threads: int) -> int | None:
    """The value of --threads, capped at the usable cores. 0 becomes None, which leaves the choice to the backend."""
    return min(threads, usable_cores()) or None
