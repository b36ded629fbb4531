"""The training loop."""

import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices, optim
from netapix.backends.memory import Pool
from netapix.backends.types import Array
from netapix.errors import TrainingError
from netapix.formats import log
from netapix.training import checkpoint, folder
from netapix.training.checkpoint import Checkpoint, Position
from netapix.training.diagnosis import diagnose, lower_rate
from netapix.training.job import Job
from netapix.training.objective import Score
from netapix.training.schedule import Schedule
from netapix.training.step import LONGEST_BURST, Step

BURST_SECONDS = 0.05  # between looks at the losses, the screen and the keyboard
CHECKPOINT_SECONDS = 60
DEFAULT_PATIENCE = 10
INTERRUPTED = "it was interrupted"


class Watcher:
    """Follows a run on its leading rank. Setting `interrupted` makes the run save and stop."""

    interrupted = False

    def started(self, run: "Run") -> None:
        pass

    def stepped(self, lines: str, errors: list[float], rate: float) -> None:
        pass

    def epoch_ended(self, epoch: log.Epoch, training_error: float, validated: bool) -> None:
        pass


class Summary(NamedTuple):
    reason: str
    position: Position
    validated: bool


class Run:
    """Trains a job. With an output folder `out`, which the caller has locked, it also logs and saves."""

    def __init__(self, job: Job, out: Path | None, watcher: Watcher) -> None:
        self.job, self.watcher = job, watcher
        self.out = out if job.ranks.leads else None
        self.schedule = Schedule(job.settings, job.batches.per_epoch)
        self.position = Position(job.settings.rate)
        self.validates = len(job.held_out(0)) > 0
        self.best = job.model._arrays()
        self.steps: dict[int, Step] = {}  # by batch size
        self._weights = [slot.value.data for slot in job.model.network._wiring.owners()]
        self._make_optimizer()
        self._pool, self._burst, self._warned = Pool(), 1, False
        self._log: folder.LogFile | None = None
        self._saved_at, self._saving_took, self._best_is_saved = time.monotonic(), 0.0, False

    def begin(self) -> None:
        """Start a new run, setting any earlier one aside."""
        if out := self.out:
            weights = self.job.request.weights
            parameters = self.job.config_bytes(), (weights.name, weights.read_bytes()) if weights else None
            if home := folder.set_aside(out):
                notices.note(f"Moved the earlier run to {home}")
            folder.keep_parameters(out, *parameters)
            self.job.model._save(out / "0.npw")
            self._log = folder.LogFile(out / folder.LOG, 0)
        self._save()

    def resume(self, saved: Checkpoint) -> None:
        buffers, backend = self._buffers(), self.job.training.backend
        arrays = saved.arrays_for(self.job, [*self.best, *buffers])
        self.best, self.position = arrays[: len(self.best)], saved.position
        for array, buffer in zip(arrays[len(self.best) :], buffers, strict=True):
            backend.write(array, buffer)
        if self.out:
            self._log = folder.LogFile(self.out / folder.LOG, self.position.log_size)

    def train(self) -> Summary:
        """Go on until there is a reason to stop. The model is left with the last weights, and `best` with the best."""
        self.watcher.started(self)
        reason = self._train()
        self._save()
        position = self.position
        if reason != INTERRUPTED:
            self._warn_if_dead()
            if position.batch:
                # The end of the last epoch stays open, in case the run is resumed, so only `best` learns of this.
                position = Position(**vars(position))
                self._consider(self._score(), position, position.epoch + 1)
                self._save_best()
        return Summary(reason, position, self.validates)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def burst(self) -> int:
        """Make a moment's worth of updates within the epoch, do what is due after them, and return their number."""
        job, position, started = self.job, self.position, time.perf_counter()
        picks, seeds = job.batches.take(position.epoch, position.batch, self._burst_length())
        step = self._step(picks.shape[1])
        count = min(len(picks), step.longest)
        rates = self.schedule.rates(position.rate, position.iteration, count)
        errors = step.run(
            picks[:count], seeds[:count], self._optimizer._pace(rates, position.iteration + 1 + np.arange(count))
        )
        self._record(errors, float(rates[-1]))
        self._burst = max(
            1, min(4 * self._burst, int(BURST_SECONDS * count / (time.perf_counter() - started)), LONGEST_BURST)
        )
        self._after_updates()
        return count

    def _make_optimizer(self) -> None:
        settings, parameters = self.job.settings, self.job.model.network.parameters()
        (l1, l2), rate, clip = settings.penalties, settings.rate, settings.clip or None
        if settings.learning == "adamw":
            decay = 0.01 if settings.decay is None else settings.decay
            self._optimizer: optim.Optimizer = optim.AdamW(
                parameters, rate, weight_decay=decay, l1=l1, l2=l2, clip=clip
            )
        elif settings.learning == "adam":
            self._optimizer = optim.Adam(parameters, rate, weight_decay=l2, l1=l1, clip=clip)
        else:
            kind: type[optim.SGD | optim.Gradient | optim.RMSProp]
            kind = (
                optim.SGD
                if settings.learning == "sgd"
                else optim.RMSProp
                if settings.learning == "rmsprop"
                else optim.Gradient
            )
            self._optimizer = kind(parameters, rate, momentum=settings.momentum, weight_decay=l2, l1=l1, clip=clip)

    def _buffers(self) -> list[Array]:
        return [*self._weights, *self._optimizer._memory()]

    def _step(self, batch: int) -> Step:
        job = self.job
        if batch not in self.steps:
            summed = job.settings.learning == "gradient"
            self.steps[batch] = Step(
                job.training, self._optimizer, job.ranks, batch, summed, job.class_weights, self._pool
            )
        return self.steps[batch]

    def _train(self) -> str:
        while not (reason := self._reason_to_stop()):
            self.burst()
        return reason

    def _burst_length(self) -> int:
        """How many updates to make before something else is due. Where bursts end never changes a result."""
        done, backup, total = self.position.iteration, self.job.settings.backup, self.schedule.total
        ends = [
            done + self._burst,
            total or math.inf,
            max(1, math.ceil(done / backup)) * backup + 1 if backup else math.inf,
        ]
        return self.job.ranks.from_leader(int(min(ends)) - done)

    def _record(self, errors: list[float], rate: float) -> None:
        position = self.position
        sound = (
            len(errors)
            if math.isfinite(sum(errors))
            else next(index for index, error in enumerate(errors) if not math.isfinite(error))
        )
        lines = log.step_lines(position.iteration, errors[: sound + 1])
        self._write(lines)
        self.watcher.stepped(lines, errors[: sound + 1], rate)
        if sound < len(errors):
            raise self._diverged(f"the loss is {errors[sound]} at iteration {position.iteration + sound}")
        if position.iteration == 0:
            position.previous_error = errors[0]
        position.iteration += len(errors)
        position.batch += len(errors)
        for error in errors:  # one by one, so that the sum does not depend on the bursts
            position.error_sum += error

    def _after_updates(self) -> None:
        position, backup = self.position, self.job.settings.backup
        last = position.iteration - 1
        backing_up = backup and last > 0 and last % backup == 0
        if backing_up and self.out:
            self.job.model._save(self.out / f"{last}.npw", self._finite_weights())
        epoch_over = position.batch == self.job.batches.per_epoch
        if epoch_over:
            self._end_epoch()
        # Epochs can last microseconds, so saving is held to a small share of the time.
        waited = time.monotonic() - self._saved_at
        if waited > CHECKPOINT_SECONDS or ((epoch_over or backing_up) and waited > 10 * self._saving_took):
            self._save()

    def _end_epoch(self) -> None:
        position = self.position
        score, training_error = self._score(), position.error_sum / position.batch
        rate = (
            float(self.schedule.rates(position.rate, position.iteration - 1, 1)[0])
            if self.job.settings.learning != "lbfgs"
            else None
        )
        position.epoch, position.batch, position.error_sum = position.epoch + 1, 0, 0.0
        epoch = log.Epoch(position.epoch, position.iteration - 1, *score, rate)
        if self.validates:
            self._write(epoch.line())
        self.watcher.epoch_ended(epoch, training_error, self.validates)
        self._consider(score, position, position.epoch)
        position.rate = self.schedule.adapted(position.rate, score.error, position.previous_error)
        position.previous_error = score.error
        if position.epoch.bit_count() == 1 and position.iteration >= 100:
            self._warn_if_dead()

    def _score(self) -> Score:
        """Without a held-out part, the epoch's mean training error stands in."""
        job, position = self.job, self.position
        if not self.validates:
            return Score(position.error_sum / position.batch, None)
        score = job.validating.score(job.held_out(position.epoch), job.ranks)
        if not math.isfinite(score.error):
            raise self._diverged(f"the validation loss is {score.error} after iteration {position.iteration - 1}")
        return score

    def _consider(self, score: Score, position: Position, epoch: int) -> None:
        if score.error < position.best_error:
            self.best, self._best_is_saved = self._finite_weights(), False
            position.best_error, position.best_epoch = score.error, epoch
            position.best_accuracy = math.nan if score.accuracy is None else score.accuracy

    def _reason_to_stop(self) -> str | None:
        settings, position = self.job.settings, self.position
        patience = settings.patience or (DEFAULT_PATIENCE if self.schedule.total is None else None)
        if self.schedule.total is not None and position.iteration >= self.schedule.total:
            return "it has run its length"
        if settings.accuracy is not None and position.best_error <= settings.accuracy:
            return f"the error is down to accuracy={settings.accuracy:g}"
        if patience and position.epoch - position.best_epoch >= patience:
            return f"the error has not fallen for {patience} epoch{'s' * (patience > 1)}"
        return INTERRUPTED if self.job.ranks.add_up(np.array([self.watcher.interrupted], np.int32))[0] else None

    def _warn_if_dead(self) -> None:
        if not self._warned and self.job.ranks.leads and (finding := diagnose(self.job)):
            self._warned = True
            notices.warn(f"{self.job.source}: {finding}")

    def _diverged(self, finding: str) -> TrainingError:
        if self.position.best_epoch:
            self._save_best()
        kept = f". The last good weights are in {self.out / folder.LAST}" if self.out else ""
        return TrainingError(
            f"{self.job.source}: {finding}, which is not finite; {lower_rate(self.job)}, or set clip=1{kept}"
        )

    def _finite_weights(self) -> list[Array]:
        arrays = self.job.model._arrays()
        if not all(np.isfinite(array).all() for array in arrays):
            raise self._diverged(f"a weight is NaN or infinite after iteration {self.position.iteration - 1}")
        return arrays

    def _write(self, lines: str) -> None:
        if self._log:
            self._log.write(lines)

    def _save(self) -> None:
        """The state is written last and stands alone. Files that are ahead of it are written again, the same."""
        started, weights = time.monotonic(), self._finite_weights()
        if self.out and self._log:
            self.job.model._save(self.out / folder.LAST, weights)
            if self.position.best_epoch:
                self._save_best()
            self._save_state(weights)
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - started

    def _save_state(self, weights: list[Array]) -> None:
        assert self.out and self._log
        self.position.log_size = self._log.settle()
        memory = map(self.job.training.backend.to_numpy, self._buffers()[len(weights) :])
        checkpoint.save(self.out / folder.STATE, self.job, self.position, [*self.best, *weights, *memory])

    def _save_best(self) -> None:
        if self.out and not self._best_is_saved:
            self.job.model._save(self.out / folder.BEST, self.best)
            self._best_is_saved = True
