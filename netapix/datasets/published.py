"""Well-known data sets, downloaded or read from their published archives, as `train.npt` and `test.npt`."""

import contextlib
import hashlib
import http.client
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.task import Task
from netapix.formats import atomic
from netapix.spec import Spec
from netapix.streams import progress
from netapix.tools.packing import idx_to_npt, write_samples

_IDX_FILES = tuple(f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))

_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32  # a label, then the red, green and blue planes


class Dataset(NamedTuple):
    url: str
    checksums: dict[str, str]  # by file name; MD5, which is what the makers publish
    classes: tuple[str, ...]
    installed: Path | None = None  # the folder in which a system package puts the archives


def _idx_checksums(*checksums: str) -> dict[str, str]:
    return dict(zip(_IDX_FILES, checksums, strict=True))


DATASETS = {
    "mnist": Dataset(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        _idx_checksums(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873", "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        tuple("0123456789"),
    ),
    "fashion-mnist": Dataset(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        _idx_checksums(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        Path("/usr/share/datasets/fashion-mnist"),  # Debian's dataset-fashion-mnist
    ),
    "cifar10": Dataset(
        "https://www.cs.toronto.edu/~kriz",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    ),
}  # fmt: skip


def fetch(name: str, out: Path, source: Path | None, mirror: str | None) -> tuple[int, int]:
    """Write a data set into `out`, and return its numbers of training and test samples.

    Its archives are read from the folder `source`, or else downloaded from `mirror`. With neither, they come from a
    system package if that is installed, or else from their makers. Only downloads have their checksums verified.
    """
    dataset = DATASETS[name]
    if not (source or mirror) and dataset.installed and dataset.installed.is_dir():
        source = dataset.installed
        notices.note(f"Reading {source}")
    base_url = (mirror or dataset.url).rstrip("/")

    with atomic.AtomicDirectory(out) as directory, tempfile.TemporaryDirectory(dir=directory.draft) as downloads:
        archives = [
            _find_archive(source, file) if source else _download(f"{base_url}/{file}", checksum, Path(downloads, file))
            for file, checksum in dataset.checksums.items()
        ]
        train_path = directory.draft / "train.npt"
        test_path = directory.draft / "test.npt"
        if name == "cifar10":
            (archive,) = archives
            task = Task.from_features(
                ImageInput(spec=Spec.of(32, 32, 3), resize="crop"), target=Classes.from_names(dataset.classes)
            )
            train_count = write_samples(train_path, _read_cifar(archive, "data_batch_"), task)
            test_count = write_samples(test_path, _read_cifar(archive, "test_batch"), task)
        else:
            train_images, train_labels, test_images, test_labels = archives
            train_count = idx_to_npt(train_images, train_labels, train_path, dataset.classes)
            test_count = idx_to_npt(test_images, test_labels, test_path, dataset.classes)
    return train_count, test_count


def _find_archive(folder: Path, file: str) -> Path:
    """The path of an archive in `folder`. Browsers may have unpacked it, and some unpackers turn a dash into a dot."""
    unpacked = file.removesuffix(".gz")
    for name in (file, unpacked, unpacked.replace("-idx", ".idx")):
        if (folder / name).is_file():
            return folder / name
    hint = "; the Python version is a pickle, which is not read" if "cifar" in file else ""
    raise DataError(f"{folder}: there is no {file} in it{hint}")


def _download(url: str, checksum: str, target: Path) -> Path:
    """Download `url` to the file `target`, verify its MD5 `checksum`, and return `target`."""
    digest = hashlib.md5(usedforsecurity=False)
    with target.open("wb") as file:
        for block in _stream(url):
            digest.update(block)
            file.write(block)
    if digest.hexdigest() != checksum:
        raise DataError(
            f"{url}: the download has the wrong checksum; try again, or fetch it yourself and pass --source"
        )
    return target


def _stream(url: str) -> Iterator[bytes]:
    """A download's content, block by block, with a progress bar."""
    try:
        with (
            urllib.request.urlopen(url, timeout=30) as response,
            progress(f"Downloading {url.rpartition('/')[2]}", getattr(response, "length", None) or 0) as advance,
        ):
            while block := response.read(2**16):
                advance(len(block))
                yield block
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"{url}: cannot download it ({getattr(error, 'reason', error)}); fetch it yourself and pass --source"
        ) from None


def _read_cifar(archive: Path, prefix: str) -> Iterator[tuple[str, Array]]:
    """Yield each record of the archive's files that start with `prefix`: an empty name, and pixels + one-hot label."""
    with contextlib.ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(archive))
            members = sorted(
                (member for member in tar if member.isfile() and Path(member.name).name.startswith(prefix)),
                key=lambda member: member.name,
            )
            advance = stack.enter_context(progress("Converting", sum(member.size for member in members)))
            if not members:
                raise DataError(f"{archive}: it holds no {prefix}*.bin")
            for file in filter(None, map(tar.extractfile, members)):
                while record := file.read(_CIFAR_RECORD_BYTES):
                    label = record[0]
                    if len(record) < _CIFAR_RECORD_BYTES or label > 9:
                        raise DataError(f"{archive}: this is not the binary version of CIFAR-10")
                    planes = np.frombuffer(record, np.uint8, offset=1).reshape(3, -1)
                    pixels = planes.T.ravel() / np.float32(255)
                    one_hot = np.arange(10) == label
                    advance(len(record))
                    yield "", np.concatenate([pixels, one_hot])
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise DataError(f"{archive}: this archive is damaged: {str(error).splitlines()[0]}") from None
