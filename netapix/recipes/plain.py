"""Recipes for samples that are taken as they are: packed ones, small images, and those of an auto-encoder."""

from netapix.data.source import Source
from netapix.errors import DataError
from netapix.features.task import Task
from netapix.formats import npx
from netapix.recipes.recipe import InitOptions, Recipe, batch_for, section, summary
from netapix.spec import Spec


def recipe_for_samples(source: Source, options: InitOptions) -> Recipe:
    task = source.task
    if not (task.input_spec.size and task.target.spec.size):
        raise DataError(
            f"{source.name}: these samples do not say where an input ends, as those from `netapix convert` do; "
            "copy a config and set its sizes"
        )
    target = task.target.spec
    samples = source.load(task)
    one_hot = samples.labels is not None and target.is_vector and target.size > 1
    classify = options.task == "classes" if options.task else task.classes is not None or one_hot
    return recipe(task, len(samples), classify, options)


def recipe(task: Task, count: int, classify: bool, options: InitOptions) -> Recipe:
    x = task.input_spec
    target = task.target.spec
    autoencoder = options.target == "input"
    lines = []
    roomy = x.is_image and min(x.shape[:2]) >= 8
    if x.is_image:
        lines += [
            f"width={x.shape[1]}  # other images are cropped to this shape and resized",
            f"height={x.shape[0]}",
            f"channels={x.channels}",
        ]
    if autoencoder:
        lines += [
            f"{key}={npx.quote(value)}"
            for key, value in (("target", options.target), ("ignore", options.ignore))
            if value
        ]
    if roomy and target.is_image and target.shape[:2] == x.shape[:2] and not autoencoder:
        lines[0] = f"width={x.shape[1]}"
        lines += ["resize=tiles  # an image of another size is answered at that size"]
        lines += [*_training(count, 8, 2000, 0.003), *_image_to_image(x, target)]
    elif roomy and target.is_vector:
        lines += _training(count, 32, 1000, 0.003)
        if classify:
            lines.append(f"shift={max(1, min(x.shape[:2]) // 16)}  # move images by up to so many pixels")
            lines.append("flip=0  # 1 also mirrors them: good for photos, bad for text")
        lines += [*_convolutions(x), *_ending(target, classify)]
    else:
        lines += [
            *_training(count, 32, 3000, 0.005 if x.size < 100 else 0.002),
            *_dense(x, autoencoder),
            *_ending(target, classify),
        ]
    return Recipe(count, summary(task, count, classify), lines)


def _training(count: int, batch: int, updates: int, rate: float) -> list[str]:
    """About so many `updates`, within a sensible number of epochs."""
    batch = batch * 2 if count > 20_000 else batch_for(count, batch)
    epochs = min(100, max(5, round(updates * batch / count)))
    return [
        f"epochs={epochs}  # passes over the data",
        f"batch={batch}",
        "validation=15%  # held out, to choose best.npw"
        if count >= 20
        else "validation=0  # too few samples to hold any out",
        "learning=adamw",
        f"eta={rate}  # the peak learning rate",
        "schedule=onecycle",
    ]


def _convolutions(x: Spec) -> list[str]:
    lines, side = section("normalize  # measured on the training images"), min(x.shape[:2])
    channels = 16 if side > 32 else 32
    while side >= 8 or (side >= 6 and channels > 32):
        lines += section("convolutional", f"channels={channels}", "size=3", "padding=same", "bias=0")
        lines += ["[maxpool]", "[batchnorm]", "activation=relu"]
        side = side // 2
        channels = min(128, channels * 2)
    return lines + section("dropout", "rate=0.3  # raise this if the validation error climbs")


def _image_to_image(x: Spec, target: Spec) -> list[str]:
    lines = []
    for channels, activation in (*[(32, "relu")] * 4, (target.channels, "linear")):
        lines += section("convolutional", f"channels={channels}", "size=3", "padding=same", f"activation={activation}")
    if x == target:
        lines += section("add  # so the layers need only learn what to change", "from=input")
    return lines + section("loss", "activation=msqe")


def _dense(x: Spec, narrowing: bool) -> list[str]:
    width = 64 if x.size < 100 else 256
    lines = section("connected", f"input={x.size}", f"output={width}", "activation=relu")
    if narrowing:
        lines += section("connected  # the code", f"output={max(1, min(32, x.size // 3))}")
    return lines + section("connected", f"output={width}", "activation=relu")


def _ending(target: Spec, classify: bool) -> list[str]:
    lines = section("connected", f"output={target.size}", f"activation={'softmax' if classify else 'linear'}")
    if target.is_image:
        lines += section(
            "reshape",
            *(f"{key}={size}" for key, size in zip(("height", "width", "channels"), target.shape, strict=True)),
        )
    return lines + section("loss", f"activation={'entropy' if classify else 'msqe'}")
