"""Progress bars, for terminals."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from netapix.notices import printable
from netapix.streams import Advance

if TYPE_CHECKING:
    from rich.progress import Progress

WORTH_A_BAR = 0.4  # seconds


def new_bar(on_stderr: bool) -> "Progress":
    """A description, the bar, the share done, the task's `status` field, and the time left."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=on_stderr, soft_wrap=True, highlight=False, markup=False, emoji=False),
        transient=True,
        expand=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=5,
    )


@contextlib.contextmanager
def slow_work(doing: str, total: int) -> Iterator[Advance]:
    """A bar that appears only once the work has proved slow."""
    with contextlib.ExitStack() as stack:
        bar = None
        done = 0
        due = time.monotonic() + WORTH_A_BAR

        def advance(count: int) -> None:
            nonlocal bar, done, due
            done += count
            if time.monotonic() > due:
                if bar is None:
                    bar = stack.enter_context(new_bar(on_stderr=True))
                    bar.add_task(printable(doing), total=total or None, status="")
                bar.update(bar.task_ids[0], completed=done)
                due = time.monotonic() + 0.1

        yield advance
