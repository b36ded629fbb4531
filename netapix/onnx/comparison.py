"""What the checks of an import and of an export share: how many samples they try, and when two results differ."""

import numpy as np

from netapix.backends.types import Array
from netapix.nn.graph import Graph

TOLERANCE = 1e-3  # of a value's scale
MIN_SAMPLES = 3
MAX_SAMPLES = 24
_BUDGET = 2e9  # FLOPs for all the samples together
_FLOPS_PER_VALUE = 200  # what NumPy's passes over one activation cost, in FLOPs of a matrix product


def sample_count(graph: Graph) -> int:
    """The number of samples to check a network on: fewer for a larger one."""
    cost = sum(graph.forward_flops().values()) + _FLOPS_PER_VALUE * sum(graph.activation_counts())
    return int(np.clip(_BUDGET / cost, MIN_SAMPLES, MAX_SAMPLES))


def largest(values: Array) -> float:
    """The largest magnitude that is finite."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def difference(ours: Array, theirs: Array, noise: Array | float) -> str | None:
    """The worst disagreement of two [sample, ..., channel] arrays in words, or None if they agree.

    A value's scale is the largest in its sample or in its channel, whichever is less, so that one large sample or
    channel hides no other. `noise` is the absolute error that rounding may add. NaN and infinity must be alike.
    """
    if ours.shape != theirs.shape:
        return f"the shape {list(ours.shape)}, where ONNX gives {list(theirs.shape)}"
    magnitudes = np.abs(np.where(np.isfinite(theirs), theirs, 0))
    sample_scales = magnitudes.max(tuple(range(1, theirs.ndim)), keepdims=True)
    channel_scales = magnitudes.max(tuple(range(theirs.ndim - 1)), keepdims=True)
    with np.errstate(all="ignore"):
        errors = np.abs(ours - theirs)
        is_wrong = ~(errors <= TOLERANCE * np.minimum(sample_scales, channel_scales) + noise)
    if is_wrong.any():
        is_wrong &= (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not is_wrong.any():
        return None
    worst = np.where(is_wrong, errors, 0).argmax()
    return f"{ours.flat[worst]:.6g}, where ONNX gives {theirs.flat[worst]:.6g}"
