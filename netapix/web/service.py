"""`Service`: what `netapix serve` replies, apart from HTTP. A *query* is a group of samples to predict on."""

import base64
import json
from typing import Any, NamedTuple

import numpy as np

from netapix import __version__, notices
from netapix.errors import DataError, format_list
from netapix.features.metrics import MainScore
from netapix.inference.predictor import Prediction
from netapix.inference.query import Query
from netapix.inference.writing import to_csv
from netapix.model.model import Model
from netapix.web import served_page
from netapix.web.requests import Body, read_query

MEDIA_TYPES = {"json": "application/json", "csv": "text/csv", "html": "text/html"}  # of a reply, by its format


class Reply(NamedTuple):
    content: bytes
    media_type: str


class Service:
    """One model's replies. It takes one request at a time."""

    def __init__(self, model: Model, name: str, score: MainScore | None = None) -> None:
        """`name` is the model's file, and `score` its validation score, if the file has one."""
        task = model.task
        self._task = task
        self._predictor = model.predictor
        self.page = served_page.render_form(task, name, score)
        self.description = {  # the reply to `GET /model`
            "name": name,
            "takes": task.query_form,
            "input_shape": task.input_spec.shape,
            "output_shape": task.target.answer_spec.shape,
            "columns": task.form_fields(),
            "targets": task.target.columns or None,
            "classes": task.target.names,
            "version": __version__,
            "precision": model.precision,
        }
        self.description |= {name: value for name, value in task.summary().items() if name in ("threshold", "positive")}
        # A warm-up pass, so that the first request does not wait for kernels to compile.
        with np.errstate(all="ignore"):
            self._predictor.forward(task.split_inputs(np.zeros((1, task.input_spec.size), np.float32)))

    def predict(self, body: Body, reply_format: str = "json", overlay: bool = False) -> Reply:
        """The reply to `POST /predict`. With `overlay`, JSON also has a mask or boxes drawn on the image."""
        if reply_format not in MEDIA_TYPES:
            raise DataError(f"the format must be one of {format_list(list(MEDIA_TYPES))}")
        with notices.recorded() as notes:  # on the file as a whole, such as that a row of totals was dropped
            query = read_query(body, self._task)
        predictions = list(self._predictor.predict_query(query))
        if query.images:
            predictions = [prediction._replace(name=body.name or "image") for prediction in predictions]

        if reply_format == "html":
            content = served_page.render_answer(self._task, body, query, predictions, notes)
        elif reply_format == "csv":
            content = to_csv(self._task, query, predictions)
        else:
            content = json.dumps([self._to_json(query, prediction, overlay) for prediction in predictions]).encode()
        return Reply(content, MEDIA_TYPES[reply_format])

    def _to_json(self, query: Query, prediction: Prediction, overlay: bool) -> dict[str, Any]:
        target = self._task.target
        fields = prediction.to_json(target)
        if prediction.output is None:
            return fields
        if target.can_draw:
            fields["png"] = base64.b64encode(target.to_png(prediction.output)).decode()
        if overlay and query.images and self._task.takes_any_size:
            png = target.overlay_png(query.original_pixels(0, self._task), prediction.output)
            if png:
                fields["overlay"] = base64.b64encode(png).decode()
        return fields
