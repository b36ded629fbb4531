"""`netapix demo`"""

import contextlib
import shlex
from pathlib import Path

import click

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

    from netapix.datasets.digits import draw_digits
    from netapix.formats import files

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
