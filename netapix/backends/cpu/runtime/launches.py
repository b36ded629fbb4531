"""Compiles a tape, a recorded list of calls, into programs that run without returning to Python.

A `Plan` is one op's kernel calls for each thread. A `PlanLaunch` binds a plan to the addresses of its buffers, and a
`NativeProgram` runs several launches back to back.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netapix.backends import replay
from netapix.backends.cpu.runtime.plan import SCRATCH, Plan
from netapix.backends.cpu.runtime.thread_pool import launch_frame, thread_pool
from netapix.backends.types import Array, Update


@dataclass(slots=True)
class PlanLaunch:
    """A plan with its buffers. Calling it runs the plan."""

    plan: Plan
    addresses: list[int]  # the shared scratch's, and then each buffer's
    storages: list[Array]  # keeps their memory alive for as long as this can run
    schedule_address: int  # the part of the plan to run: all of it, only its weight packing, or only the rest
    # For `fuse_updates`:
    update: Update | None = None  # set if this is an optimizer's update
    plan_with_update: Callable[[Update], Plan] | None = None  # set if this is a dense layer's backward pass

    def __call__(self) -> None:
        NativeProgram([self])()


class NativeProgram:
    """Launches that run back to back, without returning to Python."""

    def __init__(self, launches: list[PlanLaunch]) -> None:
        self._launches = launches  # keeps their plans and buffers alive
        self._pool = thread_pool()
        self._frames = array("q")  # int64; for each launch, a length and the addresses of its schedule and buffers
        for launch in launches:
            self._frames.extend(launch_frame(launch.schedule_address, launch.addresses))
        self._frames.append(0)  # ends the list of frames
        self._thread_count = max(launch.plan.max_threads for launch in launches)
        self._scratch_size = max(launch.plan.sizes[SCRATCH] for launch in launches)

    def reserve_threads(self) -> None:
        """Have the threads and their scratch memory ready, so that a lack of memory shows before the first run."""
        self._pool.reserve(self._thread_count, self._scratch_size)

    def __call__(self, times: int = 1) -> None:
        self._pool.run(self._frames, times, self._thread_count, self._scratch_size)


def compile_tape(tape: replay.Tape) -> replay.Replay:
    """A replay in which consecutive launches become one native program. Python kernels are called between those."""
    fuse_updates(tape)
    calls: list[replay.Call] = []
    for is_native, group in itertools.groupby(tape.calls, lambda call: isinstance(call, PlanLaunch)):
        consecutive_calls: list[Any] = list(group)
        if is_native:
            program = NativeProgram(consecutive_calls)
            program.reserve_threads()
            calls.append(program)
        else:
            calls.extend(consecutive_calls)
    if len(calls) == 1 and isinstance(calls[0], NativeProgram):
        return calls[0]  # even its repetitions stay in native code
    return replay.in_sequence(calls)


def fuse_updates(tape: replay.Tape) -> None:
    """Fuse a dense layer's optimizer step into its backward pass, if nothing else needs its weights or gradient.

    The gradient is then never written to memory, and the update overlaps with the matrix products. Gradient clipping,
    shared weights and the all-reduce of distributed training all read the gradient, which rules this out.
    """
    later_users: dict[int, list[int]] = defaultdict(list)  # for each buffer's address, the indices of later calls
    next_python_call = len(tape.calls)  # its buffers are unknown, so nothing may move across it
    fused_indices = set()
    for index, call in reversed(list(enumerate(tape.calls))):
        if not isinstance(call, PlanLaunch):
            next_python_call = index
            continue
        if call.plan_with_update is not None:
            _scratch, _x, w, _y, _dy, _dx, dw, _db = call.addresses
            # The weights and their gradient may be used by only one later call, which has to be the update.
            has_one_later_user = len(later_users[dw]) == 1 and later_users[w] == later_users[dw]
            if has_one_later_user and later_users[dw][0] < next_python_call:
                (user_index,) = later_users[dw]
                fused = _fuse_update(call, tape.calls[user_index])
                if fused is not None:
                    tape.calls[index] = fused
                    fused_indices.add(user_index)
        for address in call.addresses:
            later_users[address].append(index)

    for index in sorted(fused_indices, reverse=True):
        del tape.calls[index]
        del tape.labels[index]


def _fuse_update(backward: PlanLaunch, call: replay.Call) -> PlanLaunch | None:
    """One launch that does both a dense layer's backward pass and `call`, or None if that call is no update."""
    if not isinstance(call, PlanLaunch) or call.update is None or backward.plan_with_update is None:
        return None
    _scratch, coefficients, clip_factor, _dw, _w, moment1, moment2 = call.addresses
    plan = backward.plan_with_update(call.update)
    addresses = [*backward.addresses, coefficients, clip_factor, moment1, moment2]
    return PlanLaunch(plan, addresses, backward.storages + call.storages, plan.schedule_address)
