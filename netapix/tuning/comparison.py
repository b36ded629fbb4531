"""Runs side by side: how each did, and the settings in which they differ."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from netapix.config.parsing import Config, addresses, read_config
from netapix.config.settings import Settings
from netapix.errors import DataError
from netapix.formats import log
from netapix.training import folder
from netapix.training.checkpoint import Checkpoint


def keys_of(config: Config) -> dict[str, str]:
    """Every key that is set, as `--set` would name it. A layer is there as its type, too."""
    names: dict[int, str] = {}
    for name, place in addresses(config.sections).items():  # a number is left out only where no run could need one
        if name != config.sections[place].name or name == "loss":
            names.setdefault(place, name)
    keys = config.settings.as_text()
    for place, section in list(enumerate(config.sections))[1:]:
        keys[names[place]] = f"[{section.name}]"
        keys |= {f"{names[place]}.{key}": value.text for key, value in section.values.items() if key != "name"}
    return keys


def _results(run: Path) -> dict[str, Any]:
    """Those of `best.npw`."""
    history = log.read(run / folder.LOG)
    if (run / folder.STATE).exists() and (position := Checkpoint(run / folder.STATE).position).best_epoch:
        accuracy = None if math.isnan(position.best_accuracy) else position.best_accuracy
        best = log.Epoch(position.best_epoch, 0, position.best_error, accuracy)
    else:
        best = min(history.epochs, key=lambda epoch: epoch.error, default=log.Epoch(0, 0, history.errors[-1]))
    return {
        "error": best.error,
        "accuracy": best.accuracy,
        "validated": bool(history.epochs),
        "best_epoch": best.number or None,
        "iterations": len(history.iterations),
    }


def compare(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """A path is a run's folder, or a file in it."""
    runs = [path.parent if path.is_file() else path for path in paths]
    for run in runs:
        if not (run / "params" / "config.npx").is_file():
            raise DataError(f"{run}: this is not the folder of a run, which holds params/config.npx and train.log")
    keys = [keys_of(read_config(run / "params" / "config.npx")) for run in runs]
    differing = [name for name in dict.fromkeys(itertools.chain(*keys)) if len({own.get(name) for own in keys}) > 1]
    return [
        {"run": str(run), **_results(run), "settings": {name: own.get(name, _default(name)) for name in differing}}
        for run, own in zip(runs, keys, strict=True)
    ]


def _default(name: str) -> str | None:
    field = Settings.key_fields().get(name)
    return (
        None
        if field is None or field.default is None
        else str(int(field.default) if isinstance(field.default, bool) else field.default)
    )
