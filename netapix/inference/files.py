"""Lists the files and folders that `netapix run` is given, and reads them as queries.

A *query* is a group of samples to predict on. A *raw* file, such as an `.npi`, holds one sample's float32 values.
A model's *task* describes its inputs and target. `task.columns` is empty unless the model reads a table.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError, format_list, pluralize
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import Rows
from netapix.features.task import Task
from netapix.formats import files, raw, tables
from netapix.inference.query import Query, from_array, from_table, from_text_files, from_values, open_query_table

_FORMATS = ("raw", "table", "image", "text")  # in the order in which a folder's files are predicted on


class InputFile(NamedTuple):
    path: Path
    stem: str  # the name of its output files, which no other input has
    format: str  # one of `_FORMATS`


def list_files(paths: Sequence[Path], task: Task, output_folder: Path | None) -> list[InputFile]:
    """The files that `paths` name or hold, in the order of prediction. The `output_folder` is not searched."""
    input_files = []
    used_stems: set[str] = set()  # in lower case, as some file systems ignore it
    for path in paths:
        listing = _list_path(path, task, output_folder)
        is_txt_a_text = task.takes_one_text and (task.reads_text_files or path.is_dir())
        prefix = f"{path.resolve().name}/" if path.is_dir() and len(paths) > 1 else ""
        entries = [
            InputFile(listing.root / name, prefix + stem, _format_of(listing.root / name, task, is_txt_a_text))
            for name, stem in zip(listing.names, listing.stems(), strict=True)
        ]
        entries.sort(key=lambda entry: _FORMATS.index(entry.format))
        for entry in entries:
            stem = _unique_stem(entry.stem, used_stems)
            used_stems.add(stem.lower())
            input_files.append(entry._replace(stem=stem))
    return input_files


def _unique_stem(stem: str, used_stems: Collection[str]) -> str:
    """The first of `stem`, `stem-2`, `stem-3` and so on that is free."""
    candidate = stem
    number = 1
    while candidate.lower() in used_stems:
        number += 1
        candidate = f"{stem}-{number}"
    return candidate


def _list_path(path: Path, task: Task, output_folder: Path | None) -> files.Listing:
    """The file at `path`, or a folder's raw files, images and tables; or its texts, for a model of one text."""
    if not path.is_dir():
        return files.find(path, suffixes=(), noun="")  # for a file, this only checks that it exists
    from netapix.formats.image_files import image_suffixes

    suffixes = {".npi", ".gz", *tables.SUFFIXES, *image_suffixes()}
    if task.takes_one_text:
        suffixes = _texts_or_others(path, suffixes, task, output_folder)
    listing = files.find(path, suffixes, ".npi files, images or tables", output_folder)
    names = [name for name in listing.names if files.suffix(name) != ".gz" or tables.is_table_file(path / name)]
    if not names:
        raise DataError(f"{path}: this folder holds no .npi files, images or tables")
    return listing._replace(names=names)


def _texts_or_others(folder: Path, other_suffixes: set[str], task: Task, output_folder: Path | None) -> set[str]:
    """The suffixes to read. Of a folder that has both kinds, that which the model was trained on, with a warning."""
    text_names = files.list_names(folder, {".txt"}, output_folder)
    other_names = files.list_names(folder, other_suffixes, output_folder)
    reads_texts = bool(text_names) and (task.reads_text_files or not other_names)
    left_out = other_names if reads_texts else text_names
    if left_out:
        notices.warn(f"{folder}: left out {pluralize(len(left_out), 'file')} of another kind: {format_list(left_out)}")
    return {".txt"} if reads_texts else other_suffixes


def _format_of(path: Path, task: Task, is_txt_a_text: bool) -> str:
    """One of `_FORMATS`, by the file's suffix. A `.txt` is a table only for a model that takes columns."""
    if files.suffix(path.name) in (".npi", ".npo", ".npt", ".bin", ""):
        return "raw"
    if is_txt_a_text and files.suffix(path.name) == ".txt":
        return "text"
    suffix = tables.table_suffix(path)
    return "table" if suffix in tables.SUFFIXES or (suffix == ".txt" and task.columns) else "image"


def read_files(input_files: Sequence[InputFile], task: Task, skip_bad: bool, sheet: str | None) -> Iterator[Query]:
    """Yield a query for each table, and one for each run of consecutive images, texts or raw files."""
    for file_format, group in itertools.groupby(input_files, lambda entry: entry.format):
        paths, stems, _ = zip(*group, strict=True)
        if file_format == "text":
            yield _from_text_files(paths, stems, task, skip_bad)
            continue
        if file_format == "table":
            for path, stem in zip(paths, stems, strict=True):
                yield _from_table_file(path, stem, task, skip_bad, sheet)
            continue
        # An input with a schema, such as text or categorical columns, cannot be read from pixels.
        if file_format == "image" and task.columns and task.input.has_schema:
            raise DataError(f"{paths[0]}: this model takes a table, with the columns {', '.join(task.columns[:20])}")
        query = _from_raw(paths, task) if file_format == "raw" else from_values(paths, task, skip_bad)
        yield dataclasses.replace(query, stem_of=stems.__getitem__)


def _from_text_files(paths: Sequence[Path], stems: Sequence[str], task: Task, skip_bad: bool) -> Query:
    query = from_text_files(paths, task, skip_bad)
    assert query.table
    kept_stems = [stems[line] for line in query.table.lines]
    return dataclasses.replace(query, stem_of=kept_stems.__getitem__)


def _from_table_file(path: Path, stem: str, task: Task, skip_bad: bool, sheet: str | None) -> Query:
    """A query whose output files are named after the table: with a row's line, or a series' number."""
    try:
        query = from_table(open_query_table(path, task, sheet), task, skip_bad)
    except DataError as error:
        if task.takes_one_text and files.suffix(path.name) == ".txt":
            raise DataError(
                f"{error}\nThis model reads a .txt as a table. If it is one text, name its folder."
            ) from None
        raise

    def stem_of(sample: int) -> str:
        assert query.table
        is_series = bool(query.first_input.origins)  # each sample is made of several rows
        if not is_series:
            return f"{stem}-{query.table.lines[sample]}"
        has_series_ids = bool(query.origin(sample).ids)  # without them, the table is one series
        return f"{stem}-{sample + 1}" if has_series_ids else stem

    return dataclasses.replace(query, stem_of=stem_of)


def _from_raw(paths: Sequence[Path], task: Task) -> Query:
    """A query from `.npi` files, each of which holds one sample's float32 values."""
    size = task.input_spec.size
    takes_only_table_rows = task.columns and not task.image_name
    if takes_only_table_rows:  # rows are small, and are checked together
        values = np.stack([_read_raw(path, size) for path in paths])
        return from_array(values, task, lambda sample: str(paths[sample]))
    for path in paths:
        has_wrong_size = path.stat().st_size != 4 * size
        if has_wrong_size:
            _read_raw(path, size)  # this raises the error now, before any prediction is made
    starts = itertools.accumulate(task.input_sizes, initial=0)
    spans = (slice(start, stop) for start, stop in itertools.pairwise(starts))
    inputs = {name: _RawRows(paths, size, span) for name, span in zip(task.inputs, spans, strict=True)}
    return Query(inputs, Diagnostics(len(paths), lambda sample: str(paths[sample])))


def _read_raw(path: Path, size: int) -> Array:
    values = raw.read(path, size, " (the network's input)")
    if not np.isfinite(values).all():
        raise DataError(f"{path}: this input holds NaN or infinity")
    return values


class _RawRows(Rows):
    """One input's `span` of the values in some `.npi` files, which are read on access."""

    def __init__(self, paths: Sequence[Path], size: int, span: slice) -> None:
        super().__init__(len(paths), span.stop - span.start)
        self._paths = paths
        self._size = size
        self._span = span

    def __getitem__(self, samples: slice) -> Array:
        return np.stack([_read_raw(path, self._size)[self._span] for path in self._paths[samples]])
