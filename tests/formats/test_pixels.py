"""Every level of an image reaches the network, upright, or the file is refused."""

import json
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netapix as nx
from netapix.formats import images
from tests.support.networks import config
from tests.support.photos import floats, noise, save
from tests.support.processes import python


def deep_png(path, levels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, bands = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return Path(path)


@pytest.mark.parametrize(
    ("name", "levels", "unit"),
    [
        ("a.png", np.arange(400, 464, dtype="u2"), 65535),
        ("a.tif", np.arange(400, 464, dtype=">u2"), 65535),
        ("a.pgm", np.arange(400, 464, dtype="u2"), 65535),
        ("a.tif", np.arange(-1000, 127_000, 2000, dtype="i4"), 65535),
        ("a.tif", np.linspace(0.5, 1.01, 64, dtype="f4"), 1),
        ("a.tif", np.linspace(-900, 3000, 64, dtype="f4"), 1),
    ],
)
def test_deep_grey_keeps_its_levels_by_one_rule(name, levels, unit):
    path = save(name, Image.fromarray(levels.reshape(8, 8)))
    np.testing.assert_allclose(images.read(path).ravel(), levels / unit, rtol=1e-6)
    assert len(np.unique(images.read(path, (5, 4, 3)))) == 20


@pytest.mark.parametrize("bands", [2, 3, 4])
def test_deep_colour_keeps_its_levels(bands):
    levels = np.random.default_rng(0).integers(4096, size=(5, 7, bands))
    colours = 1 if bands == 2 else 3
    levels[..., colours:] = 65535
    np.testing.assert_allclose(images.read(deep_png("a.png", levels)), levels[..., :colours] / 65535, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "step"), [("u2", 1000), ("f4", 900.5), ("f4", 1e-5)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_model_keeps_its_data_sets_range(netapix, dtype, step, packed):
    generator, data = np.random.default_rng(0), "scans"
    for index in range(24):
        levels = step * (1 + index % 2 + generator.random((6, 6)))
        save(f"scans/{'ab'[index % 2]}/{index}.tif", Image.fromarray(levels.astype(dtype)))
    if packed:
        netapix("convert", "jpg-to-npt", data, "-o", data := "scans.npt")
    netapix("train", config("[config] learning=adam eta=0.03 epochs=150 [connected] activation=softmax"), data)
    assert json.loads(netapix("evaluate", "scans", "weights/last.npw", "--json").stdout)["accuracy"] == 1
    netapix("convert", "jpg-to-npi", "scans/b/1.tif")
    from_image, from_input = (netapix("run", path, "weights/last.npw") for path in ("scans/b/1.tif", "output/1.npi"))
    assert from_image.stdout.split()[1:] == from_input.stdout.split()[1:] and " b (" in from_image.stdout


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "dtype"), [("tif", "u1"), ("tif", "u2"), ("png", "u1"), ("png", "u2")])
def test_every_orientation_of_a_grey_image(orientation, suffix, dtype):
    upright, exif = noise(6, 10).astype(dtype), Image.Exif()
    exif[274] = orientation
    turned = upright.T if orientation > 4 else upright
    stored = turned[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    path = save(f"a.{suffix}", Image.fromarray(stored), exif=exif)
    np.testing.assert_allclose(images.read(path)[..., 0], upright / np.iinfo(dtype).max, rtol=1e-6)
    assert images.read_shape(path) == (6, 10, 1)


def test_faulty_exif_does_not_spoil_a_photo(netapix):
    # Orientation 6, and a resolution that is text.
    tags = bytes.fromhex("49492a0008000000 0200 120103000100000006000000 1a0102000300000037320000 00000000")
    for name, exif in (("turned", tags), ("junk", b"II*\0\xff\xff\xff\x7fjunk")):
        netapix("convert", "jpg-to-npi", save(f"{name}.jpg", noise(6, 8, 3), exif=b"Exif\0\0" + exif))
        assert len(floats(f"output/{name}.npi")) == 6 * 8 * 3
    assert images.read(Path("turned.jpg")).shape == (8, 6, 3)


def test_pages_and_raw_files_are_refused():
    page = Image.new("L", (4, 4))
    with pytest.raises(nx.DataError, match=r"stack\.tif: it has 5 pages"):
        images.load(save("stack.tif", page, save_all=True, append_images=[page] * 4))
    for raw in (save("a.NEF", page, format="TIFF"), save("preview.tif", page, tiffinfo={254: 1})):
        with pytest.raises(nx.DataError, match="raw file"):
            images.load(raw)


def test_heic_is_read_through_its_extra(monkeypatch):
    heif, upright, exif = pytest.importorskip("pillow_heif"), np.zeros((96, 64, 3), np.uint8), Image.Exif()
    upright[:48, :, 0], exif[274] = 255, 6
    heif.from_pillow(Image.fromarray(np.rot90(upright))).save("a.heic", exif=exif.tobytes(), quality=95)
    assert abs(images.read(Path("a.heic")) - upright / 255).mean() < 0.02
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(nx.DataError, match=r"a\.heic.*pip install pillow-heif"):
        images.load(Path("a.heic"))


def test_reading_leaves_pillow_and_the_warnings_as_they_were():
    save("a.png", noise(40, 40))
    code = """
import pathlib, warnings, numpy
from PIL import Image
Image.MAX_IMAGE_PIXELS, filters = 100, list(warnings.filters)
from netapix.formats import images
print(images.read(pathlib.Path("a.png")).shape, Image.MAX_IMAGE_PIXELS, warnings.filters == filters)"""
    assert python(code).stdout == "(40, 40, 1) 100 True\n"
