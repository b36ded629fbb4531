"""The network for a table: a branch for its columns, its texts and its images, and an average over folds."""

import math

from netapix.config.settings import Settings
from netapix.data.photos import ImageSet
from netapix.features.image import ImageInput
from netapix.features.table.input import TableInput
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.text import TextInput
from netapix.recipes import photos
from netapix.recipes.recipe import InitOptions, batch_for, head, section

MIN_HELD_OUT = 20  # rows of a table; a smaller one is not validated
MAX_FOLDED = 200_000  # rows; with more, one network does nearly as well in a fifth of the time
MAX_FOLDED_TEXTS = 20_000
MIN_UPDATES = 750
MAX_BINS = 4000  # of all the numbers together
_CALIBRATE = "calibrate=1  # makes the probabilities as sure as the held-out rows bear out"


def lines_for(rows: int, task: Task, settings: Settings) -> list[str]:
    """The config's lines, from the training keys on."""
    columns = task.inputs.get(TableInput.kind)
    if not isinstance(columns, TableInput):
        return _for_texts(rows, task, settings)
    lines = _training_keys(rows, task, settings) + _column_layers(rows, columns)
    if TextInput.kind in task.inputs:
        lines += ["name=columns", *_bag(task.target, "from=input", "eta_factor=0.5")]
        lines += section("concat", "from=columns")
    return lines + head(task.target, sized=False)


def with_images(
    rows: int, task: Task, images: ImageSet, settings: Settings, options: InitOptions
) -> tuple[Task, list[str]]:
    """The task with its images' size, and the config's lines. The branches meet just before the last layer."""
    branch = photos.branch(images, task.target, options, dropout=0.5)
    sized = task.inputs[ImageInput.kind].replace(spec=branch.spec)
    lines = [*branch.input_keys, *(_training_keys(rows, task, settings) if branch.is_frozen else branch.training_keys)]
    lines += branch.layers
    if branch.is_frozen:
        lines += section("connected", f"output={max(16, min(64, task.target.spec.size))}", "eta_factor=0.1")
        lines += section("scale  # it starts small, or the many features would drown out the columns", "start=0.05")
    lines += ["name=images"]
    joined = "images"
    if isinstance(columns := task.inputs.get(TableInput.kind), TableInput):
        lines += [*_column_layers(rows, columns, "from=input.table"), *section("concat", "from=images", "name=columns")]
        joined = "columns"
    if TextInput.kind in task.inputs:
        lines += [*_bag(task.target, "from=input.text", "eta_factor=0.5"), *section("concat", f"from={joined}")]
    return task.replace(inputs=task.inputs | {sized.kind: sized}), lines + head(task.target, sized=False)


def _training_keys(rows: int, task: Task, settings: Settings) -> list[str]:
    batch = batch_for(rows, 128 if rows <= 30_000 else 256 if rows <= MAX_FOLDED else 512)
    epochs = max(min(20, math.ceil(4_000_000 / rows)), math.ceil(MIN_UPDATES * batch / max(rows, batch)))
    updates = epochs * math.ceil(rows / batch)
    epochs = min(epochs, 150)
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}", _validation_key(rows, settings)]
    if rows >= MIN_HELD_OUT:
        lines += [f"patience={max(8, epochs // 4)}  # a noisy table is learnt in the first few epochs"]
    if task.classes and rows >= MIN_HELD_OUT:
        lines += [_CALIBRATE]
    lines += ["learning=adamw", "eta=0.01  # the peak learning rate", "schedule=cosine", "warmup=0.05"]
    return [*lines, f"decay={min(0.6, 500 / updates):.1g}", "decay_biases=0", "average=0.98"]


def _validation_key(rows: int, settings: Settings) -> str:
    if rows < MIN_HELD_OUT:
        return "validation=0  # too few rows to hold any out"
    if settings.split_time or rows > MAX_FOLDED:
        return "validation=10%"
    folds = 8 if rows <= 5000 and not settings.split_group else 5
    return f"folds={folds}  # so many networks, each validated on other rows; the model is their average"


def _column_layers(rows: int, columns: TableInput, *keys: str) -> list[str]:
    # Bins let a network bend where a tree would split, but each needs rows to learn from.
    bins = min(32, rows // 16, MAX_BINS // max(1, columns.number_count))
    title = "table  # scales and bins the numbers, flags gaps, and spreads out categories"
    lines = section(title, *keys, f"bins={bins}")
    lines += section("scale  # learns which inputs matter", "eta_factor=25")
    for width in (192, 128, 64) if rows > 10_000 else (128, 64, 64):
        lines += section("connected", f"output={width}", "activation=relu")
    return lines


def _bag(target: Target, *keys: str) -> list[str]:
    """No wider than the answer needs, since the model holds a vector for every n-gram."""
    channels = min(32, max(4, target.spec.size))
    return section("bag  # sums a trained vector for each n-gram of the texts", f"channels={channels}", *keys)


def _for_texts(rows: int, task: Task, settings: Settings) -> list[str]:
    """With nothing but texts: a linear model of their n-grams, which on small data beats deeper ones."""
    batch = batch_for(rows, 32 if rows <= 30_000 else 128)
    epochs = min(40, max(3, math.ceil(MIN_UPDATES * batch / rows)))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    if rows < MIN_HELD_OUT:
        lines += ["validation=0  # too few rows to hold any out"]
    elif settings.split_time or rows > MAX_FOLDED_TEXTS:
        lines += ["validation=5%"]
    else:
        lines += ["folds=5  # five networks, each validated on other rows; the model is their average"]
    if task.classes and rows >= MIN_HELD_OUT:
        lines += [_CALIBRATE]
    lines += ["learning=adamw", "eta=0.01  # the peak learning rate", "schedule=cosine", "decay=0"]
    return lines + _bag(task.target) + head(task.target, sized=False)
