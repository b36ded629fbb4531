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

DELAY_SECONDS = 0.4  # before a bar appears
UPDATE_SECONDS = 0.1


def new_bar(on_stderr: bool) -> "Progress":
    """A rich progress bar with a description, the percentage, a `status` field, and the time left."""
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
def delayed_bar(description: str, total: int) -> Iterator[Advance]:
    """A progress bar that appears only after DELAY_SECONDS. The command line installs it as the `streams.Meter`."""
    with contextlib.ExitStack() as stack:
        bar = None
        done = 0
        next_update = time.monotonic() + DELAY_SECONDS

        def advance(count: int) -> None:
            nonlocal bar, done, next_update
            done += count
            if time.monotonic() > next_update:
                if bar is None:
                    bar = stack.enter_context(new_bar(on_stderr=True))
                    bar.add_task(printable(description), total=total or None, status="")
                bar.update(bar.task_ids[0], completed=done)
                next_update = time.monotonic() + UPDATE_SECONDS

        yield advance
