"""Image files to upright pictures. Nothing here changes Pillow's settings, which belong to the program that hosts us.

An 8-bit level stands for level / 255, any wider whole number for level / 65535, and a float for itself.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from netapix import limits, notices
from netapix.errors import DataError, missing_extra
from netapix.formats.pictures import Picture
from netapix.formats.raw import as_floats

_HEIF = {".heic", ".heif", ".hif"}
_RAW = {
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef",
    ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
}  # fmt: skip
_UNREADABLE = {".avif", ".jxl", ".dcm"}  # listed so that they are refused, not passed over, where Pillow lacks them
_NO_PICTURES = {"EPS", "MPEG", "HDF5", "BUFR", "GRIB", "WMF", "IPTC"}
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip
OURS = "netapix"  # the Software of the plots that we draw
_IS_RAW = "this is a camera's raw file, of which only a thumbnail could be read; export it as TIFF or JPEG"


class BadImageError(DataError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path
        self.cause = cause


class Outline(NamedTuple):
    """An upright image's shape."""

    height: int
    width: int
    channels: int


@functools.cache
def suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    readable = {suffix for suffix, kind in known if kind in Image.OPEN and kind not in _NO_PICTURES}
    return frozenset(readable | _HEIF | _RAW | _UNREADABLE | {".mpo"})


def _identified(file: IO[bytes], path: Path) -> Image.Image:
    """`Image.open`, but with our limit on pixels in place of the process-wide one."""
    start = file.read(16)
    if start[4:8] == b"ftyp" and start[8:12] in (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1"):
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise BadImageError(path, str(missing_extra("a HEIC photo", "pillow-heif", "heic"))) from None
        file.seek(0)
        return HeifImageFile(file)
    for register in (Image.preinit, Image.init):  # the usual formats first, since loading the rest takes time
        register()
        for kind in [kind for kind in Image.ID if kind not in _NO_PICTURES]:
            factory, accepts = Image.OPEN[kind]
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # it is another format
                if accepts is None or (accepts(start) and not isinstance(accepts(start), str)):
                    file.seek(0)
                    return factory(file, "")
    raise UnidentifiedImageError


@contextlib.contextmanager
def opened(path: Path, content: bytes | None = None, max_pixels: int | None = None) -> Iterator[Image.Image]:
    """Given the `content`, no file is read, and the path is only a name for messages."""
    max_pixels = max_pixels or limits.IMAGE_PIXELS
    try:
        # Given a name, Pillow would map the file, and then scramble a grey TIFF that it has to turn.
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            if path.suffix.lower() in _RAW:
                raise BadImageError(path, _IS_RAW)
            image = _identified(file, path)
            if image.width * image.height > max_pixels:
                raise BadImageError(path, f"it has more than {max_pixels:,} pixels")
            if image.format == "TIFF":
                _check_pages(image, path)
            yield image
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:  # some of Pillow's decoders check its own limit again
        raise BadImageError(path, f"it is too large for Pillow ({error})") from None
    except UnidentifiedImageError:
        unknown = "this is not an image format that can be read; save it as JPEG or PNG"
        raise BadImageError(
            path, unknown if (path.stat().st_size if content is None else content) else "this file is empty"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds, and each means the same here
        raise BadImageError(path, getattr(error, "strerror", None) or f"this image is damaged ({error})") from None


def _check_pages(image: Any, path: Path) -> None:
    """Many raw formats are TIFFs whose first page is a preview. Later pages that are previews do no harm."""

    def is_preview(page: Any) -> bool:
        return bool(page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)

    if is_preview(image) or ExifTags.Base.DNGVersion in image.tag_v2:
        raise BadImageError(path, _IS_RAW)
    if image.is_animated:
        if (pages := sum(not is_preview(page) for page in ImageSequence.Iterator(image))) > 1:
            raise BadImageError(
                path, f"it has {pages} pages, and a sample is one image; save each as a file of its own"
            )
        image.seek(0)


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "La", "F") or image.mode.startswith("I")


def _orientation(image: Image.Image) -> Any:
    if image.format == "TIFF":  # Pillow turns it itself
        return 1
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # faulty metadata is common, and the pixels are as good as ever
        return 1


def outline(path: Path, content: bytes | None = None) -> Outline:
    with opened(path, content) as image:
        width, height = image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size
        return Outline(height, width, 1 if _is_grey(image) else 3)


def is_our_plot(path: Path) -> bool:
    with contextlib.suppress(BadImageError), opened(path) as image:
        return image.info.get("Software") == OURS
    return False


def load(
    path: Path,
    least_side: int | None = None,
    content: bytes | None = None,
    warn: Callable[[str], None] | None = None,
    max_pixels: int | None = None,
) -> Picture:
    """Upright, in grey or RGB, with transparency on white. A JPEG may come smaller, down to a `least_side`."""
    with opened(path, content, max_pixels) as image:
        if least_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (least_side, least_side))
        if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
            problem = "this is an animation, of which only the first frame is used"
            warn(problem) if warn else notices.warn(f"{path}: {problem}")
        return _deep_colour(image, path, content) or upright(image)


def undecoded_jpeg(image: Any) -> bytes | None:
    """The file behind a JPEG that Pillow has opened, and neither decoded nor been told to reduce."""
    if image.format not in ("JPEG", "MPO"):
        return None
    is_undecoded = image.tile and image.fp
    is_reduced = image.decoderconfig  # which `draft` sets
    is_later_frame = image.tell() > 0
    if not is_undecoded or is_reduced or is_later_frame:
        return None
    image.fp.seek(0)
    return image.fp.read()


def upright(image: Image.Image) -> Picture:
    image.load()
    turn = _UPRIGHT.get(_orientation(image))
    picture = _plain(image)
    return picture if turn is None else picture.map(lambda plane: plane.transpose(turn))


def turned(image: Image.Image) -> Image.Image:
    """Upright, and otherwise as it is."""
    turn = _UPRIGHT.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _plain(image: Image.Image) -> Picture:
    if image.mode == "F":
        return Picture.deep(np.nan_to_num(np.asarray(image), posinf=0, neginf=0)[..., None])
    if image.mode.startswith("I"):
        levels = np.asarray(image)
        tags = getattr(image, "tag_v2", {})
        if tags.get(ExifTags.Base.BitsPerSample) == (32,) and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
            levels = levels.view(np.uint32)  # Pillow takes them as signed
        return Picture.deep(levels[..., None] / 65535)
    mode = "L" if _is_grey(image) else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Picture([image if image.mode == mode else image.convert(mode)])


def _deep_colour(image: Any, path: Path, content: bytes | None) -> Picture | None:
    """Pillow keeps only the upper byte of 16-bit colour. Told the other byte order, it keeps the lower one."""
    tiles = image.tile if image.format in ("PNG", "TIFF") else []
    packing = str(tiles[0][3] if isinstance(tiles[0][3], str) else tiles[0][3][0]) if tiles else ""
    bands, _, order = packing.partition(";16")
    if bands not in ("RGB", "RGBA", "RGBX", "LA") or not order:
        return None

    def decoded(packing: str) -> NDArray[Any]:
        with opened(path, content) as again:
            tiles = again.tile  # type: ignore[attr-defined]
            tiles[:] = [
                tile._replace(args=packing if isinstance(tile[3], str) else (packing, *tile[3][1:])) for tile in tiles
            ]
            again.load()
            return np.asarray(turned(again), np.float32)

    if bands == "LA":  # its four bytes fit one pixel of RGBA
        both = decoded("RGBA")
        upper = both[..., ::2]
        lower = both[..., 1::2]
    else:
        upper = decoded(packing)
        lower = decoded(f"{bands};16{'L' if order == 'B' else 'B'}")
    values = (256 * upper + lower) / 65535
    return Picture.deep(
        values[..., :-1] * values[..., -1:] + (1 - values[..., -1:]) if "A" in bands else values[..., :3]
    )


def read(path: Path, shape: tuple[int, ...] | None = None) -> NDArray[np.float32]:
    """Pixels as [row, column, channel], in the image's own shape or cropped and resized to the one given."""
    return as_floats(load(path).pixels(shape))
