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
from netapix.formats import files
from netapix.spec import Spec
from netapix.streams import progress
from netapix.tools.packing import idx_to_npt, write_samples

_IDX_FILES = tuple(f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))


class Dataset(NamedTuple):
    address: str
    checksums: dict[str, str]  # MD5, which is what the makers publish
    classes: tuple[str, ...]
    installed: Path | None = None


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
    """Returns the numbers of training and test samples."""
    dataset = DATASETS[name]
    if not (source or mirror) and dataset.installed and dataset.installed.is_dir():
        source = dataset.installed
        notices.note(f"Reading {source}")
    with files.AtomicDirectory(out) as directory, tempfile.TemporaryDirectory(dir=directory.draft) as downloads:
        archives = [
            _located(source, file)
            if source
            else _download(f"{(mirror or dataset.address).rstrip('/')}/{file}", checksum, Path(downloads, file))
            for file, checksum in dataset.checksums.items()
        ]
        train = directory.draft / "train.npt"
        test = directory.draft / "test.npt"
        if name != "cifar10":
            return idx_to_npt(archives[0], archives[1], train, dataset.classes), idx_to_npt(
                archives[2], archives[3], test, dataset.classes
            )
        task = Task.of(ImageInput(spec=Spec.of(32, 32, 3), resize="crop"), target=Classes.named(dataset.classes or ()))
        return write_samples(train, _cifar(archives[0], "data_batch_"), task), write_samples(
            test, _cifar(archives[0], "test_batch"), task
        )


def _located(source: Path, file: str) -> Path:
    """Browsers unpack archives, and some unpackers turn a dash into a dot."""
    plain = file.removesuffix(".gz")
    for name in (file, plain, plain.replace("-idx", ".idx")):
        if (source / name).is_file():
            return source / name
    raise DataError(
        f"{source}: there is no {file} in it"
        + ("; the Python version is a pickle, which is not read" if "cifar" in file else "")
    )


def _download(address: str, checksum: str, target: Path) -> Path:
    digest = hashlib.md5(usedforsecurity=False)
    with target.open("wb") as file:
        for block in _blocks(address):
            digest.update(block)
            file.write(block)
    if digest.hexdigest() != checksum:
        raise DataError(
            f"{address}: the download has the wrong checksum; try again, or fetch it yourself and pass --source"
        )
    return target


def _blocks(address: str) -> Iterator[bytes]:
    try:
        with (
            urllib.request.urlopen(address, timeout=30) as response,
            progress(f"Downloading {address.rpartition('/')[2]}", getattr(response, "length", None) or 0) as advance,
        ):
            while block := response.read(2**16):
                advance(len(block))
                yield block
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"{address}: cannot download it ({getattr(error, 'reason', error)}); fetch it yourself and pass --source"
        ) from None


def _cifar(archive: Path, prefix: str) -> Iterator[tuple[str, Array]]:
    """A record is a label, then the red, green and blue planes."""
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
                while record := file.read(3073):
                    if len(record) < 3073 or record[0] > 9:
                        raise DataError(f"{archive}: this is not the binary version of CIFAR-10")
                    pixels = np.frombuffer(record, np.uint8, offset=1).reshape(3, -1).T.ravel() / np.float32(255)
                    advance(len(record))
                    yield "", np.concatenate([pixels, np.arange(10) == record[0]])
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise DataError(f"{archive}: this archive is damaged: {str(error).splitlines()[0]}") from None
