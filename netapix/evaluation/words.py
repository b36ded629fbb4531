"""The words of a text that spoke most for a mistake, found by leaving each out in turn.

A *span* is a stretch of words in one column. A long text is searched in rounds, each within the last one's best spans.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.task import Task
from netapix.formats.raw import as_floats
from netapix.model.model import Model

MAX_SPANS = 48  # that are tried in one round
KEPT_SPANS = 6  # that the next round looks within
MAX_WORDS = 5
MIN_RELATIVE_INFLUENCE = 0.2  # beside the most influential word's
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # scripts from Thai to Chinese
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_TINY = np.finfo(np.float32).tiny


class _WordSpan(NamedTuple):
    column: str
    words: list[re.Match[str]]

    def split(self, count: int) -> list["_WordSpan"]:
        """Up to `count` consecutive spans of about equal lengths."""
        size = max(1, math.ceil(len(self.words) / count))
        return [_WordSpan(self.column, self.words[start : start + size]) for start in range(0, len(self.words), size)]

    def remove_from(self, text: str) -> str:
        return text[: self.words[0].start()] + text[self.words[-1].end() :].lstrip(" ")


def read_texts(task: Task, texts: Mapping[str, Iterable[str]]) -> dict[str, Array]:
    """The values of the task's text inputs, by name, for these cells of all its text columns."""
    from netapix.formats.tables.frames import from_frame

    table = from_frame(texts)
    diagnostics = TableDiagnostics(table)
    return {name: feature.read_table(table, diagnostics)[:] for name, feature in task.inputs.items() if feature.is_text}


def influential_words(model: Model, samples: Samples, row: int) -> list[str]:
    """The words without which one sample's answer would be nearer the truth, the most influential first."""
    assert samples.table is not None
    texts = {column: samples.table[column].cell(row) for column in model.task.text_columns}
    spans = [_WordSpan(column, list(_WORD.finditer(text))) for column, text in texts.items() if text.strip()]
    while spans:
        spans = [part for span in spans for part in span.split(max(2, MAX_SPANS // len(spans)))]
        influences = _influences(model, samples, row, texts, spans)
        is_influential = influences > MIN_RELATIVE_INFLUENCE * max(0, influences.max())
        spans = [spans[index] for index in np.argsort(-influences)[:KEPT_SPANS] if is_influential[index]]
        if all(len(span.words) == 1 for span in spans):
            break
    words = (span.words[0][0] for span in spans)
    return list(dict.fromkeys(word.strip(".,;:!?") or word for word in words))[:MAX_WORDS]


def _influences(model: Model, samples: Samples, row: int, texts: dict[str, str], spans: list[_WordSpan]) -> Array:
    """How much each span adds to the sample's loss, to first order in the logits."""
    variants = {
        column: [text, *(span.remove_from(text) if span.column == column else text for span in spans)]
        for column, text in texts.items()
    }
    inputs = samples.batch(np.full(1 + len(spans), row)) | read_texts(model.task, variants)
    outputs = model.predictor.forward(inputs).astype(np.float64)
    truth = model.task.target.expand(Tensor(as_floats(samples.targets[row : row + 1]), device="reference"))
    loss_gradient = outputs[0] - truth.numpy().ravel()

    logits = outputs
    if model.head.takes_logits:
        logits = np.log(outputs + _TINY)
        if model.head.activation == "logistic":
            logits -= np.log(1 - outputs + _TINY)
    return (logits[0] - logits[1:]) @ loss_gradient
