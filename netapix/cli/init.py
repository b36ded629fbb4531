"""`netapix init`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_text
from netapix.cli.process import without_collecting
from netapix.cli.shell import format_command
from netapix.errors import DataError
from netapix.notices import printable


@click.command(epilog=example("init photos/", "init houses.csv --target price"))
@click.argument("data", type=PATH)
@click.option(
    "-o", "--out", type=PATH, default="net.npx", show_default=True, metavar="CONFIG", help="The config to write."
)
@click.option(
    "--target",
    metavar="COLUMNS",
    help="The columns to predict, with commas; the second of two folders; or `input` for an auto-encoder.",
)
@options.ignore
@click.option("--force", is_flag=True, help="Replace CONFIG if it exists.")
@click.option(
    "--task",
    type=options.TaskChoice(),
    help="What the target is, in place of the guess.",
)
@click.option(
    "--start",
    metavar="MODEL",
    help="The pretrained model to start from. By default DINOv2-small or ResNet18 for images, or MiniLM for texts.",
)
@click.option("--scratch", is_flag=True, help="Start from nothing, and download nothing.")
@click.option("--size", type=options.Size(), help="The size that images are brought to.")
@click.option(
    "--time",
    metavar="COLUMNS",
    help="A column of dates or numbers, or several such as year,month. It makes the table a series to forecast.",
)
@click.option(
    "--future", metavar="COLUMNS", help="A series' inputs that are known ahead, such as a price, with commas."
)
@click.option("--horizon", type=click.IntRange(1), metavar="N", help="The steps to forecast. By default one.")
@options.sheet
@options.overrides
@options.skip_bad
def init(
    data: Path, out: Path, target: str | None, ignore: str | None, force: bool,
    task: str | None, start: str | None, scratch: bool, size: tuple[int, int] | None, overrides: dict[str, str],
    time: str | None, future: str | None, horizon: int | None, sheet: str | None, skip_bad: bool,
) -> None:  # fmt: skip
    """Write a config that suits DATA, and say what was decided."""
    with without_collecting():
        from netapix.formats import atomic
        from netapix.recipes import starter_config
        from netapix.recipes.recipe import InitOptions

    if start and scratch:
        raise click.UsageError("give --start or --scratch, not both")
    if (horizon or future) and not (time or "time" in overrides):
        raise click.UsageError(f"{'--horizon' if horizon else '--future'} needs --time")
    if start and Path(start).exists() and out.parent.resolve() != Path.cwd():
        start = str(Path(start).resolve())  # since `train` would first look for it beside the config
    flags = {"time": time, "future": future, "horizon": horizon, "sheet": sheet}
    overrides = {name: str(value) for name, value in flags.items() if value} | overrides
    init_options = InitOptions(
        target=target,
        ignore=ignore,
        task=task,
        pretrained=start,
        from_scratch=scratch,
        size=size,
        keys=overrides,
        skip_bad=skip_bad,
    )
    text, duration = starter_config(data, init_options)
    if out.exists() and not force and out.read_bytes() != text.encode():
        raise DataError(f"{out}: this file exists; choose another with -o, or replace it with --force")
    atomic.atomic_write(out, text.encode())
    command = ["train", str(out), str(data)]
    if skip_bad:
        command.append("--skip-bad")
    print_text(printable(f"Wrote {out}. To train it, in {duration}: {format_command(*command)}"))
