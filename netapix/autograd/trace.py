"""A list of the ops that some code performs, which is what export walks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from netapix.autograd.graph import mode
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.types import Array


class Op(NamedTuple):
    """A buffer that no op has made is a constant."""

    name: str
    inputs: Sequence[Array | None]
    output: Array
    attributes: dict[str, Any]
    label: str  # of the layer that it belongs to

    def shape_of(self, input: int) -> tuple[int, ...]:
        buffer = self.inputs[input]
        return () if buffer is None else buffer.shape


@contextlib.contextmanager
def tracing() -> Iterator[list[Op]]:
    """As in any recording, no kernel runs, and whatever would need a value raises."""
    ops: list[Op] = []
    mode.observer = lambda *facts: ops.append(Op(*facts, replay.state.label))  # type: ignore[call-arg]
    try:
        with replay.recording(Pool()):
            yield ops
    finally:
        mode.observer = None
