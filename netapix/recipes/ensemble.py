"""The network and training keys for a table: a branch each for columns, texts and images, in a k-fold ensemble.

The functions return lines of a config, in which a bare key such as `name=` belongs to the section before it.
`name=` labels a layer and `from=` picks its input; a `[concat]` with one `from=` joins that layer and the one above.
`eta_factor` multiplies a layer's learning rate, and `average` is the decay of a moving average of the weights.

A *task* describes the model's inputs and target. `head_lines` gives the loss and the last layer, whose size is left
for the data to supply.
"""

import math
from typing import NamedTuple

from netapix.config.settings import Settings
from netapix.data.photos import ImageSet
from netapix.features.image import ImageInput
from netapix.features.table.input import TableInput
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.tokens import TokenInput
from netapix.recipes import photos
from netapix.recipes.precision import precision_keys
from netapix.recipes.recipe import (
    MIN_SAMPLES_TO_VALIDATE,
    InitOptions,
    choose_batch_size,
    head_lines,
    key_lines,
    novelty_keys,
    section,
)
from netapix.recipes.texts import TextPlan

MAX_ROWS_FOR_FOLDS = 200_000  # with more, one network does nearly as well in a fifth of the time
MAX_TEXTS_FOR_FOLDS = 20_000
MAX_FEW_TEXTS = 2000
MAX_ROWS_FOR_EIGHT_FOLDS = 5000  # a larger table gets five
MAX_ROWS_FOR_SMALL_BATCHES = 30_000
MAX_ROWS_FOR_MEDIUM_BATCHES = 200_000
MAX_ROWS_FOR_NARROW_LAYERS = 10_000
MIN_UPDATES = 750  # a small table gets more epochs to reach this, within the limits on epochs
DEFAULT_EPOCHS = 20
MAX_EPOCHS = 150
MIN_TEXT_EPOCHS = 3
MAX_TEXT_EPOCHS = 40
MIN_PATIENCE = 8  # epochs
DECAY_BUDGET = 500  # the weight decay times the number of updates, counted before `MAX_EPOCHS` applies
MAX_WEIGHT_DECAY = 0.6
SAMPLE_BUDGET = 4_000_000  # rows that a run on a large table sees in all
MAX_BINS = 4000  # over all the numeric columns together
MAX_BINS_PER_COLUMN = 32
MIN_ROWS_PER_BIN = 16
# The width of a branch follows the target's size, within these limits.
MIN_IMAGE_FEATURES = 16
MAX_IMAGE_FEATURES = 64
MIN_BAG_CHANNELS = 4
MAX_BAG_CHANNELS = 32
# Of an encoder's features beside other inputs. Larger ones would let a regression learn the texts' noise.
ENCODER_SCALE_FOR_NUMBERS = 0.08
ENCODER_SCALE_FOR_CLASSES = 0.3
_CALIBRATE = "calibrate=1  # makes the probabilities as sure as the held-out rows bear out"


def table_lines(row_count: int, task: Task, text_plan: TextPlan, settings: Settings) -> list[str]:
    """The config's lines for a table without images: the training keys, and then the layers."""
    table_input = task.inputs.get(TableInput.kind)
    if not isinstance(table_input, TableInput):
        return _text_only_lines(row_count, task, text_plan, settings)
    lines = _training_keys(row_count, task, settings, learning_rate=0.005)
    if _has_folds(row_count, settings):
        lines += [
            "lookup=1  # corrects for single values that matter, such as a round price",
            "neighbours=1  # corrects by similar rows; if that helps, the model holds the training rows",
        ]
    lines += novelty_keys(task, has_frozen_start=bool(text_plan.token_input))
    lines += precision_keys(text_plan.encoders, task.target)
    lines += _column_layers(row_count, table_input)
    if task.text_columns:
        lines += ["name=columns", *_text_layers_beside("columns", "from=input", task.target, text_plan)]
    return lines + head_lines(task.target, with_size=False)


def table_lines_with_images(
    row_count: int, task: Task, images: ImageSet, text_plan: TextPlan, settings: Settings, options: InitOptions
) -> tuple[Task, list[str]]:
    """The task with its images' size, and the config's lines. The branches meet just before the last layer.

    If the image branch is a frozen pretrained network, the run is trained as a table's is. Otherwise the branch's own
    training keys hold.
    """
    branch = photos.image_branch(images, task.target, options, dropout=0.5)
    image_input = task.inputs[ImageInput.kind].replace(spec=branch.spec)
    training_keys = branch.training_keys
    if branch.is_frozen:
        training_keys = _training_keys(row_count, task, settings, learning_rate=0.01)
    lines = [*branch.input_keys, *training_keys, *novelty_keys(task, branch.is_frozen)]
    frozen_starts = [branch.frozen_start, *text_plan.encoders] if branch.frozen_start else text_plan.encoders
    lines += precision_keys(frozen_starts, task.target, has_large_trained_layers=not branch.is_frozen)
    lines += branch.layers
    if branch.is_frozen:
        projection_size = max(MIN_IMAGE_FEATURES, min(MAX_IMAGE_FEATURES, task.target.spec.size))
        lines += section("connected", f"output={projection_size}", "eta_factor=0.1")
        lines += section(
            "scale", "start=0.05", comment="it starts small, or the many features would drown out the columns"
        )
    lines += ["name=images"]

    previous_branch = "images"
    table_input = task.inputs.get(TableInput.kind)
    if isinstance(table_input, TableInput):
        lines += [
            *_column_layers(row_count, table_input, "from=input.table"),
            *section("concat", "from=images", "name=columns"),
        ]
        previous_branch = "columns"
    if task.text_columns:
        lines += _text_layers_beside(previous_branch, "from=input.text", task.target, text_plan)
    lines += head_lines(task.target, with_size=False)
    return task.replace(inputs=task.inputs | {image_input.kind: image_input}), lines


def _training_keys(row_count: int, task: Task, settings: Settings, learning_rate: float) -> list[str]:
    """The keys for AdamW with a cosine schedule. The weight decay falls as the run gets longer."""
    batch_size = choose_batch_size(row_count, _max_batch_size(row_count))
    default_epochs = min(DEFAULT_EPOCHS, math.ceil(SAMPLE_BUDGET / row_count))
    min_epochs = math.ceil(MIN_UPDATES * batch_size / max(row_count, batch_size))
    epochs = max(default_epochs, min_epochs)
    updates = epochs * math.ceil(row_count / batch_size)
    weight_decay = min(MAX_WEIGHT_DECAY, DECAY_BUDGET / updates)
    epochs = min(epochs, MAX_EPOCHS)

    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}", _validation_key(row_count, settings)]
    if row_count >= MIN_SAMPLES_TO_VALIDATE:
        patience = max(MIN_PATIENCE, epochs // 4)
        lines += [f"patience={patience}  # a noisy table is learnt in the first few epochs"]
    if task.classes and row_count >= MIN_SAMPLES_TO_VALIDATE:
        lines += [_CALIBRATE]
    lines += ["learning=adamw", f"eta={learning_rate}  # the peak learning rate", "schedule=cosine", "warmup=0.05"]
    return [*lines, f"decay={weight_decay:.1g}", "decay_biases=0", "average=0.98"]


def _max_batch_size(row_count: int) -> int:
    if row_count <= MAX_ROWS_FOR_SMALL_BATCHES:
        return 128
    return 256 if row_count <= MAX_ROWS_FOR_MEDIUM_BATCHES else 512


def _has_folds(row_count: int, settings: Settings) -> bool:
    return MIN_SAMPLES_TO_VALIDATE <= row_count <= MAX_ROWS_FOR_FOLDS and not settings.split_time


def _validation_key(row_count: int, settings: Settings) -> str:
    if row_count < MIN_SAMPLES_TO_VALIDATE:
        return "validation=0  # too few rows to hold any out"
    if not _has_folds(row_count, settings):
        return "validation=10%"
    folds = 8 if row_count <= MAX_ROWS_FOR_EIGHT_FOLDS and not settings.split_group else 5
    return _folds_key(folds)


def _folds_key(folds: int) -> str:
    return f"folds={folds}  # so many networks, each validated on other rows; the model is their average"


def _column_layers(row_count: int, table_input: TableInput, *extra_keys: str) -> list[str]:
    """The branch for the tabular columns: their encoding, a learnt scale for each input, and an MLP."""
    # Bins let a network bend where a tree would split, but each needs rows to learn from.
    column_share = MAX_BINS // max(1, table_input.number_count)
    bins = min(MAX_BINS_PER_COLUMN, row_count // MIN_ROWS_PER_BIN, column_share)
    comment = "scales and bins the numbers, flags gaps, and spreads out categories"
    lines = section("table", *extra_keys, f"bins={bins}", "edges=capped", comment=comment)
    lines += section("scale", "eta_factor=25", comment="learns which inputs matter")
    hidden_sizes = (192, 128, 64) if row_count > MAX_ROWS_FOR_NARROW_LAYERS else (128, 64, 64)
    for width in hidden_sizes:
        lines += section("connected", f"output={width}", "activation=relu")
    return lines


def _bag_layer(target: Target, *extra_keys: str) -> list[str]:
    """A bag of n-grams, no wider than the target needs, since the model holds a vector for every n-gram."""
    channels = min(MAX_BAG_CHANNELS, max(MIN_BAG_CHANNELS, target.spec.size))
    return section(
        "bag", f"channels={channels}", *extra_keys, comment="sums a trained vector for each n-gram of the texts"
    )


def _encoder_layers(encoder: TokenInput, scale: float, *extra_keys: str) -> list[str]:
    """A frozen encoder, whose features are standardized and then multiplied by `scale`."""
    comment = "it runs once; to train its last two blocks too, see the guide to texts"
    lines = section("pretrained", *key_lines({"model": encoder.encoder}), "frozen=1", *extra_keys, comment=comment)
    lines += section("normalize")
    return lines + section("scale", f"start={scale}", "frozen=1", comment="sets how fast these features are learnt")


def _text_layers_beside(branch: str, source_key: str, target: Target, text_plan: TextPlan) -> list[str]:
    """The layers for the texts, and their join with the layer named `branch`."""
    lines = []
    if text_plan.token_input:
        scale = ENCODER_SCALE_FOR_NUMBERS if target.activation == "linear" else ENCODER_SCALE_FOR_CLASSES
        lines += _encoder_layers(text_plan.token_input, scale, source_key)
        lines += section("concat", f"from={branch}")
        if text_plan.has_bag:  # which joins this in turn
            branch = "encoded"
            lines += [f"name={branch}"]
    if text_plan.has_bag:
        lines += [*_bag_layer(target, source_key, "eta_factor=0.5"), *section("concat", f"from={branch}")]
    return lines


class _TextHead(NamedTuple):
    """How a linear model of texts trains. Its rates decide whether the encoder or the bag is learnt first."""

    learning_rate: float = 0.01
    encoder_scale: float = 0.03
    bag_eta_factor: float = 1
    min_updates: int = MIN_UPDATES
    folds: int = 5


_BAG_LEADS = _TextHead()
_ENCODER_LEADS = _TextHead(learning_rate=0.03, encoder_scale=0.06, bag_eta_factor=0.05)
# On few texts a quick bag learns them by heart, and each fold needs all the rows that it can get.
_ENCODER_LEADS_ON_FEW = _ENCODER_LEADS._replace(bag_eta_factor=0.02, min_updates=300, folds=10)


def _text_only_lines(row_count: int, task: Task, text_plan: TextPlan, settings: Settings) -> list[str]:
    """The lines for a table of only texts: a linear model of their features, which on small data beats deep ones."""
    encoder = text_plan.token_input
    head = _BAG_LEADS
    if encoder and not text_plan.are_long:
        head = _ENCODER_LEADS_ON_FEW if row_count <= MAX_FEW_TEXTS else _ENCODER_LEADS
    lines = [*_text_training_keys(row_count, task, head, settings), *novelty_keys(task, has_frozen_start=bool(encoder))]
    lines += precision_keys(text_plan.encoders, task.target)
    if encoder:
        lines += _encoder_layers(encoder, head.encoder_scale)
    if encoder and text_plan.has_bag:
        lines += ["name=encoded", *_bag_layer(task.target, "from=input", f"eta_factor={head.bag_eta_factor}")]
        lines += section("concat", "from=encoded")
    elif text_plan.has_bag:
        lines += _bag_layer(task.target)
    return lines + head_lines(task.target, with_size=False)


def _text_training_keys(row_count: int, task: Task, head: _TextHead, settings: Settings) -> list[str]:
    max_batch_size = 32 if row_count <= MAX_ROWS_FOR_SMALL_BATCHES else 128
    batch_size = choose_batch_size(row_count, max_batch_size)
    wanted_epochs = math.ceil(head.min_updates * batch_size / row_count)
    epochs = min(MAX_TEXT_EPOCHS, max(MIN_TEXT_EPOCHS, wanted_epochs))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}"]
    if row_count < MIN_SAMPLES_TO_VALIDATE:
        lines += ["validation=0  # too few rows to hold any out"]
    elif settings.split_time or row_count > MAX_TEXTS_FOR_FOLDS:
        lines += ["validation=5%"]
    else:
        lines += [_folds_key(5 if settings.split_group else head.folds)]
    if task.classes and row_count >= MIN_SAMPLES_TO_VALIDATE:
        lines += [_CALIBRATE]
    rate_key = f"eta={head.learning_rate}  # the peak learning rate"
    return [*lines, "learning=adamw", rate_key, "schedule=cosine", "decay=0"]
