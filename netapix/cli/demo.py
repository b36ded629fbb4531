"""`netapix demo`"""

import contextlib
import shlex
import sys
from pathlib import Path

import click

from netapix.cli.options import PATH, example
from netapix.cli.output import print_text
from netapix.errors import DataError
from netapix.notices import printable

DEMO_DIGITS = 4000
# The demo does not start in a folder that has one of these, unless an earlier demo left its `commands.txt` there.
DEMO_FILES = ("net.npx", "digits", "digits.npt", "unseen", "weights", "loss.png", "confusion.png")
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
    from netapix.datasets.digits import draw_digits
    from netapix.formats import atomic

    script = folder / "commands.txt"
    is_earlier_demo = script.is_file() and script.read_bytes().startswith(f"netapix {DEMO_COMMANDS[0]}".encode())
    for name in (*DEMO_FILES, script.name):
        if not is_earlier_demo and (folder / name).exists():
            raise DataError(f"{folder}: the demo would overwrite {name}; name another folder")
    commands = [
        f"{command} --quiet" if command.startswith("train") and not sys.stdout.isatty() else command
        for command in DEMO_COMMANDS
    ]
    atomic.atomic_write(script, "".join(f"netapix {command}\n" for command in commands).encode())

    test_count = DEMO_DIGITS // 8
    message = f"Drawing {DEMO_DIGITS:,} synthetic digits in {folder / 'digits'}, and {test_count} more to test on."
    print_text(printable(message))
    draw_digits(folder / "digits", DEMO_DIGITS, seed=0)
    draw_digits(folder / "unseen", test_count, seed=1)
    with contextlib.chdir(folder):
        for command in commands:
            print_text(f"\n$ netapix {command}")
            _invoke(context.find_root(), command)
    print_text()
    print_text(printable(f"The loss plot is {folder / 'loss.png'}, and these commands are in {script}."))
    print_text("The digits were synthetic. For your own images, start with: netapix init FOLDER")


def _invoke(root: click.Context, command_line: str) -> None:
    """Run another netapix command in this process."""
    assert isinstance(root.command, click.Group)
    name, command, arguments = root.command.resolve_command(root, shlex.split(command_line))
    assert command
    with command.make_context(name, arguments, root) as context:
        command.invoke(context)
