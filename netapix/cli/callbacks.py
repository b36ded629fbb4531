"""The two ways in which `netapix train` shows its progress: lines for a pipe or a file, and a bar for a terminal.

A *burst* is several updates whose losses are reported together. As in the log, "error" means a mean loss.
"""

import contextlib
import math
import time
from typing import NamedTuple

from netapix.cli.output import print_note, print_text
from netapix.cli.progress import new_bar
from netapix.errors import pluralize
from netapix.formats.log import Epoch
from netapix.training.job import Score
from netapix.training.loop import Callback, Run

SMOOTHING_UPDATES = 20  # the bar's loss is averaged over about this many updates
MIN_LINE_SECONDS = 0.1  # between two epochs' lines; tiny epochs would flood the screen, and the log has them all


class LogPrinter(Callback):
    """Prints the lines of the log, as the original C program did. With `quiet`, it prints only the epoch lines."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet

    def on_updates(self, lines: str, losses: list[float], rate: float) -> None:
        if not self._quiet:
            print(lines, end="", flush=True)

    def on_epoch_end(self, epoch: Epoch, training_loss: float, validated: bool) -> None:
        if validated:
            print(epoch.line(), end="", flush=True)
        else:
            print_note(f"Epoch {epoch.number}: training error {training_loss:.6f}")


class _Timestamp(NamedTuple):
    time: float
    iteration: int


class ProgressDisplay(Callback):
    """Shows the model, a progress bar, and a line for each epoch. Closing the `stack` removes the bar."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._smoothed_loss = math.nan
        self._line_printed_at = 0.0
        self._first_burst: _Timestamp | None = None

    def on_train_begin(self, run: Run) -> None:
        self._run = run
        job = run.job
        backend = job.training_objective.backend
        device = pluralize(backend.threads, "thread") if backend.name == "cpu" else backend.name
        samples = pluralize(job.batches.split.train_size, "sample")
        print_text(f"{job.model}\n\nTraining on {samples}, validating on {job.validation_size:,}; {device}.")
        self._bar = self._stack.enter_context(new_bar(on_stderr=False))
        self._task = self._bar.add_task("Starting", total=run.schedule.total, completed=run.state.iteration, status="")

    def on_updates(self, lines: str, losses: list[float], rate: float) -> None:
        state = self._run.state
        batches_per_epoch = self._run.job.batches.per_epoch
        iteration = state.iteration + len(losses)  # the state has not counted this burst yet
        status = f"loss {self._smooth(losses):.4f}"
        if rate:  # the learning rate, which L-BFGS reports as 0
            status += f"  rate {rate:.2g}"
        status += f"  {self._samples_per_second(iteration):,.0f} samples/s"

        description = f"Epoch {state.epoch + 1}"
        total = self._run.schedule.total
        if total:
            description += f"/{math.ceil(total / batches_per_epoch)}"
            completed = iteration
        else:  # with no set length, the bar shows the progress of the current epoch
            total = batches_per_epoch
            completed = state.batch + len(losses)
            if state.batch == 0:
                self._bar.reset(self._task, total=total)
        self._bar.update(self._task, description=description, completed=completed, total=total, status=status)

    def on_epoch_end(self, epoch: Epoch, training_loss: float, validated: bool) -> None:
        if time.monotonic() - self._line_printed_at < MIN_LINE_SECONDS:
            return
        self._line_printed_at = time.monotonic()
        run = self._run
        line = f"Epoch {epoch.number:>3}  training {training_loss:.6f}"
        if validated:
            line += f"  validation {epoch.loss:.6f}"
        if epoch.accuracy is not None:
            line += f"  accuracy {epoch.accuracy:.2%}"
        score = Score(epoch.loss, epoch.accuracy)
        every_epoch_is_best = run.job.settings.best == "last"
        if not every_epoch_is_best and run.is_improvement(score, run.state):
            line += "  best so far"
        print_text(line)

    def on_refit(self, done: int, total: int) -> None:
        self._bar.update(self._task, description="Again, on all samples", completed=done, total=total, status="")

    def _smooth(self, losses: list[float]) -> float:
        """Add a burst's losses to the moving average of the loss, and return the new average."""
        mean = sum(losses) / len(losses)
        if math.isnan(self._smoothed_loss):
            self._smoothed_loss = mean
        else:
            weight = min(1, len(losses) / SMOOTHING_UPDATES)
            self._smoothed_loss += weight * (mean - self._smoothed_loss)
        return self._smoothed_loss

    def _samples_per_second(self, iteration: int) -> float:
        """The speed since the end of the first burst, which may have included compiling."""
        now = time.monotonic()
        if self._first_burst is None:
            self._first_burst = _Timestamp(now, iteration)
        samples = (iteration - self._first_burst.iteration) * self._run.job.batches.batch_size
        return samples / max(now - self._first_burst.time, 1e-9)
