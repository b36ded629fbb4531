"""`Predictor`: the one way from a user's input to an answer, for every command, route and Python call."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import DataError, DataWarning
from netapix.features.image import ImageRows, Warn, load_picture, name_of
from netapix.features.image_target import MAX_JSON_VALUES
from netapix.features.target import Head, Target
from netapix.features.task import Task
from netapix.formats import raw
from netapix.formats.files import AtomicDirectory
from netapix.inference import tiling
from netapix.inference.query import Query, from_array, from_python
from netapix.nn.graph import Vertex
from netapix.nn.network import Network
from netapix.streams import progress

BLOCK_VALUES = 2**21  # of the inputs that are read at a time

Inputs = Mapping[str, Array]  # by name, as [sample, value] in the user's units


class Answer(NamedTuple):
    name: str  # of its input
    stem: str  # of its files
    output: Array | None  # None if it has an `error`
    warnings: Sequence[str]
    error: str | None
    ids: Mapping[str, str]  # the cells that tell its series from the others
    times: Sequence[str]  # that a forecast is for

    def to_json(self, target: Target) -> dict[str, Any]:
        """What `run --json` prints, and `serve` sends."""
        assert self.output is not None
        fields = {"input": self.name, "output": target.list_output(self.output)} | target.to_json(self.output)
        if self.times:
            fields |= {"times": list(self.times), "series": dict(self.ids)}
        return fields | ({"warnings": list(self.warnings)} if self.warnings else {})


class FullSize(NamedTuple):
    """An image that is to be answered pixel for pixel."""

    pixels: Array  # at the size that the network works on
    width: int
    height: int


class Predictor:
    def __init__(self, network: Network, task: Task, before_work: Callable[[float], None] | None = None) -> None:
        """`before_work` is told how many samples' worth of work is next, and may move the network."""
        self.network = network
        self.task = task
        self._before_work = before_work  # stays None, since a lambda in its place could not be pickled
        self._vertices = network.graph.input_parts(task.input_sizes)

    def _announce(self, samples: float) -> None:
        if self._before_work:
            self._before_work(samples)

    # Batches

    def encode(self, inputs: Inputs, trim: bool = False) -> dict[Vertex, Array]:
        """One batch in the network's units, by the vertices that take it."""
        features = self.task.inputs.values()
        encoded = [feature.encode(raw.as_floats(inputs[feature.kind])) for feature in features]
        if self._vertices is None:
            return {self.network.graph.input: np.hstack(encoded)}
        return {
            vertex: feature.trim(values) if trim and vertex in self._trimmable else values.reshape(-1, *vertex.shape)
            for feature, vertex, values in zip(features, self._vertices, encoded, strict=True)
        }

    @functools.cached_property
    def _trimmable(self) -> set[Vertex]:
        graph = self.network.graph
        users = graph.users()
        return {
            vertex
            for vertex in self._vertices or ()
            if users[vertex] and all(graph.layers[user].any_length for user in users[vertex])
        }

    def forward(self, inputs: Inputs, batch_size: int | None = None) -> Array:
        """[sample, value] in the user's units.

        An answer's last bits depend on the shape of its batch. A `batch_size` pads every batch to one shape.
        """
        count = len(next(iter(inputs.values())))
        step = batch_size or self.network.batch_size()
        sizes = self.task.input_sizes if self._vertices else ()
        self._announce(count)
        outputs = np.empty((count, self.task.target.spec.size), np.float32)
        for start in range(0, count, step):
            batch = {name: values[start : start + step] for name, values in inputs.items()}
            length = min(step, count - start)
            if batch_size:
                batch = {name: np.pad(values, [(0, step - length), (0, 0)]) for name, values in batch.items()}
            given = self.encode(batch, trim=not batch_size)
            output = self.network.predict_batch(list(given.values()), sizes)
            outputs[start : start + step] = output[:length].reshape(length, -1)
        return self.task.target.decode(outputs)

    def tensors(self, inputs: Inputs) -> dict[Vertex, Tensor]:
        return {vertex: self._tensor(values) for vertex, values in self.encode(inputs).items()}

    def _tensor(self, values: Array) -> Tensor:
        backend = self.network.backend
        return Tensor.wrap(backend.from_numpy(np.asarray(values, np.float32)), backend)

    def score(self, inputs: Inputs, targets: Array, head: Head) -> tuple[Array, float]:
        """One batch's outputs, and the sum of its losses as training measures them."""
        target = self.task.target
        with no_grad(), np.errstate(all="ignore"):
            outputs, penalties = self.network.run(self.tensors(inputs), False, logits=head.takes_logits)
            expected = target.expand(self._tensor(target.encode(raw.as_floats(targets))))
            loss = sum(penalties, target.loss(outputs, expected, head, None))
            if head.takes_logits:
                outputs = activate(outputs, head.activation)
            return target.decode(outputs.flatten().numpy()), loss.item() * len(targets)

    # Queries

    def _read_blocks(self, query: Query) -> Iterator[tuple[slice, Inputs]]:
        """After an error it only reads on, so that one message can name them all."""
        query.check()
        batch = self.network.batch_size()
        step = batch * max(1, BLOCK_VALUES // self.task.input_spec.size // batch)
        if self.task.image_name:
            step = batch  # so that the progress bar moves
        for start in range(0, len(query), step):
            block = slice(start, min(start + step, len(query)))
            inputs = {name: rows[block] for name, rows in query.inputs.items()}
            if (failed := query.failed(block)).any():
                inputs = {name: np.where(failed[:, None], 0, values) for name, values in inputs.items()}
            if not query.findings.must_stop:
                yield block, inputs
        query.check()

    def answers(self, query: Query, directory: AtomicDirectory | None = None) -> Iterator[Answer]:
        """One for each sample, in order. Each output also goes into an `.npo`, if there is a `directory`."""
        if self.task.keeps_size and query.images:
            outputs = self._full_size_outputs(query, query.images, directory)
        else:
            outputs = self._outputs(query, directory)
        with progress("Running", len(query)) as advance:
            for sample, output in enumerate(outputs):
                rows, ids, times = query.origin(sample)
                error = query.findings.error_of(int(rows[-1])) if output is None else None
                row_warnings = query.findings.warnings_of(rows)
                yield Answer(query.name(sample), query.stem_of(sample), output, row_warnings, error, ids, times)
                advance(1)

    def _outputs(self, query: Query, directory: AtomicDirectory | None) -> Iterator[Array | None]:
        shape = self.task.target.answer_spec.shape
        for block, inputs in self._read_blocks(query):
            with np.errstate(all="ignore"):
                outputs = self.forward(inputs).reshape(-1, *shape)
            for sample, output, failed in zip(range(len(query))[block], outputs, query.failed(block), strict=True):
                if not failed:
                    _require_finite(output, query, sample)
                    if directory:
                        directory.write(f"{query.stem_of(sample)}.npo", raw.to_bytes(output))
                yield None if failed else output

    # Images at their own size

    def read_full_size(self, image: Any, warn: Warn | None = None) -> FullSize:
        """An array is taken at the scale that it has."""
        if isinstance(image, np.ndarray):
            return FullSize(image, image.shape[1], image.shape[0])
        picture = load_picture(image, warn)
        return FullSize(self.task.image_input.resize_picture(picture, name_of(image), warn), *picture.size)

    def pieces(self, image: FullSize) -> Iterator[tiling.Piece]:
        self._announce(math.prod(image.pixels.shape[:2]) / math.prod(self.task.input.spec.shape[:2]))
        return tiling.pieces(self.network, self.task, image.pixels, (image.width, image.height))

    def _full_size_outputs(
        self, query: Query, images: ImageRows, directory: AtomicDirectory | None
    ) -> Iterator[Array | None]:
        query.check()
        for sample in range(len(query)):
            image = images.attempt(sample, self.read_full_size)
            if query.findings.must_stop:
                continue
            if image is None:
                yield None
                continue
            with directory.open(f"{query.stem_of(sample)}.npo") if directory else contextlib.nullcontext() as file:
                output = self._compact_output(
                    image, file, functools.partial(_require_finite, query=query, sample=sample)
                )
            del image
            yield output
        query.check()

    def _compact_output(self, image: FullSize, file: BinaryIO | None, check: Callable[[Array], None]) -> Array:
        """A mask's classes, or an image. The `file` gets them as floats; a large image is kept only as bytes."""
        target = self.task.pixel_target

        def compact(piece: tiling.Piece) -> tiling.Piece:
            check(piece.values)
            values = target.compact(piece.values)
            channels = values.shape[2]
            if file:
                for row, line in enumerate(values, piece.rows.start):
                    file.seek(4 * channels * (row * image.width + piece.columns.start))
                    file.write(raw.to_bytes(line))
            is_large = values.dtype != np.uint8 and image.height * image.width * channels > MAX_JSON_VALUES
            return piece._replace(values=target.to_bytes(values) if is_large else values)

        return tiling.assembled(map(compact, self.pieces(image)), image.height, image.width)

    # For programs

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """See `Model.predict`."""
        if self.task.keeps_size and (images := self._odd_sized_arrays(x)):
            return _stack([self._full_output(self.read_full_size(image)) for image in images], x.ndim == 3)
        query, is_single = self._read(x)
        if self.task.keeps_size and (rows := query.images):
            found = (rows.attempt(sample, self.read_full_size) for sample in range(len(query)))
            outputs = [self._full_output(image) for image in found if not query.findings.must_stop]
            query.check()
            result = _stack(outputs, is_single)
        else:
            blocks = [self.forward(inputs, batch_size) for _, inputs in self._read_blocks(query)]
            shape = self.task.target.answer_spec.shape
            result = np.concatenate(blocks or [np.empty(0, np.float32)]).reshape(shape if is_single else (-1, *shape))
        _raise_warnings(query)
        return result

    def prepare(self, x: Any) -> Any:
        """See `Model.prepare`."""
        query, _ = self._read(x)
        query.check()
        inputs = {name: raw.as_floats(rows[:]) for name, rows in query.inputs.items()}
        query.check()
        _raise_warnings(query)
        if self.task.exports_by_name:
            return {
                name: np.asarray(inputs[name], feature.dtype).reshape(-1, *feature.spec.shape)
                for name, feature in self.task.inputs.items()
            }
        packed = np.hstack(list(inputs.values()), dtype=self.task.input_dtype, casting="unsafe")
        return packed.reshape(-1, *self.task.input_spec.shape)

    def _read(self, x: Any) -> tuple[Query, bool]:
        """The query, and whether it is a single sample."""
        if found := from_python(x, self.task):
            return found
        if isinstance(x, np.ma.MaskedArray) and self.task.columns:
            x = np.ma.filled(x.astype(np.float64), np.nan)
        values = np.asarray(x)
        if values.dtype.kind not in "biuf":
            values = _to_floats(values)
        is_single = self.network.is_one_sample(values.shape)
        if values.dtype == np.uint8 and not self.task.input.takes_pixels:
            values = values.astype(np.float32)
        return from_array(values.reshape(-1, self.task.input_spec.size), self.task), is_single

    def _odd_sized_arrays(self, x: Any) -> list[Array]:
        spec = self.task.input.spec
        is_image = isinstance(x, np.ndarray) and x.ndim in (3, 4) and x.shape[-1] == spec.channels
        return list(x.reshape(-1, *x.shape[-3:])) if is_image and x.shape[-3:] != spec.shape else []

    def _full_output(self, image: FullSize) -> Array:
        return tiling.assembled(self.pieces(image), image.height, image.width)


def _to_floats(values: Array) -> Array:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        raise DataError("an array must hold numbers; pass rows with words as a frame, or as dicts") from None


def _stack(outputs: list[Array], is_single: bool) -> Array | list[Array]:
    if is_single:
        return outputs[0]
    return np.stack(outputs) if len({output.shape for output in outputs}) == 1 else outputs


def _require_finite(output: Array, query: Query, sample: int) -> None:
    if not np.isfinite(output).all():
        raise DataError(f"{query.name(sample)}: the network's output for this input is not finite")


def _raise_warnings(query: Query) -> None:
    for text in query.findings.summary():
        warnings.warn(text, DataWarning, stacklevel=4)  # at the caller of `Model.predict`
