"""Runs a model on queries, and gives its answers as files, as JSON or as the rows of a table."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.errors import DataError, counted, listing
from netapix.features.base import Target
from netapix.features.image import ImageTarget
from netapix.features.mask import Mask
from netapix.formats import raw
from netapix.formats.files import AtomicDirectory
from netapix.inference.queries import Query
from netapix.model.model import Model
from netapix.streams import batched

if TYPE_CHECKING:
    from netapix.formats.pictures import Picture

WORTH_KERNELS = 3e8  # operations; NumPy is done with fewer before the compiled kernels have loaded
MOST_LISTED = 2**20  # values of an answer at an image's own size, beyond which JSON leaves them out


class Answer(NamedTuple):
    query: Query
    output: Array | None  # None where the query has a problem
    file: Path | None = None

    def facts(self, target: Target) -> dict[str, Any]:
        """What `run --json` prints."""
        query, output = self.query, self.output
        assert output is not None
        facts: dict[str, Any] = {"input": query.source}
        if isinstance(target, ImageTarget) and output.size != target.spec.size:
            facts["output"] = output.ravel().tolist() if output.size <= MOST_LISTED else None
        else:
            facts["output"] = output.ravel().tolist()
        if isinstance(target, ImageTarget) and output.ndim == 3:
            facts |= {"width": output.shape[1], "height": output.shape[0]}
        return (
            facts
            | target.answer(output)
            | ({"times": list(query.steps), "series": dict(query.ids)} if query.steps else {})
        )


class Answerer:
    """With no `device`, the amount of work decides between NumPy and the kernels."""

    def __init__(self, model: Model, device: str | None = None, threads: int | None = None, expected: int = 0) -> None:
        self.model, self._device, self._threads, self._expected = model, device, threads, expected
        self._operations, self._done = sum(map(model.network.graph.operations, model.network.graph.layers)), 0.0

    def _prepare_for(self, samples: float) -> None:
        self._done += samples
        if self.model.network.device == "reference":
            worth_kernels = max(self._done, self._expected) * self._operations > WORTH_KERNELS
            self.model.network.move(
                get_backend(self._device or ("cpu" if worth_kernels else "reference"), self._threads)
            )

    def answers(self, queries: Iterable[Query], directory: AtomicDirectory | None = None) -> Iterator[Answer]:
        """Each goes into an `.npo`, if there is a `directory`."""
        for batch in batched(queries, self.model.network.batch_size()):
            rows = [query.values.ravel() for query in batch if isinstance(query.values, np.ndarray)]
            self._prepare_for(len(rows))
            with np.errstate(all="ignore"):
                outputs = iter(self.model.predict(np.stack(rows)) if rows else ())
            for query in batch:
                if query.values is None:
                    yield Answer(query, None)
                    continue
                name = f"{query.name}.npo"
                if isinstance(query.values, Path):
                    from netapix.formats import images

                    with directory.open(name) if directory else contextlib.nullcontext() as file:
                        output = self.at_own_size(images.load(query.values), query.source, file)
                else:
                    output = _finite(next(outputs), query.source)
                    if directory:
                        directory.write(name, raw.to_bytes(output))
                yield Answer(query, output, directory.folder / name if directory else None)

    def at_own_size(self, picture: Picture, source: str, file: BinaryIO | None = None) -> Array:
        """A mask's classes, or an image. The `file` gets them as floats; a large image is kept only as bytes."""
        from netapix.inference import tiling

        (width, height), task, target = picture.size, self.model.task, self.model.task.target
        assert isinstance(target, ImageTarget)
        self._prepare_for(
            math.prod(task.image_input.working_size(height, width)) / math.prod(task.input.spec.shape[:2])
        )

        def kept(piece: tiling.Piece) -> tiling.Piece:
            values = _finite(piece.values, source)
            values = target.as_bytes(values) if isinstance(target, Mask) else values
            for row, line in enumerate(values if file else (), piece.rows.start):
                assert file
                file.seek(4 * values.shape[2] * (row * width + piece.columns.start))
                file.write(raw.to_bytes(line))
            is_large = values.dtype != np.uint8 and height * width * values.shape[2] > MOST_LISTED
            return piece._replace(values=target.as_bytes(values) if is_large else values)

        parts = tiling.pieces(self.model.network, task, picture, source)
        del picture
        return tiling.assembled(map(kept, parts), height, width)


def _finite(output: Array, source: str) -> Array:
    if not np.isfinite(output).all():
        raise DataError(f"{source}: the network's output for this input is not finite")
    return output


def png_of(output: Array, target: Target) -> bytes:
    assert isinstance(target, ImageTarget)
    return target.png(output if output.dtype == np.uint8 else target.as_bytes(output))


def can_draw(target: Target) -> bool:
    return isinstance(target, Mask) or (isinstance(target, ImageTarget) and target.spec.channels in (1, 3))


def with_pictures(
    answers: Iterable[Answer], target: Target, directory: AtomicDirectory, inputs: Iterable[Path]
) -> Iterator[Answer]:
    taken = {path.resolve() for path in inputs}
    for answer in answers:
        if answer.output is not None:
            if (path := directory.folder / f"{answer.query.name}.png").resolve() in taken:
                raise DataError(f"{path}: this input would be overwritten; choose another folder")
            directory.write(f"{answer.query.name}.png", png_of(answer.output, target))
        yield answer


def counting_problems(answers: Iterable[Answer]) -> Iterator[Answer]:
    """At the end, says what was skipped. It is an error if nothing could be answered."""
    bad, answered = list[Query](), False
    for answer in answers:
        answered |= answer.output is not None
        bad += [answer.query] if answer.output is None else []
        yield answer
    if bad and not answered:
        raise DataError("\n".join(str(query.problem) for query in bad[:20]))
    if bad:
        noun = "row" if re.search(r":[0-9]+$", bad[0].source) else "image"
        notices.warn(
            f"skipped {counted(len(bad), noun)} that cannot be read: {listing([query.source for query in bad])}"
        )


def table_rows(answers: Iterable[Answer], target: Target, with_errors: bool) -> Iterator[list[object]]:
    """A header, and then a row for each answer or, of a forecast, for each step. The first input decides the ids."""
    header: list[str] = []
    said = list(next(iter(target.rows(np.zeros(target.spec.shape, np.float32)))))
    for query, output, _ in answers:
        if not header:
            ids, own = list(query.ids), [*(["time"] if query.steps else []), *said, *(["error"] if with_errors else [])]
            yield [
                *(header := ["input", *(f"{name}_given" if name in ("input", *own) else name for name in ids), *own])
            ]
        start = [query.source, *(query.ids.get(name) for name in ids)]
        for step, cells in enumerate([{}] if output is None else target.rows(output)):
            yield [
                *start,
                *query.steps[step : step + 1],
                *map(cells.get, said),
                *([query.problem] if with_errors else []),
            ]
