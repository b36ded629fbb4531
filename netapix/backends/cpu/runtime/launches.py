"""Launches, which are plans bound to buffers, and the compilation of a recording of them into one native program."""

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
    addresses: list[int]  # of the shared scratch, then of the buffers
    storages: list[Array]  # keeps their memory alive for as long as this can run
    schedule: int  # the plan's, or that of a part of it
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
        self._frames = array("q")
        for launch in launches:
            self._frames.extend(launch_frame(launch.schedule, launch.addresses))
        self._frames.append(0)
        self._thread_count = max(launch.plan.max_threads for launch in launches)
        self._scratch_size = max(launch.plan.sizes[SCRATCH] for launch in launches)

    def reserve_threads(self) -> None:
        self._pool.reserve(self._thread_count, self._scratch_size)

    def __call__(self, times: int = 1) -> None:
        self._pool.run(self._frames, times, self._thread_count, self._scratch_size)


def compile_tape(tape: replay.Tape) -> replay.Replay:
    """A replay in which each run of launches is one native program. Python kernels are called between those."""
    fuse_updates(tape)
    calls: list[replay.Call] = []
    for is_native, group in itertools.groupby(tape.calls, lambda call: isinstance(call, PlanLaunch)):
        run: list[Any] = list(group)
        if is_native:
            program = NativeProgram(run)
            program.reserve_threads()
            calls.append(program)
        else:
            calls.extend(run)
    if len(calls) == 1 and isinstance(calls[0], NativeProgram):
        return calls[0]  # even its repetitions stay in native code
    return replay.in_sequence(calls)


def fuse_updates(tape: replay.Tape) -> None:
    """Move a dense layer's update into its backward pass, where nothing else needs those weights or their gradient.

    The gradient then never travels to memory, and the optimizer's traffic hides behind the products. Clipping, shared
    weights and ranks all read the gradient, which rules this out.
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
            users = later_users[dw]
            if len(users) == 1 and later_users[w] == users and users[0] < next_python_call:
                fused = _fuse_update(call, tape.calls[users[0]])
                if fused is not None:
                    tape.calls[index] = fused
                    fused_indices.add(users[0])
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
    return PlanLaunch(plan, addresses, backward.storages + call.storages, plan.schedule)
