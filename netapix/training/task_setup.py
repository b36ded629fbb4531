"""Sets up a run's task from the data, the config and the starting weights. Where they differ, the config wins."""

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.data.source import Source
from netapix.errors import ConfigError, DataError
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.numbers import Numbers
from netapix.features.target import Head, Target
from netapix.features.task import Task
from netapix.model.model import task_for
from netapix.nn.graph import Graph

# Released configs may name these for any form of data, which then decides. Any other kind must be honoured.
ADVISORY_TASKS = (None, "classes", "numbers", "labels", "images", "masks")


def reuse_schemas(task: Task, previous: Task) -> Task:
    """Give `task` the schemas of the starting weights' task if it has their columns or classes, so that they fit."""
    has_schema = any(feature.has_schema for feature in previous.inputs.values())
    if has_schema and set(task.table_columns) == set(previous.table_columns):
        inputs = []
        for name, earlier_input in previous.inputs.items():
            feature = task.inputs.get(name, earlier_input)
            inputs.append(feature.reuse_schema(earlier_input))
        task = task.with_inputs(*inputs)
    if _may_be_same(task.target, previous.target):
        task = task.replace(target=task.target.reuse_schema(previous.target))
    return task


def _may_be_same(target: Target, previous: Target) -> bool:
    """True unless both come from a table, and from different columns."""
    return target.columns == previous.columns or not (target.columns and previous.columns)


def apply_settings(task: Task, source: Source, graph: Graph, settings: Settings) -> Task:
    """The task to load the data by, with the network's shapes and the config's image settings. It is unfitted."""
    target = task.target.replace(spec=graph.output_spec())
    if isinstance(target, Classes) and not target.fits_outputs:
        # Numbers may leave some of the network's classes out. Names may not, and loading will say so.
        data_target = Numbers() if source.has_numbered_classes else source.as_classes().target
        task = task.replace(target=data_target)
    task = task_for(graph, task)
    if settings.task not in (*ADVISORY_TASKS, task.target.kind):
        raise ConfigError(f"{source.name}: task={settings.task} is learnt from a table's columns, not from this data")
    images = task.inputs.get(ImageInput.kind)
    if isinstance(images, ImageInput) and (images.resize or settings.resize != "crop"):
        # Packed samples have been resized already, and new images must be treated alike.
        rule = images.resize if settings.resize == "crop" else settings.resize
        images = images.replace(resize=rule, fast_decoding=settings.fast_decoding, shrink=settings.shrink)
        task = task.replace(inputs=task.inputs | {images.kind: images})
    if settings.resize == "tiles" and not task.keeps_size:
        raise ConfigError("resize=tiles needs a network whose output is an image as wide and high as its input")
    return task


def warm_start_task(task: Task, previous: Task) -> Task:
    """Give each feature the scaling and the order that the starting weights learnt, if it has the same size."""
    both_have_one_input = len(task.inputs) == len(previous.inputs) == 1  # then their kinds may differ
    inputs = []
    for name, feature in task.inputs.items():
        earlier_input = previous.input if both_have_one_input else previous.inputs.get(name)
        if earlier_input and earlier_input.spec.size == feature.spec.size:
            feature = feature.warm_start(earlier_input)
        inputs.append(feature)
    task = task.with_inputs(*inputs)
    if task.target.spec.size == previous.target.spec.size and _may_be_same(task.target, previous.target):
        return task.replace(target=task.target.warm_start(previous.target))
    return task


def fit_task(task: Task, samples: Samples, rows: Array, head: Head) -> Task:
    """Fit the task's features on the training `rows`. A target is scaled only behind a linear last layer."""
    inputs = [
        feature if feature.fitted else feature.fit(samples.inputs[name], rows) for name, feature in task.inputs.items()
    ]
    task = task.with_inputs(*inputs)
    target = task.target
    if head.activation != "linear":
        target = target.replace(scaling=None)
    elif not target.fitted:
        target = target.fit(samples.targets, rows, task.inputs)
    if head.activation == "linear" and task.query_form == "image" and _target_shares_input_scaling(task, samples):
        target = target.replace(scaling=task.input.scaling and task.input.scaling.tile(target.spec.size))
    task = task.replace(target=target).as_fitted()
    _check_storable(task)
    return task


def _check_storable(task: Task) -> None:
    """Raise ConfigError, before any training, for a task whose file would not open again."""
    try:
        Task.from_dict(task.to_dict())
    except ValueError as error:
        raise ConfigError(f"this model could not be loaded again, since {error}") from None


def _target_shares_input_scaling(task: Task, samples: Samples) -> bool:
    """True if the input is a scaled image, and the target is that image or another deep one."""
    is_deep_image = task.keeps_size and samples.file is None and samples.targets.dtype == np.float32
    return task.input.scaling is not None and (task.autoencoder or is_deep_image)


def check_targets(samples: Samples, task: Task, head: Head, settings: Settings, name: str) -> None:
    """Raise for a head, a loss or a mixup that would train on these targets without an error, and learn nothing."""
    softmax_size = {"softmax": head.spec.size, "channel_softmax": head.spec.channels}.get(head.activation)
    if softmax_size == 1:
        raise ConfigError(
            f"{name}: a softmax of one output is always 1; give it an output for each class, or use "
            "activation=logistic with activation=binary under [loss]"
        )
    try:
        task.target.check_head(head, bool(settings.mixup))
        if settings.mixup:
            for feature in task.inputs.values():
                feature.check_mixup()
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    low, high = samples.target_range
    are_probabilities = -1e-4 <= low <= high <= 1 + 1e-4
    if head.takes_logits and not task.target.has_custom_encoding and not are_probabilities:
        raise DataError(
            f"{samples.source}: the {head.loss.kind} loss takes classes, or targets from 0 to 1, "
            f"and these run from {low:g} to {high:g}"
        )
