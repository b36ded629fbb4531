"""Converters that turn each file into one other."""

from collections.abc import Callable
from pathlib import Path

from netapix import notices
from netapix.data import decoding
from netapix.errors import DataError
from netapix.formats import files, images, raw
from netapix.formats.files import AtomicDirectory, Listing
from netapix.formats.pictures import from_floats
from netapix.formats.text import format_numbers
from netapix.tools.packing import Size


def _convert(
    found: Listing, out: Path, suffix: str | None, convert: Callable[[Path], bytes], skip_bad: bool = False
) -> int:
    """Subfolders are mirrored in `out`. With no `suffix`, files keep their names."""
    names = [stem + suffix for stem in found.stems()] if suffix else found.names
    if out.resolve() == found.root.resolve() and (both := set(names) & set(found.names)):
        raise DataError(f"{out / min(both)}: this input would be overwritten; choose another folder with -o")
    count = 0
    with AtomicDirectory(out) as directory:
        for index, content in decoding.each_image(
            lambda index: convert(found.root / found.names[index]), len(names), "Converting", skip_bad
        ):
            directory.write(names[index], content)
            count += 1
    return count


def images_to_npi(source: Path, out: Path, size: Size | None, channels: int | None, skip_bad: bool) -> int:
    def convert(path: Path) -> bytes:
        image = images.load(path)
        width, height = size or image.size
        return raw.to_bytes(raw.as_floats(image.pixels((height, width, channels or image.channels))))

    return _convert(decoding.find_images(source, out), out, ".npi", convert, skip_bad)


def outputs_to_text(source: Path, out: Path) -> int:
    return _convert(
        files.find(source, {".npo"}, ".npo files"), out, ".txt", lambda path: format_numbers(raw.read(path)).encode()
    )


def outputs_to_png(source: Path, width: int, height: int, out: Path) -> int:
    def convert(path: Path) -> bytes:
        values = raw.read(path)
        pixels = width * height
        if len(values) not in (pixels, 3 * pixels):
            raise DataError(
                f"{path}: a {width}x{height} image takes {pixels} values, or {3 * pixels} in colour, "
                f"but there are {len(values)}"
            )
        return from_floats(values.reshape(height, width, -1)).encoded(".png")

    return _convert(files.find(source, {".npo"}, ".npo files"), out, ".png", convert)


def images_to_jpeg(source: Path, out: Path, skip_bad: bool) -> int:
    def convert(path: Path) -> bytes:
        image = images.load(path)
        return from_floats(raw.as_floats(image.pixels((*image.size[::-1], 3)))).encoded(".jpg")

    return _convert(decoding.find_images(source, out), out, ".jpg", convert, skip_bad)


def normalize_images(source: Path, out: Path, orientation: str | None, size: Size | None, skip_bad: bool) -> int:
    def convert(path: Path) -> bytes:
        image = images.load(path).rotate_to(orientation) if orientation else images.load(path)
        if image.is_deep and image.channels > 1:
            notices.warn(f"{path}: its 16-bit colour is written with 8 bits")
        return (image.fitted(*size) if size else image).encoded(files.suffix(path.name))

    return _convert(decoding.find_images(source, out), out, None, convert, skip_bad)
