"""Reads the flat description of a task that format versions 1 and 2 stored, and that `.npt` data has beside it."""

import json
from pathlib import Path
from typing import Any

from netapix import limits
from netapix.errors import DataError
from netapix.features.array import ArrayInput
from netapix.features.base import UNKNOWN, Input
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.labels import Labels
from netapix.features.mask import Coding, Mask
from netapix.features.numbers import Numbers
from netapix.features.registry import from_dict, from_json
from netapix.features.scaling import Scaling
from netapix.features.series.forecast import Forecast
from netapix.features.series.input import SeriesInput
from netapix.features.series.windows import Series
from netapix.features.table.column import Column, RangedColumn, column_slices
from netapix.features.table.input import TableInput
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import Text, TextInput
from netapix.formats.text import read_text
from netapix.spec import Spec

Names = tuple[str, ...]
_FIELDS: dict[str, Any] = {
    "input_shape": Spec, "target_shape": Spec, "classes": Names, "resize": str, "columns": Names,
    "target_columns": Names, "input_scaling": list, "target_scaling": list, "autoencoder": bool,
    # From version 2 on:
    "levels": tuple[float, float], "fast_decoding": bool, "logits": bool, "kinds": list, "decimal": str, "shrink": int,
    "image_column": str, "labels": Names, "label_separator": str, "mask": Coding, "series": dict,
}  # fmt: skip
_VERSION_1_FIELDS = list(_FIELDS)[:9]
_MODEL_FIELDS = ("input_scaling", "target_scaling", "autoencoder", "mask", "series")  # that say nothing about data
# These versions kept no column's range, so one is assumed: so many deviations, or interquartile ranges, either way.
ASSUMED_REACH = {"plain": 10, "robust": 33}


def read_task(metadata: dict[str, Any]) -> Task:
    """The task in the trailer of a file of any version. Raises ValueError if it is malformed."""
    if "task" in metadata:
        return Task.from_dict(metadata["task"])
    return _from_description(metadata.get("description", {})).as_fitted()


def _from_description(stored: Any) -> Task:
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    fields = {
        name: from_json(hint, stored[name], name) for name, hint in _FIELDS.items() if stored.get(name) is not None
    }
    task = Task.of(*_inputs(fields), target=_target(fields), autoencoder=fields.get("autoencoder", False))
    for feature in (*task.inputs.values(), task.target):
        feature.validate()
    if task.input_spec.size != fields.get("input_shape", UNKNOWN).size:
        raise ValueError("its 'columns' do not fit its shapes")
    return task


def _scaling(pair: list[Any] | None) -> Scaling | None:
    return None if pair is None else from_dict(Scaling, dict(zip(("mean", "std"), pair, strict=True)))


def _inputs(fields: dict[str, Any]) -> list[Input]:
    spec = fields.get("input_shape", UNKNOWN)
    scaling = _scaling(fields.get("input_scaling"))
    decimal = {"decimal": fields.get("decimal")}
    if "series" in fields:
        stored = fields["series"]
        channels = [from_json(dict, entry, "series") for entry in from_json(list, stored.get("channels"), "series")]
        stored = stored | {"channels": [channel | decimal for channel in channels]}
        stored["time"] = from_json(dict, stored.get("time"), "series") | decimal
        return [SeriesInput(spec=spec, scaling=scaling, series=from_dict(Series, stored))]
    if "columns" in fields:
        return _table_inputs(fields, spec, scaling)
    if "resize" in fields or spec.is_image:
        options = {name: fields[name] for name in ("resize", "levels", "fast_decoding", "shrink") if name in fields}
        return [ImageInput(spec=spec, scaling=scaling, column=fields.get("image_column"), **options)]
    return [ArrayInput(spec=spec, scaling=scaling)]


def _table_inputs(fields: dict[str, Any], spec: Spec, scaling: Scaling | None) -> list[Input]:
    """One vector held the table's columns and then its texts."""
    plain = "kinds" not in fields
    kinds = fields.get("kinds") or [{"kind": "number", "missing_share": 0}] * len(fields["columns"])
    columns = [
        from_dict(Column, from_json(dict, kind, "kinds") | {"name": name, "decimal": fields.get("decimal")})  # type: ignore[type-abstract]
        for name, kind in zip(fields["columns"], kinds, strict=True)
    ]
    texts = tuple(column for column in columns if isinstance(column, Text))
    text_size = sum(column.width for column in texts)
    inputs: list[Input] = []
    if schema := columns[: len(columns) - len(texts)]:
        table_spec = Spec.of(spec.size - text_size) if texts else spec
        if scaling and len(scaling.mean) == spec.size:
            scaling = scaling.head(table_spec.size)
            schema = _with_assumed_bounds(schema, scaling, ASSUMED_REACH["plain" if plain else "robust"])
        inputs.append(TableInput(spec=table_spec, scaling=scaling, schema=tuple(schema), plain=plain))
    if texts:
        inputs.append(TextInput(spec=Spec.of(text_size), schema=texts))
    return inputs


def _with_assumed_bounds(schema: list[Column], scaling: Scaling, reach: float) -> list[Column]:
    columns = []
    for column, span in column_slices(schema):
        if isinstance(column, RangedColumn) and span.start < len(scaling.mean):
            centre = scaling.mean[span.start]
            margin = reach * scaling.std[span.start]
            least = max(centre - margin, -limits.LARGEST_FLOAT)
            greatest = min(centre + margin, limits.LARGEST_FLOAT)
            column = column.replace(bounds=(least, greatest))
        columns.append(column)
    return columns


def _target(fields: dict[str, Any]) -> Target:
    common = {
        "spec": fields.get("target_shape", UNKNOWN),
        "scaling": _scaling(fields.get("target_scaling")),
        "columns": fields.get("target_columns", ()),
        "decimal": fields.get("decimal"),
    }
    if "mask" in fields:
        return Mask(**common, coding=fields["mask"])
    if "series" in fields:
        return Forecast(**common)
    if "labels" in fields:
        return Labels(**common, labels=fields["labels"], separator=fields.get("label_separator"))
    if "classes" in fields:
        return Classes(**common, classes=fields["classes"], logits=fields.get("logits", False))
    return Numbers(**common)


# The description beside `.npt` data


def description_path(data: Path) -> Path:
    return data / "netapix.json" if data.is_dir() else data.with_name(data.name + ".json")


def description_bytes(task: Task) -> bytes:
    fields = task.summary()
    needs_version_2 = set(fields) - set(_VERSION_1_FIELDS) or fields.get("resize", "crop") != "crop"
    fields = {"version": 2 if needs_version_2 else 1} | {name: fields[name] for name in _FIELDS if name in fields}
    return ("{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in fields.items()) + "\n}\n").encode()


def read_description(data: Path) -> Task:
    """What is known of some samples, which is nothing if they have no description."""
    path = description_path(data)
    if not path.is_file():
        return _from_description({})
    try:
        if path.stat().st_size > limits.DESCRIPTION_BYTES:
            raise ValueError("it is too large")
        stored = json.loads(read_text(path))
        return _from_description(stored | dict.fromkeys(_MODEL_FIELDS) if isinstance(stored, dict) else stored)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: this does not describe the data: {error}; correct it or delete it") from None
