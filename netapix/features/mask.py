"""A class for every pixel. In samples, a pixel is a byte: 0 if it is to be ignored, and else its class plus 1."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.features.image import ImageTarget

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

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "Coding":
        """Raises ValueError if it is malformed."""
        try:
            fields: dict[str, Any] = {
                name: tuple(own) if isinstance(own, list) else own for name, own in stored.items()
            }
            coding = Coding(**fields)
            indices = coding.indices or range(len(coding.codes))
            numbers = (*coding.codes, *coding.ignored, *indices, coding.background)
            if all(type(number) is int and 0 <= number < 2**25 for number in numbers) and (
                coding.background < len(coding.codes) == len(indices) and max(indices) <= MOST_CLASSES
            ):
                return coding
        except TypeError:
            pass
        raise ValueError("its 'mask' is malformed")

    @property
    def names(self) -> tuple[str, ...]:
        from netapix.formats import masks

        return tuple(map(masks.name_of, self.indices or self.codes))

    def classes_of(self, codes: Array, path: Path) -> Array:
        """A mask as it is kept in samples."""
        from netapix.formats import masks

        found, known = np.unique(codes), (*self.codes, *self.ignored)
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


@dataclass(frozen=True)
class Mask(ImageTarget):
    """Two classes may share one channel, which then stands for the second."""

    main = "mean_iou"

    coding: Coding = Coding((0, 1))

    @property
    def names(self) -> tuple[str, ...]:
        return self.coding.names

    def described(self) -> dict[str, Any]:
        return super().described() | {"mask": dataclasses.asdict(self.coding)}

    def as_bytes(self, values: Array) -> Array:
        """Each pixel's class."""
        classes = values.argmax(axis=-1, keepdims=True) if values.shape[-1] > 1 else values > 0.5
        return classes.astype(np.uint8)

    def png(self, pixels: Array) -> bytes:
        from netapix.formats import masks

        return masks.encoded(pixels[..., 0], self.coding.codes, self.coding.indices)

    def compare(self, outputs: Array, targets: Array) -> Array:
        """For one image: the sum of its pixels' entropies; then each class's hits, true pixels and claimed ones."""
        count, known = len(self.names), targets.ravel() > 0
        chances, truth = outputs.reshape(len(known), -1)[known], targets.ravel()[known] - 1
        chances = chances if chances.shape[1] > 1 else np.hstack([1 - chances, chances])
        said, entropy = chances.argmax(axis=1), -np.log(chances[np.arange(len(truth)), truth].clip(1e-15)).sum()
        return np.hstack(
            [entropy, *(np.bincount(own, minlength=count) for own in (truth[truth == said], truth, said))]
        )[None]

    def terms(self, compared: Array) -> Array:
        return compared[:, 1:]

    def main_figure(self, means: Array) -> float:
        """The background is left out, since it would flatter any model."""
        hits, occurring, claimed = np.delete(means.reshape(3, -1), self.coding.background, axis=1)
        union = occurring + claimed - hits
        return float((hits[union > 0] / union[union > 0]).mean()) if union.any() else 1.0

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        """All pixels are pooled. A class that neither occurs nor is claimed has no figure."""
        totals = self.terms(compared).sum(axis=0)
        hits, occurring, claimed = totals.reshape(3, -1).tolist()
        sums = [own + other for own, other in zip(occurring, claimed, strict=True)]
        return {
            "mean_iou": self.main_figure(totals),
            "pixel_accuracy": sum(hits) / max(1, sum(occurring)),
            "classes": list(self.names),
            "pixels": list(map(int, occurring)),
            "iou": [hit / (both - hit) if both else None for hit, both in zip(hits, sums, strict=True)],
            "dice": [2 * hit / both if both else None for hit, both in zip(hits, sums, strict=True)],
        }

    def badness(self, compared: Array) -> Array:
        """The wrong pixels."""
        hits, occurring, _ = np.hsplit(self.terms(compared), 3)
        return (occurring - hits).sum(axis=1)

    def mistake(self, compared: Array) -> dict[str, Any]:
        return {"mean_iou": self.main_figure(compared[1:]), "wrong_pixels": int(self.badness(compared[None])[0])}

    def answer(self, output: Array) -> dict[str, Any]:
        """`output` has probabilities, or each pixel's class as a byte."""
        classes = output if output.dtype == np.uint8 else self.as_bytes(output)
        counts = sum(np.bincount(row.ravel(), minlength=len(self.names)) for row in classes)
        return {"shares": dict(zip(self.names, np.divide(counts, classes.size).tolist(), strict=True))}

    def cells(self, output: Array) -> dict[str, Any]:
        """The prediction is the largest class besides the background, if there is any."""
        shares, background = self.answer(output)["shares"], self.names[self.coding.background]
        largest = max(shares, key=lambda name: (shares[name] > 0, name != background, shares[name]))
        return {"prediction": largest} | {f"share_{name}": share for name, share in shares.items()}

    def in_words(self, output: Array, file: object) -> str:
        shares = [f"{name} on {share:.1%}" for name, share in self.answer(output)["shares"].items() if share]
        return f"a {output.shape[1]}x{output.shape[0]} mask with {listing(shares)}, in {file}"
