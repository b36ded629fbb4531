"""`netapix demo`, `init` and `dataset`: the ways to get started."""

import contextlib
import shlex
from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import say
from netapix.errors import DataError
from netapix.notices import printable

DEMO_DIGITS = 4000
DEMO_COMMANDS = (
    "convert jpg-to-npt digits -o digits.npt",
    "init digits.npt --force",
    "train net.npx digits.npt",
    "evaluate unseen weights/best.npw --plot confusion.png",
    "run unseen/7/0.png weights/best.npw",
    "plot-loss",
)


@click.command(epilog=example("demo"))
@click.argument("folder", metavar="[DIR]", type=PATH, default="demo")
@click.pass_context
def demo(context: click.Context, folder: Path) -> None:
    """See it work, on synthetic digits, with no download."""
    import sys

    from netapix.formats import files
    from netapix.tools.digits import draw_digits

    if not (folder / "commands.txt").exists() and (
        taken := [
            name
            for name in ("net.npx", "digits", "digits.npt", "unseen", "loss.png", "confusion.png")
            if (folder / name).exists()
        ]
    ):
        raise DataError(f"{folder}: the demo would overwrite {taken[0]}; name another folder")
    commands = [
        f"{command} --quiet" if command.startswith("train") and not sys.stdout.isatty() else command
        for command in DEMO_COMMANDS
    ]
    files.write_whole(folder / "commands.txt", "".join(f"netapix {command}\n" for command in commands).encode())
    say(
        printable(
            f"Drawing {DEMO_DIGITS:,} synthetic digits in {folder / 'digits'}, and {DEMO_DIGITS // 8} more to test on."
        )
    )
    draw_digits(folder / "digits", DEMO_DIGITS, seed=0)
    draw_digits(folder / "unseen", DEMO_DIGITS // 8, seed=1)
    root = context.find_root()
    with contextlib.chdir(folder):
        for command in commands:
            say(f"\n$ netapix {command}")
            assert isinstance(root.command, click.Group)
            name, subcommand, arguments = root.command.resolve_command(root, shlex.split(command))
            assert subcommand
            with subcommand.make_context(name, arguments, root) as inner:
                subcommand.invoke(inner)
    say()
    say(printable(f"The loss plot is {folder / 'loss.png'}, and these commands are in {folder / 'commands.txt'}."))
    say("The digits were synthetic. For your own images, start with: netapix init FOLDER")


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
    type=click.Choice(["classes", "labels", "numbers", "masks", "images"]),
    help="What the target is, in place of the guess.",
)
@click.option(
    "--start",
    metavar="MODEL",
    help="The pretrained model to start from. By default DINOv2-small, or ResNet18 for masks.",
)
@click.option("--scratch", is_flag=True, help="Start from nothing, and download nothing.")
@click.option("--size", type=options.Size(), help="The size that images are brought to.")
@click.option(
    "--time", metavar="COLUMN", help="A column of dates or numbers, which makes the table a series to forecast."
)
@click.option("--horizon", type=click.IntRange(1), metavar="N", help="The steps to forecast. By default one.")
@options.overrides
@options.skip_bad
def init(
    data: Path, out: Path, target: str | None, ignore: str | None, force: bool,
    task: str | None, start: str | None, scratch: bool, size: tuple[int, int] | None, overrides: dict[str, str],
    time: str | None, horizon: int | None, skip_bad: bool,
) -> None:  # fmt: skip
    """Write a config that suits DATA, and say what was decided."""
    from netapix.formats import files
    from netapix.tools.starter import starter_config
    from netapix.tools.starter.recipe import Wishes

    if start and scratch:
        raise click.UsageError("give --start or --scratch, not both")
    if horizon and not (time or "time" in overrides):
        raise click.UsageError("--horizon needs --time")
    overrides = {name: str(value) for name, value in (("time", time), ("horizon", horizon)) if value} | overrides
    text, duration = starter_config(
        data, Wishes(target, ignore, task, start, scratch, size, overrides, skip_bad=skip_bad)
    )
    if out.exists() and not force and out.read_bytes() != text.encode():
        raise DataError(f"{out}: this file exists; choose another with -o, or replace it with --force")
    files.write_whole(out, text.encode())
    command = ["netapix", "train", str(out), str(data), *(["--skip-bad"] if skip_bad else [])]
    say(printable(f"Wrote {out}. To train it, in {duration}: {shlex.join(command)}"))


@click.command(epilog=example("dataset fashion-mnist -o fashion/"))
@click.argument("name", type=click.Choice(["mnist", "fashion-mnist", "cifar10"]))
@click.option("-o", "--out", type=PATH, metavar="DIR", help="The folder to write to. By default, the data set's name.")
@click.option("--source", type=PATH, metavar="DIR", help="Read the published archives from this folder.")
@click.option("--mirror", metavar="URL", help="Download the archives from here.")
def dataset(name: str, out: Path | None, source: Path | None, mirror: str | None) -> None:
    """Fetch a well-known data set, as train.npt and test.npt."""
    from netapix.tools.datasets import fetch

    out = out or Path(name)
    train, test = fetch(name, out, source, mirror)
    say(printable(f"Wrote {train:,} samples to {out / 'train.npt'} and {test:,} to {out / 'test.npt'}"))
