"""`open_run`: sets a run up in a safe order, with the checks first, then the folder, then the loop.

*Ranks* are the run's MPI processes. Only their leader touches the output folder.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from netapix import notices
from netapix.formats.mapping import explaining_bus_errors
from netapix.training import folder
from netapix.training.checkpoint import Checkpoint
from netapix.training.full_batch import FullBatchRun
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request


@contextlib.contextmanager
def open_run(
    request: Request,
    out: Path | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    ranks: Ranks | None = None,
) -> Iterator[Run]:
    """A run that is ready to train. Nothing in the folder `out` changes until the config and data are checked."""
    ranks = ranks or Ranks()
    leader_out = out if ranks.is_leader else None
    with contextlib.ExitStack() as stack:
        # A folder that has held a run is locked at once, so that a second run fails before it reads its data.
        locks_early = leader_out is not None and (leader_out / folder.LOCK).exists()
        if leader_out and locks_early:
            stack.enter_context(folder.locked(leader_out))
        checkpoint = ranks.broadcast(_read_checkpoint(leader_out) if leader_out and resume else None)

        job = Job(request, ranks, checkpoint)
        stack.enter_context(explaining_bus_errors(job.mapped_files))
        run_class = FullBatchRun if job.settings.learning == "lbfgs" else Run
        run = run_class(job, out, callback or Callback())
        ranks.barrier()

        if leader_out and not locks_early:
            stack.enter_context(folder.locked(leader_out))
        stack.callback(run.close)
        if checkpoint:
            run.resume(checkpoint)
        else:
            run.begin()
        yield run


def _read_checkpoint(out: Path) -> Checkpoint | None:
    if (out / folder.STATE).exists():
        return Checkpoint(out / folder.STATE)
    # A run can be killed before its first save, and resuming it must still end well.
    notices.warn(f"{out}: there is no run to resume, so a new one starts")
    return None
