"""Image-to-image tasks, such as denoising: a target with a value for each pixel, and its metrics.

A *full-size* prediction has the size of its input image, whatever the network's own shape, and is made in tiles. A
*baseline* is a trivial predictor that the model must beat.
"""

import abc
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from netapix.backends.types import Array, Loss
from netapix.errors import DataError
from netapix.features.base import InputFeature, is_tabular, iter_blocks
from netapix.features.image import ImageInput
from netapix.features.metrics import Display, Example, History, Metrics, PlotContext, bootstrap_interval
from netapix.features.scaling import Scaling
from netapix.features.target import Baseline, PredictionView, Target
from netapix.formats.raw import as_floats

MAX_JSON_VALUES = 2**20  # a larger full-size prediction is kept as bytes, and left out of JSON
PLOTTED_EXAMPLES = 8
MIN_MSE = 1e-10  # caps the PSNR of a perfect prediction at 100 dB


@dataclass(frozen=True, kw_only=True)
class ImageTarget(Target):
    """An image to predict. It is also the base of other per-pixel targets, which can be predicted at any size."""

    kind: ClassVar[str] = "images"
    noun: ClassVar[str] = "image"
    full_size_baseline_name: ClassVar[str] = "the input as it is"
    pads_with_zeros: ClassVar[bool] = False  # if False, a crop past an image's edge is padded by reflection

    @property
    def is_shape_only(self) -> bool:
        """True if the network or the data may still turn it into a more specific kind, as a subclass already is."""
        return type(self) is ImageTarget

    # Reading

    @classmethod
    def from_table(cls, table: Any, columns: tuple[str, ...]) -> Self:
        raise DataError(f"{table.source}: {cls.kind} are learnt from folders, not from a table")

    def read_file(self, path: Path) -> Array:
        """Read one target at its own size, as [row, column, channel]."""
        from netapix.formats import images

        picture = images.load(path)
        width, height = picture.size
        return picture.pixels((height, width, self.spec.channels))

    def read_resized(self, path: Path, source: ImageInput) -> Array:
        """Read one target, resized by the same rule as the input `source`."""
        return ImageInput(spec=self.spec, resize=source.resize, shrink=source.shrink).read(path)

    def channel_mismatch(self) -> str | None:
        """None if the network's output channels suit this target, and else a phrase for the channels that it needs."""
        return None if self.spec.channels in (1, 3) else "1 or 3 channels"

    def is_foreground(self, crops: Array) -> Array:
        """A mask of the target `crops` that are worth sampling more often. Here all count alike."""
        return np.ones(len(crops), bool)

    # Training

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, InputFeature]) -> Self:
        """Standardise the image only if it is predicted from a table."""
        if self.columns or is_tabular(inputs.values()):
            return self.replace(scaling=Scaling.fit(iter_blocks(values, rows)))
        return self

    # Evaluation

    def metrics(self) -> "PixelMetrics":
        return ImageMetrics(self)

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """The input `source` itself, if it has the target's shape and is not the target. Otherwise the mean target."""
        if self.spec == source.spec and not autoencoder:
            return Baseline("the input as it is", as_floats)
        return super().baseline(targets, source, autoencoder)

    def full_size_baseline(self, image: Array) -> Array:
        """The baseline's prediction for a part of an input `image`, which has `display_channels` channels."""
        return as_floats(image)

    def display_channels(self, input_channels: int) -> int:
        """The number of channels in which the input is shown, and given to `full_size_baseline`."""
        return self.spec.channels

    def to_display(self, truth: Array) -> Array:
        """Convert the result of `read_file` to the form that an `Example` holds."""
        return as_floats(truth)

    def panels(self, example: Example) -> dict[str, Array]:
        """The images to show for one sample, by caption."""
        panels = {} if example.image is None else {"input": example.image}
        return panels | {"output": example.output, "target": example.truth}

    # Predictions

    def compact(self, outputs: Array) -> Array:
        """Convert a part of the network's output to the form in which a full-size prediction is kept."""
        return outputs

    def to_bytes(self, output: Array) -> Array:
        from netapix.formats import pictures

        return pictures.as_bytes(output)

    def list_output(self, output: Array) -> list[float] | None:
        """The field `output` of `run --json`, or None for a full-size prediction that is too large to list."""
        is_listed = output.size <= MAX_JSON_VALUES or output.size == self.spec.size
        return super().list_output(output) if is_listed else None

    def to_json(self, output: Array) -> dict[str, Any]:
        return {"width": output.shape[1], "height": output.shape[0]}

    def to_text(self, output: Array, file: Path) -> str:
        return f"a {output.shape[1]}x{output.shape[0]} image, in {file}"

    def to_view(self, output: Array) -> PredictionView:
        return PredictionView(f"{output.shape[1]} x {output.shape[0]} pixels")

    def csv_header(self) -> list[str]:
        raise DataError("this model's answers are images, which no table can hold; use --png in place of --csv")

    @property
    def can_draw(self) -> bool:
        return self.spec.channels in (1, 3)

    def to_png(self, output: Array) -> bytes:
        from netapix.formats import pictures

        return pictures.from_floats(output).encode(".png")


class PixelMetrics(Metrics):
    """The base of metrics for per-pixel targets. They are built from sums, so an image can come in tiles."""

    def __init__(self, target: ImageTarget) -> None:
        self._target = target
        self._history = History()

    @abc.abstractmethod
    def statistics(self, output: Array, truth: Array) -> Array:
        """A vector of sums over some pixels of one image."""

    @abc.abstractmethod
    def mean_loss(self, loss: Loss) -> float:
        """The training `loss` over the images so far, computed from their sums."""

    @abc.abstractmethod
    def headline(self) -> str:
        """The main metric as text, for a plot's title."""

    def add_image(self, statistics: Iterable[Array]) -> None:
        """Add one image, given the `statistics` of each of its tiles."""
        self._history.append(statistics=np.sum(list(statistics), axis=0)[None])

    def update(self, outputs: Array, targets: Array) -> None:
        statistics = [self.statistics(output, truth) for output, truth in zip(outputs, targets, strict=True)]
        self._history.append(statistics=np.stack(statistics))

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        count = len(self._history["statistics"])
        step = math.ceil(count / PLOTTED_EXAMPLES)
        columns = [self._target.panels(context.example(index)) for index in range(0, count, step)]
        classes = self._target.names or ()
        legend = {
            f"class {name}" if name in classes else name: colour for name, colour in self._target.legend().items()
        }
        charts.image_grid(columns, legend, f"{self.headline()} on {count:,} samples", path)


class _ErrorSums(NamedTuple):
    absolute: Array
    squared: Array
    value_count: Array


class ImageMetrics(PixelMetrics):
    """The peak signal-to-noise ratio, for values from 0 to 1."""

    main = "psnr"  # the metric that `interval` gives a 95% confidence interval for
    greater_is_better = True
    displays: ClassVar = {
        "psnr": Display("PSNR", "{:.2f} dB".format, "PSNR rises by 6 dB each time that the pixels' error is halved.")
    }

    def statistics(self, output: Array, truth: Array) -> Array:
        """The fields of `_ErrorSums`, in order."""
        errors = output.astype(np.float64).ravel() - as_floats(truth).ravel()
        return np.array([abs(errors).sum(), np.square(errors).sum(), errors.size])

    def _sums_by_image(self) -> _ErrorSums:
        return _ErrorSums(*self._history["statistics"].T)

    def sample_errors(self) -> Array:
        """Each image's mean squared error."""
        sums = self._sums_by_image()
        return sums.squared / sums.value_count

    def _psnr(self) -> Array:
        return -10 * np.log10(np.maximum(self.sample_errors(), MIN_MSE))

    def mean_loss(self, loss: Loss) -> float:
        sums = self._sums_by_image()
        errors = sums.absolute if loss.kind == "mae" else sums.squared
        return float(np.mean(errors / sums.value_count))

    def compute(self) -> dict[str, Any]:
        return {"psnr": self._psnr().mean()}

    def interval(self) -> list[float]:
        return bootstrap_interval(self._psnr())

    def describe(self, value: float) -> str:
        return f"reaches {value:.1f} dB"

    @property
    def qualifier(self) -> str:
        return " in likeness to the true images (PSNR)"

    def mistake(self, index: int) -> dict[str, Any]:
        return {"psnr": float(self._psnr()[index])}

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return f"PSNR {mistake['psnr']:.2f} dB"

    def headline(self) -> str:
        return self.format_mistake(self.compute())
