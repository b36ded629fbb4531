"""The files of a search's best trial, which must belong to the trial that the database holds to be the best.

They are *staged* in a hidden folder, then the database learns the result, and then they are *published*. Wherever a
kill falls, publishing again puts the two in step.
"""

import dataclasses
import os
import shutil
from pathlib import Path

from netapix.config.parsing import read_config
from netapix.data import leakage
from netapix.formats import atomic, npx
from netapix.pretrained.sources import resolve_path
from netapix.training import folder
from netapix.training.finishing import FinalModel
from netapix.training.job import Job

CONFIG = "best.npx"
_STAGE_PREFIX = ".trial-"


def stage(out: Path, trial_number: int, job: Job, final: FinalModel) -> None:
    """Write the model and the config of a trial's `job`, out of sight. The job's model has the best weights."""
    stage_folder = out / f"{_STAGE_PREFIX}{trial_number}"
    final.model.save(stage_folder / folder.BEST, score=final.score)
    atomic.atomic_write(stage_folder / CONFIG, _config_for(out, job))
    leakage.write(stage_folder, final.digests)  # so that `evaluate` can detect test samples that were trained on


def publish(out: Path, trial_number: int | None) -> None:
    """Move this trial's staged files into `out`, if there are any, and delete those of other trials."""
    for stage_folder in list(out.glob(f"{_STAGE_PREFIX}*")):
        if stage_folder.name == f"{_STAGE_PREFIX}{trial_number}":
            # Copies, so that the stage stays whole if one of the files cannot be replaced.
            for name in (folder.BEST, CONFIG, leakage.FILE):
                if (stage_folder / name).exists():
                    atomic.atomic_write(out / name, (stage_folder / name).read_bytes())
        shutil.rmtree(stage_folder, ignore_errors=True)


def _config_for(out: Path, job: Job) -> bytes:
    """The job's config, for a file in `out`. The relative path of a pretrained model then starts there."""
    assert isinstance(job.request.network, Path)
    sections = read_config(job.request.network, job.request.overrides).sections
    moved_sections = [_moved(section, job.name, out) for section in sections]
    return job.config_bytes() if moved_sections == sections else npx.dump(moved_sections).encode()


def _moved(section: npx.Section, config_path: str, out: Path) -> npx.Section:
    """A section of the config at `config_path`, as a config in `out` must write it."""
    if section.name != "pretrained":
        return section
    model = section.values["model"].text
    path = resolve_path(model, config_path)
    if path is None or Path(model).expanduser().is_absolute():
        return section
    path = path.parent.resolve() / path.name  # its own name stays, as a link's target may lack the suffix
    if path.drive == out.resolve().drive:
        path = Path(os.path.relpath(path, out.resolve()))
    return dataclasses.replace(section, values=section.values | {"model": npx.RawValue(path.as_posix())})
