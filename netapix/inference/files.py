"""Queries from the files and folders that `netapix run` is given."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.findings import Findings
from netapix.features.rows import Rows
from netapix.features.task import Task
from netapix.formats import files, raw, tables
from netapix.inference.query import Query, from_array, from_table, from_values, open_query_table

_FORMATS = ("raw", "table", "image")  # in the order in which a folder's files are answered


class InputFile(NamedTuple):
    path: Path
    stem: str  # of its outputs; no two files have the same


def list_files(paths: Sequence[Path], task: Task, avoid: Path | None) -> list[InputFile]:
    found = []
    taken: set[str] = set()
    for path in paths:
        listing = _find(path, avoid)
        prefix = f"{path.resolve().name}/" if path.is_dir() and len(paths) > 1 else ""
        entries = [
            InputFile(listing.root / name, prefix + stem)
            for name, stem in zip(listing.names, listing.stems(), strict=True)
        ]
        for file, stem in sorted(entries, key=lambda entry: _FORMATS.index(_format_of(entry.path, task))):
            candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            free_stem = next(candidate for candidate in candidates if candidate.lower() not in taken)
            taken.add(free_stem.lower())
            found.append(InputFile(file, free_stem))
    return found


def _find(path: Path, avoid: Path | None) -> files.Listing:
    if not path.is_dir():
        return files.find(path, (), "")
    from netapix.formats import images

    suffixes = {".npi", ".gz", *tables.SUFFIXES, *images.suffixes()}
    listing = files.find(path, suffixes, ".npi files, images or tables", avoid)
    names = [name for name in listing.names if files.suffix(name) != ".gz" or tables.is_table_file(path / name)]
    if not names:
        raise DataError(f"{path}: this folder holds no .npi files, images or tables")
    return listing._replace(names=names)


def _format_of(path: Path, task: Task) -> str:
    if files.suffix(path.name) in (".npi", ".npo", ".npt", ".bin", ""):
        return "raw"
    suffix = tables.table_suffix(path)
    return "table" if suffix in tables.SUFFIXES or (suffix == ".txt" and task.columns) else "image"


def read_files(found: Sequence[InputFile], task: Task, skip_bad: bool, sheet: str | None) -> Iterator[Query]:
    """A query for each table, and for each run of images or of raw files."""
    for file_format, group in itertools.groupby(found, lambda entry: _format_of(entry.path, task)):
        paths, stems = zip(*group, strict=True)
        if file_format == "table":
            for path, stem in zip(paths, stems, strict=True):
                yield _with_stems(from_table(open_query_table(path, task, sheet), task, skip_bad), stem)
            continue
        if file_format == "image" and task.columns and task.input.has_schema:
            raise DataError(f"{paths[0]}: this model takes a table, with the columns {', '.join(task.columns[:20])}")
        query = _from_raw(paths, task) if file_format == "raw" else from_values(paths, task, skip_bad)
        yield dataclasses.replace(query, stem_of=stems.__getitem__)


def _with_stems(query: Query, stem: str) -> Query:
    """A row's outputs are named by its line, and a series' by its number."""

    def stem_of(sample: int) -> str:
        assert query.table
        origin = query.origin(sample)
        if not query.first_input.origins:
            return f"{stem}-{query.table.lines[sample]}"
        return f"{stem}-{sample + 1}" if origin.ids else stem

    return dataclasses.replace(query, stem_of=stem_of)


def _from_raw(paths: Sequence[Path], task: Task) -> Query:
    size = task.input_spec.size
    if task.columns and not task.image_name:  # rows are small, and are checked together
        values = np.stack([_read_raw(path, size) for path in paths])
        return from_array(values, task, lambda sample: str(paths[sample]))
    for path in paths:
        if path.stat().st_size != 4 * size:  # before any answer is given
            _read_raw(path, size)
    starts = itertools.accumulate(task.input_sizes, initial=0)
    spans = (slice(start, stop) for start, stop in itertools.pairwise(starts))
    inputs = {name: _RawRows(paths, size, span) for name, span in zip(task.inputs, spans, strict=True)}
    return Query(inputs, Findings(len(paths), lambda sample: str(paths[sample])))


def _read_raw(path: Path, size: int) -> Array:
    values = raw.read(path, size, " (the network's input)")
    if not np.isfinite(values).all():
        raise DataError(f"{path}: this input holds NaN or infinity")
    return values


class _RawRows(Rows):
    """A `span` of the values in each of some `.npi` files."""

    def __init__(self, paths: Sequence[Path], size: int, span: slice) -> None:
        super().__init__(len(paths), span.stop - span.start)
        self._paths = paths
        self._size = size
        self._span = span

    def __getitem__(self, samples: slice) -> Array:
        return np.stack([_read_raw(path, self._size)[self._span] for path in self._paths[samples]])
