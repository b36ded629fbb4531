"""`netapix tune`: trains a config with other settings, and keeps the one with the lowest validation error."""

import dataclasses
import itertools
import json
import math
import time
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from netapix import notices
from netapix.config.parsing import read_config
from netapix.data import seen
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import Data, open_source
from netapix.errors import ConfigError, TrainingError, counted, missing_extra
from netapix.features.task import Task
from netapix.formats import files, log, npx
from netapix.training import folder
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from netapix.training.session import open_run
from netapix.tuning.space import Range, given_space, usual_space

try:
    import optuna
    from optuna.trial import TrialState
except ImportError:
    raise missing_extra("Tuning", "optuna", "tune") from None

STUDY = "trials.db"
BEST_CONFIG = "best.npx"
CHECKS = 10  # in a trial, at which it is stopped if it is worse than the median of those before
FIRST_RATES = 0.7, 0.45, 0.9  # where in its range the rate is tried first, with all else as it is


class Outcome(NamedTuple):
    number: int
    settings: dict[str, str]  # that differ from the config's
    error: float | None
    remark: str = ""


class _Remembered(Source):
    """A source that is loaded once for each task."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._loaded = dict[str, Samples]()
        self.name = source.name
        self.task = source.task
        self.numbered = source.numbered

    def as_classes(self, binary: bool = False) -> Task:
        return self._source.as_classes(binary)

    def load(self, task: Task) -> Samples:
        if (key := repr(task)) not in self._loaded:
            self._loaded[key] = self._source.load(task)
        return self._loaded[key]


class _Pruner(Callback):
    """Stops a trial that does poorly, or that runs past the time."""

    def __init__(self, trial: optuna.Trial, deadline: float) -> None:
        self._trial = trial
        self._deadline = deadline
        self._checks = 0
        self._lowest = math.inf
        self.reason = ""

    def started(self, run: Run) -> None:
        self._total = run.schedule.total

    def stepped(self, lines: str, errors: list[float], rate: float) -> None:
        if time.monotonic() > self._deadline:
            self.interrupted = True
            self.reason = "out of time"

    def epoch_ended(self, epoch: log.Epoch, training_error: float, validated: bool) -> None:
        check = CHECKS * (epoch.iteration + 1) // self._total if self._total else epoch.number
        self._lowest = min(self._lowest, epoch.error)
        if check > self._checks:
            self._checks = check
            self._trial.report(self._lowest, check)
            if self._trial.should_prune():
                self.interrupted = True
                self.reason = "stopped early"


class Search:
    """Its trials lie in a database in `out`, so the same command goes on where one was cut off."""

    def __init__(self, request: Request, tries: Mapping[str, str], out: Path) -> None:
        assert isinstance(request.network, Path)
        config = read_config(request.network, request.overrides)
        sources = dict[str, Source]()
        self._space = given_space(tries) if tries else usual_space(config)
        self._out = out
        for key, choices in self._space.items():  # a wrong key or value is refused before any work
            for value in (self._text(choices, end) for end in choices[:2]) if isinstance(choices, Range) else choices:
                read_config(request.network, {**request.overrides, key: value})

        def remembered(data: Data, options: ReadOptions) -> Source:
            if (key := f"{data} {options.settings.column_options}") not in sources:
                sources[key] = _Remembered(open_source(data, options))
            return sources[key]

        self._request = dataclasses.replace(request, open_source=remembered)
        job = Job(self._request, Ranks())
        if not any(len(rows) for rows, _ in job.held_out(0)):
            notices.note("The config holds nothing out, so every trial validates on a fifth of the data.")
            self._request.overrides = {**request.overrides, "validation": "20%"}
        self._loss = job.model.loss
        self._seed = config.settings.seed
        self._identity = json.loads(
            json.dumps({"config": npx.dump(config.sections), "data": job.identity()["data"], "space": self._space})
        )

    @staticmethod
    def _text(span: Range, value: float) -> str:
        return str(round(value)) if span.whole else f"{value:.3g}"

    def run(self, trials: int | None, seconds: float, report: Callable[[Outcome], None]) -> Outcome:
        """Until there are so many `trials` in all, or for so many more `seconds`. Returns the best."""
        deadline = time.monotonic() + seconds
        if not any(isinstance(own, Range) for own in self._space.values()):
            trials = min(trials or 2**31, 1 + math.prod(map(len, self._space.values())))
        with folder.locked(self._out):
            study = self._study()
            while len(done := self._finished(study)) < (trials or math.inf):
                if (has_best := any(own.state == TrialState.COMPLETE for own in done)) and time.monotonic() > deadline:
                    break
                # Each trial's draw follows from the seed and its number, so a resumed search does not repeat itself.
                study.sampler = optuna.samplers.TPESampler(
                    n_startup_trials=5, seed=(self._seed + len(study.trials)) % 2**32
                )
                report(self._try(study, study.ask(), deadline if has_best else math.inf))
                if not has_best and time.monotonic() > deadline and len(done) > len(FIRST_RATES):
                    break
            if not study.get_trials(False, [TrialState.COMPLETE]):
                raise TrainingError("no trial came to its end; try lower rates, as with --try eta=0.00001..0.001")
            best = study.best_trial
            return Outcome(best.number + 1, best.user_attrs["settings"], best.value)

    @staticmethod
    def _finished(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
        return study.get_trials(False, [TrialState.COMPLETE, TrialState.PRUNED])

    def _study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if not (self._out / STUDY).exists():
            if taken := [name for name in (folder.BEST, BEST_CONFIG) if (self._out / name).exists()]:
                raise TrainingError(
                    f"{self._out / taken[0]}: this is not from a search; choose another folder with --out"
                )
            self._create()
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3)
        study = optuna.load_study(study_name="tune", storage=_address(self._out / STUDY), pruner=pruner)
        if changed := [part for part, own in self._identity.items() if study.user_attrs.get(part) != own]:
            words = {"config": "another config", "data": "other data", "space": "other keys to try"}
            raise TrainingError(
                f"{self._out}: this holds a search with {words[changed[0]]}; choose another folder with --out"
            )
        for trial in study.get_trials(False, [TrialState.RUNNING]):  # it was killed
            study.tell(trial.number, state=TrialState.FAIL)
            if trial.params:
                study.enqueue_trial(trial.params, {"only": trial.user_attrs.get("only")})
        if earlier := len(self._finished(study)):
            notices.note(f"Going on after the {counted(earlier, 'trial')} in {self._out}.")
        elif not study.get_trials(False, [TrialState.WAITING]):
            self._enqueue_first(study)
        return study

    def _create(self) -> None:
        """Whole or not at all."""
        draft = self._out / f"{files.DRAFT}{STUDY}"
        storage = optuna.storages.RDBStorage(_address(draft))
        study = optuna.create_study(study_name="tune", storage=storage)
        for part, own in self._identity.items():
            study.set_user_attr(part, own)
        storage.engine.dispose()
        draft.replace(self._out / STUDY)

    def _enqueue_first(self, study: optuna.Study) -> None:
        """The config as it is; then every combination if there are only choices, and else a few rates."""
        study.enqueue_trial({}, {"only": []})
        if not any(isinstance(own, Range) for own in self._space.values()):
            combinations = list(itertools.islice(itertools.product(*self._space.values()), 200))
            for values in combinations if len(combinations) < 200 else ():
                study.enqueue_trial(dict(zip(self._space, values, strict=True)))
        elif isinstance(rates := self._space.get("eta"), Range) and rates.logarithmic:
            for share in FIRST_RATES:
                study.enqueue_trial({"eta": rates.low * (rates.high / rates.low) ** share}, {"only": ["eta"]})

    def _suggested(self, trial: optuna.Trial, key: str) -> str:
        if not isinstance(span := self._space[key], Range):
            return str(trial.suggest_categorical(key, span))
        if span.whole:
            return str(trial.suggest_int(key, int(span.low), int(span.high), log=span.logarithmic))
        return self._text(span, trial.suggest_float(key, span.low, span.high, log=span.logarithmic))

    def _try(self, study: optuna.Study, trial: optuna.Trial, deadline: float) -> Outcome:
        only = trial.user_attrs.get("only")
        settings = {key: self._suggested(trial, key) for key in (self._space if only is None else only)}
        trial.set_user_attr("settings", settings)
        request = dataclasses.replace(self._request, overrides={**self._request.overrides, **settings})
        pruner = _Pruner(trial, deadline)
        try:
            with notices.muted(), open_run(request, None, False, pruner, Ranks()) as run:
                run.train()
        except (TrainingError, ConfigError) as error:
            pruner.reason = "diverged" if isinstance(error, TrainingError) else str(error).splitlines()[0]
        if pruner.reason:
            study.tell(trial, state=TrialState.FAIL if pruner.reason == "out of time" else TrialState.PRUNED)
            return Outcome(trial.number + 1, settings, None, pruner.reason)
        model = run.kept_model()
        job = run.job
        job.validating.loss = self._loss  # the config's own smoothing, whatever this trial learnt with
        score = job.score(0).error
        if is_best := score < min(
            (own.value or 0 for own in study.get_trials(False, [TrialState.COMPLETE])), default=math.inf
        ):
            model.save(self._out / folder.BEST)
            files.write_whole(self._out / BEST_CONFIG, job.config_bytes())
            seen.write(self._out, job.samples)
        study.tell(trial, score)
        return Outcome(trial.number + 1, settings, score, "best so far" if is_best else "")


def _address(path: Path) -> str:
    return f"sqlite:///{urllib.parse.quote(str(path.resolve()))}"
