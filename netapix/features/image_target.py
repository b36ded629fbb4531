"""An image as the target, as for denoising."""

import abc
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from netapix.backends.types import Array, Loss
from netapix.errors import DataError
from netapix.features.base import Input, batches_of, is_tabular
from netapix.features.image import ImageInput
from netapix.features.metrics import Display, Example, History, Metrics, PlotContext, bootstrap_interval
from netapix.features.scaling import Scaling
from netapix.features.target import Baseline, Target
from netapix.formats.raw import as_floats

MAX_JSON_VALUES = (
    2**20
)  # values of an answer at an image's own size, beyond which it is kept as bytes and left out of JSON
SHEET_EXAMPLES = 8


@dataclass(frozen=True, kw_only=True)
class ImageTarget(Target):
    """It is also the base of every target that has a value for each pixel, and so can be answered at any size."""

    kind: ClassVar[str] = "images"
    full_size_baseline_name: ClassVar[str] = "the input as it is"
    pads_with_zeros: ClassVar[bool] = False  # past an image's edge; else it is mirrored

    @property
    def is_generic(self) -> bool:
        return type(self) is ImageTarget  # a subclass is a kind of its own

    # Reading

    @classmethod
    def from_table(cls, table: Any, columns: tuple[str, ...]) -> Self:
        raise DataError(f"{table.source}: {cls.kind} are learnt from folders, not from a table")

    def read_file(self, path: Path) -> Array:
        """One target at its own size, as [row, column, channel]."""
        from netapix.formats import images

        picture = images.load(path)
        width, height = picture.size
        return picture.pixels((height, width, self.spec.channels))

    def read_resized(self, path: Path, source: ImageInput) -> Array:
        """One target as the network is to give it, for an input that is read by `source`."""
        return ImageInput(spec=self.spec, resize=source.resize, shrink=source.shrink).read(path)

    def channel_mismatch(self) -> str | None:
        """What the network's output should have, if it does not."""
        return None if self.spec.channels in (1, 3) else "1 or 3 channels"

    def is_foreground(self, crops: Array) -> Array:
        """For each crop of some targets, whether it shows something that is worth seeing more often."""
        return np.ones(len(crops), bool)

    # Training

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, Input]) -> Self:
        """Only an image that is predicted from a table is standardised."""
        if self.columns or is_tabular(inputs.values()):
            return self.replace(scaling=Scaling.fit(batches_of(values, rows)))
        return self

    # Evaluation

    def metrics(self) -> "PixelMetrics":
        return ImageMetrics(self)

    def baseline(self, targets: Array, source: Input, autoencoder: bool) -> Baseline:
        if self.spec == source.spec and not autoencoder:
            return Baseline("the input as it is", as_floats)
        return super().baseline(targets, source, autoencoder)

    def full_size_baseline(self, image: Array) -> Array:
        """The baseline's output for some pixels of an input, which has as many channels as `shown_channels` says."""
        return as_floats(image)

    def shown_channels(self, input_channels: int) -> int:
        return self.spec.channels

    def displayable(self, truth: Array) -> Array:
        """What `read_file` gave, as an `Example` holds it."""
        return as_floats(truth)

    def panels(self, example: Example) -> dict[str, Array]:
        panels = {} if example.image is None else {"input": example.image}
        return panels | {"output": example.output, "target": example.truth}

    # Answers

    def compact(self, outputs: Array) -> Array:
        """Some pixels of an output, as an answer at an image's own size holds them."""
        return outputs

    def to_bytes(self, output: Array) -> Array:
        from netapix.formats import pictures

        return pictures.as_bytes(output)

    def list_output(self, output: Array) -> list[float] | None:
        is_listed = output.size <= MAX_JSON_VALUES or output.size == self.spec.size
        return super().list_output(output) if is_listed else None

    def to_json(self, output: Array) -> dict[str, Any]:
        return {"width": output.shape[1], "height": output.shape[0]}

    def to_text(self, output: Array, file: object) -> str:
        return f"a {output.shape[1]}x{output.shape[0]} image, in {file}"

    def csv_header(self) -> list[str]:
        raise DataError("this model's answers are images, which no table can hold; use --png in place of --csv")

    @property
    def can_draw(self) -> bool:
        return self.spec.channels in (1, 3)

    def to_png(self, output: Array) -> bytes:
        from netapix.formats import pictures

        return pictures.from_floats(output).encoded(".png")


class PixelMetrics(Metrics):
    """Metrics of a target with a value for each pixel. A large image comes in pieces."""

    def __init__(self, target: ImageTarget) -> None:
        self._target = target
        self._history = History()

    @abc.abstractmethod
    def statistics(self, output: Array, truth: Array) -> Array:
        """Sums over some pixels of one image."""

    @abc.abstractmethod
    def mean_loss(self, loss: Loss) -> float: ...

    @abc.abstractmethod
    def headline(self) -> str:
        """The main metric, for a title."""

    def add_image(self, statistics: Iterable[Array]) -> None:
        """One image, from the statistics of its pieces."""
        self._history.append(statistics=np.sum(list(statistics), axis=0)[None])

    def update(self, outputs: Array, targets: Array) -> None:
        self._history.append(statistics=np.stack(list(map(self.statistics, outputs, targets))))

    def legend(self) -> dict[str, Array]:
        """The colours in a sheet, by what they stand for."""
        return {}

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        count = len(self._history["statistics"])
        examples = map(context.example, range(0, count, math.ceil(count / SHEET_EXAMPLES)))
        columns = [self._target.panels(example) for example in examples]
        charts.image_sheet(columns, self.legend(), f"{self.headline()} on {count:,} samples", path)


class ImageMetrics(PixelMetrics):
    main = "psnr"
    displays: ClassVar = {"psnr": Display("PSNR", "{:.2f} dB".format)}

    def statistics(self, output: Array, truth: Array) -> Array:
        """The absolute errors, the squared ones, and their number."""
        errors = output.astype(np.float64).ravel() - as_floats(truth).ravel()
        return np.array([abs(errors).sum(), np.square(errors).sum(), errors.size])

    def sample_errors(self) -> Array:
        _, squared, count = self._history["statistics"].T
        return squared / count

    def _psnr(self) -> Array:
        return -10 * np.log10(np.maximum(self.sample_errors(), 1e-10))

    def mean_loss(self, loss: Loss) -> float:
        absolute, squared, count = self._history["statistics"].T
        return float(np.mean((absolute if loss.kind == "mae" else squared) / count))

    def compute(self) -> dict[str, Any]:
        return {"psnr": self._psnr().mean()}

    def interval(self) -> list[float]:
        return bootstrap_interval(self._psnr())

    def mistake(self, index: int) -> dict[str, Any]:
        return {"psnr": float(self._psnr()[index])}

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return f"PSNR {mistake['psnr']:.2f} dB"

    def headline(self) -> str:
        return self.format_mistake(self.compute())
