"""Stores a digest of each input that a run has seen, so that `evaluate` can detect leakage into its test data."""

import itertools
import zlib
from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.formats.atomic import atomic_write
from netapix.streams import block_slices

NO_DIGESTS = np.empty(0, "<u8")
# Within a run's folder:
FILE = "params/inputs.crc"  # all that its weights have seen
LEARNT_FILE = "params/learnt.crc"  # what its starting weights had seen


def digest(values: Array) -> int:
    """A 64-bit digest of an array. It joins two checksums, since one would make a million rows collide by chance."""
    content = np.ascontiguousarray(values).data
    return zlib.crc32(content) << 32 | zlib.adler32(content)


def digests(samples: Samples) -> Array:
    """The digest of each sample's inputs. Where the samples are crops of larger images, of each whole image."""
    first_input = samples.first_input
    if isinstance(first_input, Crops):
        return np.fromiter(map(digest, first_input.images), "<u8")
    if samples.backtest and samples.backtest.series.is_scaled_by_series:  # earlier models stored their windows' digests
        return _forecast_digests(samples)
    row_blocks = map(samples.concatenated_inputs, block_slices(len(samples), samples.width))
    return np.fromiter(map(digest, itertools.chain.from_iterable(row_blocks)), "<u8")


def by_sample(samples: Samples, sample_digests: Array) -> Array:
    """The result of `digests` with an entry for each sample: a crop gets its image's."""
    crops = samples.first_input
    return sample_digests[crops.windows[:, 0]] if isinstance(crops, Crops) else sample_digests


def _forecast_digests(samples: Samples) -> Array:
    """The digest of each forecast's series, time and first truth. Windows recur by chance, as those of zeros do."""
    assert samples.backtest and samples.times is not None
    names = [zlib.crc32(ascii(list(timeline.ids.values())).encode()) for timeline in samples.backtest.timelines]
    rows = np.column_stack([np.take(names, samples.backtest.series_indices), samples.times, samples.targets[:, 0]])
    return np.fromiter(map(digest, rows), "<u8")


def write(run_folder: Path, sample_digests: Array, name: str = FILE) -> None:
    atomic_write(run_folder / name, np.unique(sample_digests).tobytes())


def read(run_folder: Path, name: str = FILE) -> Array | None:
    """A run's sorted digests, or None if it stored none."""
    path = run_folder / name
    return np.fromfile(path, "<u8") if path.is_file() else None
