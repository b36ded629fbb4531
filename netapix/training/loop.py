"""The training loop."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import notices, optim
from netapix.backends.types import Array
from netapix.data import seen
from netapix.errors import TrainingError, counted
from netapix.formats import log
from netapix.model.model import Model
from netapix.training import checkpoint, folder
from netapix.training.averaging import Average, changing_buffers
from netapix.training.batches import Batch
from netapix.training.checkpoint import Checkpoint, Position
from netapix.training.diagnosis import diagnose, lower_rate
from netapix.training.job import Job, Score
from netapix.training.schedule import Schedule
from netapix.training.step import LONGEST_BURST, Step

BURST_SECONDS = 0.05  # between looks at the losses, the screen and the keyboard
CHECKPOINT_SECONDS = 60
HEAVY_BYTES = 2**23  # of weights that never change: more are not written again with every checkpoint
HEAVY_SECONDS = 600  # between two saves of the model files that hold them
DEFAULT_PATIENCE = 10
INTERRUPTED = "it was interrupted"


class Callback:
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


def optimizer_for(job: Job) -> optim.Optimizer:
    settings = job.settings
    parameters = job.model.network.parameters()
    l1, l2 = settings.penalties
    rate = settings.rate
    clip = settings.clip or None
    if settings.learning == "adamw":
        decay = 0.01 if settings.decay is None else settings.decay
        return optim.AdamW(parameters, rate, weight_decay=decay, l1=l1, l2=l2, clip=clip)
    if settings.learning == "adam":
        return optim.Adam(parameters, rate, weight_decay=l2, l1=l1, clip=clip)
    kind: Any = {"sgd": optim.SGD, "rmsprop": optim.RMSProp, "gradient": optim.Gradient}[settings.learning]
    return kind(parameters, rate, momentum=settings.momentum, weight_decay=l2, l1=l1, clip=clip)


class Run:
    """Trains a job. With an output folder `out`, which the caller has locked, it also logs and saves."""

    def __init__(self, job: Job, out: Path | None, callback: Callback) -> None:
        self.job = job
        self.callback = callback
        self._backend = job.training.backend
        self.out = out if job.ranks.leads else None
        self.schedule = Schedule(job.settings, job.batches.per_epoch)
        self.position = Position(job.settings.rate)
        self.validates = any(len(rows) for rows, _ in job.held_out(0))
        self.steps: dict[int, Step] = {}  # by batch size
        self._weights = changing_buffers(job.model)
        self._average = Average(job.model, job.settings.average) if job.settings.average else None
        self.best = self.latest()
        self._fixed = {name: slot.value for name, slot in job.model.slots.items() if name not in self._weights}
        self._heavy = 4 * sum(tensor.size for tensor in self._fixed.values()) > HEAVY_BYTES
        self._pool = self._backend.new_pool()
        self._burst = 1
        self._warned = False
        self._log: folder.LogFile | None = None
        self._saved_at = self._models_saved_at = time.monotonic()
        self._saving_took = 0.0
        self._best_is_saved = False
        self._prepare()

    def latest(self) -> dict[str, Array]:
        """A copy of the weights that change, or of their average if one is kept."""
        arrays = self._on_host(self._average.buffers if self._average else self._weights)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged(f"a weight is NaN or infinite after iteration {self.position.iteration - 1}")
        return arrays

    def begin(self) -> None:
        """Start a new run, setting any earlier one aside."""
        if out := self.out:
            weights = self.job.request.weights
            parameters = self.job.config_bytes(), (weights.name, weights.read_bytes()) if weights else None
            if home := folder.set_aside(out):
                notices.note(f"Moved the earlier run to {home}")
            folder.keep_parameters(out, *parameters)
            self.job.model.save(out / folder.FIRST)
            self._log = folder.LogFile(out / folder.LOG, 0)
        self._save()

    def resume(self, saved: Checkpoint) -> None:
        """The job has put the saved weights in place."""

        def group(name: str, buffers: dict[str, Array]) -> dict[str, Array]:
            return saved.group(name, {own: buffer.shape for own, buffer in buffers.items()}, self.job.model)

        self.best = group("best", self._weights)
        self.position = saved.position
        for name, buffers in self._state().items():
            for own, values in group(name, buffers).items():
                self._backend.write(values, buffers[own])
        if self.out:
            self._log = folder.LogFile(self.out / folder.LOG, self.position.log_size)

    def train(self) -> Summary:
        """Go on until there is a reason to stop. The model is left with the last weights, and `best` with the best."""
        self.callback.started(self)
        reason = self._train()
        self._save(final=True)
        position = self.position
        if reason != INTERRUPTED:
            if self.out:
                seen.write(self.out, self.job.samples)
            self._warn_if_dead()
            if position.batch:
                # The end of the last epoch stays open, in case the run is resumed, so only `best` learns of this.
                position = Position(**vars(position))
                self._consider(self._score(), position, position.epoch + 1)
                self._save_best()
        return Summary(reason, position, self.validates)

    def improves(self, score: Score, position: Position) -> bool:
        rule = self.job.settings.best
        if rule == "accuracy" and score.accuracy is not None and position.best_epoch:
            return (score.accuracy, -score.error) > (position.best_accuracy, -position.best_error)
        return rule == "last" or score.error < position.best_error

    def kept_model(self) -> Model:
        """The job's model, given the best weights if samples were held out, and else the latest."""
        for name, values in (self.best if self.validates else self.latest()).items():
            self.job.model.slots[name].value.data = values
        return self.job.model

    def close(self) -> None:
        if self._log:
            self._log.close()

    def burst(self) -> int:
        """Make a moment's worth of updates within the epoch, do what is due after them, and return their number."""
        job = self.job
        position = self.position
        started = time.perf_counter()
        batches, seeds = job.batches.take(position.epoch, position.batch, self._burst_length())
        step = self._step(batches)
        count = min(len(seeds), step.longest)
        rates = self.schedule.rates(position.rate, position.iteration, count)
        errors = step.run(batches, seeds, rates, position.iteration)
        for file in job.files:
            file.check()
        if not math.isfinite(sum(errors)):
            # A replay cannot raise. If the samples are to blame, as a token out of range is, an eager pass says so.
            list(job.training.answers(batches.rows[np.isfinite(errors).argmin()].ravel()))
        self._record(errors, float(rates[-1]))
        fitting = int(BURST_SECONDS * count / (time.perf_counter() - started))
        self._burst = max(1, min(4 * self._burst, fitting, LONGEST_BURST))
        self._after_updates()
        return count

    def _prepare(self) -> None:
        """The step is recorded at once, so that whatever is wrong with it shows before the folder is touched."""
        self._optimizer = optimizer_for(self.job)
        self._step(self.job.batches.take(0, 0, 1)[0])

    def _state(self) -> dict[str, dict[str, Array]]:
        """Besides the weights, by group."""
        state = {"optimizer": {str(index): buffer for index, buffer in enumerate(self._optimizer.state())}}
        return state | {"average": self._average.buffers} if self._average else state

    def _on_host(self, buffers: dict[str, Array]) -> dict[str, Array]:
        return {name: self._backend.to_numpy(buffer) for name, buffer in buffers.items()}

    def _step(self, like: Batch) -> Step:
        if (size := like.rows.shape[2]) not in self.steps:
            self.steps[size] = Step(self.job, self._optimizer, self._average, like, self._pool)
        return self.steps[size]

    def _train(self) -> str:
        while not (reason := self._reason_to_stop()):
            self.burst()
        return reason

    def _burst_length(self) -> int:
        """How many updates to make before something else is due. Where bursts end never changes a result."""
        done = self.position.iteration
        backup = self.job.settings.backup
        total = self.schedule.total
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
        self.callback.stepped(lines, errors[: sound + 1], rate)
        if sound < len(errors):
            raise self._diverged(f"the loss is {errors[sound]} at iteration {position.iteration + sound}")
        if position.iteration == 0:
            position.previous_error = errors[0]
        position.iteration += len(errors)
        position.batch += len(errors)
        for error in errors:  # one by one, so that the sum does not depend on the bursts
            position.error_sum += error

    def _after_updates(self) -> None:
        position = self.position
        backup = self.job.settings.backup
        last = position.iteration - 1
        backing_up = backup and last > 0 and last % backup == 0
        if backing_up and self.out:
            self.job.model.save(self.out / f"{last}.npw", self.latest())
        epoch_over = position.batch == self.job.batches.per_epoch
        if epoch_over:
            self._end_epoch()
        # Epochs can last microseconds, so saving is held to a small share of the time.
        waited = time.monotonic() - self._saved_at
        if waited > CHECKPOINT_SECONDS or ((epoch_over or backing_up) and waited > 10 * self._saving_took):
            self._save()

    def _end_epoch(self) -> None:
        position = self.position
        score = self._score()
        training_error = position.error_sum / position.batch
        rate = (
            float(self.schedule.rates(position.rate, position.iteration - 1, 1)[0])
            if self.job.settings.learning != "lbfgs"
            else None
        )
        position.epoch = position.epoch + 1
        position.batch = 0
        position.error_sum = 0.0
        epoch = log.Epoch(position.epoch, position.iteration - 1, score.error, score.accuracy, rate)
        if self.validates:
            self._write(epoch.line())
        self.callback.epoch_ended(epoch, training_error, self.validates)
        self._consider(score, position, position.epoch)
        position.rate = self.schedule.adapted(position.rate, score.error, position.previous_error)
        position.previous_error = score.error
        if position.epoch.bit_count() == 1 and position.iteration >= 100:
            self._warn_if_dead()

    def _score(self) -> Score:
        """Without a held-out part, the epoch's mean training error stands in."""
        job = self.job
        position = self.position
        if not self.validates:
            return Score(position.error_sum / position.batch, None)
        with self._average.in_place_of_the_weights() if self._average else contextlib.nullcontext():
            score = job.score(position.epoch)
        if not math.isfinite(score.error):
            raise self._diverged(f"the validation loss is {score.error} after iteration {position.iteration - 1}")
        return score

    def _consider(self, score: Score, position: Position, epoch: int) -> None:
        if self.improves(score, position):
            self.best = self.latest()
            self._best_is_saved = False
            for name in self.job.calibrated:
                self.best[name] *= score.factor
            position.best_error = score.error
            position.best_epoch = epoch
            position.best_accuracy = math.nan if score.accuracy is None else score.accuracy

    def _reason_to_stop(self) -> str | None:
        settings = self.job.settings
        position = self.position
        patience = settings.patience or (DEFAULT_PATIENCE if self.schedule.total is None else None)
        if self.schedule.total is not None and position.iteration >= self.schedule.total:
            return "it has run its length"
        if settings.accuracy is not None and position.best_error <= settings.accuracy:
            return f"the error is down to accuracy={settings.accuracy:g}"
        if patience and position.epoch - position.best_epoch >= patience:
            return f"the error has not fallen for {counted(patience, 'epoch')}"
        return INTERRUPTED if self.job.ranks.add_up(np.array([self.callback.interrupted], np.int32))[0] else None

    def _warn_if_dead(self) -> None:
        if not self._warned and self.job.ranks.leads and (finding := diagnose(self.job)):
            self._warned = True
            notices.warn(f"{self.job.source}: {finding}")

    def _diverged(self, finding: str) -> TrainingError:
        if self.position.best_epoch:
            self._save_best()
        saved = [
            self.out / name
            for name in (folder.LAST, folder.BEST, folder.FIRST)
            if self.out and (self.out / name).exists()
        ]
        kept = f". The last good weights are in {saved[0]}" if saved else ""
        return TrainingError(
            f"{self.job.source}: {finding}, which is not finite; {lower_rate(self.job)}, or set clip=1{kept}"
        )

    def _write(self, lines: str) -> None:
        if self._log:
            self._log.write(lines)

    def _save(self, final: bool = False) -> None:
        """The state is written last. Files that are ahead of it are written again, the same."""
        started = time.monotonic()
        weights = self.latest()
        if self.out and self._log:
            if final or not self._heavy or started > self._models_saved_at + HEAVY_SECONDS:
                self.job.model.save(self.out / folder.LAST, weights)
                if self.position.best_epoch:
                    self._save_best()
                self._models_saved_at = started
            self._save_state()
        self._saved_at = time.monotonic()
        self._saving_took = self._saved_at - started

    def _save_state(self) -> None:
        assert self.out and self._log
        self.position.log_size = self._log.settle()
        groups = {
            name: self._on_host(buffers) for name, buffers in (self._state() | {"weights": self._weights}).items()
        }
        if not self._heavy:
            groups["weights"] |= {name: tensor.on_host() for name, tensor in self._fixed.items()}
        arrays = {
            f"{group}/{name}": array
            for group, own in (groups | {"best": self.best}).items()
            for name, array in own.items()
        }
        checkpoint.save(self.out / folder.STATE, self.job.identity(), self.job.model, self.position, arrays)

    def _save_best(self) -> None:
        if self.out and not self._best_is_saved:
            self.job.model.save(self.out / folder.BEST, self.best)
            self._best_is_saved = True
