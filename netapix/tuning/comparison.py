"""Compares training runs: each one's best metrics, and the settings in which they differ."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netapix.config.overrides import sections_by_address
from netapix.config.parsing import Config, read_config
from netapix.config.settings import Settings
from netapix.errors import DataError
from netapix.formats import log
from netapix.training import folder
from netapix.training.checkpoint import Checkpoint


def flat_settings(config: Config) -> dict[str, str]:
    """A config's keys as `--set` names them: those of [config] that are not at their defaults, and every layer's.

    Each layer is a key too, whose value is its type.
    """
    section_names: dict[int, str] = {}
    for address, index in sections_by_address(config.sections).items():
        # Prefer `connected1` to `connected`, since another run may have two such layers. There is only one [loss].
        is_bare_type = address == config.sections[index].name
        if not is_bare_type or address == "loss":
            section_names.setdefault(index, address)
    settings = config.settings.as_text()
    for index, section in enumerate(config.sections[1:], 1):  # the first section is [config]
        # Another layer's `name=` may have taken this one's only address.
        name = section_names.get(index, f"section {index + 1}")
        settings[f"[{name}]" if name in Settings.key_fields() else name] = f"[{section.name}]"
        settings |= {f"{name}.{key}": value.text for key, value in section.values.items() if key != "name"}
    return settings


def _best_results(run: Path) -> dict[str, Any]:
    """The metrics of a run's `best.npw`: from its checkpoint if that knows them, and else from its log.

    A log has epochs only if the run was validated. Without any, the last training loss stands in.
    """
    history = log.read(run / folder.LOG)
    state = Checkpoint(run / folder.STATE).state if (run / folder.STATE).exists() else None
    if state and state.best_epoch:
        accuracy = None if math.isnan(state.best_accuracy) else state.best_accuracy
        best = log.Epoch(number=state.best_epoch, iteration=0, loss=state.best_error, accuracy=accuracy)
    elif history.epochs:
        best = min(history.epochs, key=lambda epoch: (math.isnan(epoch.loss), epoch.loss))
    else:
        best = log.Epoch(number=0, iteration=0, loss=history.losses[-1])
    return {
        "error": best.loss,
        "accuracy": best.accuracy,
        "validated": bool(history.epochs),
        "best_epoch": best.number or None,
        "iterations": len(history.iterations),
    }


def compare(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Each run's best results, and the settings in which it differs. A path is a run's folder, or a file in it."""
    runs = [path.parent if path.is_file() else path for path in paths]
    for run in runs:
        if not (run / folder.CONFIG).is_file():
            raise DataError(f"{run}: this is not the folder of a run, which holds params/config.npx and train.log")
    settings_by_run = [flat_settings(read_config(run / folder.CONFIG)) for run in runs]
    all_keys = dict.fromkeys(itertools.chain(*settings_by_run))
    differing_keys = [key for key in all_keys if len({settings.get(key) for settings in settings_by_run}) > 1]

    rows = []
    for run, settings in zip(runs, settings_by_run, strict=True):
        differences = {key: settings.get(key, _default_text(key)) for key in differing_keys}
        rows.append({"run": str(run), **_best_results(run), "settings": differences})
    return rows


def _default_text(key: str) -> str | None:
    """The default of a [config] key as a config would write it, if it has one."""
    field = Settings.key_fields().get(key)
    if field is None or field.default is None:
        return None
    if isinstance(field.default, bool):
        return str(int(field.default))
    return str(field.default)
