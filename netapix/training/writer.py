"""`RunWriter`: writes a run's log, its model files and its checkpoint."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from netapix import notices
from netapix.backends.types import Array
from netapix.data import leakage
from netapix.errors import TrainingError
from netapix.formats.atomic import FileInUseError, atomic_write
from netapix.training import checkpoint, folder
from netapix.training.checkpoint import TrainerState
from netapix.training.finishing import FinalModel
from netapix.training.job import Job

# A model is *heavy* if its frozen weights exceed HEAVY_BYTES. Checkpoints then leave those weights out, and the model
# files are saved at most every HEAVY_SAVE_SECONDS, and at the end.
HEAVY_BYTES = 2**23
HEAVY_SAVE_SECONDS = 600

Weights = dict[str, Array]  # on the host, by name


def start_folder(job: Job, out: Path) -> None:
    """Archive any earlier run in `out`, and write the config, a copy of the warm-start model, and `0.npw`."""
    # The config and the warm-start model are read first, since they may be the earlier run's own files.
    config = job.config_bytes()
    start = job.request.weights
    start_content = start.read_bytes() if start else b""

    archive = folder.archive_earlier_run(out)
    if archive:
        notices.note(f"Moved the earlier run to {archive}")
    atomic_write(out / folder.CONFIG, config)
    if start:
        name = start.name if start.suffix == ".npw" else f"{start.name}.npw"  # by which the copy is found again
        atomic_write(out / "params" / name, start_content)
    learnt = job.holdout.learnt
    if learnt is not None and len(learnt):
        leakage.write(out, learnt, leakage.LEARNT_FILE)
    job.model.save(out / folder.INITIAL)


class RunWriter:
    """The files of one run in the folder `out`, which the caller has locked. Under MPI, only rank 0 has one."""

    def __init__(self, job: Job, out: Path, trained_names: Collection[str], log_size: int) -> None:
        self._job = job
        self._out = out
        self.log = folder.LogFile(out / folder.LOG, log_size)
        self._frozen = {name: slot.parameter for name, slot in job.model.slots.items() if name not in trained_names}
        self.is_heavy = 4 * sum(tensor.size for tensor in self._frozen.values()) > HEAVY_BYTES
        self._models_saved_at = time.monotonic()
        self.is_best_saved = False  # the run clears this when it has new best weights
        self._in_use: dict[str, FileInUseError] = {}  # by name, for the files whose latest save went to a spare

    def save_backup(self, iteration: int, weights: Weights) -> None:
        self._save_model(f"{iteration}.npw", weights)

    def save_digests(self, digests: Array) -> None:
        leakage.write(self._out, digests)

    @property
    def starting_weights(self) -> Path | None:
        """The folder's copy of the weights that the run began from, which a resumed run need not name."""
        return folder.starting_weights(self._out)

    def save_best(self, best: Weights) -> None:
        """Write `best.npw` if it is out of date."""
        if not self.is_best_saved:
            self._save_model(folder.BEST, best)
            self.is_best_saved = folder.BEST not in self._in_use

    def save_final(self, final: FinalModel) -> None:
        """Write `best.npw` as a finished run leaves it."""
        with self._tolerating_use(folder.BEST):
            final.model.save(self._out / folder.BEST, score=final.score)
        self.is_best_saved = folder.BEST not in self._in_use

    def save_models(self, latest: Weights, best: Weights | None, is_final: bool) -> None:
        """Write `last.npw` and `best.npw`, if they are due."""
        now = time.monotonic()
        if self.is_heavy and not is_final and now <= self._models_saved_at + HEAVY_SAVE_SECONDS:
            return
        self._save_model(folder.LAST, latest)
        if best is not None:
            self.save_best(best)
        self._models_saved_at = now

    def save_checkpoint(self, state: TrainerState, groups: dict[str, Weights]) -> None:
        """Write `resume.state` with these groups of arrays. It sets `state.log_size`."""
        state.log_size = self.log.sync()
        arrays: Weights = {}
        for group, members in groups.items():
            if group == "weights" and not self.is_heavy:
                members = members | {name: tensor.on_host() for name, tensor in self._frozen.items()}
            arrays |= {f"{group}/{name}": array for name, array in members.items()}
        with self._tolerating_use(folder.STATE):
            metadata = self._job.identity() | self._job.split_metadata()
            checkpoint.save(self._out / folder.STATE, metadata, self._job.model, state, arrays)

    def raise_if_outdated(self) -> None:
        """Raise if a file was in use at its last save, so that nobody takes it for the run's result."""
        if self._in_use:
            raise TrainingError("\n".join(map(str, self._in_use.values())))

    def _save_model(self, name: str, weights: Weights) -> None:
        with self._tolerating_use(name):
            self._job.model.save(self._out / name, weights)

    @contextlib.contextmanager
    def _tolerating_use(self, name: str) -> Iterator[None]:
        """Let the run go on if another program has this file open. Only the latest spare of the file is kept."""
        previous = self._in_use.pop(name, None)
        try:
            yield
        except FileInUseError as error:
            self._in_use[name] = error
            if not previous:
                notices.warn(f"{self._out / name}: another program has this file open; the next save will try again")
        latest = self._in_use.get(name)
        # If the user has moved the old spare away, the new one has taken its name, and must stay.
        if previous and not (latest and latest.spare == previous.spare):
            with contextlib.suppress(OSError):
                previous.spare.unlink()
