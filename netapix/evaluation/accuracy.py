"""Compares saved predictions with their target files, as the accuracy test of the original C program did."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.data import decoding
from netapix.errors import DataError
from netapix.features.scores import class_indices
from netapix.formats import files, images, raw
from netapix.formats.image_files import image_suffixes
from netapix.formats.text import read_numbers


class _Comparison(NamedTuple):
    error: float  # half the sum of squared errors
    is_correct: bool


def compare(outputs: Path, targets: Path) -> dict[str, Any]:
    """The fields of `accuracy --json`, for the output files and the target files that share their names.

    `accuracy` is None for images. `classic_score` is the original's 100·(1 - mean(error) / max(error)).
    """
    has_npo_files = outputs.is_dir() and files.list_names(outputs, {".npo"})
    # An output is a binary `.npo`. Text files count as outputs only in a folder that has none, or if one is named.
    suffixes = {".npo"} if has_npo_files else {".npo", ".txt"}
    output_files = files.find(outputs, suffixes, ".npo files")
    target_files = files.pair(output_files, decoding.find_targets(targets, outputs))
    are_images = files.suffix(target_files.names[0]) in image_suffixes()

    def compare_pair(index: int) -> _Comparison:
        output_path = output_files.root / output_files.names[index]
        target_path = target_files.root / target_files.names[index]
        return _compare_files(output_path, target_path, are_images)

    # `each_image` is a parallel map over any indices, which yields (index, result).
    results = decoding.each_image(compare_pair, len(output_files.names), progress_label="Comparing", skip_bad=False)
    comparisons = [comparison for _, comparison in results]
    errors = np.array([comparison.error for comparison in comparisons])
    accuracy = None if are_images else np.mean([comparison.is_correct for comparison in comparisons])
    score = 100 * (1 - errors.mean() / errors.max()) if errors.max() > 0 else 100.0
    return {"samples": len(errors), "accuracy": accuracy, "classic_score": score}


def _compare_files(output_path: Path, target_path: Path, is_image: bool) -> _Comparison:
    output = read_numbers(output_path) if files.suffix(output_path.name) == ".txt" else raw.read(output_path)
    target = images.read(target_path).ravel() if is_image else read_numbers(target_path)
    if len(output) != len(target):
        raise DataError(f"{output_path} has {len(output)} values, but {target_path} has {len(target)}")
    if not np.isfinite(output).all():
        raise DataError(f"{output_path}: this output holds NaN or infinity")
    error = np.square(target.astype(np.float64) - output).sum() / 2
    (predicted_class,) = class_indices(output[None])
    (true_class,) = class_indices(target[None])
    return _Comparison(error, predicted_class == true_class)
