"""Recipes for samples that are taken as they are: `.npt` samples, small images, and an auto-encoder's data.

A *recipe* is the config that `netapix init` writes, as lines. A *task* describes the model's inputs and target.
"""

from netapix.data.source import Source
from netapix.errors import DataError
from netapix.features.task import Task
from netapix.formats import npx
from netapix.recipes.recipe import (
    MIN_SAMPLES_TO_VALIDATE,
    InitOptions,
    Recipe,
    choose_batch_size,
    describe_samples,
    section,
)
from netapix.spec import Spec

MIN_CONVOLVED_SIDE = 8  # an image with a shorter side gets an MLP
MIN_POOLED_SIDE = 6  # blocks are added until the side is shorter than this
WIDE_INPUT_SIZE = 100  # from this many inputs, an MLP is wider and has a lower learning rate
LARGE_SAMPLE_COUNT = 20_000  # above this, the batch size is doubled
MIN_EPOCHS = 5
MAX_EPOCHS = 100


def recipe_for_samples(source: Source, options: InitOptions) -> Recipe:
    """Load the samples to count them and to tell classification from regression, and choose their recipe."""
    task = source.task
    if not (task.input_spec.size and task.target.spec.size):
        raise DataError(
            f"{source.name}: these samples do not say where an input ends, as those from `netapix convert` do; "
            "copy a config and set its sizes"
        )
    target_spec = task.target.spec
    samples = source.load(task)
    could_be_classes = samples.labels is not None  # it is set only if every target is a class index or one-hot
    is_one_hot = could_be_classes and target_spec.is_vector and target_spec.size > 1
    is_classification = task.classes is not None or is_one_hot
    if options.task:  # `--task`, which overrides the guess
        is_classification = options.task == "classes"
    return recipe(task, len(samples), is_classification, options)


def recipe(task: Task, sample_count: int, is_classification: bool, options: InitOptions) -> Recipe:
    """A fully convolutional network, a CNN or an MLP, whichever the shapes of the input and the target allow."""
    input_spec = task.input_spec
    target_spec = task.target.spec
    is_autoencoder = options.target == "input"
    can_convolve = input_spec.is_image and min(input_spec.shape[:2]) >= MIN_CONVOLVED_SIDE
    keeps_size = target_spec.is_image and target_spec.shape[:2] == input_spec.shape[:2]
    is_image_to_image = can_convolve and keeps_size and not is_autoencoder

    lines = []
    if input_spec.is_image:
        height, width, channels = input_spec.shape
        comment = "" if is_image_to_image else "  # other images are cropped to this shape and resized"
        lines += [f"width={width}{comment}", f"height={height}", f"channels={channels}"]
    if is_autoencoder:
        lines.append("target=input")
        if options.ignore:
            lines.append(f"ignore={npx.quote(options.ignore)}")

    if is_image_to_image:
        lines += ["resize=tiles  # an image of another size is answered at that size"]
        lines += _training_keys(sample_count, batch_size=8, updates=2000, learning_rate=0.003)
        lines += _image_to_image_layers(input_spec, target_spec)
    elif can_convolve and target_spec.is_vector:
        lines += _training_keys(sample_count, batch_size=32, updates=1000, learning_rate=0.003)
        if is_classification:
            max_shift = max(1, min(input_spec.shape[:2]) // 16)
            lines.append(f"shift={max_shift}  # move images by up to so many pixels")
            lines.append("flip=0  # 1 also mirrors them: good for photos, bad for text")
        lines += _convolutional_layers(input_spec)
        lines += _head_layers(target_spec, is_classification)
    else:
        learning_rate = 0.005 if input_spec.size < WIDE_INPUT_SIZE else 0.002
        lines += _training_keys(sample_count, batch_size=32, updates=3000, learning_rate=learning_rate)
        lines += _dense_layers(input_spec, with_bottleneck=is_autoencoder)
        lines += _head_layers(target_spec, is_classification)
    return Recipe(sample_count, describe_samples(task, sample_count, is_classification), lines)


def _training_keys(sample_count: int, batch_size: int, updates: int, learning_rate: float) -> list[str]:
    """The `[config]` keys for a run of about `updates` optimizer steps, within the limits on epochs."""
    batch_size = batch_size * 2 if sample_count > LARGE_SAMPLE_COUNT else choose_batch_size(sample_count, batch_size)
    wanted_epochs = round(updates * batch_size / sample_count)
    epochs = min(MAX_EPOCHS, max(MIN_EPOCHS, wanted_epochs))
    if sample_count >= MIN_SAMPLES_TO_VALIDATE:
        validation = "validation=15%  # held out, to choose best.npw"
    else:
        validation = "validation=0  # too few samples to hold any out"
    return [
        f"epochs={epochs}  # passes over the data",
        f"batch={batch_size}",
        validation,
        "learning=adamw",
        f"eta={learning_rate}  # the peak learning rate",
        "schedule=onecycle",
    ]


def _convolutional_layers(input_spec: Spec) -> list[str]:
    """Blocks that each halve the image and double the channels, up to 128, until the image is a few pixels wide."""
    lines = section("normalize", comment="measured on the training images")
    side = min(input_spec.shape[:2])
    channels = 16 if side > 32 else 32
    while side >= MIN_POOLED_SIDE:
        lines += section("convolutional", f"channels={channels}", "size=3", "padding=same", "bias=0")
        lines += ["[maxpool]", "[batchnorm]", "activation=relu"]
        side = side // 2
        channels = min(128, channels * 2)
    return lines + section("dropout", "rate=0.3  # raise this if the validation error climbs")


def _image_to_image_layers(input_spec: Spec, target_spec: Spec) -> list[str]:
    lines = []
    for _ in range(4):
        lines += section("convolutional", "channels=32", "size=3", "padding=same", "activation=relu")
    lines += section("convolutional", f"channels={target_spec.channels}", "size=3", "padding=same", "activation=linear")
    if input_spec == target_spec:
        lines += section("add", "from=input", comment="so the layers need only learn what to change")
    return lines + section("loss", "activation=msqe")


def _dense_layers(input_spec: Spec, with_bottleneck: bool) -> list[str]:
    width = 64 if input_spec.size < WIDE_INPUT_SIZE else 256
    lines = section("connected", f"input={input_spec.size}", f"output={width}", "activation=relu")
    if with_bottleneck:
        bottleneck_size = max(1, min(32, input_spec.size // 3))
        lines += section("connected", f"output={bottleneck_size}", comment="the code")
    return lines + section("connected", f"output={width}", "activation=relu")


def _head_layers(target_spec: Spec, is_classification: bool) -> list[str]:
    activation = "softmax" if is_classification else "linear"
    loss = "entropy" if is_classification else "msqe"
    lines = section("connected", f"output={target_spec.size}", f"activation={activation}")
    if target_spec.is_image:
        height, width, channels = target_spec.shape
        lines += section("reshape", f"height={height}", f"width={width}", f"channels={channels}")
    return lines + section("loss", f"activation={loss}")
