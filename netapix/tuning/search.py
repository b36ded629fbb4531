"""The hyperparameter search of `netapix tune`, on Optuna. It keeps the trial with the lowest validation loss.

The config key `eta` is the learning rate.
"""

import dataclasses
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from netapix import notices
from netapix.config.parsing import read_config
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import Data, open_source
from netapix.errors import ConfigError, TrainingError, missing_extra, pluralize
from netapix.features.task import Task
from netapix.formats import log, npx
from netapix.training import folder
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from netapix.training.session import open_run
from netapix.tuning import best
from netapix.tuning.space import Range, default_space, parse_space
from netapix.tuning.study import create_study, fail_unfinished_trials, finished_trials, open_study, trials_in

try:
    import optuna
    from optuna.trial import TrialState
except ImportError:
    raise missing_extra("Tuning", "optuna", "tune") from None

STUDY = "trials.db"
PRUNING_CHECKS = 10  # per trial; at each, it is pruned if it is worse than the median of earlier trials
FIRST_RATES = 0.7, 0.45, 0.9  # the learning rates to try first, as positions on the log scale of their range
MAX_GRID = 200  # a space with fewer combinations of choices is searched exhaustively
_OUT_OF_TIME = "out of time"  # the one reason to stop a trial that says nothing of its settings
_GROUPS_COPIES = "groups_copies"  # an attribute of the study, which those of earlier releases lack


class TrialResult(NamedTuple):
    number: int  # among the finished trials, counting from 1
    settings: dict[str, str]  # the keys that it overrides
    validation_loss: float | None  # None if the trial did not finish
    remark: str = ""


class _CachedSource(Source):
    """A data source that loads its samples once for each task (shapes and preprocessing), and not for every trial."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._loaded = dict[str, Samples]()
        self.name = source.name
        self.task = source.task
        self.has_numbered_classes = source.has_numbered_classes

    def as_classes(self, binary: bool = False) -> Task:
        return self._source.as_classes(binary)

    def load(self, task: Task) -> Samples:
        key = repr(task)
        if key not in self._loaded:
            self._loaded[key] = self._source.load(task)
        return self._loaded[key]


class _Pruner(Callback):
    """Stops a trial that does poorly, or that runs past the deadline."""

    def __init__(self, trial: optuna.Trial, deadline: float) -> None:
        self._trial = trial
        self._deadline = deadline
        self._last_check = 0
        self._lowest_loss = math.inf
        self.reason = ""

    def on_train_begin(self, run: Run) -> None:
        self._total_iterations = run.schedule.total

    def on_updates(self, lines: str, losses: list[float], rate: float) -> None:
        if time.monotonic() > self._deadline:
            self.interrupted = True
            self.reason = _OUT_OF_TIME

    def on_epoch_end(self, epoch: log.Epoch, training_loss: float, validated: bool) -> None:
        """Report the lowest loss to Optuna if a check is due. A run of no set length is checked in every epoch."""
        if self._total_iterations:
            check = PRUNING_CHECKS * (epoch.iteration + 1) // self._total_iterations
        else:
            check = epoch.number
        self._lowest_loss = min(self._lowest_loss, epoch.loss)
        if check > self._last_check:
            self._last_check = check
            self._trial.report(self._lowest_loss, check)
            if self._trial.should_prune():
                self.interrupted = True
                self.reason = "stopped early"


class Search:
    """A resumable search. Its trials lie in a database in `out`, so repeating the command resumes it.

    Each trial follows from the finished ones alone, so one that was cut short is the next to run, and a search that was
    killed ends as an unbroken one would.
    """

    def __init__(self, request: Request, space_options: Mapping[str, str], out: Path) -> None:
        """`space_options` has the text of each key's `--try`: `a,b,c` or `low..high`."""
        assert isinstance(request.network, Path)
        config = read_config(request.network, request.overrides)
        self._space = parse_space(space_options) if space_options else default_space(config)
        self._is_grid = not any(isinstance(values, Range) for values in self._space.values())
        self._out = out
        self._seed = config.settings.seed
        self._sources: dict[str, Source] = {}
        self._check_space(request.network, request.overrides)

        self._request = dataclasses.replace(request, open_source=self._open_cached_source)
        job = Job(self._request, Ranks())
        if not job.validation_size:
            notices.note("The config holds nothing out, so every trial validates on a fifth of the data.")
            self._request.overrides = {**request.overrides, "validation": "20%"}
        self._loss = job.model.loss
        identity = {"config": npx.dump(config.sections), "data": job.identity()["data"], "space": self._space}
        self._identity = json.loads(json.dumps(identity))  # as the database will give it back

    def run(self, trials: int | None, seconds: float, report: Callable[[TrialResult], None]) -> TrialResult:
        """Search until there are `trials` in all, or for `seconds` more, and return the best.

        The time limit is ignored until a trial has completed, or the config and all of `FIRST_RATES` have failed.
        """
        deadline = time.monotonic() + seconds
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
        with folder.locked(self._out):
            if not (self._out / STUDY).exists():
                self._create_study()
            with open_study(self._out / STUDY, pruner) as study:
                self._resume(study)
                while not self._is_done(study, trials or math.inf, deadline):
                    report(self._run_trial(study, deadline))
                    self._publish_best(study)
                return _best_result(study)

    def _is_done(self, study: optuna.Study, max_trials: float, deadline: float) -> bool:
        finished_count = len(finished_trials(study))
        if self._is_grid and self._next_planned(study) is None:
            max_trials = min(max_trials, 1 + self._grid_size())  # the first trial is the config as it is
        may_run_out_of_time = _best_trial(study) is not None or finished_count > len(FIRST_RATES)
        return finished_count >= max_trials or (may_run_out_of_time and time.monotonic() > deadline)

    def _grid_size(self) -> int:
        """The number of combinations, in a space that has only lists of choices."""
        return math.prod(map(len, self._space.values()))

    def _check_space(self, config: Path, overrides: Mapping[str, Any]) -> None:
        """Refuse a wrong key or value before any work, by parsing the config with each choice and range end."""
        for key, values in self._space.items():
            texts = [values.format(values.low), values.format(values.high)] if isinstance(values, Range) else values
            for text in texts:
                read_config(config, {**overrides, key: text})

    def _open_cached_source(self, data: Data, options: ReadOptions) -> Source:
        key = f"{data} {options.settings.column_options} {options.token_input}"
        if key not in self._sources:
            self._sources[key] = _CachedSource(open_source(data, options))
        return self._sources[key]

    # The study

    def _create_study(self) -> None:
        """Create the database, in a folder that holds no other run's results."""
        for name in (folder.BEST, best.CONFIG):
            if (self._out / name).exists():
                raise TrainingError(f"{self._out / name}: this is not from a search; choose another folder with --out")
        create_study(self._out / STUDY, self._identity | {_GROUPS_COPIES: True})

    def _resume(self, study: optuna.Study) -> None:
        """Check that the study is this search, and clear up after an earlier process that was killed."""
        differences = {"config": "another config", "data": "other data", "space": "other keys to try"}
        for name, difference in differences.items():
            if study.user_attrs.get(name) != self._identity[name]:
                raise TrainingError(
                    f"{self._out}: this holds a search with {difference}; choose another folder with --out"
                )
        self._request.is_legacy = _GROUPS_COPIES not in study.user_attrs  # or its trials could not be compared
        fail_unfinished_trials(study)
        self._publish_best(study)
        finished_count = len(finished_trials(study))
        if finished_count:
            notices.note(f"Going on after the {pluralize(finished_count, 'trial')} in {self._out}.")

    def _publish_best(self, study: optuna.Study) -> None:
        best_trial = _best_trial(study)
        best.publish(self._out, best_trial.number if best_trial else None)

    def _planned(self) -> Iterator[dict[str, Any]]:
        """The values of the first trials: none, for the config as it is; then a small grid, or `FIRST_RATES`."""
        yield {}
        rates = self._space.get("eta")
        if self._is_grid and self._grid_size() < MAX_GRID:
            for values in itertools.product(*self._space.values()):
                yield dict(zip(self._space, values, strict=True))
        elif isinstance(rates, Range) and rates.is_logarithmic:
            for position in FIRST_RATES:
                rate = rates.low * (rates.high / rates.low) ** position
                yield {"eta": round(rate) if rates.is_integer else rate}

    def _next_planned(self, study: optuna.Study) -> dict[str, Any] | None:
        """The first of the planned values with which no trial has finished."""
        tried = [trial.params for trial in finished_trials(study)]
        return next((values for values in self._planned() if values not in tried), None)

    # One trial

    def _suggest(self, trial: optuna.Trial, key: str) -> str:
        values = self._space[key]
        if not isinstance(values, Range):
            return str(trial.suggest_categorical(key, values))
        if values.is_integer:
            return str(trial.suggest_int(key, int(values.low), int(values.high), log=values.is_logarithmic))
        return values.format(trial.suggest_float(key, values.low, values.high, log=values.is_logarithmic))

    def _run_trial(self, study: optuna.Study, deadline: float) -> TrialResult:
        """Run the next trial, stage its files if it is the best so far, and tell the study the result."""
        finished_count = len(finished_trials(study))
        number = finished_count + 1
        best_so_far = _best_trial(study)
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=(self._seed + finished_count) % 2**32)
        planned = self._next_planned(study)
        if planned is not None:
            study.enqueue_trial(planned)
        trial = study.ask()
        settings = {key: self._suggest(trial, key) for key in (self._space if planned is None else planned)}
        trial.set_user_attr("settings", settings)
        request = dataclasses.replace(self._request, overrides={**self._request.overrides, **settings})
        pruner = _Pruner(trial, deadline if best_so_far else math.inf)
        try:
            with notices.muted(), open_run(request, callback=pruner) as run:
                run.train(finish=False)
        except TrainingError:
            pruner.reason = "diverged"
        except ConfigError as error:
            pruner.reason = str(error).splitlines()[0]
        if pruner.reason:
            study.tell(trial, state=TrialState.FAIL if pruner.reason == _OUT_OF_TIME else TrialState.PRUNED)
            return TrialResult(number, settings, validation_loss=None, remark=pruner.reason)

        run.final_model()  # loads the best weights into the job's model
        job = run.job
        # Score with the config's label smoothing, whatever this trial trained with.
        job.validation_objective.loss = self._loss
        validation_loss = job.score(epoch=0, is_calibrated=True).loss
        is_best = best_so_far is None or validation_loss < best_so_far.values[0]
        if is_best:
            run.callback = Callback()  # the trial is over, so its deadline no longer counts
            try:
                with notices.muted(), notices.recorded(warnings_only=True) as warnings:
                    final = run.finish()
            except TrainingError:  # in the refit
                study.tell(trial, state=TrialState.PRUNED)
                return TrialResult(number, settings, validation_loss=None, remark="diverged")
            assert final
            for warning in warnings:
                notices.warn(f"trial {number}: {warning}")
            best.stage(self._out, trial.number, job, final)
        study.tell(trial, validation_loss)
        return TrialResult(number, settings, validation_loss, "best so far" if is_best else "")


def _best_trial(study: optuna.Study) -> optuna.trial.FrozenTrial | None:
    """The completed trial with the lowest loss. Of equals it is the first, whose files were kept."""
    return min(trials_in(study, TrialState.COMPLETE), key=lambda trial: trial.values[0], default=None)


def _best_result(study: optuna.Study) -> TrialResult:
    best_trial = _best_trial(study)
    if best_trial is None:
        raise TrainingError("no trial came to its end; try lower rates, as with --try eta=0.00001..0.001")
    number = sum(trial.number <= best_trial.number for trial in finished_trials(study))
    return TrialResult(number, best_trial.user_attrs["settings"], best_trial.value)
