import contextlib
import functools
import gzip
import hashlib
import http.server
import io
import json
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from netapix.datasets.published import DATASETS

PIXELS = np.arange(3 * 2 * 4, dtype=np.uint8).reshape(3, 2, 4)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def archives():
    folder = Path("archives")
    folder.mkdir()
    for name in DATASETS["mnist"].checksums:
        (folder / name).write_bytes(gzip.compress(idx(PIXELS if "images" in name else np.uint8([2, 0, 1]))))
    with tarfile.open(folder / "cifar-10-binary.tar.gz", "w:gz") as tar:
        for label, name in enumerate(["test_batch", "data_batch_2", "data_batch_1"]):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            tar.addfile(member, io.BytesIO(bytes([label, *[255] * 1024, *[51] * 1024, *[0] * 1024])))
    return folder


@pytest.fixture
def mirror(archives, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archives.resolve())
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        stack.callback(server.shutdown)
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize("name", DATASETS)
def test_a_download_is_checked_and_converted(netapix, refusal, archives, mirror, monkeypatch, name):
    assert "wrong checksum" in refusal("dataset", name, "--mirror", mirror)
    assert "--source" in refusal("dataset", name, "--mirror", f"{mirror}/missing")
    assert not Path(name).exists()
    checksums = {file: hashlib.md5((archives / file).read_bytes()).hexdigest() for file in DATASETS[name].checksums}
    monkeypatch.setitem(DATASETS, name, DATASETS[name]._replace(checksums=checksums))
    netapix("dataset", name, "--mirror", mirror)
    netapix("dataset", name, "--source", archives, "-o", "local")
    assert sorted(path.name for path in Path(name).iterdir()) == [
        "test.npt",
        "test.npt.json",
        "train.npt",
        "train.npt.json",
    ]
    assert Path(name, "train.npt").read_bytes() == Path("local/train.npt").read_bytes()
    first = np.fromfile(f"{name}/train.npt", "<f4")[: 3082 if name == "cifar10" else 18]
    np.testing.assert_allclose(
        first, [*([1, 0.2, 0] * 1024 if name == "cifar10" else np.arange(8) / 255), *np.eye(10)[2]]
    )


def test_idx_to_a_folder(netapix):
    Path("images").write_bytes(idx(PIXELS)), Path("labels").write_bytes(idx(np.uint8([2, 0, 1])))
    netapix("convert", "idx-to-npt", "images", "labels", "--range", "1:")
    assert sorted(path.name for path in Path("output").iterdir()) == ["1.npt", "2.npt", "netapix.json"]
    assert Path("output/1.npt").read_bytes() == np.array([*np.arange(8, 16) / 255, 1, 0, 0], "<f4").tobytes()
    assert json.loads(Path("output/netapix.json").read_text())["input_shape"] == [2, 4, 1]


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (idx(PIXELS)[:-1], "cut short"),
        (idx(PIXELS[:2]), "2 images"),
        (b"hello world", "not an IDX"),
        (gzip.compress(idx(PIXELS))[:-9], "damaged"),
    ],
    ids=["cut", "count", "text", "gzip"],
)
def test_bad_idx_files_write_nothing(refusal, images, cause):
    Path("images").write_bytes(images), Path("labels").write_bytes(idx(np.uint8([2, 0, 1])))
    assert cause in refusal("convert", "idx-to-npt", "images", "labels", "-o", "out.npt")
    assert sorted(path.name for path in Path().iterdir()) == ["images", "labels"]
