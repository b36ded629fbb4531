"""Runs a model on `.npi` files, images and tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.data.sources import TABLE_SUFFIXES
from netapix.data.streams import batched, progress
from netapix.errors import DataError
from netapix.formats import files, raw
from netapix.formats.files import Delivery, Listing
from netapix.formats.raw import as_floats
from netapix.model.model import Model

WORTH_KERNELS = 3e8  # operations; NumPy is done with fewer before the compiled kernels have loaded


class Query(NamedTuple):
    source: str
    name: str  # of its output, without a suffix
    values: Array


class Answer(NamedTuple):
    source: str
    file: Path
    output: Array


def answer_all(
    path: Path, model: Model, folder: Path, device: str | None, skip_bad: bool, as_png: bool
) -> Iterator[Answer]:
    """Answers as they come; their files arrive after the last. With no `device`, the amount of work decides."""
    found, network = _find(path, folder), model.network
    if as_png and not (network.output_spec.is_image and network.output_spec.channels in (1, 3)):
        raise DataError("--png needs a network whose output is a grey or colour image")
    operations, done = sum(map(network.graph.operations, network.graph.layers)), 0
    with Delivery(folder) as delivery:
        for batch in batched(_inputs(found, model, skip_bad), network.batch_size()):
            done += len(batch)
            if network.device == "reference":
                worth_kernels = max(done, len(found.names)) * operations > WORTH_KERNELS
                network.move(get_backend(device or ("cpu" if worth_kernels else "reference")))
            with np.errstate(all="ignore"):
                outputs = model.predict(np.stack([item.values.ravel() for item in batch]))
            for item, output in zip(batch, outputs, strict=True):
                if not np.isfinite(output).all():
                    raise DataError(f"{item.source}: the network's output for this input is not finite")
                delivery.write(f"{item.name}.npo", raw.to_bytes(output))
                if as_png:
                    _deliver_png(delivery, item, output)
                yield Answer(item.source, folder / f"{item.name}.npo", output)


def _deliver_png(delivery: Delivery, item: Query, output: Array) -> None:
    from netapix.formats import pictures

    if (target := delivery.folder / f"{item.name}.png").resolve() == Path(item.source).resolve():
        raise DataError(f"{target}: this input would be overwritten; choose another folder")
    delivery.write(f"{item.name}.png", pictures.from_floats(output).encoded(".png"))


def _find(path: Path, folder: Path) -> Listing:
    if not path.is_dir():
        return files.find(path, (), "")
    from netapix.formats import images

    return files.find(path, {".npi", *TABLE_SUFFIXES, *images.suffixes()}, ".npi files, images or tables", folder)


def _inputs(found: Listing, model: Model, skip_bad: bool) -> Iterator[Query]:
    size = model.task.input.spec.size
    tables = (*TABLE_SUFFIXES, ".txt") if model.columns else TABLE_SUFFIXES
    kinds: dict[str, list[tuple[str, str]]] = {"raw": [], "table": [], "image": []}
    for name, stem in zip(found.names, found.stems(), strict=True):
        suffix = files.suffix(name)
        kinds[
            "raw" if suffix in (".npi", ".npo", ".npt", ".bin", "") else "table" if suffix in tables else "image"
        ].append((name, stem))

    why = " (the network's input)"
    for name, _ in kinds["raw"]:
        if (found.root / name).stat().st_size != 4 * size:  # before any answer is given
            raw.read(found.root / name, size, why)
    with progress("Running", len(kinds["raw"])) as advance:
        for name, stem in kinds["raw"]:
            path = found.root / name
            if not np.isfinite(values := raw.read(path, size, why)).all():
                raise DataError(f"{path}: this input holds NaN or infinity")
            yield Query(str(path), stem, values)
            advance(1)
    for name, stem in kinds["table"]:
        yield from _rows(found.root / name, stem, model)
    if pictured := kinds["image"]:
        from netapix.data import decoding

        def read(index: int) -> Query:
            name, stem = pictured[index]
            return Query(str(found.root / name), stem, as_floats(model.task.image_input.read(found.root / name)))

        yield from (item for _, item in decoding.each_image(read, len(pictured), "Running", skip_bad))


def _rows(path: Path, stem: str, model: Model) -> Iterator[Query]:
    from netapix.formats import tables

    table = tables.read(path, tables.Layout(expected=model.columns or ()))
    for line, values in zip(table.lines.tolist(), model.task.table_input.read(table), strict=True):
        yield Query(f"{path}:{line}", f"{stem}-{line}", values)
