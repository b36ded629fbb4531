"""Tracing: the list of ops that a piece of tensor code performs, which ONNX export translates."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from netapix.autograd.graph import mode
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.types import Array


class Op(NamedTuple):
    """One traced op. An input buffer that is no op's output is a constant."""

    name: str
    inputs: Sequence[Array | None]
    output: Array
    attributes: dict[str, Any]
    label: str  # the title of the layer that ran it

    def shape_of(self, input_index: int) -> tuple[int, ...]:
        buffer = self.inputs[input_index]
        return () if buffer is None else buffer.shape


@contextlib.contextmanager
def tracing() -> Iterator[list[Op]]:
    """Yield a list that collects the block's ops. No kernel runs inside it, and reading a tensor's values raises."""
    ops: list[Op] = []

    def append_op(name: str, inputs: Sequence[Array | None], output: Array, attributes: dict[str, Any]) -> None:
        ops.append(Op(name, inputs, output, attributes, replay.state.label))

    mode.op_hook = append_op
    try:
        with replay.recording(Pool()):
            yield ops
    finally:
        mode.op_hook = None
