"""A run from its request to its end: checks first, then the folder, then the loop."""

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
def open_run(request: Request, out: Path | None, resume: bool, callback: Callback, ranks: Ranks) -> Iterator[Run]:
    """A run that is ready to train. Nothing in `out` changes until the config and the data have passed."""
    with contextlib.ExitStack() as stack:
        # A folder that has held a run is locked at once, so that a second run fails before it reads its data.
        early = out is not None and ranks.leads and (out / folder.LOCK).exists()
        if out and early:
            stack.enter_context(folder.locked(out))
        saved = ranks.from_leader(_saved(out) if out and resume and ranks.leads else None)
        job = Job(request, ranks, saved)
        stack.enter_context(explaining_bus_errors(job.files))
        run = (FullBatchRun if job.settings.learning == "lbfgs" else Run)(job, out, callback)
        ranks.wait_for_all()
        if out and ranks.leads and not early:
            stack.enter_context(folder.locked(out))
        stack.callback(run.close)
        if saved:
            run.resume(saved)
        else:
            run.begin()
        yield run


def _saved(out: Path) -> Checkpoint | None:
    if (out / folder.STATE).exists():
        return Checkpoint(out / folder.STATE)
    # A run can be killed before its first save, and resuming it must still end well.
    notices.warn(f"{out}: there is no run to resume, so a new one starts")
    return None
