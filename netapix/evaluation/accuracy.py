"""Compares stored outputs with their targets, as the original's accuracy test did."""

from pathlib import Path
from typing import Any

import numpy as np

from netapix.data import decoding
from netapix.errors import DataError
from netapix.features.classes import class_indices
from netapix.formats import files, images, raw
from netapix.formats.text import read_numbers


def compare(outputs: Path, targets: Path) -> dict[str, Any]:
    """`accuracy` is the hit rate, which images do not have. `classic_score` is 100·(1 - mean(e) / max(e))."""
    found = files.find(
        outputs,
        {".npo", ".txt"} if not outputs.is_dir() or not files.names_under(outputs, {".npo"}) else {".npo"},
        ".npo files",
    )
    partners = files.pair(found, decoding.find_targets(targets, outputs))
    pictured = files.suffix(partners.names[0]) in images.suffixes()

    def judge(index: int) -> tuple[float, bool]:
        path = found.root / found.names[index]
        partner = partners.root / partners.names[index]
        output = read_numbers(path) if files.suffix(path.name) == ".txt" else raw.read(path)
        target = images.read(partner).ravel() if pictured else read_numbers(partner)
        if len(output) != len(target):
            raise DataError(f"{path} has {len(output)} values, but {partner} has {len(target)}")
        if not np.isfinite(output).all():
            raise DataError(f"{path}: this output holds NaN or infinity")
        return np.square(target.astype(np.float64) - output).sum() / 2, class_indices(output[None])[0] == class_indices(
            target[None]
        )[0]

    errors, hits = np.array(
        [verdict for _, verdict in decoding.each_image(judge, len(found.names), "Comparing", False)]
    ).T
    score = 100 * (1 - errors.mean() / errors.max()) if errors.max() > 0 else 100.0
    return {"samples": len(errors), "accuracy": None if pictured else hits.mean(), "classic_score": score}
