"""Runs a model on `.npi` files, images and tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.data.streams import batched, progress
from netapix.errors import DataError, listing
from netapix.formats import files, raw
from netapix.formats.files import Delivery, Listing
from netapix.model.model import Model

TABLES = (".csv", ".tsv", ".tab")
WORTH_KERNELS = 3e8  # operations; NumPy is done with fewer before the compiled kernels have loaded


class Input(NamedTuple):
    source: str
    name: str  # of its output, without a suffix
    values: Array


class Answer(NamedTuple):
    source: str
    file: Path
    output: Array
    label: str | None
    probability: float | None


def answer_all(
    path: Path, model: Model, folder: Path, device: str | None, skip_bad: bool, as_png: bool
) -> Iterator[Answer]:
    """Answers as they come; their files arrive after the last. With no `device`, the amount of work decides."""
    found, network, classes = _find(path, folder), model.network, model.classes
    if as_png and network.output_shape[2:] not in ((1,), (3,)):
        raise DataError("--png needs a network whose output is a grey or colour image")
    operations, done = sum(row.operations for row in network._wiring.rows()), 0
    with Delivery(folder) as delivery:
        for batch in batched(_inputs(found, model, skip_bad), network._batch_size()):
            done += len(batch)
            if network.device == "reference":
                network._move(
                    get_backend(
                        device or ("cpu" if max(done, len(found.names)) * operations > WORTH_KERNELS else "reference")
                    )
                )
            with np.errstate(all="ignore"):
                outputs = model.predict(np.stack([item.values.ravel() for item in batch]))
            for item, output in zip(batch, outputs, strict=True):
                if not np.isfinite(output).all():
                    raise DataError(f"{item.source}: the network's output for this input is not finite")
                delivery.write(f"{item.name}.npo", raw.to_bytes(output))
                if as_png:
                    _deliver_png(delivery, item, output)
                yield Answer(item.source, folder / f"{item.name}.npo", output, *_verdict(output.ravel(), classes))


def _deliver_png(delivery: Delivery, item: Input, output: Array) -> None:
    from netapix.formats import images

    if (target := delivery.folder / f"{item.name}.png").resolve() == Path(item.source).resolve():
        raise DataError(f"{target}: this input would be overwritten; choose another folder")
    delivery.write(f"{item.name}.png", images.encoded(images.from_pixels(output), ".png"))


def _verdict(output: Array, classes: list[str] | None) -> tuple[str | None, float | None]:
    if classes is None:
        return None, None
    chances = output if len(output) > 1 else np.array([1 - output[0], output[0]])
    return classes[chances.argmax()], min(1.0, max(0.0, float(chances.max())))


def _find(path: Path, folder: Path) -> Listing:
    if not path.is_dir():
        return files.find(path, (), "")
    from netapix.formats import images

    return files.find(path, {".npi", *TABLES, *images.suffixes()}, ".npi files, images or tables", folder)


def _inputs(found: Listing, model: Model, skip_bad: bool) -> Iterator[Input]:
    size, shape = model._description.input_size, model.network.input_shape
    tables = (*TABLES, ".txt") if model.columns else TABLES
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
            yield Input(str(path), stem, values)
            advance(1)
    for name, stem in kinds["table"]:
        yield from _rows(found.root / name, stem, model)
    if pictured := kinds["image"]:
        from netapix.data import pictures

        def read(index: int) -> Input:
            name, stem = pictured[index]
            return Input(str(found.root / name), stem, pictures.for_network(found.root / name, shape))

        yield from (item for _, item in pictures.each_image(read, len(pictured), "Running", skip_bad))


def _rows(path: Path, stem: str, model: Model) -> Iterator[Input]:
    from netapix.formats.table import read

    table = read(path)
    columns = model.columns or table.names
    if len(columns) != model._description.input_size:
        raise DataError(
            f"{path}: the network takes {model._description.input_size} inputs, but there are {len(columns)} columns: "
            f"{listing(columns)}"
        )
    for line, values in zip(table.lines, table.numbers(columns).astype(np.float32), strict=True):
        yield Input(f"{path}:{line}", f"{stem}-{line}", values)
