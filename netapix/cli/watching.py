"""What the user sees of a run, and how it ends on a signal or a failing rank."""

import contextlib
import math
import shlex
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from netapix import notices
from netapix.cli.bars import new_bar
from netapix.cli.output import complain, say, say_table, tell
from netapix.cli.process import handling_signals
from netapix.errors import NetapixError, counted
from netapix.formats.log import Epoch
from netapix.streams import meter
from netapix.training import folder
from netapix.training.job import Score
from netapix.training.loop import INTERRUPTED, Callback, Run, Summary
from netapix.training.ranks import Ranks, join_ranks
from netapix.training.request import Request
from netapix.training.session import open_run


class _Lines(Callback):
    """The classic log, for a pipe or a file."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def stepped(self, lines: str, errors: list[float], rate: float) -> None:
        if not self._quiet:
            print(lines, end="", flush=True)

    def epoch_ended(self, epoch: Epoch, training_error: float, validated: bool) -> None:
        if validated:
            print(epoch.line(), end="", flush=True)
        else:
            tell(f"Epoch {epoch.number}: training error {training_error:.6f}")


class _Screen(Callback):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._error = math.nan
        self._shown_at = 0.0

    def started(self, run: Run) -> None:
        job = run.job
        self._run = run
        held = sum(len(rows) for rows, _ in job.held_out(0))
        backend = job.training.backend
        where = counted(backend.threads, "thread") if backend.name == "cpu" else backend.name
        say(
            f"{job.model}\n\nTraining on {counted(job.batches.split.trained, 'sample')}, validating on {held:,}; "
            f"{where}."
        )
        self._bar = self._stack.enter_context(new_bar(on_stderr=False))
        self._task = self._bar.add_task(
            "Starting", total=run.schedule.total, completed=run.position.iteration, status=""
        )
        self._start: tuple[float, int] | None = None

    def stepped(self, lines: str, errors: list[float], rate: float) -> None:
        position = self._run.position
        batches = self._run.job.batches
        total = self._run.schedule.total
        done = position.iteration + len(errors)
        now = time.monotonic()
        weight = min(1, len(errors) / 20)
        mean = sum(errors) / len(errors)
        self._error = mean if math.isnan(self._error) else self._error + weight * (mean - self._error)
        self._start = self._start or (now, done)  # the first update may include compiling
        speed = (done - self._start[1]) * batches.size / max(now - self._start[0], 1e-9)
        status = f"loss {self._error:.4f}" + (f"  rate {rate:.2g}" if rate else "") + f"  {speed:,.0f} samples/s"
        epochs = f"/{math.ceil(total / batches.per_epoch)}" if total else ""
        # With no set length, the bar is that of the epoch.
        completed, total = (done, total) if total else (position.batch + len(errors), batches.per_epoch)
        if not self._run.schedule.total and position.batch == 0:
            self._bar.reset(self._task, total=total)
        self._bar.update(
            self._task,
            description=f"Epoch {position.epoch + 1}{epochs}",
            completed=completed,
            total=total,
            status=status,
        )

    def epoch_ended(self, epoch: Epoch, training_error: float, validated: bool) -> None:
        if time.monotonic() - self._shown_at < 0.1:  # tiny epochs would flood the screen; the log has them all
            return
        self._shown_at = time.monotonic()
        validation = (f"  validation {epoch.error:.6f}" if validated else "") + (
            f"  accuracy {epoch.accuracy:.2%}" if epoch.accuracy is not None else ""
        )
        best = (
            "  best so far"
            if self._run.job.settings.best != "last"
            and self._run.improves(Score(epoch.error, epoch.accuracy), self._run.position)
            else ""
        )
        say(f"Epoch {epoch.number:>3}  training {training_error:.6f}{validation}{best}")


def supervise(request: Request, out: Path, resume: bool, quiet: bool, profile: bool) -> None:
    ranks = join_ranks()
    if not ranks.leads:
        notices.listener = None
        meter.set(None)
    with _ending_together(ranks), contextlib.ExitStack() as stack:
        on_screen = sys.stdout.isatty() and not quiet
        screen = stack.enter_context(contextlib.ExitStack())
        callback = Callback() if not ranks.leads else _Screen(screen) if on_screen else _Lines(quiet)

        run = stack.enter_context(open_run(request, out, resume, callback, ranks))
        with screen, _signals(callback):
            summary = run.train()
        times = max(run.steps.items())[1].profile() if profile and run.steps else None
    if ranks.leads:
        _report(summary, out)
        if times:
            _report_profile(run, times)
    if summary.reason == INTERRUPTED:
        raise click.exceptions.Exit(130)


@contextlib.contextmanager
def _signals(callback: Callback) -> Iterator[None]:
    """Ctrl-C and SIGTERM ask a watched run to save and stop. A second Ctrl-C raises."""
    first = math.inf

    def handle(number: int, frame: object) -> None:
        nonlocal first
        # Wrappers such as `timeout` and `mpiexec` can deliver one signal twice in quick succession.
        if number == signal.SIGINT and time.monotonic() > first + 0.5:
            raise KeyboardInterrupt
        callback.interrupted = True
        first = min(first, time.monotonic())

    with handling_signals(handle):
        yield


@contextlib.contextmanager
def _ending_together(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if ranks.size == 1:
            raise
        # Most errors strike every rank, and the leader's report is enough if it comes first.
        time.sleep(0 if ranks.leads else 2)
        if isinstance(error, NetapixError | OSError | MemoryError):
            complain(error)
        elif not isinstance(error, KeyboardInterrupt):
            traceback.print_exc()
        time.sleep(0.2)  # for the launcher to pass that on
        ranks.abort(130 if isinstance(error, KeyboardInterrupt) else 1)


def _report(summary: Summary, out: Path) -> None:
    position = summary.position
    tell(f"Stopped after {counted(position.iteration, 'iteration')}: {summary.reason}.")
    if summary.reason == INTERRUPTED:
        command = shlex.join(["netapix", *(word for word in sys.argv[1:] if word != "--resume"), "--resume"])
        tell(f"The run is saved in {out}. To go on: {command}")
        return
    accuracy = "" if math.isnan(position.best_accuracy) else f", accuracy {position.best_accuracy:.2%}"
    error = f"{'validation' if summary.validated else 'training'} error {position.best_error:.6f}"
    tell(f"The best weights, from epoch {position.best_epoch} ({error}{accuracy}), are in {out / folder.BEST}")


def _report_profile(run: Run, times: dict[str, float]) -> None:
    graph = run.job.model.network.graph
    batch = max(run.steps) / run.job.ranks.size
    operations = Counter({graph.title(vertex): count for vertex, count in graph.training_operations().items()})
    total = sum(times.values())
    rows = [(label, seconds, operations[label]) for label, seconds in times.items()] + [
        ("one update", total, operations.total())
    ]
    say_table(
        [
            ("", "ms", "share", "GFLOP/s"),
            *(
                (
                    label,
                    f"{1e3 * seconds:.3f}",
                    f"{seconds / total:.0%}",
                    f"{count * batch / seconds / 1e9:.1f}" if count else "",
                )
                for label, seconds, count in rows
            ),
        ]
    )
