"""How well a model does on data with known answers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import seen
from netapix.data.pairs import PairSource
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import evaluation_part, open_source
from netapix.errors import DataError, counted, listing
from netapix.features.base import Target, blocks
from netapix.features.classes import Classes
from netapix.features.image import ImageTarget
from netapix.features.labels import Labels
from netapix.features.mask import Mask
from netapix.features.series import Forecast, SeriesInput
from netapix.features.task import Task
from netapix.formats.mapping import explaining_bus_errors
from netapix.formats.raw import as_floats
from netapix.model.model import Model
from netapix.spec import Spec
from netapix.streams import progress
from netapix.training.objective import Objective
from netapix.training.settling import are_classes

MOST_MISTAKES = 24
RESAMPLES, GROUPS = 1000, 500  # for the interval
Z = 1.96  # of the normal distribution, for 95%


class Example(NamedTuple):
    """One sample, to draw. Images run from 0 to 1; a mask has each pixel's class, and -1 for one to ignore."""

    input: Array
    output: Array
    truth: Array


@dataclass
class Evaluation:
    model: Model
    target: Target
    compared: Array
    name_of: Callable[[int], str]
    example: Callable[[int], Example]
    samples: Samples | None = None  # unless images were answered at their own sizes
    figures: dict[str, Any] = field(default_factory=dict)
    trivial: Array | None = None  # what the baseline gives for `compared`
    source: Source | None = None

    def worst(self, most: int = MOST_MISTAKES) -> list[int]:
        badness = self.target.badness(self.compared)
        return [row for row in np.argsort(-badness, kind="stable")[:most].tolist() if badness[row] > 0]

    def cells(self, row: int, names: Sequence[str]) -> dict[str, str]:
        """Of a table's row, as they were written."""
        source = self.source
        return source.cells(row, names) if source else {}


def evaluate(
    data: Path, model: Model, column: str | None, skip_bad: bool, trained_on: Array | None = None
) -> Evaluation:
    """`trained_on` has the digests of the training inputs, where they are known."""
    task = model.task
    column = column or ("input" if task.autoencoder else ",".join(task.target.columns or ()) or None)
    data = evaluation_part(data, task.classes or ())
    source = open_source(data, ReadOptions(column, None, skip_bad, task.classes or (), task=task))
    if isinstance(source, PairSource) and task.keeps_size:
        result, loss, baseline = _at_own_sizes(model, source)
        paths = (source.paths(index)[0] for index in range(len(result.compared)))
        digests: Iterable[int] = (seen.digest(task.image_input.read(path)) for path in paths)
    elif isinstance(task.target, Mask):
        raise DataError(f"{data}: a mask model is measured on images with their masks")
    else:
        if isinstance(source, PairSource):
            raise DataError(
                f"{data}: this model takes one size, so pack the pairs first, with `netapix convert jpg-to-npt`"
            )
        result, loss, baseline = _on_samples(model, source)
        assert result.samples
        digests = seen.digests(result.samples.inputs) if trained_on is not None else ()
    target = result.target
    compared = result.compared
    targets = result.samples.targets if result.samples else np.empty(0)
    assert result.trivial is not None
    result.source, trivial = source, target.figures(result.trivial, targets)
    result.figures = {
        "samples": len(compared),
        "loss": loss,
        **target.figures(compared, targets),
        "interval": {target.main: interval(target, compared)},
        "baseline": {"answer": baseline}
        | {name: trivial[name] for name in trivial if name not in ("confusion", "thresholds")},
        "mistakes": [{"input": result.name_of(row)} | target.mistake(compared[row]) for row in result.worst()],
    }
    if trained_on is not None:
        repeated = np.flatnonzero(np.isin(np.fromiter(digests, np.uint64), trained_on))
        result.figures["seen_in_training"] = len(repeated)
        if len(repeated):
            names = listing([result.name_of(row) for row in repeated[:3].tolist()])
            notices.warn(
                f"{len(repeated):,} of {counted(len(compared), 'input')} also occur in the training data, "
                "which flatters "
                "the model: "
                f"{names}{' and others' if len(repeated) > 3 else ''}"
            )
    return result


def interval(target: Target, compared: Array) -> list[float]:
    """95%, on the main figure: Wilson's for an accuracy, and else from resampling groups of samples."""
    terms, count = target.terms(compared).astype(np.float64), len(compared)
    if target.main == "accuracy":
        share = terms.mean()
        reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2))
        return [min(1, max(0, (share + Z**2 / (2 * count) + side * reach) / (1 + Z**2 / count))) for side in (-1, 1)]
    random = np.random.default_rng(0)
    # Neighbours in a series err alike, so they are resampled together.
    order, groups = (np.arange(count), max(1, count // 30)) if target.in_order else (random.permutation(count), count)
    starts = np.linspace(0, count, min(GROUPS, max(groups, min(count, 10))), endpoint=False).astype(int)
    sums = np.add.reduceat(np.column_stack([terms, np.ones(count)])[order], starts)
    totals = random.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), RESAMPLES) @ sums
    return np.quantile([target.main_figure(total[:-1] / total[-1]) for total in totals], [0.025, 0.975]).tolist()


def _on_samples(model: Model, source: Source) -> tuple[Evaluation, float, str]:
    """The result without its figures, the loss, and the baseline's name."""
    task, samples = model.task, source.load(model.task)
    target, count, loss, done, compared = _judged_as(model, source, samples), len(samples), 0.0, 0, []
    with progress("Evaluating", count) as advance, explaining_bus_errors([samples.file] if samples.file else []):
        for outputs, _, batch_loss in Objective(model, samples.encoded(task)).answers(np.arange(count)):
            if not (math.isfinite(batch_loss) and np.isfinite(outputs).all()):
                raise DataError(f"{source.name}: the network's output is not finite near sample {done}")
            compared.append(
                target.compare(task.target.decode(outputs), as_floats(samples.targets[done : done + len(outputs)]))
            )
            loss, done = loss + batch_loss, done + len(outputs)
            advance(len(outputs))
        baseline, trivial = _trivial(task, target, samples)
    if samples.file:
        samples.file.check()

    def example(row: int) -> Example:
        x, truth = as_floats(samples.inputs[row : row + 1]), as_floats(samples.targets[row])
        output = model.predict(x).reshape(target.spec.shape)
        return Example(
            task.input.encode(x).reshape(task.input.spec.shape),
            output,
            truth.reshape(output.shape) if truth.size == output.size else truth,
        )

    return (
        Evaluation(model, target, np.concatenate(compared), samples.name, example, samples, trivial=trivial),
        loss / count,
        baseline,
    )


def _trivial(task: Task, target: Target, samples: Samples) -> tuple[str, Array]:
    inputs, targets = samples.inputs, samples.targets
    answer: Callable[[Array], Array]
    if isinstance(target, ImageTarget) and target.spec == task.input.spec and not task.autoencoder:
        name, answer = "the input as it is", as_floats
    elif isinstance(task.input, SeriesInput):
        series = task.input.series
        name = "the last value" if series.season == 1 else f"the value {series.season} steps before"
        answer = series.naive
    else:
        name, constant = target.trivial(targets)
        answer = lambda x: np.broadcast_to(constant, (len(x), len(constant)))  # noqa: E731
    parts = blocks(len(samples), inputs.shape[1] + target.spec.size)
    return name, np.concatenate([target.compare(answer(inputs[part]), as_floats(targets[part])) for part in parts])


def _judged_as(model: Model, source: Source, samples: Samples) -> Target:
    """A model that does not say what its outputs are, as the original's do not, is judged by what the data holds."""
    task, target = model.task, model.task.target
    if getattr(target, "given_names", None) or isinstance(target, Labels | Forecast) or not target.spec.is_vector:
        return target
    names = (source.as_classes() if isinstance(target, Classes) else source.known).classes
    if names or isinstance(target, Classes) or are_classes(samples, task, model.loss):
        return task.with_classes(names).target
    found = task.input.spec if task.autoencoder else Spec.of(*source.known.target_shape or target.spec.shape)
    return ImageTarget(found) if found.is_image else target


def _at_own_sizes(model: Model, source: PairSource) -> tuple[Evaluation, float, str]:
    from netapix.formats import images
    from netapix.inference import tiling

    task, target, count = model.task, model.task.target, len(source.pairs.inputs.names)
    assert isinstance(target, ImageTarget)
    compared, trivial = [], []

    def answered(index: int) -> tuple[Array, Iterator[tiling.Piece], Array]:
        path, truth = source.paths(index)[0], source.truth(index, target)
        picture = images.load(path)
        shown = picture.pixels(
            (*truth.shape[:2], picture.channels if isinstance(target, Mask) else target.spec.channels)
        )
        return shown, tiling.pieces(model.network, task, picture, path), truth

    with progress("Evaluating", count) as advance:
        for index in range(count):
            (given, pieces, truth), both = answered(index), np.zeros(1)
            for rows, columns, values in pieces:
                wanted = truth[rows, columns]
                if isinstance(target, Mask):
                    blank = np.arange(len(target.names)) == target.coding.background
                    own = [
                        target.compare(y, wanted)
                        for y in (values, np.broadcast_to(np.float32(blank), (wanted.size, len(blank))))
                    ]
                else:
                    outputs, share = (values, as_floats(given[rows, columns])), wanted.size / truth.size
                    own = [share * target.compare(y.reshape(1, -1), as_floats(wanted).reshape(1, -1)) for y in outputs]
                both = both + np.concatenate(own)
            compared.append(both[0])
            trivial.append(both[1])
            advance(1)

    def example(index: int) -> Example:
        given, pieces, truth = answered(index)
        if isinstance(target, Mask):
            pieces = (piece._replace(values=target.as_bytes(piece.values)) for piece in pieces)
            truth = truth.astype(np.int16) - 1
        parts = given, tiling.assembled(pieces, *truth.shape[:2]), truth
        given, output, truth = (
            part[:: max(1, max(truth.shape) // 512), :: max(1, max(truth.shape) // 512)] for part in parts
        )
        given = as_floats(given) if given.dtype == np.uint8 else given / max(given.max(), 1e-30)
        return Example(given, output, truth if isinstance(target, Mask) else as_floats(truth))

    result = Evaluation(
        model, target, np.array(compared), lambda index: str(source.paths(index)[0]), example, trivial=np.array(trivial)
    )
    if isinstance(target, Mask):
        return (
            result,
            result.compared[:, 0].sum() / max(1, result.compared[:, 1:].sum(0).reshape(3, -1)[1].sum()),
            "all background",
        )
    return result, result.compared[:, 0 if model.loss.kind == "mae" else 1].mean(), "the input as it is"
