"""Turns a request's body into a query, and its predictions into JSON. No path that a request names is ever read.

A *query* is a group of samples to predict on. A model's *task* is its inputs and target, with their preprocessing.
"""

import base64
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from netapix import __version__, limits
from netapix.errors import DataError, format_list
from netapix.features.image_loading import Upload, load_picture
from netapix.formats import images
from netapix.formats.tables import LayoutHints
from netapix.formats.tables.delimited import from_text
from netapix.formats.tables.frames import from_frame
from netapix.formats.tables.table import DataTable
from netapix.formats.text import decode
from netapix.inference.predictor import Prediction
from netapix.inference.query import Query, from_array, from_table, from_values
from netapix.model.model import Model

MAX_ROWS = 100_000
BODY = Path("the body")  # the request body's name in messages


class TooLargeError(DataError):
    """A request is over a limit."""


class Service:
    """The logic behind `POST /predict`, apart from HTTP. It takes one request at a time."""

    def __init__(self, model: Model, name: str) -> None:
        task = model.task
        self._task = task
        self._predictor = model.predictor
        fields = [field for feature in task.inputs.values() for field in feature.form_fields()]
        self.description = {  # the reply to `GET /model`
            "name": name,
            "takes": task.query_form,
            "input_shape": task.input_spec.shape,
            "output_shape": task.target.answer_spec.shape,
            "columns": fields if task.columns else [],
            "targets": task.target.columns or None,
            "classes": task.target.names,
            "version": __version__,
        }
        # A warm-up pass, so that the first request does not wait for kernels to compile.
        with np.errstate(all="ignore"):
            self._predictor.forward(task.split_inputs(np.zeros((1, task.input_spec.size), np.float32)))

    def predict(self, body: bytes, content_type: str, overlay: bool = False) -> list[dict[str, Any]]:
        """Predict on a body of CSV, JSON or one image. With `overlay`, a mask is also drawn on its image."""
        if not body:
            raise DataError("the body is empty")
        if content_type.startswith("multipart/"):
            raise DataError("send the file itself as the body, not a form; with curl, --data-binary @FILE")
        if content_type == "text/csv" and self._task.columns:
            table = from_text(BODY, decode(body, BODY), LayoutHints(expected=self._task.columns))
            query = self._from_table(table)
        elif self._task.query_form == "image" and content_type != "application/json":
            return [self._predict_image(body, overlay)]
        else:
            query = self._from_json(body)
        return [self._to_json(prediction) for prediction in self._predictor.predict_query(query)]

    def _from_table(self, table: DataTable) -> Query:
        table = dataclasses.replace(table, folder=None)  # so that no cell is taken as a path
        return from_table(table, self._task)

    def _from_json(self, body: bytes) -> Query:
        """A query from `{"rows": [...]}` for a model that takes columns, and else from `{"inputs": [...]}`."""
        try:
            request = json.loads(body)
        except (ValueError, RecursionError) as error:
            cause = "it is no text" if isinstance(error, UnicodeError) else error
            raise DataError(f"this model takes JSON, and the body is none ({cause})") from None
        key = "rows" if self._task.columns else "inputs"
        rows = request.get(key) if isinstance(request, dict) else None
        if not isinstance(rows, list) or not 0 < len(rows) <= MAX_ROWS:
            form = '{"rows": [{"column": value}]}' if key == "rows" else '{"inputs": [[number]]}'
            alternative = "an image as the body, or " if self._task.query_form == "image" else ""
            raise DataError(f"this model takes {alternative}JSON like {form}, with 1 to {MAX_ROWS:,} {key}")
        return self._from_rows(rows) if key == "rows" else self._from_inputs(rows)

    def _from_rows(self, rows: list[Any]) -> Query:
        names = self._task.columns
        for number, row in enumerate(rows):
            if not isinstance(row, dict) or any(isinstance(row.get(name), list | dict) for name in names):
                raise DataError(f"row {number} must be an object of numbers, texts, booleans and nulls")
            missing = [name for name in names if name not in row]
            if missing:
                raise DataError(f"row {number} lacks the column {format_list(missing)}; a gap is written as null")
        columns = {name: [row[name] for row in rows] for name in names}
        return self._from_table(from_frame(columns, "rows"))

    def _from_inputs(self, rows: list[Any]) -> Query:
        size = self._task.input_spec.size
        try:
            values = np.array(rows, np.float64).reshape(len(rows), size)
        except (TypeError, ValueError, OverflowError):
            raise DataError(f"each input must be {size:,} numbers") from None
        if not (abs(values) < limits.LARGEST_FLOAT).all():
            raise DataError("an input holds NaN or infinity")
        return from_array(values, self._task, lambda index: f"inputs:{index}")

    def _predict_image(self, body: bytes, overlay: bool) -> dict[str, Any]:
        """The JSON fields of the prediction for a body that is one image file."""
        height, width, _ = images.read_shape(BODY, body)
        if height * width > limits.UPLOAD_PIXELS:
            raise TooLargeError(f"this image has more than {limits.UPLOAD_PIXELS:,} pixels")
        upload = Upload(str(BODY), body)
        (prediction,) = self._predictor.predict_query(from_values([upload], self._task))
        fields = self._to_json(prediction._replace(name="image"))
        if overlay and self._task.predicts_per_pixel and prediction.output is not None:
            pixels = load_picture(upload, warn=lambda text: None).pixels()
            png = self._task.target.overlay_png(pixels, prediction.output)
            if png:
                fields["overlay"] = base64.b64encode(png).decode()
        return fields

    def _to_json(self, prediction: Prediction) -> dict[str, Any]:
        target = self._task.target
        fields = prediction.to_json(target)
        if prediction.output is not None and target.can_draw:
            fields["png"] = base64.b64encode(target.to_png(prediction.output)).decode()
        return fields
