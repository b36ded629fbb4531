"""The hyperparameter search of `netapix tune`, on Optuna. It keeps the trial with the lowest validation loss.

The config key `eta` is the learning rate.
"""

import dataclasses
import itertools
import json
import math
import time
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from netapix import notices
from netapix.config.parsing import read_config
from netapix.data import leakage
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import Data, open_source
from netapix.errors import ConfigError, TrainingError, missing_extra, pluralize
from netapix.features.task import Task
from netapix.formats import atomic, log, npx
from netapix.training import folder
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from netapix.training.session import open_run
from netapix.tuning.space import Range, default_space, parse_space

try:
    import optuna
    from optuna.trial import TrialState
except ImportError:
    raise missing_extra("Tuning", "optuna", "tune") from None

STUDY = "trials.db"
BEST_CONFIG = "best.npx"
PRUNING_CHECKS = 10  # per trial; at each, it is pruned if it is worse than the median of earlier trials
FIRST_RATES = 0.7, 0.45, 0.9  # the learning rates to try first, as positions on the log scale of their range
MAX_GRID = 200  # a space with fewer combinations of choices is searched exhaustively
_OUT_OF_TIME = "out of time"  # the one reason to stop a trial that says nothing of its settings


class TrialResult(NamedTuple):
    number: int  # counting from 1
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

    A trial's user attribute "only" lists the keys that it varies. Without it, it varies all.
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
        max_trials = trials or math.inf
        if self._is_grid:
            max_trials = min(max_trials, 1 + self._grid_size())  # the first trial is the config as it is
        with folder.locked(self._out):
            study = self._open_study()
            while len(finished := _finished_trials(study)) < max_trials:
                has_best = any(trial.state == TrialState.COMPLETE for trial in finished)
                if has_best and time.monotonic() > deadline:
                    break
                # Each trial's draw follows from the seed and its number, so a resumed search does not repeat itself.
                seed = (self._seed + len(study.trials)) % 2**32
                study.sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=seed)
                trial_deadline = deadline if has_best else math.inf
                report(self._run_trial(study, study.ask(), trial_deadline))
                first_rates_failed = not has_best and len(finished) > len(FIRST_RATES)
                if first_rates_failed and time.monotonic() > deadline:
                    break
            if not _trials_in(study, TrialState.COMPLETE):
                raise TrainingError("no trial came to its end; try lower rates, as with --try eta=0.00001..0.001")
            best = study.best_trial
            return TrialResult(best.number + 1, best.user_attrs["settings"], best.value)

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
        key = f"{data} {options.settings.column_options}"
        if key not in self._sources:
            self._sources[key] = _CachedSource(open_source(data, options))
        return self._sources[key]

    # The study

    def _open_study(self) -> optuna.Study:
        """Create the study, or check that the one in the folder is this search, and resume it."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if not (self._out / STUDY).exists():
            self._create_study()
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
        study = optuna.load_study(study_name="tune", storage=_storage_url(self._out / STUDY), pruner=pruner)
        differences = {"config": "another config", "data": "other data", "space": "other keys to try"}
        for name, difference in differences.items():
            if study.user_attrs.get(name) != self._identity[name]:
                raise TrainingError(
                    f"{self._out}: this holds a search with {difference}; choose another folder with --out"
                )

        _requeue_killed_trials(study)
        finished_count = len(_finished_trials(study))
        if finished_count:
            notices.note(f"Going on after the {pluralize(finished_count, 'trial')} in {self._out}.")
        elif not _trials_in(study, TrialState.WAITING):
            self._enqueue_first_trials(study)
        return study

    def _create_study(self) -> None:
        """Create the database atomically, in a folder that holds no other run's results."""
        for name in (folder.BEST, BEST_CONFIG):
            if (self._out / name).exists():
                raise TrainingError(f"{self._out / name}: this is not from a search; choose another folder with --out")
        draft = self._out / f"{atomic.DRAFT_PREFIX}{STUDY}"
        storage = optuna.storages.RDBStorage(_storage_url(draft))
        study = optuna.create_study(study_name="tune", storage=storage)
        for name, value in self._identity.items():
            study.set_user_attr(name, value)
        storage.engine.dispose()
        draft.replace(self._out / STUDY)

    def _enqueue_first_trials(self, study: optuna.Study) -> None:
        """Queue the config as it is, then every point of a small grid, or `FIRST_RATES` if `eta` has a log range."""
        study.enqueue_trial({}, {"only": []})
        rates = self._space.get("eta")
        if self._is_grid:
            if self._grid_size() < MAX_GRID:
                for values in itertools.product(*self._space.values()):
                    study.enqueue_trial(dict(zip(self._space, values, strict=True)))
        elif isinstance(rates, Range) and rates.is_logarithmic:
            for position in FIRST_RATES:
                study.enqueue_trial({"eta": rates.low * (rates.high / rates.low) ** position}, {"only": ["eta"]})

    # One trial

    def _suggest(self, trial: optuna.Trial, key: str) -> str:
        values = self._space[key]
        if not isinstance(values, Range):
            return str(trial.suggest_categorical(key, values))
        if values.is_integer:
            return str(trial.suggest_int(key, int(values.low), int(values.high), log=values.is_logarithmic))
        return values.format(trial.suggest_float(key, values.low, values.high, log=values.is_logarithmic))

    def _run_trial(self, study: optuna.Study, trial: optuna.Trial, deadline: float) -> TrialResult:
        """Train with one trial's settings, tell the study the result, and save the model if it is the best so far."""
        keys = trial.user_attrs.get("only")
        if keys is None:
            keys = list(self._space)
        settings = {key: self._suggest(trial, key) for key in keys}
        trial.set_user_attr("settings", settings)
        request = dataclasses.replace(self._request, overrides={**self._request.overrides, **settings})
        pruner = _Pruner(trial, deadline)
        try:
            with notices.muted(), open_run(request, callback=pruner) as run:
                run.train()
        except TrainingError:
            pruner.reason = "diverged"
        except ConfigError as error:
            pruner.reason = str(error).splitlines()[0]
        if pruner.reason:
            study.tell(trial, state=TrialState.FAIL if pruner.reason == _OUT_OF_TIME else TrialState.PRUNED)
            return TrialResult(trial.number + 1, settings, validation_loss=None, remark=pruner.reason)

        model = run.final_model()
        job = run.job
        # Score with the config's label smoothing, whatever this trial trained with.
        job.validation_objective.loss = self._loss
        validation_loss = job.score(epoch=0).loss
        previous_losses = [completed.value or 0 for completed in _trials_in(study, TrialState.COMPLETE)]
        is_best = validation_loss < min(previous_losses, default=math.inf)
        if is_best:
            model.save(self._out / folder.BEST)
            atomic.atomic_write(self._out / BEST_CONFIG, job.config_bytes())
            leakage.write(self._out, job.samples)  # so that `evaluate` can detect test samples that were trained on
        study.tell(trial, validation_loss)
        return TrialResult(trial.number + 1, settings, validation_loss, "best so far" if is_best else "")


def _requeue_killed_trials(study: optuna.Study) -> None:
    """Fail the trials that an earlier process left running, and queue again those that had drawn any values."""
    for trial in _trials_in(study, TrialState.RUNNING):
        study.tell(trial.number, state=TrialState.FAIL)
        if trial.params:
            study.enqueue_trial(trial.params, {"only": trial.user_attrs.get("only")})


def _trials_in(study: optuna.Study, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=states)


def _finished_trials(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    """The trials that count towards the total. A failed one was killed or ran out of time, and does not."""
    return _trials_in(study, TrialState.COMPLETE, TrialState.PRUNED)


def _storage_url(path: Path) -> str:
    return f"sqlite:///{urllib.parse.quote(str(path.resolve()))}"
