"""Settles a run's task from the data, the config and the starting weights. Where they differ, the config rules."""

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Loss
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.data.source import Source
from netapix.errors import ConfigError, DataError, listing
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.labels import Labels
from netapix.features.mask import Mask
from netapix.features.numbers import Numbers
from netapix.features.series import Forecast, SeriesInput
from netapix.features.task import Task
from netapix.formats.description import Description, Scaling
from netapix.model.model import task_of
from netapix.nn.graph import Graph


def with_known_classes(found: Description, earlier: Description | None) -> Description:
    """Data that has only some of an earlier model's classes is taken to be about all of them."""
    if earlier and earlier.mask and found.mask and set(found.mask["codes"]) <= set(earlier.mask["codes"]):
        return found.replace(mask=earlier.mask)
    if earlier and earlier.labels and found.label_separator and set(found.labels or ()) <= set(earlier.labels):
        return found.replace(labels=earlier.labels, target_shape=earlier.target_shape)
    if not (earlier and earlier.classes and found.classes and _same(earlier.target_columns, found.target_columns)):
        return found
    if set(found.classes) <= set(earlier.classes):
        return found.replace(classes=earlier.classes, target_shape=earlier.target_shape)
    return found


def with_known_categories(found: Description, earlier: Description | None) -> Description:
    """A table with an earlier model's columns is read as that model read its own, so that its weights still fit."""
    if earlier and earlier.series and found.series and set(found.columns or ()) == set(earlier.columns or ()):
        alike = all(found.series[name] == earlier.series[name] for name in ("window", "horizon", "targets", "clock"))
        return found.replace(input_shape=earlier.input_shape, series=earlier.series) if alike else found
    if earlier and earlier.kinds and found.columns and set(found.columns) == set(earlier.columns or ()):
        return found.replace(input_shape=earlier.input_shape, columns=earlier.columns, kinds=earlier.kinds)
    return found


def _same(columns: tuple[str, ...] | None, others: tuple[str, ...] | None) -> bool:
    """As far as anyone can tell."""
    return columns == others or None in (columns, others)


def proposed_task(found: Description, source: Source, graph: Graph, settings: Settings) -> Task:
    """What the data is to be loaded as. Nothing is measured yet."""
    outputs, classes = graph.output.size, found.classes
    if classes and len(classes) != outputs and (len(classes), outputs) != (2, 1):
        classes = None if source.numbered else source.known.classes or source.as_classes().classes
    found = found.replace(classes=classes, autoencoder=settings.target == "input" or None)
    if found.resize or settings.resize != "crop":
        # Packed samples have been resized already, and new images must be treated alike.
        rule = found.resize if settings.resize == "crop" else settings.resize
        found = found.replace(resize=rule, fast_decoding=settings.fast_decoding or None, shrink=settings.shrink)
    task = task_of(graph, found)
    if settings.resize == "tiles" and not task.keeps_size:
        raise ConfigError("resize=tiles needs a network whose output is an image as wide and high as its input")
    return task._replace(input=task.input.replace(settled=False), target=task.target.replace(settled=False))


def inheriting(task: Task, earlier: Task) -> Task:
    """Starting weights expect their values in the order and on the scale that they learnt, if the data is alike."""
    (source, target, _), (old_source, old_target, _) = task, earlier
    if source.spec.size == old_source.spec.size:
        if isinstance(source, ImageInput) and isinstance(old_source, ImageInput):
            source = source.replace(levels=old_source.levels, settled=True) if old_source.levels else source
        elif old_source.columns is None:
            source = source.replace(settled=bool(source.columns))
        elif source.columns is None or (
            set(old_source.columns) <= set(source.columns)
            and bool(getattr(source, "kinds", None)) == bool(getattr(old_source, "kinds", None))
        ):
            source = old_source.replace(spec=source.spec)
        else:
            notices.warn(
                f"the starting weights took the columns {listing(old_source.columns)}, "
                f"and now take {listing(source.columns)}"
            )

    if target.spec.size == old_target.spec.size and _same(target.columns, old_target.columns):
        if isinstance(target, Numbers) and isinstance(old_target, Numbers):
            target = target.replace(scaling=old_target.scaling, settled=True)
        elif isinstance(target, Classes) and isinstance(old_target, Classes) and not target.given_names:
            target = target.replace(given_names=old_target.given_names)
    return task._replace(input=source, target=target)


def are_classes(samples: Samples, task: Task, loss: Loss) -> bool:
    """Whether targets that come without class names are classes all the same."""
    spec = task.target.spec
    return (
        samples.labels is not None
        and not task.autoencoder
        and not isinstance(task.target, Labels | Forecast)
        and spec.is_vector
        and (spec.size > 1 or loss.kind == "binary")
    )


def measured_task(
    task: Task, source: Source, samples: Samples, rows: Array, graph: Graph, loss: Loss, earlier: Task | None
) -> Task:
    """The task once the samples have been seen. A table's columns are standardised on the training `rows`. So is a
    number to predict from them, unless an activation bounds the output.
    """
    if not getattr(task.target, "given_names", None) and are_classes(samples, task, loss):
        task = task.with_classes()
    given, target, _ = task
    if isinstance(given, ImageInput) and source.known.levels and not given.levels:
        given = given.replace(levels=source.known.levels)
    if not given.settled:
        given = given.measured(samples.inputs, rows)
        one_each = earlier and all(len(side.columns or ()) == side.spec.size for side in (given, earlier.input))
        if earlier and one_each and given.scaling and earlier.input.scaling and given.columns and earlier.input.columns:
            old = dict(zip(earlier.input.columns, np.transpose(earlier.input.scaling).tolist(), strict=True))
            figures = [
                old.get(name, own)
                for name, own in zip(given.columns, np.transpose(given.scaling).tolist(), strict=True)
            ]
            given = given.replace(scaling=Scaling(*zip(*figures, strict=True)))
    if graph.final_activation() != "linear":
        target = target.replace(scaling=None)
    elif isinstance(given, SeriesInput):
        target = target.replace(scaling=given.target_scaling())
    elif (given.columns or target.columns) and not target.settled:
        target = target.measured(samples.targets, rows)
    elif isinstance(given, ImageInput) and given.scaling and _has_the_inputs_levels(task, samples):
        target = target.replace(scaling=Scaling(*(figure * target.spec.size for figure in given.scaling)))
    return task._replace(input=given.replace(settled=True), target=target.replace(settled=True))


def _has_the_inputs_levels(task: Task, samples: Samples) -> bool:
    return task.autoencoder or (task.keeps_size and samples.file is None and samples.targets.dtype == np.float32)


def check_targets(samples: Samples, task: Task, graph: Graph, loss: Loss, settings: Settings, name: str) -> None:
    """Refuses what would train without a complaint, and learn nothing."""
    activation, output = graph.final_activation(), graph.head().spec
    if (activation, output.size) == ("softmax", 1) or (activation, output.channels) == ("channel_softmax", 1):
        raise ConfigError(
            f"{name}: a softmax of one output is always 1; give it an output for each class, or use "
            "activation=logistic with activation=binary under [loss]"
        )
    if isinstance(task.target, Mask):
        if (activation, loss.kind) != (
            ("channel_softmax", "entropy") if output.channels > 1 else ("logistic", "binary")
        ):
            raise ConfigError(
                f"{name}: masks need a last layer with a channel for each class and activation=channel_softmax; "
                "or, for two classes, one logistic channel with activation=binary under [loss]"
            )
        if settings.mixup:
            raise ConfigError(f"{name}: masks are never blended: remove mixup")
    elif loss.dice:
        raise ConfigError(f"{name}: dice needs masks as the target")
    if isinstance(task.target, Labels) and activation != "logistic":
        raise ConfigError(
            f"{name}: labels need activation=logistic on the last layer, and activation=binary under [loss]"
        )
    least, most = samples.target_range
    if loss.kind in ("entropy", "binary") and not -1e-4 <= least <= most <= 1 + 1e-4:
        raise DataError(
            f"{samples.source}: the {loss.kind} loss takes classes, or targets from 0 to 1, "
            f"and these run from {least:g} to {most:g}"
        )
