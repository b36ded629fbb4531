"""Runs `netapix train`: joins the ranks, ends cleanly on a signal or a failing rank, and prints the outcome.

A *rank* is one MPI process of the run, and the *leader* is rank 0. Without `mpiexec` there is only one.
"""

import contextlib
import math
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from netapix import notices
from netapix.cli.callbacks import LogPrinter, ProgressDisplay
from netapix.cli.output import print_error, print_note, print_table
from netapix.cli.process import EXIT_INTERRUPTED, handling_signals
from netapix.cli.shell import format_command
from netapix.errors import NetapixError, pluralize
from netapix.streams import meter
from netapix.training import folder
from netapix.training.loop import INTERRUPTED, Callback, Run, RunSummary
from netapix.training.ranks import Ranks, init_ranks
from netapix.training.request import Request
from netapix.training.session import open_run

SIGNAL_ECHO_SECONDS = 0.5  # wrappers such as `timeout` and `mpiexec` can deliver one signal twice within this time
NON_LEADER_DELAY_SECONDS = 2  # most errors strike every rank, and the leader's report is enough if it comes first


def run_supervised(request: Request, out: Path, resume: bool, quiet: bool, profile: bool) -> None:
    """Train on this rank. Only the leader prints."""
    ranks = init_ranks()
    if not ranks.is_leader:
        notices.listener = None
        meter.set(None)
    layer_times = None
    with _aborting_all_ranks_on_error(ranks):
        display = contextlib.ExitStack()
        callback = _choose_callback(ranks, quiet, display)
        with open_run(request, out, resume, callback, ranks) as run:
            with display, _stopping_on_signals(callback):
                summary = run.train()
            if profile and run.steps:  # the training steps that have run, by shape
                layer_times = run.steps[max(run.steps)].profile()
    if ranks.is_leader:
        _print_summary(summary, out)
        if layer_times:
            _print_profile(run, layer_times)
    if summary.reason == INTERRUPTED:
        raise click.exceptions.Exit(EXIT_INTERRUPTED)


def _choose_callback(ranks: Ranks, quiet: bool, display: contextlib.ExitStack) -> Callback:
    if not ranks.is_leader:
        return Callback()
    if sys.stdout.isatty() and not quiet:
        return ProgressDisplay(display)
    return LogPrinter(quiet)


@contextlib.contextmanager
def _stopping_on_signals(callback: Callback) -> Iterator[None]:
    """Have Ctrl-C and SIGTERM ask the run to save and stop. A second Ctrl-C raises at once."""
    first_signal_at = math.inf

    def handle(number: int, frame: object) -> None:
        nonlocal first_signal_at
        if number == signal.SIGINT and time.monotonic() > first_signal_at + SIGNAL_ECHO_SECONDS:
            raise KeyboardInterrupt
        callback.interrupted = True
        first_signal_at = min(first_signal_at, time.monotonic())

    with handling_signals(handle):
        yield


@contextlib.contextmanager
def _aborting_all_ranks_on_error(ranks: Ranks) -> Iterator[None]:
    """On an error in this rank, print it and abort all ranks, since the others would wait for ever."""
    try:
        yield
    except BaseException as error:
        if ranks.size == 1:
            raise
        if not ranks.is_leader:
            time.sleep(NON_LEADER_DELAY_SECONDS)
        if isinstance(error, NetapixError | OSError | MemoryError):
            print_error(error)
        elif not isinstance(error, KeyboardInterrupt):
            traceback.print_exc()
        time.sleep(0.2)  # for the MPI launcher to forward the message
        ranks.abort(EXIT_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


def _print_summary(summary: RunSummary, out: Path) -> None:
    state = summary.state
    print_note(f"Stopped after {pluralize(state.iteration, 'iteration')}: {summary.reason}.")
    if summary.reason == INTERRUPTED:
        arguments = [argument for argument in sys.argv[1:] if argument != "--resume"]
        print_note(f"The run is saved in {out}. To go on: {format_command(*arguments, '--resume')}")
        return
    part = "validation" if summary.validated else "training"
    scores = f"{part} error {state.best_error:.6f}"
    if not math.isnan(state.best_accuracy):
        scores += f", accuracy {state.best_accuracy:.2%}" + (" without the threshold" if summary.has_threshold else "")
    if summary.refitted:
        print_note(
            f"Epoch {state.best_epoch} was the best ({scores}). "
            f"The network was then trained that long on all samples, and is in {out / folder.BEST}"
        )
    else:
        print_note(f"The best weights, from epoch {state.best_epoch} ({scores}), are in {out / folder.BEST}")


def _print_profile(run: Run, layer_times: dict[str, float]) -> None:
    """Print each layer's time in one update, its share of the total, and its GFLOP/s."""
    graph = run.job.model.network.graph
    shape = max(run.steps)
    samples_per_rank = shape.batch_size / run.job.ranks.size
    flops_by_layer = Counter(
        {graph.title(vertex): count for vertex, count in graph.training_flops(shape.length).items()}
    )
    total_seconds = sum(layer_times.values())

    def format_row(label: str, seconds: float, flops: float) -> list[str]:
        gflops = f"{flops * samples_per_rank / seconds / 1e9:.1f}" if flops else ""
        return [label, f"{1e3 * seconds:.3f}", f"{seconds / total_seconds:.0%}", gflops]

    rows = [["", "ms", "share", "GFLOP/s"]]
    rows += [format_row(label, seconds, flops_by_layer[label]) for label, seconds in layer_times.items()]
    rows.append(format_row("one update", total_seconds, sum(flops_by_layer[label] for label in layer_times)))
    print_table(rows)
