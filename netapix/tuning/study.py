"""The database of a search: an Optuna *study* in an SQLite file."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from netapix.errors import TrainingError, missing_extra
from netapix.formats import atomic

try:
    import optuna
    from optuna.trial import FrozenTrial, TrialState
    from sqlalchemy.exc import SQLAlchemyError
except ImportError:
    raise missing_extra("Tuning", "optuna", "tune") from None

NAME = "tune"
LOCK_SECONDS = 5  # how long to wait for another program that has locked the database
_DATABASE_ERRORS = (sqlite3.Error, SQLAlchemyError, optuna.exceptions.StorageInternalError)
_ADVICE = {  # by SQLite's error code
    sqlite3.SQLITE_BUSY: "close the program that has it open",
    sqlite3.SQLITE_FULL: "make room on the disk",
    sqlite3.SQLITE_IOERR: "see that the disk works and has room",
    sqlite3.SQLITE_READONLY: "allow writing to it",
    sqlite3.SQLITE_CANTOPEN: "see that it can be written, and that the disk has room",
}


def create_study(path: Path, attributes: Mapping[str, Any]) -> None:
    """Atomically create a database that holds an empty study with these user attributes."""
    draft = path.with_name(atomic.DRAFT_PREFIX + path.name)
    with _reporting_errors(path, *_DATABASE_ERRORS), contextlib.ExitStack() as stack:
        study = optuna.create_study(study_name=NAME, storage=_connect(draft, stack, is_new=True))
        for name, value in attributes.items():
            study.set_user_attr(name, value)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite would apply a deleted database's to this
    atomic.replace(draft, path)


@contextlib.contextmanager
def open_study(path: Path, pruner: optuna.pruners.BasePruner) -> Iterator[optuna.Study]:
    """The study in a database. Within the block, the database's errors become a `TrainingError`."""
    with _reporting_errors(path, *_DATABASE_ERRORS), contextlib.ExitStack() as stack:
        with _reporting_errors(path, Exception):  # a damaged row can raise anything, so all are read now
            study = optuna.load_study(study_name=NAME, storage=_connect(path, stack, is_new=False), pruner=pruner)
            if not study.user_attrs or any("settings" not in trial.user_attrs for trial in finished_trials(study)):
                raise ValueError("rows are missing")
        yield study


def trials_in(study: optuna.Study, *states: TrialState) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=states)


def finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that count. A failed one was killed or ran out of time, which says nothing of its settings."""
    return trials_in(study, TrialState.COMPLETE, TrialState.PRUNED)


def fail_unfinished_trials(study: optuna.Study) -> None:
    """Fail the trials that an earlier process left running or in the queue."""
    for _ in trials_in(study, TrialState.WAITING):
        study.ask()  # only a running trial can fail
    for trial in trials_in(study, TrialState.RUNNING):
        study.tell(trial.number, state=TrialState.FAIL)


def _connect(path: Path, stack: contextlib.ExitStack, is_new: bool) -> optuna.storages.RDBStorage:
    """A storage that closes with `stack`. The path stays out of the URL, where each library escapes it differently."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    connection = stack.enter_context(contextlib.closing(sqlite3.connect(path, timeout=LOCK_SECONDS)))
    (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict)
    engine_options = {"creator": lambda: connection}
    return optuna.storages.RDBStorage("sqlite://", engine_options, skip_table_creation=not is_new)


@contextlib.contextmanager
def _reporting_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Turn errors of these types into a `TrainingError` with the cause and a remedy."""
    try:
        yield
    except error_types as error:
        cause: BaseException = error
        while cause.__cause__:  # Optuna wraps SQLAlchemy's error, which wraps SQLite's
            cause = cause.__cause__
        primary_code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if primary_code in _ADVICE:
            problem = f"{cause}; {_ADVICE[primary_code]}, and repeat the command"
        else:
            problem = "this record of the trials is damaged; start a new search in another folder, with --out"
        raise TrainingError(f"{path}: {problem}") from None
