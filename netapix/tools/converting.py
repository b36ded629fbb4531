"""Converters that turn each file in a folder into one file of another format."""

from collections.abc import Callable
from pathlib import Path

from netapix import notices
from netapix.data import decoding
from netapix.errors import DataError
from netapix.formats import files, images, raw
from netapix.formats.atomic import AtomicDirectory
from netapix.formats.files import Listing
from netapix.formats.pictures import from_floats
from netapix.formats.text import format_numbers
from netapix.tools.packing import Size


def _convert_each(
    sources: Listing, out: Path, suffix: str | None, convert: Callable[[Path], bytes], skip_bad: bool = False
) -> int:
    """Write `convert(path)` into `out` for each file, and return their number.

    Subfolders are mirrored. With no `suffix`, files keep their names.
    """
    out_names = [stem + suffix for stem in sources.stems()] if suffix else sources.names
    if out.resolve() == sources.root.resolve():
        overwritten = set(out_names) & set(sources.names)
        if overwritten:
            raise DataError(f"{out / min(overwritten)}: this input would be overwritten; choose another folder with -o")

    def convert_at(index: int) -> bytes:
        return convert(sources.root / sources.names[index])

    count = 0
    with AtomicDirectory(out) as directory:
        for index, content in decoding.each_image(convert_at, len(out_names), "Converting", skip_bad):
            directory.write(out_names[index], content)
            count += 1
    return count


def images_to_npi(source: Path, out: Path, size: Size | None, channels: int | None, skip_bad: bool) -> int:
    """Write each image as raw floats from 0 to 1, by default with its own size and channels."""

    def convert(path: Path) -> bytes:
        image = images.load(path)
        width, height = size or image.size
        pixels = image.pixels((height, width, channels or image.channels))
        return raw.to_bytes(raw.as_floats(pixels))

    return _convert_each(decoding.find_images(source, out), out, ".npi", convert, skip_bad)


def outputs_to_text(source: Path, out: Path) -> int:
    """Write the raw floats of each `.npo` as text."""

    def convert(path: Path) -> bytes:
        return format_numbers(raw.read(path)).encode()

    return _convert_each(files.find(source, {".npo"}, ".npo files"), out, ".txt", convert)


def outputs_to_png(source: Path, width: int, height: int, out: Path) -> int:
    """Write each `.npo` as a grey or a colour image, whichever its length fits."""

    def convert(path: Path) -> bytes:
        values = raw.read(path)
        pixel_count = width * height
        if len(values) not in (pixel_count, 3 * pixel_count):
            raise DataError(
                f"{path}: a {width}x{height} image takes {pixel_count} values, or {3 * pixel_count} in colour, "
                f"but there are {len(values)}"
            )
        return from_floats(values.reshape(height, width, -1)).encode(".png")

    return _convert_each(files.find(source, {".npo"}, ".npo files"), out, ".png", convert)


def images_to_jpeg(source: Path, out: Path, skip_bad: bool) -> int:
    def convert(path: Path) -> bytes:
        image = images.load(path)
        width, height = image.size
        rgb = raw.as_floats(image.pixels((height, width, 3)))
        return from_floats(rgb).encode(".jpg")

    return _convert_each(decoding.find_images(source, out), out, ".jpg", convert, skip_bad)


def normalize_images(source: Path, out: Path, orientation: str | None, size: Size | None, skip_bad: bool) -> int:
    """Write each image in its own format, rotated to `orientation` and resized to `size` where those are set."""

    def convert(path: Path) -> bytes:
        image = images.load(path)
        if orientation:
            image = image.rotate_to(orientation)
        if image.is_deep and image.channels > 1:
            notices.warn(f"{path}: its 16-bit colour is written with 8 bits")
        if size:
            image = image.resize(*size)
        return image.encode(files.suffix(path.name))

    return _convert_each(decoding.find_images(source, out), out, suffix=None, convert=convert, skip_bad=skip_bad)
