"""Running a text encoder without most of its padding.

A graph's shapes have the most tokens that a text may have. A batch of texts is fed only as long as its longest one, and
the *variable* vertices, which are the encoder's sequences, then have that length too. What lies on the rest of their
padding is arbitrary: it is zeroed, and if need be filled up to the full length, only where a value leaves them.
"""

from collections.abc import Callable, Iterator

import numpy as np

from netapix.autograd.joins import concatenate
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array

# The significant bits that a batch's length is rounded up to, since each length needs its own recording.
INFERENCE_BITS = 5
TRAINING_BITS = 3


def unpadded_lengths(tokens: Array) -> Array:
    """The length of each row of [sample, position] without the zeros at its end, but at least 1."""
    is_token = tokens != 0
    trailing_zeros = is_token[:, ::-1].argmax(axis=1)
    return np.where(is_token.any(axis=1), tokens.shape[1] - trailing_zeros, 1)


def round_lengths(lengths: Array, bits: int, max_length: int) -> Array:
    """The lengths rounded up to so many significant `bits`: with 3, that is 1 to 8, 10, 12, 14, 16, 20 and so on."""
    _, bit_counts = np.frexp(lengths)
    steps = 1 << np.maximum(bit_counts - bits, 0)
    step_counts = (lengths + steps - 1) // steps
    return np.minimum(step_counts * steps, max_length)


def batches_by_length(lengths: Array, batch_size: Callable[[int], int]) -> Iterator[tuple[slice, int]]:
    """Cut samples into consecutive batches, and yield each with the length of its longest.

    `batch_size` gives the most samples in a batch of some length. Sorted `lengths` leave the least padding.
    """
    start = 0
    while start < len(lengths):
        candidates = lengths[start : start + batch_size(int(lengths[start]))]
        running_maxima = np.maximum.accumulate(candidates).tolist()
        count = sum(size <= batch_size(length) for size, length in enumerate(running_maxima, start=1))
        yield slice(start, start + count), running_maxima[count - 1]
        start += count


def pad_positions(x: Tensor, length: int) -> Tensor:
    """[sample, position, ...] with zeros appended up to this `length`."""
    missing = length - x.shape[1]
    if not missing:
        return x
    zeros = x.coerce(np.float32(0)).broadcast_to(len(x), missing, *x.shape[2:])
    return concatenate([x, zeros], axis=1)
