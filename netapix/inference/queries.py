"""Turns `.npi` files, images and the rows of tables into what a model is asked."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.data.sources import TABLE_SUFFIXES
from netapix.errors import DataError
from netapix.features.image import ImageInput
from netapix.features.series import SeriesInput
from netapix.features.task import Task
from netapix.formats import files, raw
from netapix.streams import progress

if TYPE_CHECKING:
    from netapix.formats.table import Table


class Query(NamedTuple):
    source: str
    name: str  # of its output file, without a suffix
    values: Array | Path | None  # a path, of an image that is answered at its own size; None where there is a `problem`
    ids: Mapping[str, str] = MappingProxyType({})  # the cells that name a table's row
    problem: str | None = None
    steps: Sequence[str] = ()  # the times that a forecast is for


def listed_files(paths: Sequence[Path], task: Task, avoid: Path | None) -> list[tuple[Path, str]]:
    """Every file, with a name of its own for its output."""
    found, taken = [], set[str]()
    for path in paths:
        if path.is_dir():
            from netapix.formats import images

            own = files.find(path, {".npi", *TABLE_SUFFIXES, *images.suffixes()}, ".npi files, images or tables", avoid)
        else:
            own = files.find(path, (), "")
        prefix = f"{path.resolve().name}/" if path.is_dir() and len(paths) > 1 else ""
        pairs = zip(own.names, own.stems(), strict=True)
        for name, stem in sorted(pairs, key=lambda pair: _READERS.index(_reader(own.root / pair[0], task))):
            variants = (f"{prefix}{stem}-{number}" if number > 1 else prefix + stem for number in itertools.count(1))
            taken.add((free := next(variant for variant in variants if variant.lower() not in taken)).lower())
            found.append((own.root / name, free))
    return found


def queries(found: Sequence[tuple[Path, str]], task: Task, skip_bad: bool, with_ids: bool) -> Iterator[Query]:
    """In order. With `skip_bad`, an input that cannot be read keeps its place, with its problem."""
    for reader, group in itertools.groupby(found, lambda pair: _reader(pair[0], task)):
        if reader == "raw":
            yield from _raw(list(group), task.input.spec.size)
        elif reader == "image":
            yield from _images([Query(str(path), name, path) for path, name in group], task, skip_bad)
        else:
            from netapix.formats import tables

            for path, name in group:
                expected = task.input.columns or filter(None, [task.image_input.column])
                yield from of_table(
                    tables.read(path, tables.Layout(expected=tuple(expected))), name, task, skip_bad, with_ids
                )


_READERS = ("raw", "table", "image")


def _reader(path: Path, task: Task) -> str:
    suffix = files.suffix(path.name)
    if suffix in (".npi", ".npo", ".npt", ".bin", ""):
        return "raw"
    return "table" if suffix in TABLE_SUFFIXES or (suffix == ".txt" and task.input.columns) else "image"


def _raw(found: list[tuple[Path, str]], size: int) -> Iterator[Query]:
    why = " (the network's input)"
    for path, _ in found:
        if path.stat().st_size != 4 * size:  # before any answer is given
            raw.read(path, size, why)
    with progress("Running", len(found)) as advance:
        for path, name in found:
            if not np.isfinite(values := raw.read(path, size, why)).all():
                raise DataError(f"{path}: this input holds NaN or infinity")
            yield Query(str(path), name, values)
            advance(1)


def _images(wanted: list[Query], task: Task, skip_bad: bool) -> Iterator[Query]:
    from netapix.data import decoding
    from netapix.formats import images

    def read(index: int) -> Query:
        query = wanted[index]
        assert isinstance(query.values, Path)
        try:
            if task.keeps_size:  # it is decoded when its turn comes, since it may be huge
                images.outline(query.values)
                return query
            return query._replace(values=raw.as_floats(task.image_input.read(query.values)))
        except images.BadImageError as error:
            if skip_bad:
                return query._replace(values=None, problem=str(error))
            raise

    return (query for _, query in decoding.each_image(read, len(wanted), "Running", False))


def of_table(table: Table, name: str, task: Task, skip_bad: bool = False, with_ids: bool = False) -> Iterator[Query]:
    from netapix.data import kinds, listed

    if isinstance(task.input, SeriesInput):
        for number, (line, times, values) in enumerate(task.input.latest(table), 1):
            steps = [task.input.series.clock.in_words(time) for time in times]
            yield Query(
                f"{table.source}:{table.lines[line.rows[-1]]}",
                f"{name}-{number}" if line.names else name,
                values,
                line.names,
                steps=steps,
            )
        return
    column = task.image_input.column

    if not column and isinstance(task.input, ImageInput) and task.input.spec.size > len(table.names):
        column = listed.image_column(table, table.names)
    used = *(task.input.columns or ([] if column else table.names)), *(task.target.columns or ())
    named = kinds.id_columns(table, used) if with_ids else []
    named = list(dict.fromkeys([table.resolve(column), *named])) if column else named
    cells = zip(table.lines.tolist(), *table.texts(named), strict=True)
    rows = (
        Query(f"{table.source}:{line}", f"{name}-{line}", None, dict(zip(named, ids, strict=True)))
        for line, *ids in cells
    )
    if column:
        root, names = listed.images_of(table, column)
        yield from _images(
            [row._replace(source=str(root / own), values=root / own) for row, own in zip(rows, names, strict=True)],
            task,
            skip_bad,
        )
        return
    problems = dict[int, str]()
    table.problems = problems if skip_bad else None
    for index, (row, values) in enumerate(zip(rows, task.table_input.read(table), strict=True)):
        yield row._replace(problem=problems[index]) if index in problems else row._replace(values=values)
