"""Training, saving and loading from Python.

A `Template` is an architecture that is composed in Python. Modules, which own weights, are templates too, and a
`Network` is a module whose graph of layers is built. A `Model` is a network with its pre- and postprocessing.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd.operands import checked_int
from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.config.section_keys import LossKeys
from netapix.data.sources import Data
from netapix.errors import ConfigError, DataError
from netapix.formats import log
from netapix.formats.atomic import atomic_write
from netapix.model.model import Model, load_model
from netapix.nn.network import Network
from netapix.nn.placement import build_graph
from netapix.nn.template import Template
from netapix.training.loop import Callback
from netapix.training.request import Request
from netapix.training.session import open_run

Location: TypeAlias = str | os.PathLike[str]


class _Printer(Callback):
    """Prints a line for each epoch, for `verbose=True`."""

    def on_epoch_end(self, epoch: log.Epoch, training_loss: float, validated: bool) -> None:
        print(epoch.line().rstrip() if validated else f"Epoch {epoch.number}: training error {training_loss:.6f}")


def _is_fraction(validation: Data | float | None) -> bool:
    """True if `validation` is a share of the data to hold out, such as 0.2 or "20%", and not data of its own."""
    if isinstance(validation, str):
        return validation.rstrip("%").replace(".", "").isdigit()
    return isinstance(validation, int | float)


def train(
    network: Location | Template,
    data: Data,
    *,
    out: Location | None = None,
    validation: Data | float | None = None,
    weights: Location | None = None,
    resume: bool = False,
    loss: str | None = None,
    smoothing: float = 0.0,
    device: str = "cpu",
    verbose: bool = False,
    partial: bool = False,
    **settings: Any,
) -> Model:
    """Train a config, a template or a module, as `netapix train` does, and return the model.

    `data` is a DATA path, a DataFrame, or arrays (x, y), where y may be class numbers. `validation` is more data, or
    a share to hold out, such as 0.2. Other keywords override `[config]` keys. `loss` and `smoothing` stand in for
    `[loss]` where there is no config. With `partial`, only the layers whose shapes match are loaded from `weights`.
    Files are written only if `out` names a folder.

    The model has the best weights if samples were held out, and else the last. A module is trained in place.
    """
    if _is_fraction(validation):
        settings["validation"] = validation
        validation = None
    if not isinstance(network, Template) and (loss or smoothing):
        raise ConfigError("a config names its own loss, under [loss]")
    if resume and out is None:
        raise ConfigError("resume=True needs the run's folder as out=")
    request = Request(
        network=network if isinstance(network, Template) else Path(network),
        data=data,
        validation=validation,
        weights=None if weights is None else Path(weights),
        partial=partial,
        overrides=settings,
        loss=LossKeys(loss, smoothing),
        device=device,
    )
    folder = None if out is None else Path(out)
    callback = _Printer() if verbose else Callback()
    with open_run(request, folder, resume, callback) as run:
        run.train()
    return run.final_model()


def load(path: Location, device: str = "cpu") -> Model:
    """Read an `.npw`, from netapix or from the original C program."""
    return load_model(Path(path), device)


def save(network: Model | Template, path: Location) -> None:
    """Write a module or a model as an `.npw`. If `path` ends in `.npx`, write only its config, or a template's."""
    path = Path(path)
    as_config = path.suffix.lower() == ".npx"
    if isinstance(network, Template) and not isinstance(network, Network):
        graph = build_graph(network)
        slots = graph.owner_by_slot().keys()  # each holds one weight, and is empty until `create()`
        lacks_weights = any(slot.tensor is None for slot in slots)
        if lacks_weights and not as_config:
            raise ConfigError("a template has no weights to save: call create() first, or save it as an .npx")
        network = Network(graph, get_backend("reference"))  # nothing is computed, so the NumPy backend will do
    model = network if isinstance(network, Model) else Model(network)
    if as_config:
        atomic_write(path, model.config_text.encode())
    else:
        model.save(path)


def split_train_test(
    x: ArrayLike, y: ArrayLike, share: float = 0.7, *, seed: int = 0
) -> tuple[Array, Array, Array, Array]:
    """Shuffle, and return (x_train, y_train, x_test, y_test) with `share` of the samples in training."""
    x, y = _as_consistent_arrays(x, y)
    if not 0 <= share <= 1:
        raise ConfigError(f"the training share must be from 0 to 1, not {share}")
    order = np.random.default_rng(seed).permutation(len(x))
    train_rows, test_rows = np.split(order, [round(share * len(x))])
    return x[train_rows], y[train_rows], x[test_rows], y[test_rows]


def batches(
    *arrays: ArrayLike, size: int = 32, shuffle: bool = True, seed: int | None = None
) -> Iterator[tuple[Array, ...]]:
    """One epoch of mini-batches, as a tuple with a piece of each array. The last may be short."""
    parts = _as_consistent_arrays(*arrays)
    size = checked_int(size, "size")
    count = len(parts[0])
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    batch_rows = (order[start : start + size] for start in range(0, count, size))
    return (tuple(part[rows] for part in parts) for rows in batch_rows)


def _as_consistent_arrays(*arrays: ArrayLike) -> list[Array]:
    """Convert to NumPy arrays, and check that all have the same number of samples."""
    parts = [np.asarray(array) for array in arrays]
    if len({part.shape[:1] for part in parts}) != 1 or not parts[0].ndim:
        raise DataError(
            f"the arrays need the same number of samples, but their shapes are {[part.shape for part in parts]}"
        )
    return parts
