"""Reads and writes a task's *description*: the flat JSON of format versions 1 and 2, which `.npt` data has beside it.

A *task* is a model's inputs and its target, with their preprocessing.
"""

import json
from pathlib import Path
from typing import Any

from netapix import limits
from netapix.errors import DataError
from netapix.features.array import ArrayInput
from netapix.features.base import UNKNOWN_SPEC, InputFeature
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.labels import Labels
from netapix.features.mask import Mask, MaskCoding
from netapix.features.numbers import Numbers
from netapix.features.registry import from_dict, from_json
from netapix.features.scaling import Scaling
from netapix.features.series.forecast import Forecast
from netapix.features.series.input import SeriesInput
from netapix.features.series.schema import Series
from netapix.features.table.column import Column, RangedColumn, column_slices
from netapix.features.table.input import TableInput
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import TextColumn, TextInput
from netapix.formats.text import read_text
from netapix.spec import Spec

Names = tuple[str, ...]
# The fields of a description, with their types.
_VERSION_1_FIELDS: dict[str, Any] = {
    "input_shape": Spec, "target_shape": Spec, "classes": Names, "resize": str, "columns": Names,
    "target_columns": Names, "input_scaling": list, "target_scaling": list, "autoencoder": bool,
}  # fmt: skip
_VERSION_2_FIELDS: dict[str, Any] = {
    "levels": tuple[float, float], "fast_decoding": bool, "logits": bool, "kinds": list, "decimal": str, "shrink": int,
    "image_column": str, "labels": Names, "label_separator": str, "mask": MaskCoding, "series": dict,
}  # fmt: skip
_FIELDS = _VERSION_1_FIELDS | _VERSION_2_FIELDS
# Only a model file can set these. In a description beside data, they are ignored.
_MODEL_FIELDS = ("input_scaling", "target_scaling", "autoencoder", "mask", "series")
# Versions 1 and 2 stored no range for a column, so it is assumed to reach this far on either side of its centre.
ASSUMED_STDS = 10  # standard deviations, in a plain table, which has only numbers
ASSUMED_IQRS = 33  # interquartile ranges, in any other table


def read_task(metadata: dict[str, Any]) -> Task:
    """The task in the metadata of a file of any version. Raises ValueError if it is malformed."""
    if "task" in metadata:
        return Task.from_dict(metadata["task"])
    return _from_description(metadata.get("description", {})).as_fitted()


def _from_description(description: Any) -> Task:
    """The task in a flat description. Raises ValueError if it is malformed."""
    if not isinstance(description, dict):
        raise ValueError("it is not a JSON object")
    fields = {}
    for name, hint in _FIELDS.items():
        if description.get(name) is not None:
            fields[name] = from_json(hint, description[name], name)
    task = Task.from_features(
        *_read_inputs(fields), target=_read_target(fields), autoencoder=fields.get("autoencoder", False)
    )
    for feature in (*task.inputs.values(), task.target):
        feature.validate()
    if task.input_spec.size != fields.get("input_shape", UNKNOWN_SPEC).size:
        raise ValueError("its 'columns' do not fit its shapes")
    return task


def _read_scaling(mean_and_std: list[Any] | None) -> Scaling | None:
    if mean_and_std is None:
        return None
    return from_dict(Scaling, dict(zip(("mean", "std"), mean_and_std, strict=True)))


def _read_inputs(fields: dict[str, Any]) -> list[InputFeature]:
    """The inputs, whose kinds follow from which fields there are."""
    spec = fields.get("input_shape", UNKNOWN_SPEC)
    scaling = _read_scaling(fields.get("input_scaling"))
    if "series" in fields:
        series = _read_series(fields["series"], fields.get("decimal"))
        return [SeriesInput(spec=spec, scaling=scaling, series=series)]
    if "columns" in fields:
        return _read_table_inputs(fields, spec, scaling)
    if "resize" in fields or spec.is_image:
        options = {name: fields[name] for name in ("resize", "levels", "fast_decoding", "shrink") if name in fields}
        return [ImageInput(spec=spec, scaling=scaling, column=fields.get("image_column"), **options)]
    return [ArrayInput(spec=spec, scaling=scaling)]


def _read_series(series: dict[str, Any], decimal: str | None) -> Series:
    """The schema of a series. Versions 1 and 2 stored one decimal mark for all its columns."""

    def with_decimal(column: Any) -> dict[str, Any]:
        return from_json(dict, column, "series") | {"decimal": decimal}

    channels = [with_decimal(column) for column in from_json(list, series.get("channels"), "series")]
    time = with_decimal(series.get("time"))
    return from_dict(Series, series | {"channels": channels, "time": time})


def _read_table_inputs(fields: dict[str, Any], spec: Spec, scaling: Scaling | None) -> list[InputFeature]:
    """The table input and the text input. Versions 1 and 2 held both in one vector, with the texts last."""
    plain = "kinds" not in fields  # then every column is a number
    kinds = fields.get("kinds") or [{"kind": "number", "missing_share": 0}] * len(fields["columns"])
    columns = [
        from_dict(Column, from_json(dict, kind, "kinds") | {"name": name, "decimal": fields.get("decimal")})  # type: ignore[type-abstract]
        for name, kind in zip(fields["columns"], kinds, strict=True)
    ]
    texts = tuple(column for column in columns if isinstance(column, TextColumn))
    text_size = sum(column.width for column in texts)
    inputs: list[InputFeature] = []
    schema = columns[: len(columns) - len(texts)]
    if schema:
        table_spec = Spec.of(spec.size - text_size) if texts else spec
        if scaling and len(scaling.mean) == spec.size:  # one mean for each value, and not one for all
            scaling = scaling.head(table_spec.size)
            schema = _with_assumed_bounds(schema, scaling, ASSUMED_STDS if plain else ASSUMED_IQRS)
        inputs.append(TableInput(spec=table_spec, scaling=scaling, schema=tuple(schema), plain=plain))
    if texts:
        inputs.append(TextInput(spec=Spec.of(text_size), schema=texts))
    return inputs


def _with_assumed_bounds(schema: list[Column], scaling: Scaling, spreads: float) -> list[Column]:
    """Give each number and date a range of `spreads` times its scale on either side of its centre."""
    columns = []
    for column, span in column_slices(schema):
        if isinstance(column, RangedColumn) and span.start < len(scaling.mean):
            centre = scaling.mean[span.start]
            margin = spreads * scaling.std[span.start]
            low = max(centre - margin, -limits.LARGEST_FLOAT)
            high = min(centre + margin, limits.LARGEST_FLOAT)
            column = column.replace(bounds=(low, high))
        columns.append(column)
    return columns


def _read_target(fields: dict[str, Any]) -> Target:
    """The target, whose kind follows from which fields there are."""
    common = {
        "spec": fields.get("target_shape", UNKNOWN_SPEC),
        "scaling": _read_scaling(fields.get("target_scaling")),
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
    """The content of a description file: JSON with one field to a line, in the lowest version that can hold it."""
    summary = task.summary()
    needs_version_2 = set(summary) - set(_VERSION_1_FIELDS) or summary.get("resize", "crop") != "crop"
    fields = {"version": 2 if needs_version_2 else 1}
    fields |= {name: summary[name] for name in _FIELDS if name in summary}
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in fields.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_description(data: Path) -> Task:
    """The task that is described beside packed `data`, or one of unknown shapes if there is no such file."""
    path = description_path(data)
    if not path.is_file():
        return _from_description({})
    try:
        if path.stat().st_size > limits.DESCRIPTION_BYTES:
            raise ValueError("it is too large")
        description = json.loads(read_text(path))
        if isinstance(description, dict):
            description |= dict.fromkeys(_MODEL_FIELDS)
        return _from_description(description)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: this does not describe the data: {error}; correct it or delete it") from None
