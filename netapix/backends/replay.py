"""Recording kernel calls in place of running them, so that a fixed sequence can be replayed without Python's help."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeAlias

from netapix.backends.memory import Pool
from netapix.errors import RecordingError

P = ParamSpec("P")
Call: TypeAlias = Callable[[], None]
Replay: TypeAlias = Callable[[int], None]  # runs a recording so many times


class Tape:
    """Recorded calls, each with the label of the layer that made it.

    Buffers made while recording come from a pool that eager code never uses. When one dies, a later one takes its
    place, and since replays keep the order of the calls, that sharing stays safe.
    """

    def __init__(self, pool: Pool) -> None:
        self.calls: list[Call] = []
        self.labels: list[str] = []
        self.pool = pool
        self.has_fixed_weights = False  # a promise that they will not change, so that they can be packed once


class _State(threading.local):
    tape: Tape | None = None
    label = ""


state = _State()


def is_recording() -> bool:
    return state.tape is not None


def refuse_while_recording(action: str) -> None:
    """Call this before whatever Python would do only once, and no replay would do again."""
    if state.tape is not None:
        raise RecordingError(
            f"{state.label or 'this code'} cannot be recorded: it {action}. "
            "Compute with tensors alone, or give the layer `replayable = False`"
        )


@contextlib.contextmanager
def recording(pool: Pool) -> Iterator[Tape]:
    """Within this block, this thread's kernels do not run, so their results must not be read."""
    state.tape = tape = Tape(pool)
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
    @functools.wraps(kernel)
    def submitting(*args: P.args, **kwargs: P.kwargs) -> None:
        submit(functools.partial(kernel, *args, **kwargs))

    return submitting


def in_sequence(calls: list[Call]) -> Replay:
    def replay(times: int) -> None:
        for _ in range(times):
            for call in calls:
                call()

    return replay
