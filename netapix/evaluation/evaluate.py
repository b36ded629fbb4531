"""How well a model does on data with known answers."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import seen
from netapix.data.pairs import PairSource
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import evaluation_part, open_source
from netapix.errors import DataError, counted, listing
from netapix.features.findings import Findings
from netapix.features.image_target import ImageTarget
from netapix.features.metrics import Example, Metrics, PlotContext
from netapix.features.task import Task
from netapix.formats import images
from netapix.formats.mapping import explaining_bus_errors
from netapix.formats.raw import as_floats
from netapix.inference import tiling
from netapix.inference.predictor import FullSize
from netapix.model.model import Model
from netapix.streams import blocks, progress

MAX_MISTAKES = 24
EXAMPLE_SIDE = 512  # pixels, above which an example is thinned out


@dataclass
class Evaluation:
    model: Model
    count: int
    loss: float
    metrics: Metrics
    baseline: Metrics
    baseline_name: str
    name_of: Callable[[int], str]
    example: Callable[[int], Example]
    digests: Callable[[], Array]  # of the inputs
    samples: Samples | None = None  # unless images were answered at their own sizes
    warnings: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # what `evaluate --json` prints

    def worst(self) -> list[int]:
        errors = self.metrics.sample_errors()
        return [row for row in np.argsort(-errors, kind="stable")[:MAX_MISTAKES].tolist() if errors[row] > 0]

    def cells(self, row: int, names: Sequence[str]) -> dict[str, str]:
        """Of a table's row, as they were written."""
        table = self.samples.table if self.samples else None
        if table is None:
            return {}
        table.prefetch(names)
        return {name: table[name].cell(row) for name in names if table[name].has_text}

    def plot(self, path: Path) -> None:
        times, series = (self.samples.dates, self.samples.series) if self.samples else (None, None)
        self.metrics.plot(PlotContext(self.example, self.baseline, self.baseline_name, times, series), path)


def evaluate(
    data: Path, model: Model, target: str | None, sheet: str | None, skip_bad: bool, trained_on: Array | None = None
) -> Evaluation:
    """`trained_on` has the digests of the training inputs, where they are known."""
    task = model.task
    target = target or ("input" if task.autoencoder else ",".join(task.target.columns) or None)
    options = ReadOptions(Settings(target=target, sheet=sheet), skip_bad, task)
    source = open_source(evaluation_part(data, options.classes), options)
    if not isinstance(source, PairSource):
        result = _on_samples(model, source)
    elif task.keeps_size:
        result = _at_full_size(model, source, skip_bad)
    else:
        raise DataError(
            f"{data}: this model takes one size, so pack the pairs first, with `netapix convert jpg-to-npt`"
        )

    metrics = result.metrics
    interval = metrics.interval()
    baseline = {name: value for name, value in result.baseline.compute().items() if name not in metrics.details}
    result.values = {
        "samples": result.count,
        "loss": result.loss,
        **metrics.compute(),
        "interval": {metrics.main: interval} if interval else {},
        "baseline": {"answer": result.baseline_name} | baseline,
        "mistakes": [{"input": result.name_of(row)} | metrics.mistake(row) for row in result.worst()],
    }
    if trained_on is not None:
        _count_repeats(result, trained_on)
    if result.warnings:
        result.values["warnings"] = result.warnings
    return result


def _count_repeats(result: Evaluation, trained_on: Array) -> None:
    repeated = np.flatnonzero(np.isin(result.digests(), trained_on)).tolist()
    result.values["seen_in_training"] = len(repeated)
    if repeated:
        names = listing(list(map(result.name_of, repeated[:3]))) + (" and others" if len(repeated) > 3 else "")
        result.warnings.append(
            f"{len(repeated):,} of {counted(result.count, 'input')} also occur in the training data, "
            f"which flatters the model: {names}"
        )


def _on_samples(model: Model, source: Source) -> Evaluation:
    model.task.target.check_packed_evaluation(source.name)
    samples = source.load(model.task)
    model = Model(model.network, _refined_task(model, source, samples), model.loss)
    task = model.task
    metrics = task.target.metrics()
    baseline_metrics = task.target.metrics()
    total_loss = 0.0
    mapped_files = [samples.file] if samples.file else []
    with progress("Evaluating", len(samples)) as advance, explaining_bus_errors(mapped_files):
        baseline = task.target.baseline(samples.targets, task.input, task.autoencoder)
        for batch in blocks(len(samples), 1, model.network.batch_size()):
            targets = as_floats(samples.targets[batch])
            outputs, loss = model.predictor.score(samples.batch(batch), targets, model.head)
            if not (math.isfinite(loss) and np.isfinite(outputs).all()):
                raise DataError(f"{source.name}: the network's output is not finite near sample {batch.start}")
            metrics.update(outputs, targets)
            baseline_metrics.update(baseline.predict(samples.first_input[batch]), targets)
            total_loss += loss
            advance(len(outputs))
    for file in mapped_files:
        file.check()

    def example(row: int) -> Example:
        inputs = samples.batch(slice(row, row + 1))
        output = model.predictor.forward(inputs).reshape(task.target.answer_spec.shape)
        truth = as_floats(samples.targets[row])
        image = None
        if name := task.image_name:
            image = task.inputs[name].encode(as_floats(inputs[name])).reshape(task.inputs[name].spec.shape)
        return Example(image, output, truth.reshape(output.shape) if truth.size == output.size else truth)

    return Evaluation(
        model=model,
        count=len(samples),
        loss=total_loss / len(samples),
        metrics=metrics,
        baseline=baseline_metrics,
        baseline_name=baseline.name,
        name_of=samples.name,
        example=example,
        digests=lambda: seen.digests(samples),
        samples=samples,
        warnings=list(samples.warnings),
    )


def _refined_task(model: Model, source: Source, samples: Samples) -> Task:
    """A model that does not say what its outputs are, as the original's do not, is judged by what the data holds."""
    task = model.task
    if not (task.target.is_generic and task.target.spec.is_vector):
        return task
    names = (source.as_classes() if task.classes else source.task).classes
    if names or task.classes or samples.are_classes(task, model.loss):
        return task.with_classes(names or ())
    found = task.input.spec if task.autoencoder else source.task.target.spec
    return task.replace(target=ImageTarget(spec=found, scaling=task.target.scaling)) if found.is_image else task


def _at_full_size(model: Model, source: PairSource, skip_bad: bool) -> Evaluation:
    task = model.task
    target = task.pixel_target
    count = len(source.photos)
    metrics = target.metrics()
    baseline = target.metrics()
    names = list(map(str, source.photos.images))
    findings = Findings(count, names.__getitem__, skip_bad)

    def answer(index: int) -> tuple[Array, Iterator[tiling.Piece], Array]:
        """The input at its own size, the output's pieces, and the truth."""
        path, truth_path = source.paths(index)
        truth = target.read_file(truth_path)
        warn = functools.partial(findings.warn, None, index)
        picture = images.load(path, warn=warn)
        shown = picture.pixels((*truth.shape[:2], target.shown_channels(picture.channels)))
        image = FullSize(task.image_input.resize_picture(picture, str(path), warn), *picture.size)
        return shown, model.predictor.pieces(image), truth

    with progress("Evaluating", count) as advance:
        for index in range(count):
            advance(1)
            try:
                shown, pieces, truth = answer(index)
            except images.BadImageError as error:
                if not skip_bad:
                    raise
                names[index] = str(error.path)  # which may be the mask's
                findings.reject(None, index, error.cause)
                continue
            statistics = []
            baseline_statistics = []
            for rows, columns, values in pieces:
                statistics.append(metrics.statistics(values, truth[rows, columns]))
                guess = target.full_size_baseline(shown[rows, columns])
                baseline_statistics.append(baseline.statistics(guess, truth[rows, columns]))
            metrics.add_image(statistics)
            baseline.add_image(baseline_statistics)
    findings.check()
    scored = np.flatnonzero(~findings.failed).tolist()

    def example(row: int) -> Example:
        shown, pieces, truth = answer(scored[row])
        compact_pieces = (piece._replace(values=target.compact(piece.values)) for piece in pieces)
        output = tiling.assembled(compact_pieces, *truth.shape[:2])
        step = max(1, max(truth.shape) // EXAMPLE_SIDE)
        shown, output, truth = (image[::step, ::step] for image in (shown, output, truth))
        shown = as_floats(shown) if shown.dtype == np.uint8 else shown / max(shown.max(), 1e-30)
        return Example(shown, output, target.displayable(truth))

    def digests() -> Array:
        paths = (source.photos.images[index] for index in scored)
        return np.fromiter((seen.digest(task.image_input.read(path, lambda text: None)) for path in paths), np.uint64)

    return Evaluation(
        model=model,
        count=len(scored),
        loss=metrics.mean_loss(model.loss),
        metrics=metrics,
        baseline=baseline,
        baseline_name=target.full_size_baseline_name,
        name_of=lambda row: findings.locate(scored[row]),
        example=example,
        digests=digests,
        warnings=findings.summary(),
    )
