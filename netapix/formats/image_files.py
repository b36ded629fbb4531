"""Opens image files with Pillow, and turns every way in which that can fail into a `BadImageError`.

Nothing here changes Pillow's settings, which belong to the program that hosts us.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from netapix import limits
from netapix.errors import DataError, missing_extra

_HEIF_SUFFIXES = {".heic", ".heif", ".hif"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_CAMERA_RAW_SUFFIXES = {
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef",
    ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
}  # fmt: skip
# Listed so that they are refused, not passed over, where Pillow lacks them.
_UNSUPPORTED_SUFFIXES = {".avif", ".jxl", ".dcm"}
_NON_IMAGE_FORMATS = {"EPS", "MPEG", "HDF5", "BUFR", "GRIB", "WMF", "IPTC"}
_CAMERA_RAW_MESSAGE = "this is a camera's raw file, of which only a thumbnail could be read; export it as TIFF or JPEG"


class BadImageError(DataError):
    """One image cannot be used. `--skip-bad` skips such images."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path
        self.cause = cause


@functools.cache
def image_suffixes() -> frozenset[str]:
    """The suffixes of the files that count as images."""
    readable = {
        suffix
        for suffix, image_format in Image.registered_extensions().items()
        if image_format in Image.OPEN and image_format not in _NON_IMAGE_FORMATS
    }
    return frozenset(readable | _HEIF_SUFFIXES | _CAMERA_RAW_SUFFIXES | _UNSUPPORTED_SUFFIXES | {".mpo"})


@contextlib.contextmanager
def open_image(path: Path, content: bytes | None = None, max_pixels: int | None = None) -> Iterator[Image.Image]:
    """Open an image without decoding it. Errors within the block are also raised as `BadImageError`.

    Given the `content`, no file is read, and the path is only a name for messages.
    """
    max_pixels = max_pixels or limits.IMAGE_PIXELS
    try:
        # Given a path, Pillow would memory-map the file, and then corrupt a grey TIFF that it has to rotate.
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            if path.suffix.lower() in _CAMERA_RAW_SUFFIXES:
                raise BadImageError(path, _CAMERA_RAW_MESSAGE)
            image = _open_any_format(file, path)
            if image.width * image.height > max_pixels:
                raise BadImageError(path, f"it has more than {max_pixels:,} pixels")
            if image.format == "TIFF":
                _check_tiff_pages(image, path)
            yield image
    except (BadImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:  # some of Pillow's decoders check its own limit again
        raise BadImageError(path, f"it is too large for Pillow ({error})") from None
    except UnidentifiedImageError:
        size = path.stat().st_size if content is None else len(content)
        if size == 0:
            raise BadImageError(path, "this file is empty") from None
        raise BadImageError(path, "this is not an image format that can be read; save it as JPEG or PNG") from None
    except Exception as error:  # Pillow's decoders raise many kinds, and each means the same here
        raise BadImageError(path, getattr(error, "strerror", None) or f"this image is damaged ({error})") from None


def _open_any_format(file: IO[bytes], path: Path) -> Image.Image:
    """Like `Image.open`, but without its process-wide limit on pixels, since we have our own."""
    prefix = file.read(16)
    if prefix[4:8] == b"ftyp" and prefix[8:12] in _HEIF_BRANDS:
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise BadImageError(path, str(missing_extra("a HEIC photo", "pillow-heif", "heic"))) from None
        file.seek(0)
        return HeifImageFile(file)

    for register_plugins in (Image.preinit, Image.init):  # the common formats first, since loading the rest takes time
        register_plugins()
        image_formats = [name for name in Image.ID if name not in _NON_IMAGE_FORMATS]
        for image_format in image_formats:
            factory, accept = Image.OPEN[image_format]
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):  # it is another format
                verdict = True if accept is None else accept(prefix)
                if verdict and not isinstance(verdict, str):  # a string says why the plugin cannot read it
                    file.seek(0)
                    return factory(file, "")
    raise UnidentifiedImageError


def _check_tiff_pages(image: Any, path: Path) -> None:
    """Raise unless a TIFF is a single image.

    Many camera raw formats are TIFFs whose first page is a preview. Later pages that are previews do no harm.
    """
    if _is_preview(image) or ExifTags.Base.DNGVersion in image.tag_v2:
        raise BadImageError(path, _CAMERA_RAW_MESSAGE)
    if image.is_animated:
        page_count = sum(not _is_preview(page) for page in ImageSequence.Iterator(image))
        if page_count > 1:
            raise BadImageError(
                path, f"it has {page_count} pages, and a sample is one image; save each as a file of its own"
            )
        image.seek(0)


def _is_preview(page: Any) -> bool:
    return bool(page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)  # bit 0 marks a reduced-resolution copy
