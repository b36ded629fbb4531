"""The training loop: updates in bursts, validation after each epoch, early stopping, and when to save.

A *burst* is several updates that run in one call. A *job* is a model with its data and settings. A *rank* is one MPI
process of the run. A *backup* is a numbered model file, which is written every `backup` iterations.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import TrainingError, pluralize
from netapix.formats import log
from netapix.model.model import Model
from netapix.training import folder
from netapix.training.averaging import MovingAverage, restoring_weights, trained_buffers, write_weights
from netapix.training.batches import Batch
from netapix.training.checkpoint import Checkpoint, TrainerState
from netapix.training.dead_outputs import describe_dead_outputs, lower_rate_advice
from netapix.training.finishing import FinalModel, changes_model, finish_model
from netapix.training.job import Job, Score
from netapix.training.optimizers import create_optimizer
from netapix.training.schedule import Schedule
from netapix.training.step import MAX_BURST, StepShape, TrainingStep
from netapix.training.writer import RunWriter, start_folder

BURST_SECONDS = 0.05  # the time aimed at for a burst; losses, progress and Ctrl-C are handled only between bursts
MAX_BURST_GROWTH = 4  # from the length of one burst to the next
CHECKPOINT_SECONDS = 60  # a checkpoint is saved at least this often
SAVE_INTERVAL_FACTOR = 10  # epochs can last microseconds, so saving is held to about a tenth of the time
DEFAULT_PATIENCE = 10  # epochs, for a run that has no set length
MIN_UPDATES_TO_DIAGNOSE = 100  # before this, constant outputs are not reported as dead during training
INTERRUPTED = "it was interrupted"


class Callback:
    """Hooks that follow a run on its leading rank. Setting `interrupted` makes the run save and stop."""

    interrupted = False

    def on_train_begin(self, run: Run) -> None:
        pass

    def on_updates(self, lines: str, losses: list[float], rate: float) -> None:
        """Called after each burst of updates with its `lines` of the log, before `run.state` counts the burst."""

    def on_epoch_end(self, epoch: log.Epoch, training_loss: float, validated: bool) -> None:
        pass

    def on_refit(self, done: int, total: int) -> None:
        """Called after each burst of the second training that `refit=1` asks for, with its numbers of epochs."""


class _RefitCallback(Callback):
    """Reports a refit's progress to the `outer` run's callback, and passes its interruption on."""

    def __init__(self, outer: Callback, epochs: int) -> None:
        self._outer = outer
        self._epochs = epochs
        self._done = 0

    def on_updates(self, lines: str, losses: list[float], rate: float) -> None:
        self._outer.on_refit(self._done, self._epochs)
        self.interrupted = self._outer.interrupted

    def on_epoch_end(self, epoch: log.Epoch, training_loss: float, validated: bool) -> None:
        self._done = epoch.number


class RunSummary(NamedTuple):
    reason: str  # why it stopped, in words
    state: TrainerState
    validated: bool
    refitted: bool
    has_threshold: bool


class Run:
    """Trains a job. With an output folder `out`, which the caller has locked, it also logs and saves.

    Call `begin` or `resume`, then `train`, then `close`. In `TrainerState`, as in the log, "error" means a mean loss,
    `iteration` counts all updates, `batch` counts the current epoch's, and `best_epoch` is 0 until there is a best.
    """

    def __init__(self, job: Job, out: Path | None, callback: Callback) -> None:
        self.job = job
        self.callback = callback
        self.out = out if job.ranks.is_leader else None
        self.schedule = Schedule(job.settings, job.batches.per_epoch)
        self.state = TrainerState(job.settings.learning_rate)
        self.validates = job.validation_size > 0
        self.steps: dict[StepShape, TrainingStep] = {}

        self._backend = job.training_objective.backend
        self._weights = trained_buffers(job.model)
        self._average = MovingAverage(job.model, job.settings.average) if job.settings.average else None
        self.best_weights = self.latest_weights()
        self._pool = self._backend.new_pool()
        self._burst_length = 1
        self._has_warned_of_dead_outputs = False
        self._writer: RunWriter | None = None
        self._best_epoch = 0  # once training has stopped; unlike the state's, it may be an unfinished epoch
        self._last_epoch: int | None = None  # a refit stops there, whatever the length of its schedule
        self._final: FinalModel | None = None
        self._saved_at = time.monotonic()
        self._save_duration = 0.0
        self._prepare()

    def begin(self) -> None:
        """Start a new run, archiving any earlier one in the folder."""
        if self.out:
            start_folder(self.job, self.out)
            self._writer = RunWriter(self.job, self.out, self._weights, log_size=0)
        self._save()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restore the counters, the optimizer and the best weights. The job has loaded the current weights."""

        def read_like(group: str, buffers: dict[str, Array]) -> dict[str, Array]:
            shapes = {name: buffer.shape for name, buffer in buffers.items()}
            return checkpoint.read_group(group, shapes, self.job.model)

        self.best_weights = read_like("best", self._weights)
        self.state = checkpoint.state
        for group, buffers in self._optimizer_buffers().items():
            for name, values in read_like(group, buffers).items():
                self._backend.write(values, buffers[name])
        if self.out:
            self._writer = RunWriter(self.job, self.out, self._weights, self.state.log_size)

    def train(self, finish: bool = True) -> RunSummary:
        """Train until there is a reason to stop, and then `finish`. The job's model is left with the last weights."""
        self.callback.on_train_begin(self)
        reason = self._train()
        # `finish` soon replaces the best model, and one with a pretrained start is too large to write for that moment.
        is_heavy = self._writer is not None and self._writer.is_heavy
        defers_best = finish and is_heavy and reason != INTERRUPTED and not self._refits
        self._save(is_final=True, with_best=not defers_best)
        state = self.state
        try:
            if reason != INTERRUPTED:
                state = self._settle_best(saves=not defers_best)
                has_work = self._writer or self.job.settings.refit or changes_model(self.job)
                if finish and has_work and not self.finish():
                    reason = INTERRUPTED
        except BaseException:
            if defers_best and state.best_epoch:
                self._save_best()
            raise
        if self._writer:
            self._writer.raise_if_outdated()
        return RunSummary(reason, state, self.validates, self._refits, has_threshold=bool(self.job.settings.threshold))

    def _settle_best(self, saves: bool) -> TrainerState:
        """The final state. If training stopped within an epoch, the latest weights get their chance to be the best."""
        self._warn_of_dead_outputs()
        state = self.state
        if state.batch > 0:
            # A resumed run must still finish this epoch, so the score goes into a copy of the state.
            state = dataclasses.replace(state)
            self._update_best(self._score(), state, state.epoch + 1)
            if saves:
                self._save_best()
        self._best_epoch = state.best_epoch
        return state

    @property
    def _refits(self) -> bool:
        return self.job.settings.refit and self.validates and not self.job.has_separate_validation

    def finish(self) -> FinalModel | None:
        """Calibrate and score the best weights, refit if the config asks, and save. None if that is interrupted.

        None of it is checkpointed, so resuming does it again, to the same bits.
        """
        job = self.job
        start = job.request.weights
        if self._writer:  # its copy, since the original may be this folder's own `best.npw`
            start = self._writer.starting_weights
        if job.settings.refit:
            start = job.ranks.broadcast(start)
        with restoring_weights(job.model):
            write_weights(job.model, self.best_weights)
            final = finish_model(job)
            if self._refits:
                refitted = self._refit(start, final.model)
                if refitted is None:
                    return None
                final = final._replace(model=refitted)
            if self._writer:
                self._writer.save_digests(final.digests)
                if self._best_epoch:
                    self._writer.save_final(final)
        self._final = final
        return final

    def _refit(self, start: Path | None, calibrated: Model) -> Model | None:
        """A model that is trained anew on all samples, on the same schedule, up to the best epoch."""
        job = self.job.on_all_samples(start)
        run = type(self)(job, None, _RefitCallback(self.callback, self._best_epoch))
        run._last_epoch = self._best_epoch
        if run._train() == INTERRUPTED:
            return None
        model = run.final_model()
        target = model.task.target.with_calibration_of(calibrated.task.target)
        return Model(model.network, model.task.replace(target=target), model.loss)

    def close(self) -> None:
        if self._writer:
            self._writer.log.close()

    def latest_weights(self) -> dict[str, Array]:
        """A copy of the trained weights, or of their moving average if there is one. Raises if any is not finite."""
        arrays = self._to_host(self._average.averages if self._average else self._weights)
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._divergence_error(f"a weight is NaN or infinite after iteration {self.state.iteration - 1}")
        return arrays

    def final_model(self) -> Model:
        """The refitted model, or else the job's network with its best weights: without validation, the latest."""
        if self._final and self._refits:
            return self._final.model
        weights = self.best_weights if self.validates else self.latest_weights()
        for name, values in weights.items():
            self.job.model.slots[name].parameter.data = values
        return self._final.model if self._final else self.job.model

    def is_improvement(self, score: Score, state: TrainerState) -> bool:
        """True if `score` beats the best in `state`, by the config's `best` rule."""
        rule = self.job.settings.best
        if rule == "accuracy" and score.accuracy is not None and state.best_epoch:  # the loss breaks a tie
            return (score.accuracy, -score.loss) > (state.best_accuracy, -state.best_error)
        return rule == "last" or score.loss < state.best_error

    # Updates

    def burst(self) -> int:
        """Make about BURST_SECONDS of updates within the epoch, do what is due after them, and return their number."""
        job = self.job
        state = self.state
        started = time.perf_counter()
        batches, seeds = job.batches.take(state.epoch, state.batch, self._next_burst_length())
        step = self._step_for(batches)
        count = min(len(seeds), step.max_burst)
        rates = self.schedule.rates(state.rate, state.iteration, count)
        losses = step.run(batches, seeds, rates, state.iteration)
        for file in job.mapped_files:
            file.check()  # raises if the data was overwritten while it is memory-mapped
        if not math.isfinite(sum(losses)):
            # A recorded step cannot raise. If a sample is to blame, such as a token out of range, this eager pass does.
            bad_rows = batches.rows[np.isfinite(losses).argmin()].ravel()
            list(job.training_objective.evaluate(bad_rows))
        self._record_losses(losses, float(rates[-1]))

        updates_in_time = int(BURST_SECONDS * count / (time.perf_counter() - started))
        self._burst_length = max(1, min(MAX_BURST_GROWTH * self._burst_length, updates_in_time, MAX_BURST))
        self._after_updates()
        return count

    def _prepare(self) -> None:
        """Create the optimizer and record the step, so that any error in it shows before the folder is touched."""
        self._optimizer = create_optimizer(self.job.settings, self.job.model.network.parameters())
        first_batch, _ = self.job.batches.take(epoch=0, first=0, count=1)
        self._step_for(first_batch)

    def _train(self) -> str:
        """Run the loop, and return the reason why it stopped."""
        while not (reason := self._reason_to_stop()):
            self.burst()
        return reason

    def _step_for(self, batches: Batch) -> TrainingStep:
        """The recorded step for batches of this shape."""
        _, _, batch_size = batches.rows.shape
        shape = StepShape(batch_size, batches.length)
        if shape not in self.steps:
            self.steps[shape] = TrainingStep(self.job, self._optimizer, self._average, batches, self._pool)
        return self.steps[shape]

    def _next_burst_length(self) -> int:
        """The next burst's number of updates, cut at the run's end or the next backup. It never changes a result."""
        iteration = self.state.iteration
        backup_every = self.job.settings.backup
        stop = iteration + self._burst_length
        if self.schedule.total:
            stop = min(stop, self.schedule.total)
        if backup_every:
            # A backup follows each iteration whose number is a multiple of `backup_every`, except iteration 0.
            next_backup = max(1, math.ceil(iteration / backup_every)) * backup_every
            stop = min(stop, next_backup + 1)
        return self.job.ranks.broadcast(stop - iteration)  # each rank times its own bursts, but all must agree

    def _record_losses(self, losses: list[float], rate: float) -> None:
        """Log the losses of some updates and count them. Raises at the first that is not finite."""
        state = self.state
        has_diverged = not math.isfinite(sum(losses))
        if has_diverged:
            first_bad = int(np.isfinite(losses).argmin())
            losses = losses[: first_bad + 1]
        lines = log.step_lines(state.iteration, losses)
        self._write_log(lines)
        self.callback.on_updates(lines, losses, rate)
        if has_diverged:
            raise self._divergence_error(f"the loss is {losses[-1]} at iteration {state.iteration + len(losses) - 1}")

        if state.iteration == 0:  # the adaptive schedule compares the first epoch with the first loss
            state.previous_error = losses[0]
        state.iteration += len(losses)
        state.batch += len(losses)
        for loss in losses:  # one by one, so that the sum does not depend on the bursts
            state.error_sum += loss

    def _after_updates(self) -> None:
        """Write a backup, end the epoch and save a checkpoint, as far as those are due."""
        backup_every = self.job.settings.backup
        last_iteration = self.state.iteration - 1
        is_backup_due = backup_every and last_iteration > 0 and last_iteration % backup_every == 0
        if is_backup_due and self._writer:
            self._writer.save_backup(last_iteration, self.latest_weights())
        is_epoch_over = self.state.batch == self.job.batches.per_epoch
        if is_epoch_over:
            self._end_epoch()
        elapsed = time.monotonic() - self._saved_at
        is_affordable = elapsed > SAVE_INTERVAL_FACTOR * self._save_duration
        if elapsed > CHECKPOINT_SECONDS or ((is_epoch_over or is_backup_due) and is_affordable):
            self._save()

    # Epochs

    def _end_epoch(self) -> None:
        """Score the epoch, log it, keep the best weights, and adapt the learning rate."""
        state = self.state
        score = self._score()
        training_loss = state.error_sum / state.batch
        last_iteration = state.iteration - 1
        rate = None
        if self.job.settings.learning != "lbfgs":
            (rate,) = self.schedule.rates(state.rate, last_iteration, 1).tolist()
        state.epoch += 1
        state.batch = 0
        state.error_sum = 0.0

        epoch = log.Epoch(
            number=state.epoch, iteration=last_iteration, loss=score.loss, accuracy=score.accuracy, rate=rate
        )
        if self.validates:
            self._write_log(epoch.line())
        self.callback.on_epoch_end(epoch, training_loss, self.validates)
        self._update_best(score, state, state.epoch)
        state.rate = self.schedule.adapt(state.rate, score.loss, state.previous_error)
        state.previous_error = score.loss
        is_power_of_two = state.epoch.bit_count() == 1
        if is_power_of_two and state.iteration >= MIN_UPDATES_TO_DIAGNOSE:  # so the check gets ever rarer
            self._warn_of_dead_outputs()

    def _score(self) -> Score:
        """The validation score or, without validation, the epoch's mean training loss."""
        state = self.state
        if not self.validates:
            return Score(state.error_sum / state.batch, accuracy=None)
        with self._average.swapped_in() if self._average else contextlib.nullcontext():
            score = self.job.score(state.epoch)
        if not math.isfinite(score.loss):
            raise self._divergence_error(f"the validation loss is {score.loss} after iteration {state.iteration - 1}")
        return score

    def _update_best(self, score: Score, state: TrainerState, epoch: int) -> None:
        """If `score` is an improvement, keep the latest weights as the best, and note that in `state`."""
        if not self.is_improvement(score, state):
            return
        self.best_weights = self.latest_weights()
        if self.job.calibrator and self.validates:
            self.job.calibrator.apply(self.best_weights, score.logit_scale)
        if self._writer:
            self._writer.is_best_saved = False
        state.best_error = score.loss
        state.best_epoch = epoch
        state.best_accuracy = math.nan if score.accuracy is None else score.accuracy

    def _reason_to_stop(self) -> str | None:
        """Why training should end now, in the user's words, or None if it should go on."""
        settings = self.job.settings
        state = self.state
        total = self.schedule.total
        patience = settings.patience
        if not patience and total is None:
            patience = DEFAULT_PATIENCE

        if (total is not None and state.iteration >= total) or state.epoch == self._last_epoch:
            return "it has run its length"
        if settings.accuracy is not None and state.best_error <= settings.accuracy:  # this key is a target loss
            return f"the error is down to accuracy={settings.accuracy:g}"
        if patience and state.epoch - state.best_epoch >= patience:
            return f"the error has not fallen for {pluralize(patience, 'epoch')}"
        (interrupted_ranks,) = self.job.ranks.all_reduce(np.array([self.callback.interrupted], np.int32))
        return INTERRUPTED if interrupted_ranks else None

    def _warn_of_dead_outputs(self) -> None:
        if self._has_warned_of_dead_outputs or not self.job.ranks.is_leader:
            return
        warning = describe_dead_outputs(self.job)
        if warning:
            self._has_warned_of_dead_outputs = True
            notices.warn(f"{self.job.name}: {warning}")

    def _divergence_error(self, symptom: str) -> TrainingError:
        """Save the best weights so far, and return the error to raise."""
        if self.state.best_epoch:
            self._save_best()
        message = f"{self.job.name}: {symptom}, which is not finite; {lower_rate_advice(self.job)}, or set clip=1"
        for name in (folder.LAST, folder.BEST, folder.INITIAL):
            if self.out and (self.out / name).exists():
                return TrainingError(f"{message}. The last good weights are in {self.out / name}")
        return TrainingError(message)

    # Saving

    def _write_log(self, lines: str) -> None:
        if self._writer:
            self._writer.log.write(lines)

    def _save(self, is_final: bool = False, with_best: bool = True) -> None:
        """Save the models, and then the checkpoint. After a kill between the two, resuming writes the same models."""
        started = time.monotonic()
        weights = self.latest_weights()  # on every rank, so that all notice a divergence
        if self._writer:
            self._writer.save_models(
                weights, self.best_weights if with_best and self.state.best_epoch else None, is_final
            )
            self._save_checkpoint()
        self._saved_at = time.monotonic()
        self._save_duration = self._saved_at - started

    def _save_best(self) -> None:
        if self._writer:
            self._writer.save_best(self.best_weights)

    def _save_checkpoint(self) -> None:
        assert self._writer
        groups = {group: self._to_host(buffers) for group, buffers in self._optimizer_buffers().items()}
        groups["weights"] = self._to_host(self._weights)
        groups["best"] = self.best_weights
        self._writer.save_checkpoint(self.state, groups)

    def _optimizer_buffers(self) -> dict[str, dict[str, Array]]:
        """The device buffers that a checkpoint holds besides the weights, by group and name."""
        groups = {"optimizer": {str(index): buffer for index, buffer in enumerate(self._optimizer.state())}}
        if self._average:
            groups["average"] = self._average.averages
        return groups

    def _to_host(self, buffers: dict[str, Array]) -> dict[str, Array]:
        return {name: self._backend.to_numpy(buffer) for name, buffer in buffers.items()}
