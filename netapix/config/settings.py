"""`Settings`: the keys of the `[config]` section, with their types, help and defaults."""

from dataclasses import dataclass
from typing import Any

from netapix.features.image import RESIZE_RULES
from netapix.features.series.schema import DUPLICATE_RULES
from netapix.features.table.column import ColumnOptions
from netapix.features.target import task_names
from netapix.features.threshold import RuleText
from netapix.nn.keys import Choice, Flag, Integer, Keyed, Real, RealList, Text, key
from netapix.nn.weights import INITS

AUGMENTATIONS = ("flip", "flip_vertical", "shift", "zoom", "zoom_out", "rotate", "colour", "erase")
SERIES_KEYS = {
    "time_format", "step", "series", "duplicates", "future", "static", "horizon", "window", "season", "scaling",
    "prior", "quantiles", "nonnegative", "refit",
}  # fmt: skip
ROW_KEYS = {"weight", "threshold", "positive", "unfamiliar", "lookup", "neighbours"}  # which a series cannot follow


class TaskName(Choice):
    """The key type of `task=`. The kinds of target are looked up at each use, since a program may define more."""

    def __init__(self) -> None:
        """Store no words, unlike `Choice`."""

    @property
    def words(self) -> dict[str, str]:  # type: ignore[override]
        return {name: name for name in task_names()}


class ValidationFraction:
    """The key type of `validation=`. It parses `0.2`, `20%` and `5` (one fifth) alike, to a fraction."""

    def __call__(self, value: Any) -> float:
        if isinstance(value, str) and value.endswith("%"):
            return Real(below=100)(value[:-1].strip()) / 100
        number = Real()(value)
        if number >= 1 and (number == 1 or not number.is_integer()):
            raise ValueError(f"it must be {self}")
        return number if number < 1 else 1 / number

    def __str__(self) -> str:
        return "0, a fraction (0.2), a percentage (20%), or N from 2 for one N-th"


class QuantileLevels:
    """The key type of `quantiles=`. It parses levels in any order, or `none`."""

    def __call__(self, value: Any) -> tuple[float, ...] | None:
        if str(value).lower() == "none":
            return None
        levels = tuple(sorted(set(RealList()(value))))
        if not 0 < levels[0] <= levels[-1] < 1:
            raise ValueError(f"it must be {self}")
        return levels

    def __str__(self) -> str:
        return "numbers between 0 and 1, separated by commas; or `none`"


@dataclass(frozen=True, repr=False, eq=False)
class Settings(Keyed):
    """The settings for the input and for training. This section comes first, and only once."""

    # The input and the target
    width: int = key(Integer(0), "The input's width. Data that knows its shape supplies all three.", 0)
    height: int = key(Integer(0), "The input's height.", 0)
    channels: int = key(Integer(0), "The input's channels.", 0)
    length: int = key(Integer(0), "The input's positions, if it is a sequence of so many `channels`.", 0)
    resize: str = key(
        Choice(*RESIZE_RULES),
        "How an image of another aspect is fitted: cut around its centre, padded with black, or stretched. Where the "
        "target is a mask, an image or boxes, `tiles` keeps the scale and works on pieces. There, `crop` means "
        "`stretch` for masks and boxes, and `tiles` for images, since every part needs an answer.",
        "crop",
    )
    shrink: int = key(Integer(maximum=64), "With `resize=tiles`: first make each image so many times smaller.", 1)
    task: str | None = key(
        TaskName(),
        "What the target is, where the data could be read in several ways. `labels` are several at once.",
        None,
    )
    images: str | None = key(
        Text(),
        "A table's column of image paths, relative to the table. They are the only input, unless `numbers`, "
        "`categories`, `booleans`, `dates` or `texts` lists other columns.",
        None,
    )
    mask_ignore: str | None = key(
        Text(),
        "Mask values to learn nothing from, with commas; or `none`. "
        "By default 255, if the masks also have two or more small class numbers.",
        None,
    )
    mask_soft: bool | None = key(
        Flag(),
        "Whether masks have blended edges, whose pixels count as the nearest class. By default it is detected.",
        None,
    )
    fast_decoding: bool = key(Flag(), "Decode a large JPEG at a half, a quarter or an eighth of its size.", False)
    target: str | None = key(
        Text(), "A table's target column, or several with commas; or `input`, for an auto-encoder.", None
    )
    ignore: str | None = key(Text(), "A table's columns to leave out, with commas.", None)
    weight: str | None = key(
        Text(), "A table's column that says how much each row counts in training and validation. It is no input.", None
    )

    # Decisions
    threshold: str | None = key(
        RuleText(),
        "For two classes or for labels: the probability from which the model says `positive`, or a label. "
        "For boxes: the least probability that is reported. "
        "`f1` and the goals are settled on the held-out samples, for `best.npw`.",
        None,
    )
    positive: str | None = key(
        Text(),
        "Of two classes, the one to find. By default `yes`, `true` or `1`; "
        "or else, with `threshold`, a class that has under a third of the samples; or else the second.",
        None,
    )
    unfamiliar: float = key(
        Real(below=1),
        "Have `best.npw` mark inputs whose `[pretrained]` features are unlike those of training. "
        "The cut is set so as to mark this share of the held-out samples. 0 is off.",
        0.0,
    )

    # Tables, texts and series
    numbers: str | None = key(
        Text(), "Columns to read as numbers. Any that no key lists gets the kind that its cells suggest.", None
    )
    categories: str | None = key(Text(), "Columns to read as categories.", None)
    booleans: str | None = key(Text(), "Columns of true and false, or yes and no.", None)
    dates: str | None = key(Text(), "Columns of dates, with or without a time.", None)
    texts: str | None = key(Text(), "Columns of free text, for a `[pretrained]`, a `[bag]` or an `[embedding]`.", None)
    max_tokens: int | None = key(
        Integer(maximum=2**16), "The most tokens of a text that `[pretrained]` reads. By default its own limit.", None
    )
    text_prefix: str | None = key(
        Text(),
        "Goes before each text that `[pretrained]` reads, with a space after it; or `none`. "
        "By default its own, such as E5's `query:`.",
        None,
    )
    word_grams: int = key(Integer(maximum=5), "A text's bag has its runs of up to this many words.", 2)
    letter_grams: int = key(
        Integer(0, maximum=8), "It also has each word's runs of 2 up to this many letters. 0 is off.", 0
    )
    text_length: int = key(
        Integer(0, maximum=2**16), "In place of a bag: a text's first so many words, for an `[embedding]`.", 0
    )
    vocabulary: int = key(Integer(maximum=2**22), "The most n-grams or words that a text column keeps.", 100_000)
    time: str | None = key(
        Text(), "A column of dates or numbers that makes the table a series; or several, as in `year,month`.", None
    )
    time_format: str | None = key(
        Text(),
        "The times' form as for `strftime`, in place of the guess. `%q` is a quarter, `%s` the seconds since 1970, "
        "and a space parts several columns. `number` keeps digits such as 202401 from being read as a date.",
        None,
    )
    step: str | None = key(
        Text(), "The step, such as `15 minutes`, `workday` or `quarter`, in place of the guess.", None
    )
    series: str | None = key(Text(), "Columns whose values name separate series, with commas.", None)
    duplicates: str = key(
        Choice(*DUPLICATE_RULES),
        "What becomes of rows of one series and time that differ. "
        "`few` keeps the last, with a warning, but refuses to drop over a tenth of a series.",
        "few",
    )
    future: str | None = key(Text(), "Columns that are known ahead, for the steps to forecast, with commas.", None)
    static: str | None = key(Text(), "Columns that are constant within a series, with commas.", None)
    horizon: int = key(Integer(maximum=10_000), "The steps of a series to forecast.", 1)
    window: int | None = key(
        Integer(maximum=100_000), "The earlier steps that a forecast goes by. By default a few seasons.", None
    )
    season: int | None = key(
        Integer(maximum=10_000), "The steps after which a series repeats, or 1. By default the calendar tells.", None
    )
    scaling: str = key(
        Choice("global", "series"),
        "Scale the targets once for all series, or by each forecast's own history.",
        "global",
    )
    prior: str | None = key(
        Choice("theta"), "With `scaling=series`: the network corrects this forecast, and not the window's mean.", None
    )
    quantiles: tuple[float, ...] | None = key(
        QuantileLevels(), "Also forecast these quantiles, which are calibrated on the held-out samples.", None
    )
    nonnegative: str | None = key(Text(), "Targets that are never forecast below 0, with commas.", None)
    day_first: bool | None = key(
        Flag(), "Whether 01/02/2024 is in February. By default the other dates must show it.", None
    )
    separator: str | None = key(
        Choice("comma", "semicolon", "tab", "bar"), "A table's column separator, in place of the guess.", None
    )
    decimal: str | None = key(Choice("point", "comma"), "A table's decimal mark, in place of the guess.", None)
    header: bool | None = key(Flag(), "Whether a table's first row holds names, in place of the guess.", None)
    sheet: str | None = key(Text(), "A workbook's sheet, by its name. By default the first visible table.", None)

    # The run and its validation
    batch: int = key(Integer(), "Samples for each update.", 32)
    epochs: int | None = key(Integer(), "Stop after this many epochs in total.", None)
    iterations: int | None = key(Integer(), "Stop after this many updates in total.", None)
    patience: int | None = key(
        Integer(),
        "Stop after this many epochs without a lower validation error; 10 if neither `epochs` nor `iterations` is set.",
        None,
    )
    accuracy: float | None = key(Real(), "Stop once the validation error is at or below this.", None)
    validation: float | None = key(
        ValidationFraction(),
        "The samples held out, chosen by `seed` and evenly from every class. "
        "By default a tenth, or none if there are fewer than 20 samples.",
        None,
    )
    holdout: str = key(
        Choice("fixed", "rotate", "latest"),
        "`rotate` holds out other samples each epoch, as the original did. "
        "`latest` holds out the last steps of each series, wherever it ends.",
        "fixed",
    )
    refit: bool = key(
        Flag(), "For a series: at the end, train anew on all samples up to the best epoch, for `best.npw`.", False
    )
    split_group: str | None = key(
        Text(), "A column whose equal values, such as one patient's, are held out together.", None
    )
    split_time: str | None = key(Text(), "A column of dates or numbers. Its latest rows are the ones held out.", None)
    folds: int = key(
        Integer(maximum=100),
        "Train this many copies of the network as one model, which averages them. Each holds out another fold, so "
        "every sample is both trained and validated on.",
        1,
    )
    best: str = key(
        Choice("loss", "accuracy", "last"),
        "What chooses `best.npw`. On a small validation part, "
        "`last` with a falling rate beats the noise of the others.",
        "loss",
    )
    calibrate: bool = key(
        Flag(),
        "Scale the last layer of `best.npw` so that its probabilities have the lowest validation loss. "
        "It also takes out the tilt that `balance` gives them.",
        False,
    )
    lookup: bool = key(
        Flag(),
        "With `folds`: correct `best.npw` for single values of a column that the networks smooth over.",
        False,
    )
    neighbours: bool = key(
        Flag(),
        "With `folds`: correct `best.npw` by the held-out errors on similar rows. Where that helps, "
        "the model holds the training rows.",
        False,
    )
    average: float = key(
        Real(below=1), "Validate and save a moving average of the weights, which keeps this much at each update.", 0.0
    )
    backup: int = key(Integer(0), "Save `<iteration>.npw` at each positive multiple of this.", 0)
    seed: int = key(Integer(0), "Decides the starting weights, the order, the split, dropout and augmentation.", 0)
    shuffle: bool = key(Flag(), "Reorder the samples each epoch.", True)
    threads: int = key(Integer(0), "CPU threads. 0, or more than there are cores, means all.", 0)
    precision: str = key(
        Choice("float32", "bf16", "int16", "int8"),
        "`int16` and `int8` multiply as [integers](precision.md) in frozen layers and in all answers; the model keeps "
        "the choice. `bf16` rounds the operands of a transformer's large products while training.",
        "float32",
    )

    # The optimizer
    learning: str = key(
        Choice("gradient", "sgd", "adam", "adamw", "rmsprop", "lbfgs"),
        "`gradient` is the classic rule: a gradient summed over the batch, and no last short batch. "
        "The others take the mean loss's gradient, with PyTorch's formulas and defaults.",
        "gradient",
    )
    eta: float | None = key(Real(), "The learning rate: by default 0.001, or 0.01 for `rmsprop`.", None)
    momentum: float = key(Real(), "For `gradient`, `sgd` and `rmsprop`.", 0.0)
    init: str = key(
        Choice(*INITS),
        "The starting weights. `xavier` is the classic rule; `auto` is `he` before ReLU, else `glorot`.",
        "auto",
    )
    l1: float = key(Real(), "Adds l1·sign(w) to the gradient of every weight and bias.", 0.0)
    l2: float = key(Real(), "Adds l2·w to the gradient of every weight and bias.", 0.0)
    regularization: str = key(Choice("l2", "l1", "none"), "The classic way to choose a penalty, with `lambda`.", "l2")
    lambda_: float = key(Real(), "The strength of `regularization`.", 0.0)
    decay: float | None = key(Real(), "The weight decay of `adamw`: by default 0.01.", None)
    decay_biases: bool = key(Flag(), "With 0, `decay`, `l1` and `l2` leave biases, gains and positions alone.", True)
    clip: float = key(Real(), "Scale the gradient down to this norm. 0 is off.", 0.0)

    # The learning rate schedule
    schedule: str | None = key(
        Choice("constant", "adaptive", "cosine", "onecycle"),
        "How the rate changes: by default `adaptive` if `alpha` or `beta` is set, else `constant`. "
        "`cosine` falls to 0. "
        "`onecycle` rises from eta/25 over 30% of the run, and falls to almost 0.",
        None,
    )
    warmup: float = key(
        Real(), "Raise the rate from 0 over this many iterations or, below 1, this share of the run.", 0.0
    )
    alpha: float | None = key(
        Real(),
        "`adaptive` multiplies the rate by this (default 0.5) after an epoch whose error is above `gamma` times the "
        "one before.",
        None,
    )
    beta: float | None = key(Real(), "`adaptive` multiplies the rate by this (default 1) after any other epoch.", None)
    gamma: float = key(Real(), "See `alpha`.", 1.0)

    # Augmentation
    flip: bool = key(Flag(), "Mirror half of the training images. An image target moves with its input.", False)
    shift: int = key(Integer(0), "Move each training image by up to this many pixels, with zeros coming in.", 0)
    flip_vertical: bool = key(Flag(), "Turn half of the training images upside down.", False)
    zoom: float = key(
        Real(below=1), "Crop each training image at random, by up to this share of a side, and enlarge it.", 0.0
    )
    zoom_out: float = key(Real(below=1), "Shrink each training image at random, by up to this share, onto black.", 0.0)
    rotate: float = key(Real(below=181), "Rotate each training image by up to this many degrees, either way.", 0.0)
    colour: float = key(Real(below=1), "Change brightness, contrast and saturation by up to this share.", 0.0)
    erase: float = key(Real(below=1), "The share of the training images in which a random box turns grey.", 0.0)
    mixup: float = key(
        Real(), "Blend each sample and its target with another, by a share from Beta(mixup, mixup).", 0.0
    )
    views: int = key(
        Integer(0, maximum=100),
        "With frozen first layers: augment each image in only this many ways, so that their outputs can be cached.",
        0,
    )
    balance: bool = key(Flag(), "Weigh each class by the inverse of its frequency.", False)

    def conflicts(self) -> dict[str, str]:
        """An error message for each key that contradicts the others."""
        conflicts = {}
        if self.epochs is None and self.iterations is None:
            if self.schedule in ("cosine", "onecycle"):
                conflicts["schedule"] = (
                    f"schedule={self.schedule} needs the length of the run: set epochs or iterations"
                )
            if self.best == "last":
                conflicts["best"] = "best=last never runs out of patience: set epochs or iterations"
            if 0 < self.warmup < 1:
                conflicts["warmup"] = "a warmup below 1 is a share of the run: set epochs or iterations"
        if self.decay and self.learning != "adamw":
            conflicts["decay"] = f"decay belongs to learning=adamw; with {self.learning}, use l2"
        if self.learning == "lbfgs":
            for name in self.non_default_settings().keys() & {*AUGMENTATIONS, "mixup", "holdout", "folds", "average"}:
                conflicts[name] = f"L-BFGS needs the same data and loss at every step: remove {name}"

        has_other_split = self.folds > 1 or self.holdout == "rotate" or bool(self.split_group)
        if self.folds > 1 and self.holdout == "rotate":
            conflicts["holdout"] = "with folds, each copy keeps to its own: remove holdout"
        if self.split_time and has_other_split:
            conflicts["split_time"] = (
                "split_time holds out the latest rows alone: remove folds, holdout and split_group"
            )
        if self.split_group and self.holdout == "rotate":
            conflicts["holdout"] = "a rotating holdout would cut groups apart: remove it"
        if self.time and has_other_split:
            conflicts["time"] = "a series holds out its latest stretch alone: remove folds, holdout and split_group"

        for name in self.non_default_settings().keys() & ROW_KEYS if self.time else ():
            conflicts[name] = f"{name} does not go with a series"
        if not self.time:
            for name in self.non_default_settings().keys() & SERIES_KEYS:
                conflicts[name] = f"{name} needs time=, which names a series' column of dates"
            if self.holdout == "latest":
                conflicts["holdout"] = "holdout=latest needs time=; for a table of rows, use split_time"
        if self.prior and self.scaling != "series":
            conflicts["prior"] = "prior belongs to scaling=series"
        if self.shrink > 1 and self.resize != "tiles":
            conflicts["shrink"] = "shrink belongs to resize=tiles; any other rule goes by width and height"
        if self.length and (self.width or self.height):
            conflicts["length"] = "a sequence has a length, and an image a width and a height; give one or the other"
        return conflicts

    @property
    def augmentations(self) -> list[str]:
        """The names of the image augmentations that are turned on."""
        return [name for name in AUGMENTATIONS if getattr(self, name)]

    @property
    def learning_rate(self) -> float:
        """The learning rate: `eta`, or else the optimizer's default."""
        if self.eta is not None:
            return self.eta
        return 0.01 if self.learning == "rmsprop" else 0.001

    @property
    def column_options(self) -> ColumnOptions:
        return ColumnOptions(*(getattr(self, name) for name in ColumnOptions._fields))

    @property
    def penalties(self) -> tuple[float, float]:
        """The L1 and L2 coefficients, including what the classic keys `regularization` and `lambda` add."""
        classic_l1 = self.lambda_ if self.regularization == "l1" else 0
        classic_l2 = self.lambda_ if self.regularization == "l2" else 0
        return self.l1 + classic_l1, self.l2 + classic_l2
