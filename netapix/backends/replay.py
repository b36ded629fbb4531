"""Recording kernel calls in place of running them, as a CUDA graph is captured, so that they can be replayed."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import ParamSpec, TypeAlias

from netapix.backends.memory import Pool
from netapix.backends.types import Array
from netapix.errors import RecordingError

P = ParamSpec("P")
Call: TypeAlias = Callable[[], None]
Replay: TypeAlias = Callable[[int], None]  # runs a recording the given number of times


class PackedWeights(weakref.WeakValueDictionary[Hashable, Array]):
    """Weights in the kernels' layout, by their address and that layout, for as long as some recording uses them."""


class Tape:
    """Recorded calls, each with the label of the layer that made it.

    Buffers made while recording come from a pool that eager code never uses. The memory of a freed buffer goes to a
    later one, which is safe because replays keep the order of the calls.
    """

    def __init__(self, pool: Pool) -> None:
        self.calls: list[Call] = []
        self.labels: list[str] = []
        self.pool = pool
        self.packed_weights: PackedWeights | None = None  # if set, the weights will not change, and are packed once


class _RecordingState(threading.local):
    tape: Tape | None = None
    label = ""  # the title of the layer that is running, for messages


state = _RecordingState()


def is_recording() -> bool:
    return state.tape is not None


def refuse_while_recording(action: str) -> None:
    """Raise `RecordingError` during a recording. Call it before any `action` that a replay would not repeat."""
    if state.tape is not None:
        raise RecordingError(
            f"{state.label or 'this code'} cannot be recorded: it {action}. "
            "Compute with tensors alone, or give the layer `replayable = False`"
        )


@contextlib.contextmanager
def recording(pool: Pool) -> Iterator[Tape]:
    """Yield a tape that collects this thread's kernel calls. They do not run, so their results must not be read."""
    tape = Tape(pool)
    state.tape = tape
    try:
        yield tape
    finally:
        state.tape = None
        state.label = ""


def submit(call: Call) -> None:
    """Run a call now, or add it to the tape that is being recorded."""
    if state.tape is None:
        call()
    else:
        state.tape.calls.append(call)
        state.tape.labels.append(state.label)


def recordable(kernel: Callable[P, None]) -> Callable[P, None]:
    """Decorate a Python kernel so that its calls go through `submit`."""

    @functools.wraps(kernel)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        submit(functools.partial(kernel, *args, **kwargs))

    return wrapper


def in_sequence(calls: list[Call]) -> Replay:
    """A replay that makes these calls one after another, from Python."""

    def replay(times: int) -> None:
        for _ in range(times):
            for call in calls:
                call()

    return replay
