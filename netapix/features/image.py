"""An image as an input."""

from __future__ import annotations

import base64
import binascii
import functools
import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from netapix import limits, notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.base import Input, batches_of
from netapix.features.findings import Findings
from netapix.features.rows import Rows
from netapix.features.scaling import Scaling
from netapix.features.table.input import read_in_order
from netapix.formats import files
from netapix.formats.raw import as_floats
from netapix.spec import Spec
from netapix.streams import blocks, in_parallel, progress, spill

if TYPE_CHECKING:
    from netapix.formats.images import Outline
    from netapix.formats.pictures import Picture
    from netapix.formats.tables.table import Table

RESIZE_RULES = ("crop", "pad", "stretch", "tiles")
FULL_RANGE = (0.0, 1.0)
Warn = Callable[[str], None]


class Upload(NamedTuple):
    """An image file's content, as a request brings it."""

    name: str
    content: bytes


def load_picture(image: Any, warn: Warn | None = None, least_side: int | None = None) -> Picture:
    """From a path, an `Upload`, a file's bytes or a Pillow image."""
    from netapix.formats import images

    if isinstance(image, str | os.PathLike):
        return images.load(Path(image), least_side, warn=warn)
    if isinstance(image, Upload):
        return images.load(Path(image.name), least_side, image.content, warn, limits.UPLOAD_PIXELS)
    if isinstance(image, bytes):
        return images.load(Path("the image"), least_side, image, warn)
    if least_side and (content := images.undecoded_jpeg(image)):  # so that it is reduced as its file would be
        return images.load(Path("the image"), least_side, content, warn)
    return images.upright(image)


def outline_of(image: Any) -> Outline:
    """Of whatever `load_picture` takes. A file's header is enough."""
    from netapix.formats import images

    if isinstance(image, Path):
        return images.outline(image)
    picture = load_picture(image)
    return images.Outline(*picture.size[::-1], picture.channels)


def name_of(image: Any) -> str:
    if isinstance(image, Upload):
        return image.name
    return str(image) if isinstance(image, str | os.PathLike) else "the image"


@dataclass(frozen=True, kw_only=True)
class ImageInput(Input):
    """Samples hold it as bytes or, if any image has more than 8 bits, as floats."""

    kind: ClassVar[str] = "image"
    takes: ClassVar[str] = "image"
    layer_hint: ClassVar[str] = "a [convolutional] or a [pretrained]"

    resize: str | None = None  # None where no image file was seen; `crop` then serves
    levels: tuple[float, float] | None = None  # black and white, for data of more than 8 bits
    fast_decoding: bool = False
    shrink: int = 1  # before an image is cut into tiles
    column: str | None = None  # of a table, which names the images

    def __post_init__(self) -> None:
        if self.levels and self.levels != FULL_RANGE:
            black, white = self.levels
            object.__setattr__(self, "scaling", Scaling((black,), (white - black,)))

    @staticmethod
    def for_files(spec: Spec, resize: str = "crop", column: str | None = None) -> ImageInput:
        """One whose levels `fit` is to measure, if the files prove to be deep."""
        return ImageInput(spec=spec, resize=resize, levels=FULL_RANGE, column=column)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if self.column else ()

    @property
    def takes_pixels(self) -> bool:
        return self.resize is not None

    def validate(self) -> None:
        super().validate()
        black, white = self.levels or FULL_RANGE
        if self.resize not in (None, *RESIZE_RULES) or not 1 <= self.shrink <= 64 or white - black < 1e-30:
            raise ValueError("its 'resize', 'shrink' or 'levels' is malformed")

    def summary(self) -> dict[str, Any]:
        return {
            "input_scaling": None if self.levels else super().summary()["input_scaling"],
            "resize": self.resize,
            "levels": self.levels,
            "fast_decoding": self.fast_decoding,
            "shrink": self.shrink if self.shrink > 1 else None,
            "image_column": self.column,
        }

    def form_fields(self) -> list[dict[str, Any]]:
        return [{"name": name, "kind": self.kind} for name in self.columns]

    def column_indices(self) -> dict[str, Array]:
        return {name: np.arange(self.spec.size) for name in self.columns}

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        if self.levels is None or values.dtype == np.uint8:
            return self.replace(levels=None)
        ends = np.array([(batch.min(), batch.max()) for batch in batches_of(values, rows)])
        return self.replace(levels=_usual_range(float(ends.min()), float(ends.max())), scaling=None)

    def reuse_schema(self, earlier: Input) -> Input:
        return self

    def warm_start(self, earlier: Input) -> Input:
        if isinstance(earlier, ImageInput):
            return self.replace(levels=earlier.levels, fitted=True) if earlier.levels else self
        return super().warm_start(earlier)

    # Reading

    def accepts(self, value: object) -> bool:
        return isinstance(value, str | os.PathLike | Upload | bytes) or hasattr(value, "getbands")

    def read_values(self, values: Sequence[Any], skip_bad: bool = False) -> tuple[ImageRows, Findings]:
        findings = Findings(len(values), lambda index: name_of(values[index]), skip_bad)
        return ImageRows(self, values, findings), findings

    def read_table(self, table: Table, findings: Findings) -> Rows:
        column = self.column_in(table)
        if column is None:
            return read_in_order(table, self.spec, findings)
        return ImageRows(self, images_in(table, column, findings), findings, column)

    def column_in(self, table: Table) -> str | None:
        """The column that names the images. None if the table's cells are the pixels."""
        if self.column:
            return table.resolve(self.column)
        return guess_image_column(table, table.names) if self.spec.size > len(table.names) else None

    def read(self, image: Any, warn: Warn | None = None) -> Array:
        """One image's pixels. With `resize=tiles`, they are of the whole image at its working size."""
        is_reduced = self.fast_decoding and self.spec.is_image and self.resize != "tiles"
        picture = load_picture(image, warn, max(self.spec.shape[:2]) if is_reduced else None)
        return self.resize_picture(picture, name_of(image), warn)

    def working_size(self, height: int, width: int) -> tuple[int, int]:
        """The size at which the network sees an image."""
        if self.resize == "tiles":
            return -(-height // self.shrink), -(-width // self.shrink)
        return self.spec.shape[0], self.spec.shape[1]

    def resize_picture(self, picture: Picture, name: str, warn: Warn | None = None) -> Array:
        rule = "stretch" if self.resize == "tiles" else self.resize or "crop"
        pixels = picture.pixels(self._shape_for(picture, name), rule)
        if not self.fitted:
            return pixels
        warn = warn or (lambda text: notices.warn(f"{name}: {text}"))
        black, white = self.levels or FULL_RANGE
        brightest = pixels.max() if picture.is_deep else pixels.max() / 255
        if brightest <= black + 2 * (white - black):
            return pixels
        if self.levels is None:
            warn("its values go far above 1, and the model knows 0 to 1; 255 is taken as white")
            return pixels / np.float32(255)
        warn("this image is far brighter than any that the model was trained on; has it as many bits?")
        return pixels

    def _shape_for(self, picture: Picture, name: str) -> tuple[int, ...]:
        """A network that knows only its input's length takes images of exactly that."""
        spec = self.spec
        width, height = picture.size
        if spec.is_image and spec.channels in (1, 3):
            return *self.working_size(height, width), spec.channels
        channels, rest = divmod(spec.size, width * height)
        if not spec.is_image and not rest and channels in (1, 3):
            return height, width, channels
        takes = f"images of {spec.channels} channels"
        if not spec.is_image:
            takes = f"{spec.size} values and has no image size to resize to"
        raise DataError(
            f"{name}: this image is {width}x{height}, but the network takes {takes}; "
            "set width, height and channels in its config, or resize the image"
        )


def _usual_range(darkest: float, brightest: float) -> tuple[float, float]:
    """0 to 1, 0 to 255, or the range of so many bits, where the data fills one of those; else the data's own."""
    if darkest >= -0.05 * brightest and brightest > 0:
        for white in (1.0, 255.0):
            if white / 2 < brightest <= 1.1 * white:
                return 0.0, white
        if 100 / 65535 < brightest < 1:
            return 0.0, (2 ** math.ceil(math.log2(round(65535 * brightest) + 1)) - 1) / 65535
    return (darkest, brightest) if brightest - darkest > 1e-20 else FULL_RANGE


class ImageRows(Rows):
    """Images that are decoded when they are asked for. One that cannot be read is black, and has an error."""

    def __init__(
        self, source: ImageInput, images: Sequence[Any], findings: Findings, column: str | None = None
    ) -> None:
        super().__init__(len(images), source.spec.size)
        self.images = images
        self.column = column
        self._source = source
        self._findings = findings

    def __getitem__(self, samples: slice) -> Array:
        indices = range(self.count)[samples]
        pixels = list(in_parallel(self._read, indices, len(indices)))
        is_deep = any(image.dtype != np.uint8 for image in pixels)
        return np.stack([as_floats(image) for image in pixels] if is_deep else pixels)

    def load(self) -> Array:
        with progress("Reading images", self.count) as advance:
            batches = []
            for block in blocks(self.count, self.width, 2**24):
                batch = self[block]
                batches.append(spill([batch], self.width, batch.dtype))
                advance(len(batch))
        is_deep = any(batch.dtype != np.uint8 for batch in batches)
        return spill(map(as_floats, batches) if is_deep else batches, self.width, np.float32 if is_deep else np.uint8)

    def warn(self, index: int, text: str) -> None:
        self._findings.warn(None, index, text)

    def attempt(self, index: int, read: Callable[[Any, Warn], Any]) -> Any:
        """What `read` makes of one image, or None if it cannot be read."""
        from netapix.formats.images import BadImageError

        if self.images[index] is None:
            return None
        try:
            return read(self.images[index], functools.partial(self.warn, index))
        except BadImageError as error:
            self._findings.reject(self.column, index, f"cannot be read: {error.cause}" if self.column else error.cause)
            return None

    def _read(self, index: int) -> Array:
        pixels = self.attempt(index, self._source.read)
        if pixels is None:
            return np.zeros(self.width, np.uint8)
        if pixels.size != self.width:
            raise DataError(
                f"{name_of(self.images[index])}: this model answers in tiles, and its network takes one of "
                f"{self._source.spec}; pass an array of that shape"
            )
        return pixels.ravel()


# Images in a table


def guess_image_column(table: Table, among: Collection[str], skip_empty: bool = False) -> str | None:
    """The first of these columns whose cells are mostly the names of images."""
    for name, cells in table.cells.items():
        if name not in among or cells.declared_kind not in (None, "category"):
            continue
        texts = cells.unique.filter(cells.unique != "") if skip_empty else cells.text
        suffixes = [files.suffix(cell) for cell in texts.head(200)]
        if 2 * sum(suffix[1:].isalpha() for suffix in suffixes) > len(suffixes):
            from netapix.formats import images

            if 2 * sum(suffix in images.suffixes() for suffix in suffixes) > len(suffixes):
                return name
    return None


def images_in(table: Table, column: str, findings: Findings) -> list[Any]:
    """Each row's image, as `load_picture` takes it; or None, with an error."""
    images = list(table[column].objects)
    if table.folder is None:
        images = [_decode_upload(cell) for cell in images]
        problem = "is not an image file in base64; a request brings its images, and no path is read"
    else:
        names = {row: str(cell).replace("\\", "/") for row, cell in enumerate(images) if _is_path(cell)}
        folder = _image_folder(table, list(names.values()))
        for row, name in names.items():
            images[row] = _as_stored(folder, name)
        images = [cell if isinstance(cell, Path | bytes) or hasattr(cell, "getbands") else None for cell in images]
        problem = "is no image: neither a path, nor a file's bytes, nor a Pillow image"
    findings.reject(column, np.array([image is None for image in images]), problem)
    return images


def _is_path(cell: object) -> bool:
    return isinstance(cell, str | os.PathLike) and cell != ""


def _decode_upload(cell: object) -> Upload | None:
    """From base64, bare or as a data URI."""
    try:
        content = base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", str(cell or "")), validate=True)
    except (binascii.Error, ValueError):
        return None
    return Upload("the image", content) if content else None


def _image_folder(table: Table, names: list[str]) -> Path:
    """The table's folder or, if its paths lead nowhere from there, the one subfolder that has them."""
    assert table.folder
    sample = names[:: max(1, len(names) // 20)]

    def has_images(folder: Path) -> bool:
        return any(is_file(_as_stored(folder, name)) for name in sample)

    if not sample or has_images(table.folder):
        return table.folder
    subfolders = (Path(entry) for entry in files.visible(table.folder) if entry.is_dir())
    candidates = sorted(filter(has_images, subfolders))
    # train/ and test/ may both have a 1.jpg, and then train.csv means the first.
    namesakes = [folder for folder in candidates if Path(str(table.source)).name.partition(".")[0] in folder.name]
    if len(candidates) == 1 or namesakes:
        return (namesakes or candidates)[0]
    return table.folder


def _as_stored(folder: Path, name: str) -> Path:
    """Cells come with their accents composed, and macOS stores them apart."""
    if name.isascii() or is_file(folder / name):
        return folder / name
    return folder / unicodedata.normalize("NFD", name)


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (it never raises, whatever a cell holds)
