"""What differs between the users' shells: how a command is quoted, and who expands wildcards."""

import glob
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterable

_TAKES_PATTERN = ("--allow-host",)  # options whose wildcards are not for files
_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")  # what neither cmd nor PowerShell reads anything into


def format_command(*arguments: str) -> str:
    """A netapix command, ready to be pasted into this system's shell."""
    quote = _quote_for_windows if sys.platform == "win32" else shlex.quote
    return " ".join(["netapix", *map(quote, arguments)])


def _quote_for_windows(argument: str) -> str:
    """An argument in double quotes, if it needs them. `subprocess.list2cmdline` would leave `R&D` and `a,b` bare."""
    if _PLAIN_ON_WINDOWS.fullmatch(argument):
        return argument
    escaped = re.sub(r'(\\+)(?="|\Z)', r"\1\1", argument)  # a backslash is special only before a quote
    return '"' + escaped.replace('"', '""') + '"'


def expand_wildcards(arguments: Iterable[str]) -> list[str]:
    """The arguments with `~`, `*` and `?` expanded, which Windows' shells leave to the program.

    click would also expand brackets, and so take `scan[1].png` for `scan1.png`.
    """
    expanded = []
    for previous, argument in itertools.pairwise(["", *map(os.path.expanduser, arguments)]):
        has_wildcard = ("*" in argument or "?" in argument) and previous not in _TAKES_PATTERN
        matches = glob.glob(argument.replace("[", "[[]"), recursive=True) if has_wildcard else []  # noqa: PTH207
        expanded += sorted(matches) or [argument]
    return expanded
