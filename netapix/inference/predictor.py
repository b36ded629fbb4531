"""`Predictor`: from a user's input to a prediction, for every command, route and Python call.

A *task* is a model's inputs and target with their preprocessing, and a *query* is a group of samples to predict on.
The *user's units* are the values as they are in the data, before scaling.
"""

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
from netapix.features.image import BRIGHT_ARRAY, ImageInput, ImageRows
from netapix.features.image_loading import UNNAMED, ImageLike, Warn, image_name, load_picture
from netapix.features.image_target import MAX_JSON_VALUES
from netapix.features.series.forecast import Forecast
from netapix.features.target import Head, Target
from netapix.features.task import Task
from netapix.features.threshold import UNSETTLED_WARNING
from netapix.features.tokens import TokenInput
from netapix.formats import raw
from netapix.formats.atomic import AtomicDirectory
from netapix.inference import detection, image_arrays, tiling
from netapix.inference.frames import forecast_columns
from netapix.inference.novelty import NoveltyDetector
from netapix.inference.query import Query, from_array, from_python, from_values
from netapix.nn.graph import Vertex
from netapix.nn.network import Network
from netapix.nn.padding import batches_by_length
from netapix.streams import batch_slices, progress

BLOCK_VALUES = 2**21  # input values that are read at a time
# The limits on the texts that are sorted by length together.
MAX_SORTED_TEXTS = 16_384
SORTED_VALUES = 2**23
MIN_PROBABILITY = 1e-7

Inputs = Mapping[str, Array]  # by name, as [sample, value] in the user's units


class Prediction(NamedTuple):
    """The prediction for one sample, with the warnings or the error about its input."""

    name: str  # its input's file, or table and line
    stem: str  # the name of its output files
    output: Array | None  # None if it has an `error`
    warnings: Sequence[str]
    error: str | None
    ids: Mapping[str, str]  # for a forecast, the cells that identify its series
    times: Sequence[str]  # for a forecast, the time of each step
    is_unfamiliar: bool | None = None  # None unless the model can tell

    @property
    def warning_text(self) -> str:
        """All its warnings, for one cell of a table."""
        return "; ".join(self.warnings)

    def to_json(self, target: Target, top: int | None = None) -> dict[str, Any]:
        """The object that `run --json` prints, and `serve` sends. With `top`, so many classes stand in for all."""
        if self.output is None:  # a series that cannot be forecast, among others that can
            return {"input": self.name, "series": dict(self.ids), "error": self.error}
        fields = {"input": self.name, "output": target.list_output(self.output)} | target.to_json(self.output)
        if top:
            fields = {name: value for name, value in fields.items() if name not in ("output", "probabilities")}
            ranking = target.likeliest(self.output, top)
            fields["top"] = [{"label": name, "probability": probability} for name, probability in ranking.items()]
        if self.is_unfamiliar is not None:
            fields["unfamiliar"] = self.is_unfamiliar
        if self.times:
            fields |= {"times": list(self.times), "series": dict(self.ids)}
        if self.warnings:
            fields["warnings"] = list(self.warnings)
        return fields


class _Output(NamedTuple):
    values: Array | None  # None for a sample that is skipped
    is_unfamiliar: bool | None = None


class FullSizeImage(NamedTuple):
    """An image that gets a prediction for each of its pixels. `width` and `height` are its original size."""

    pixels: Array  # at the size that the network works on
    width: int
    height: int


class Predictor:
    """Runs a network with its task's preprocessing and postprocessing."""

    def __init__(
        self, network: Network, task: Task, detector: NoveltyDetector | None = None,
        before_work: Callable[[float], None] | None = None,
    ) -> None:  # fmt: skip
        """`before_work` is a hook that gets the number of samples about to run, and may move the network."""
        self.network = network
        self.task = task
        self.detector = detector
        # With a detector, the features come from the same pass as the outputs, and follow them.
        self._answering_network = detector.with_features(network) if detector else network
        self._before_work = before_work  # stays None, since a lambda in its place could not be pickled
        # The node of the graph at which each input is fed. None if the graph takes them only side by side, as one.
        self._input_vertices = network.graph.input_parts(task.input_sizes)

    def _call_before_work(self, samples: float) -> None:
        if self._before_work:
            self._before_work(samples)

    # Batches

    def encode(self, inputs: Inputs, trim: bool = False) -> dict[Vertex, Array]:
        """Scale and impute one batch for the network, by the vertex that each input is fed at.

        With `trim`, padding that no sample of the batch needs is dropped, where the next layers take any length.
        """
        features = self.task.inputs.values()
        encoded = [feature.encode(raw.as_floats(inputs[feature.kind])) for feature in features]
        if self._input_vertices is None:
            return {self.network.graph.input: np.hstack(encoded)}
        feeds = {}
        for feature, vertex, values in zip(features, self._input_vertices, encoded, strict=True):
            if trim and vertex in self._trimmable:
                feeds[vertex] = feature.trim(values)
            else:
                feeds[vertex] = values.reshape(-1, *vertex.shape)
        return feeds

    @functools.cached_property
    def _trimmable(self) -> set[Vertex]:
        """The input vertices whose consumers all take any length, so that padding can be dropped."""
        graph = self.network.graph
        users = graph.consumers()
        return {
            vertex
            for vertex in self._input_vertices or ()
            if users[vertex] and all(graph.layers[user].any_length for user in users[vertex])
        }

    def forward(self, inputs: Inputs, batch_size: int | None = None) -> Array:
        """Predict on any number of samples, and return [sample, value] in the user's units.

        An output's last bits depend on the shape of its batch. A `batch_size` pads every batch to that one shape.
        """
        outputs, _ = self._forward_and_detect(inputs, batch_size)
        return outputs

    def _forward_and_detect(self, inputs: Inputs, batch_size: int | None = None) -> tuple[Array, Array]:
        """The result of `forward`, and a mask of the samples that the detector finds unfamiliar."""
        sample_count = _count(inputs)
        input_sizes = self.task.input_sizes if self._input_vertices else ()  # none if the inputs are fed as one
        self._call_before_work(sample_count)
        output_size = self.task.target.spec.size
        outputs = np.empty((sample_count, output_size), np.float32)
        is_unfamiliar = np.zeros(sample_count, bool)
        batches = batch_slices(sample_count, batch_size) if batch_size else self._batches(inputs)
        for rows in batches:
            batch = {name: values[rows] for name, values in inputs.items()}
            count = _count(batch)
            if batch_size:
                batch = {name: np.pad(values, [(0, batch_size - count), (0, 0)]) for name, values in batch.items()}
            feeds = self.encode(batch, trim=not batch_size)
            output = self._answering_network.predict_batch(list(feeds.values()), input_sizes)
            output = output[:count].reshape(count, -1)
            outputs[rows] = output[:, :output_size]
            if self.detector:
                is_unfamiliar[rows] = self.detector.is_unfamiliar(output[:, output_size:])
        return self.task.target.decode_batch(outputs, inputs), is_unfamiliar

    def _batches(self, inputs: Inputs) -> Iterator[slice | Array]:
        """The rows of each batch. For a text encoder, those of similar lengths come together."""
        lengths = self.task.token_lengths(inputs)
        if lengths is None:
            return batch_slices(_count(inputs), self.network.batch_size())
        order = np.argsort(lengths, kind="stable")
        return (order[part] for part, _ in batches_by_length(lengths[order], self.network.batch_size_at))

    @property
    def block_size(self) -> int:
        """How many samples to pass to `score` at a time: one batch or, for a text encoder, enough to sort by length."""
        if TokenInput.kind not in self.task.inputs:
            return self.network.batch_size()
        return max(1, min(MAX_SORTED_TEXTS, SORTED_VALUES // self.task.input_spec.size))

    def tensors(self, inputs: Inputs) -> dict[Vertex, Tensor]:
        """The result of `encode`, on the network's device."""
        feeds = self.encode(inputs, trim=TokenInput.kind in inputs)
        return {vertex: self._tensor(values) for vertex, values in feeds.items()}

    def _tensor(self, values: Array) -> Tensor:
        backend = self.network.backend
        return Tensor.wrap(backend.from_numpy(np.asarray(values, np.float32)), backend)

    def score(self, inputs: Inputs, targets: Array, head: Head) -> tuple[Array, float]:
        """The predictions for some samples, and the sum of their losses as training measures them."""
        outputs = None
        total_loss = 0.0
        for rows in self._batches(inputs):
            batch = {name: values[rows] for name, values in inputs.items()}
            batch_outputs, loss = self._score_batch(batch, targets[rows], head)
            if outputs is None:
                outputs = np.empty((len(targets), *batch_outputs.shape[1:]), batch_outputs.dtype)
            outputs[rows] = batch_outputs
            total_loss += loss
        assert outputs is not None
        return outputs, total_loss

    def _score_batch(self, inputs: Inputs, targets: Array, head: Head) -> tuple[Array, float]:
        target = self.task.target
        feeds = self.encode(inputs, trim=TokenInput.kind in inputs)
        with no_grad(), np.errstate(all="ignore"):
            values, penalty = self.network.predict_with_penalty(feeds, logits=head.takes_logits)
            outputs = self._tensor(values)
            expected = target.expand(self._tensor(target.encode_batch(raw.as_floats(targets), inputs)))
            loss = target.loss(outputs, expected, head, weights=None) + penalty
            if head.takes_logits:
                outputs = activate(outputs, head.activation)
            return target.decode_batch(outputs.flatten().numpy(), inputs), loss.item() * len(targets)

    def baseline_loss(self, predictions: Array, inputs: Inputs, targets: Array, head: Head) -> float:
        """The sum of one batch's losses, as `score` measures them, if the network gave a baseline's `predictions`."""
        target = self.task.target
        outputs = target.baseline_outputs(predictions, inputs)
        if head.takes_logits:
            outputs = _to_logits(outputs, head.activation)
        with no_grad(), np.errstate(all="ignore"):
            expected = target.expand(self._tensor(target.encode_batch(raw.as_floats(targets), inputs)))
            loss = target.loss(self._tensor(outputs).reshape(-1, *head.spec.shape), expected, head, weights=None)
            return loss.item() * len(targets)

    # Queries

    def _read_blocks(self, query: Query) -> Iterator[tuple[slice, Inputs]]:
        """Yield a query's inputs block by block, with zeros for skipped samples.

        After a fatal error it yields no more, but reads on, so that one message can name all errors.
        """
        query.check()
        if self.task.image_name or TokenInput.kind in self.task.inputs:
            block_size = self.block_size  # so that the progress bar moves
        else:
            batch_size = self.network.batch_size()
            batches_per_block = max(1, BLOCK_VALUES // self.task.input_spec.size // batch_size)
            block_size = batch_size * batches_per_block
        for start in range(0, len(query), block_size):
            block = slice(start, min(start + block_size, len(query)))
            inputs = {name: rows[block] for name, rows in query.inputs.items()}
            failed = query.failed(block)
            if failed.any():
                inputs = {name: np.where(failed[:, None], 0, values) for name, values in inputs.items()}
            if not query.diagnostics.must_stop:
                yield block, inputs
        query.check()

    def predict_query(self, query: Query, directory: AtomicDirectory | None = None) -> Iterator[Prediction]:
        """Yield each sample's prediction, in order. With a `directory`, each is also written as an `.npo`."""
        if self.task.finds_boxes:
            outputs: Iterator[_Output] = map(_Output, self._box_outputs(query, directory))
        elif self.task.predicts_per_pixel and query.images:
            outputs = map(_Output, self._full_size_outputs(query, query.images, directory))
        else:
            outputs = self._outputs(query, directory)
        with progress("Running", len(query)) as advance:
            for sample, (output, is_unfamiliar) in enumerate(outputs):
                origin = query.origin(sample)  # one row, or a forecast's window of rows
                yield Prediction(
                    name=query.name(sample),
                    stem=query.stem_of(sample),
                    output=output,
                    warnings=query.diagnostics.warnings_of(origin.rows),
                    error=query.error_of(sample) if output is None else None,
                    ids=origin.ids,
                    times=origin.steps,
                    is_unfamiliar=is_unfamiliar,
                )
                advance(1)

    def _outputs(self, query: Query, directory: AtomicDirectory | None) -> Iterator[_Output]:
        shape = self.task.target.decoded_spec.shape
        for block, inputs in self._read_blocks(query):
            with np.errstate(all="ignore"):
                outputs, is_unfamiliar = self._forward_and_detect(inputs)
            samples = range(block.start, block.stop)
            for sample, output, failed in zip(samples, outputs.reshape(-1, *shape), query.failed(block), strict=True):
                if failed:
                    yield _Output(None)
                    continue
                _require_finite(output, query, sample)
                if directory:
                    directory.write(f"{query.stem_of(sample)}.npo", raw.to_bytes(self.task.target.to_answer(output)))
                yield _Output(output, bool(is_unfamiliar[sample - block.start]) if self.detector else None)

    # Images at their own size

    def read_full_size(self, image: ImageLike | Array, warn: Warn | None = None) -> FullSizeImage:
        """Decode an image, or take an array as one, and resize it to the size that the network works on."""
        if isinstance(image, np.ndarray):
            return self._read_array(image, warn)
        picture = load_picture(image, warn)
        return FullSizeImage(self.task.image_input.resize_picture(picture, image_name(image), warn), *picture.size)

    def _read_array(self, values: Array, warn: Warn | None) -> FullSizeImage:
        from netapix.formats import pixel_arrays

        image_input = self.task.image_input
        height, width, _ = values.shape
        values = image_input.as_pixels(values)
        if warn and image_input.are_too_bright(values.reshape(1, -1)).any():
            warn(BRIGHT_ARRAY)
        if image_input.spec.channels in image_arrays.PICTURE_CHANNELS:  # no file has others, so they stay as they are
            # Unlike a file, an array is never rescaled by its brightness: it may be in the units of training's arrays.
            values = image_input.replace(fitted=False).resize_picture(pixel_arrays.to_picture(values), UNNAMED)
        return FullSizeImage(values, width, height)

    def predict_pieces(self, image: FullSizeImage) -> Iterator[tiling.Piece]:
        """The prediction for one image, as rectangles that cover it."""
        self._call_before_work(self._equivalent_samples(image))
        return tiling.predict_pieces(self.network, self.task, image.pixels, (image.width, image.height))

    def _equivalent_samples(self, image: FullSizeImage) -> float:
        return math.prod(image.pixels.shape[:2]) / math.prod(self.task.input.spec.shape[:2])

    def _full_size_images(self, query: Query) -> Iterator[tuple[int, FullSizeImage | None]]:
        """Yield each sample's index and image, or None if it is skipped. A sample of plain numbers is pixels.

        After a fatal error it yields no more, but reads on, so that one message can name all bad images.
        """
        query.check()
        for sample in range(len(query)):
            image = None
            if query.images:
                image = query.images.try_read(sample, self.read_full_size)
            elif not query.diagnostics.failed[sample]:
                pixels = query.first_input[sample : sample + 1].reshape(self.task.input.spec.shape)
                image = self._read_array(pixels, warn=None)
            if not query.diagnostics.must_stop:
                yield sample, image
        query.check()

    def detect(self, image: FullSizeImage) -> Array:
        """The packed boxes in one image, from the model's threshold on."""
        self._call_before_work(self._equivalent_samples(image))
        image_input = self.task.image_input
        cutoff = self.task.box_target.cutoff
        tiles = detection.predict_tiles(self.network, image_input, image.pixels)
        placement = image_input.placement(image.height, image.width)
        return detection.find_boxes(tiles, placement, (image.width, image.height), cutoff, cutoff).pack()

    def _box_outputs(self, query: Query, directory: AtomicDirectory | None) -> Iterator[Array | None]:
        for sample, image in self._full_size_images(query):
            boxes = self.detect(image) if image else None
            if directory and boxes is not None:
                directory.write(f"{query.stem_of(sample)}.npo", raw.to_bytes(boxes))
            yield boxes

    def _full_size_outputs(
        self, query: Query, images: ImageRows, directory: AtomicDirectory | None
    ) -> Iterator[Array | None]:
        """Like `_outputs`, for images that are predicted at their own sizes."""
        query.check()
        for sample in range(len(query)):
            image = images.try_read(sample, self.read_full_size)
            if query.diagnostics.must_stop:  # read on, so that the last `check` can name all bad images
                continue
            if image is None:
                yield None
                continue
            check = functools.partial(_require_finite, query=query, sample=sample)
            with directory.open(f"{query.stem_of(sample)}.npo") if directory else contextlib.nullcontext() as file:
                output = self._compact_output(image, file, check)
            del image  # it may be huge, and the caller keeps this frame alive
            yield output
        query.check()

    def _compact_output(self, image: FullSizeImage, file: BinaryIO | None, check: Callable[[Array], None]) -> Array:
        """Predict a mask's classes, or an image, and write them to `file` as floats.

        A large image is returned as bytes, to save memory. `check` is called on each piece.
        """
        target = self.task.pixel_target

        def compact(piece: tiling.Piece) -> tiling.Piece:
            check(piece.values)
            values = target.compact(piece.values)
            channels = values.shape[2]
            if file:
                _write_piece(file, piece._replace(values=values), image.width)
            is_large = values.dtype != np.uint8 and image.height * image.width * channels > MAX_JSON_VALUES
            return piece._replace(values=target.to_bytes(values) if is_large else values)

        return tiling.join_pieces(map(compact, self.predict_pieces(image)), image.height, image.width)

    # The Python API

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """`Model.predict`: the outputs for an array, a table, images or texts, without a batch axis for one sample.

        Full-size outputs come as a list if their shapes differ.
        """
        query, is_single = self._read_any_size(x)
        if self.task.finds_boxes:
            boxes = list(self._box_outputs(query, directory=None))
            result: Any = boxes[0] if is_single else boxes
        elif self.task.predicts_per_pixel and query.images:
            outputs = [self._float_output(image) for _, image in self._full_size_images(query) if image]
            result = _stack(outputs, is_single)
        else:
            blocks = [self.forward(inputs, batch_size) for _, inputs in self._read_blocks(query)]
            result = self.task.target.to_answer(np.concatenate(blocks)) if blocks else np.empty(0, np.float32)
            if query.first_input.origins:  # a series without a forecast keeps its place
                result[query.failed(slice(None))] = np.nan
            shape = self.task.target.answer_spec.shape
            result = result.reshape(shape if is_single else (-1, *shape))
        _emit_warnings(query)
        return result

    def answers(self, x: Any) -> list[dict[str, Any]]:
        """`Model.answers`."""
        target = self.task.target
        if target.has_unsettled_threshold:
            warnings.warn(UNSETTLED_WARNING, DataWarning, stacklevel=3)
        query, _ = self._read_any_size(x) if self.task.finds_boxes else self._read(x)
        return [prediction.to_json(target) for prediction in self.predict_query(query)]

    def forecast(self, x: Any) -> Any:
        """`Model.forecast`: a frame with a row for each step of each series."""
        from netapix.formats.tables.frames import to_frame

        target = self.task.target
        if not isinstance(target, Forecast):
            raise DataError("this model was not trained on a series; use `predict`")
        query, _ = self._read(x)
        if query.table is None:
            raise DataError("a forecast with its times needs a frame or a table's path, and not an array")
        columns = forecast_columns(target, query, [output.values for output in self._outputs(query, directory=None)])
        _emit_warnings(query)
        return to_frame(columns, like=x)

    def prepare(self, x: Any) -> Any:
        """`Model.prepare`: `x` as an ONNX export takes it, unscaled. One array, or a dict for named inputs."""
        query, _ = self._read(x)
        query.check()
        inputs = {name: raw.as_floats(rows[:]) for name, rows in query.inputs.items()}
        query.check()  # again, since images are read only now
        _emit_warnings(query)
        if self.task.exports_by_name:
            return {
                name: np.asarray(inputs[name], feature.dtype).reshape(-1, *feature.spec.shape)
                for name, feature in self.task.inputs.items()
            }
        packed = np.hstack(list(inputs.values()), dtype=self.task.input_dtype, casting="unsafe")
        return packed.reshape(-1, *self.task.input_spec.shape)

    def _read_any_size(self, x: Any) -> tuple[Query, bool]:
        """As `_read`, but arrays of any size are images, if the model takes those."""
        arrays = image_arrays.split_images(x, self.task.input.spec) if self.task.takes_any_size else None
        if arrays is None:
            return self._read(x)
        images, is_single = arrays
        return from_values(images, self.task), is_single

    def _read(self, x: Any) -> tuple[Query, bool]:
        """The query for an argument of `predict`, and whether that is a single sample."""
        query_and_is_single = from_python(x, self.task)
        if query_and_is_single:  # a table, images or texts; anything else is an array of numbers
            return query_and_is_single
        if isinstance(x, np.ma.MaskedArray) and self.task.columns:  # in a table, NaN is a missing value
            x = np.ma.filled(x.astype(np.float64), np.nan)
        values = np.asarray(x)
        is_numeric = values.dtype.kind in "biuf"
        if not is_numeric:
            values = _to_floats(values)
        is_single = self.network.is_one_sample(values.shape)
        if values.dtype == np.uint8 and not self.task.input.takes_pixels:
            values = values.astype(np.float32)  # as bytes, they would later be divided by 255
        if isinstance(self.task.input, ImageInput):
            values = self.task.input.as_pixels(values)
        return from_array(values.reshape(-1, self.task.input_spec.size), self.task), is_single

    def _float_output(self, image: FullSizeImage) -> Array:
        """The network's output for one image at its original size, as [row, column, channel] floats."""
        return tiling.join_pieces(self.predict_pieces(image), image.height, image.width)


def _count(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def _write_piece(file: BinaryIO, piece: tiling.Piece, image_width: int) -> None:
    """Write a piece's rows at their offsets in an `.npo`, which holds the whole image as float32."""
    bytes_per_pixel = 4 * piece.values.shape[2]
    for row, values in enumerate(piece.values, piece.rows.start):
        file.seek(bytes_per_pixel * (row * image_width + piece.columns.start))
        file.write(raw.to_bytes(values))


def _to_logits(probabilities: Array, activation: str) -> Array:
    """The inverse of a sigmoid or a softmax, which stays finite."""
    probabilities = np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY, dtype=np.float64)
    return np.log(probabilities / (1 - probabilities) if activation == "logistic" else probabilities)


def _to_floats(values: Array) -> Array:
    try:
        return values.astype(np.float64)
    except (TypeError, ValueError):
        raise DataError("an array must hold numbers; pass rows with words as a frame, or as dicts") from None


def _stack(outputs: list[Array], is_single: bool) -> Array | list[Array]:
    """The only output if `is_single`. Otherwise one stacked array if all have the same shape, and else the list."""
    if is_single:
        return outputs[0]
    return np.stack(outputs) if len({output.shape for output in outputs}) == 1 else outputs


def _require_finite(output: Array, query: Query, sample: int) -> None:
    if not np.isfinite(output).all():
        raise DataError(f"{query.name(sample)}: the network's output for this input is not finite")


def _emit_warnings(query: Query) -> None:
    for text in query.diagnostics.summary():
        warnings.warn(text, DataWarning, stacklevel=4)  # at the caller of `Model.predict`
