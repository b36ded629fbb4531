"""Plans bound to buffers, and how a recording of them becomes one native program."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from netapix.backends import replay
from netapix.backends.cpu.runtime.plan import SCRATCH, Plan
from netapix.backends.cpu.runtime.team import frame, team
from netapix.backends.types import Array, Update


@dataclass(slots=True)
class Launch:
    plan: Plan
    addresses: list[int]  # of the shared scratch, then the buffers
    kept: list[Array]  # alive for as long as this can run
    schedule: int = 0  # if it is to run only a half of the plan
    # For `fuse_updates`: what an update does; and for a dense layer's gradient, its plan with such an update inside.
    update: Update | None = None
    with_update: Callable[[Update], Plan] | None = None

    def __call__(self) -> None:
        Program([self])()


class Program:
    """Launches that run back to back, without returning to Python."""

    def __init__(self, launches: list[Launch]) -> None:
        self._launches = launches
        self._team = team()

        self._frames = array(
            "q",
            [
                *(
                    word
                    for launch in launches
                    for word in frame(launch.schedule or launch.plan.schedule, launch.addresses)
                ),
                0,
            ],
        )
        self._thread_count = max(launch.plan.widest for launch in launches)
        self._scratch = max(launch.plan.sizes[SCRATCH] for launch in launches)

    def reserved(self) -> "Program":
        self._team.reserve(self._thread_count, self._scratch)
        return self

    def __call__(self, times: int = 1) -> None:
        self._team.run(self._frames, times, self._thread_count, self._scratch)


def compiled(tape: replay.Tape) -> replay.Replay:
    fuse_updates(tape)
    calls: list[replay.Call] = []
    for native, group in itertools.groupby(tape.calls, lambda call: isinstance(call, Launch)):
        run: list[Any] = list(group)
        calls += [Program(run).reserved()] if native else run
    return calls[0] if len(calls) == 1 and isinstance(calls[0], Program) else replay.in_sequence(calls)


def fuse_updates(tape: replay.Tape) -> None:
    """Move a dense layer's update into its backward pass, where nothing else needs those weights or their gradient.

    The gradient then never travels to memory, and the optimizer's traffic hides behind the products. Clipping, shared
    weights and ranks all read the gradient, which rules this out.
    """
    users: dict[int, list[int]] = defaultdict(list)  # for each buffer, the later calls that have it
    opaque, fused = len(tape.calls), set()  # the next call whose buffers are not known
    for index, call in reversed(list(enumerate(tape.calls))):
        if not isinstance(call, Launch):
            opaque = index
            continue
        if call.with_update:
            _, _, w, _, _, _, dw, _ = call.addresses
            place = users[dw][0] if len(users[dw]) == 1 and users[w] == users[dw] else opaque
            if place < opaque and isinstance(update := tape.calls[place], Launch) and update.update:
                _, coefficients, factor, _, _, mean, square = update.addresses
                addresses = [*call.addresses, coefficients, factor, mean, square]
                tape.calls[index] = Launch(call.with_update(update.update), addresses, call.kept + update.kept)
                fused.add(place)
        for address in call.addresses:
            users[address].append(index)
    for place in sorted(fused, reverse=True):
        del tape.calls[place], tape.labels[place]
