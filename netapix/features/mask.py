"""A class for every pixel. In samples, a pixel is a byte: 0 if it is to be ignored, and else its class plus 1."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from netapix.autograd.joins import concatenate
from netapix.autograd.losses import dice
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, DataError, counted, listing
from netapix.features.base import Input
from netapix.features.image import ImageInput
from netapix.features.image_target import ImageTarget, PixelMetrics
from netapix.features.metrics import Display, Example, TextTable, bootstrap_interval
from netapix.features.registry import to_dict
from netapix.features.target import Augmentation, Head, Target
from netapix.formats.raw import as_floats
from netapix.plotting.colours import class_colour, overlay
from netapix.spec import Spec

OVERLAY_SIDE = 800  # pixels
MOST_CLASSES = 255
NEAR = 32  # levels; a flat stretch of a soft mask that is further from every class is a class of its own


def flat_pixels(codes: Array) -> Array:
    """The codes of the pixels that equal their neighbours to the right and below, as few of a blended edge do."""
    inner = codes[:-1, :-1]
    return inner[(inner == codes[1:, :-1]) & (inner == codes[:-1, 1:])]


@dataclass(frozen=True)
class Coding:
    """Which codes of `formats.masks` stand for which class."""

    codes: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    soft: bool = False  # any other code counts as the nearest of these
    indices: tuple[int, ...] | None = None  # of the classes, where the masks have a palette
    background: int = 0  # the class with the most pixels

    def validate(self) -> None:
        indices = self.indices or range(len(self.codes))
        in_range = all(0 <= number < 2**25 for number in (*self.codes, *self.ignored, *indices, self.background))
        if not (in_range and self.background < len(self.codes) == len(indices) and max(indices) <= MOST_CLASSES):
            raise ValueError("its 'mask' is malformed")

    @property
    def names(self) -> tuple[str, ...]:
        from netapix.formats import masks

        return tuple(map(masks.name_of, self.indices or self.codes))

    def classes_of(self, codes: Array, path: Path) -> Array:
        """A mask as it is kept in samples."""
        from netapix.formats import masks

        found = np.unique(codes)
        known = (*self.codes, *self.ignored)
        distances = abs(masks.colours_of(found)[:, None] - masks.colours_of(known)).max(axis=2)
        strange = found[distances.min(axis=1) > 0]
        if self.soft:
            flat, counts = np.unique(flat_pixels(codes), return_counts=True)
            far = np.intersect1d(found[distances.min(axis=1) > NEAR], flat[counts > max(50, codes.size / 50)])
            strange = strange if found[-1] == 1 else far  # 0 and 1 must not pass for an empty mask
        if len(strange):
            raise DataError(
                f"{path}: this mask has the value {listing([masks.name_of(code) for code in strange.tolist()])}, "
                f"which training never saw; the classes are {listing(self.names, 30)}"
            )
        nearest = distances.argmin(axis=1)
        return np.where(nearest < len(self.codes), nearest + 1, 0).astype(np.uint8)[np.searchsorted(found, codes)]


@dataclass(frozen=True, kw_only=True)
class Mask(ImageTarget):
    """Two classes may share one channel, which then stands for the second."""

    kind: ClassVar[str] = "masks"
    full_size_baseline_name: ClassVar[str] = "all background"
    pads_with_zeros: ClassVar[bool] = True

    coding: Coding

    @property
    def names(self) -> tuple[str, ...]:
        return self.coding.names

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"mask": to_dict(self.coding)}

    # Reading

    def read_file(self, path: Path) -> Array:
        from netapix.formats import masks

        codes, _ = masks.read(path)
        return self.coding.classes_of(codes, path)[..., None]

    def read_resized(self, path: Path, source: ImageInput) -> Array:
        from netapix.formats import masks, pictures

        classes = self.read_file(path)[..., 0]
        height, width = source.working_size(*classes.shape)
        box = 0, 0, width, height
        if source.resize == "pad":
            box = pictures.between_bars(classes.shape[::-1], (width, height))
        left, top, inner_width, inner_height = box
        framed = np.zeros((height, width, 1), np.uint8)
        framed[top : top + inner_height, left : left + inner_width, 0] = masks.fitted(
            classes, inner_height, inner_width
        )
        return framed

    def channel_mismatch(self) -> str | None:
        fits = self.spec.channels == len(self.names) or (self.spec.channels, len(self.names)) == (1, 2)
        return None if fits else f"a channel for each class ({listing(self.names)})"

    def is_foreground(self, crops: Array) -> Array:
        return ((crops > 0) & (crops != self.coding.background + 1)).any(axis=1)

    # Training

    def fit(self, values: Array, rows: Array, inputs: Mapping[str, Input]) -> Self:
        return self

    def reuse_schema(self, earlier: Target) -> Target:
        if isinstance(earlier, Mask) and set(self.coding.codes) <= set(earlier.coding.codes):
            return self.replace(coding=earlier.coding)
        return self

    def check_head(self, head: Head, mixup: bool) -> None:
        needed = ("channel_softmax", "entropy") if head.spec.channels > 1 else ("logistic", "binary")
        if (head.activation, head.loss.kind) != needed:
            raise ConfigError(
                "masks need a last layer with a channel for each class and activation=channel_softmax; "
                "or, for two classes, one logistic channel with activation=binary under [loss]"
            )
        if mixup:
            raise ConfigError("masks are never blended: remove mixup")

    def aligned_spec(self, image: Spec | None) -> Spec:
        return self.spec.with_channels(1)

    def augment(self, targets: Tensor, augmentation: Augmentation) -> Tensor:
        return augmentation.warp(targets.reshape(-1, *self.spec.shape[:2], 1), nearest=True)

    def loss(self, outputs: Tensor, targets: Tensor, head: Head, weights: Tensor | None) -> Tensor:
        """The pixels' mean entropy, and Dice. It works on [class, pixel], so that the kernels sweep long rows."""
        smoothing = head.loss.smoothing
        count = max(2, outputs.shape[-1])
        logits = outputs.reshape(-1, outputs.shape[-1]).T
        levels = as_floats(np.arange(1, count + 1).astype(np.uint8))
        one_hot = targets.reshape(1, -1).binary(levels[:, None], "equal")
        is_known = one_hot.sum(0)  # 0 for a pixel to ignore, and for one from beyond the edge
        if len(logits) == 1:
            logits = concatenate([logits.detach() * 0, logits])
        shifted = logits - logits.detach().max(0)
        exponentials = shifted.exp()
        total = exponentials.sum(0)
        smoothed = one_hot * (1 - smoothing) + is_known * (smoothing / count) if smoothing else one_hot
        entropy = (total.log() * is_known - (smoothed * shifted).sum(0)).mean()
        if not head.loss.dice:
            return entropy
        foreground = [index for index in range(count) if index != self.coding.background]
        probabilities = exponentials.take(foreground) * (is_known / total)
        return entropy + head.loss.dice * dice(probabilities, one_hot.take(foreground), axis=0)

    # Evaluation

    def metrics(self) -> PixelMetrics:
        return MaskMetrics(self)

    def check_packed_evaluation(self, source: str) -> None:
        raise DataError(f"{source}: a mask model is measured on images with their masks")

    def full_size_baseline(self, image: Array) -> Array:
        probabilities = np.float32(np.arange(len(self.names)) == self.coding.background)
        return np.broadcast_to(probabilities, (*image.shape[:2], len(self.names)))

    def shown_channels(self, input_channels: int) -> int:
        return input_channels

    def displayable(self, truth: Array) -> Array:
        return truth.astype(np.int16) - 1

    def panels(self, example: Example) -> dict[str, Array]:
        assert example.image is not None
        return {
            "input": example.image,
            "output": overlay(example.image, example.output, self.coding.background),
            "target": overlay(example.image, example.truth, self.coding.background),
        }

    # Answers

    def compact(self, outputs: Array) -> Array:
        return self.to_bytes(outputs)

    def to_bytes(self, output: Array) -> Array:
        """Each pixel's class, from probabilities. Bytes are classes already."""
        if output.dtype == np.uint8:
            return output
        classes = output.argmax(axis=-1, keepdims=True) if output.shape[-1] > 1 else output > 0.5
        return classes.astype(np.uint8)

    def _shares(self, output: Array) -> dict[str, float]:
        classes = self.to_bytes(output)
        counts = sum(np.bincount(row.ravel(), minlength=len(self.names)) for row in classes)
        return dict(zip(self.names, np.divide(counts, classes.size).tolist(), strict=True))

    def to_json(self, output: Array) -> dict[str, Any]:
        return super().to_json(output) | {"shares": self._shares(output)}

    def to_text(self, output: Array, file: object) -> str:
        shares = [f"{name} on {share:.1%}" for name, share in self._shares(output).items() if share]
        return f"a {output.shape[1]}x{output.shape[0]} mask with {listing(shares)}, in {file}"

    def csv_header(self) -> list[str]:
        return ["prediction", *(f"share_{name}" for name in self.names)]

    def csv_rows(self, output: Array) -> list[list[object]]:
        """The prediction is the largest class besides the background, if there is any."""
        shares = self._shares(output)
        background = self.names[self.coding.background]
        largest = max(shares, key=lambda name: (shares[name] > 0, name != background, shares[name]))
        return [[largest, *shares.values()]]

    @property
    def can_draw(self) -> bool:
        return True

    def to_png(self, output: Array) -> bytes:
        from netapix.formats import masks

        return masks.encoded(self.to_bytes(output)[..., 0], self.coding.codes, self.coding.indices)

    def overlay_png(self, image: Array, output: Array) -> bytes:
        from netapix.formats import pictures

        step = max(1, max(image.shape) // OVERLAY_SIDE)
        classes = self.to_bytes(output)[::step, ::step]
        tinted = overlay(as_floats(image[::step, ::step]), classes, self.coding.background)
        return pictures.from_floats(tinted).encoded(".png")


class MaskMetrics(PixelMetrics):
    main = "mean_iou"
    displays: ClassVar = {
        "mean_iou": Display("mean IoU, without the background", "{:.4f}".format),
        "pixel_accuracy": Display("pixels right", "{:.2%}".format),
    }

    def __init__(self, target: Mask) -> None:
        super().__init__(target)
        self._names = target.names
        self._background = target.coding.background

    def statistics(self, output: Array, truth: Array) -> Array:
        """The sum of the pixels' entropies; then by class the true positives, the support and the predicted pixels."""
        is_known = truth.ravel() > 0
        true_class = truth.ravel()[is_known] - 1
        probabilities = output.reshape(len(is_known), -1)[is_known]
        if probabilities.shape[1] == 1:
            probabilities = np.hstack([1 - probabilities, probabilities])
        predicted_class = probabilities.argmax(axis=1)
        entropy = -np.log(probabilities[np.arange(len(true_class)), true_class].clip(1e-15)).sum()
        groups = true_class[true_class == predicted_class], true_class, predicted_class
        return np.hstack([entropy, *(np.bincount(classes, minlength=len(self._names)) for classes in groups)])

    def _counts(self) -> Array:
        """[image, 3 x class]"""
        return self._history["statistics"][:, 1:]

    def _mean_iou(self, counts: Array) -> float:
        """The background is left out, since it would flatter any model."""
        true_positives, support, predicted = np.delete(counts.reshape(3, -1), self._background, axis=1)
        union = support + predicted - true_positives
        return float((true_positives[union > 0] / union[union > 0]).mean()) if union.any() else 1.0

    def mean_loss(self, loss: Loss) -> float:
        _, support, _ = np.hsplit(self._counts(), 3)
        return float(self._history["statistics"][:, 0].sum() / max(1, support.sum()))

    def compute(self) -> dict[str, Any]:
        """All pixels are pooled. A class that neither occurs nor is predicted has no IoU and no Dice."""
        counts = self._counts().sum(axis=0)
        true_positives, support, predicted = counts.reshape(3, -1)
        pairs = list(zip(true_positives.tolist(), (support + predicted).tolist(), strict=True))
        return {
            "mean_iou": self._mean_iou(counts),
            "pixel_accuracy": true_positives.sum() / max(1, support.sum()),
            "classes": list(self._names),
            "pixels": support.astype(int).tolist(),
            "iou": [shared / (total - shared) if total else None for shared, total in pairs],
            "dice": [2 * shared / total if total else None for shared, total in pairs],
        }

    def interval(self) -> list[float]:
        return bootstrap_interval(self._counts(), self._mean_iou)

    def sample_errors(self) -> Array:
        """The wrong pixels."""
        true_positives, support, _ = np.hsplit(self._counts(), 3)
        return (support - true_positives).sum(axis=1)

    def mistake(self, index: int) -> dict[str, Any]:
        return {"mean_iou": self._mean_iou(self._counts()[index]), "wrong_pixels": int(self.sample_errors()[index])}

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return f"IoU {mistake['mean_iou']:.2f}, with {counted(mistake['wrong_pixels'], 'wrong pixel')}"

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        share = Display("", "{:.4f}".format)
        rows = [["class", "pixels", "IoU", "Dice"]]
        for name, pixels, iou, dice_score in zip(
            self._names, values["pixels"], values["iou"], values["dice"], strict=True
        ):
            rows.append([name, f"{pixels:,}", share.format(iou), share.format(dice_score)])
        yield TextTable("By class", rows)

    def headline(self) -> str:
        return f"Mean IoU {self.compute()['mean_iou']:.3f}"

    def legend(self) -> dict[str, Array]:
        names = [name for index, name in enumerate(self._names) if index != self._background]
        return {f"class {name}": class_colour(index) for index, name in enumerate(names[:10])}
