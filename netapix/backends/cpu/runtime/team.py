"""The threads that run plans.

A step of a small network lasts tens of microseconds and has a dozen phases, and one launch of a numba parallel loop
takes 5 to 44. So helpers wait in native code, each watching its own mailbox, and a phase is handed over in a fraction
of a microsecond. Helpers that stay idle go to sleep. The leader takes back any job that is still in a mailbox when
its own is done, so a helper that sleeps, or has no core, delays nothing.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
import threading
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from netapix import limits
from netapix.backends.cpu.compiler.kernel import Kernel, compiling
from netapix.backends.cpu.compiler.simd import (
    Words,
    add_to,
    call,
    flush_denormals,
    inline,
    pause,
    peek,
    restore_float_mode,
    swap,
    words_at,
)
from netapix.backends.cpu.runtime.plan import COUNT, JOBS, SCRATCH, SHARED, THREADS
from netapix.backends.memory import aligned
from netapix.backends.types import Array

# The words of a mailbox. The first cache line is the handshake; the leader's second says which job is next to be had;
# the rest is scratch for a call's arguments.
JOB, PHASE, FRAME, BUSY, SCRATCH_BASE = range(5)
TICKET = 8
ARGUMENTS = 16
MAILBOX = 64
MOST_THREADS = 1024
DISMISSED = -1
YIELD_EVERY = 256  # pauses, so that a thread which has work can have this core
PATIENCE = 60_000  # pauses before a helper sleeps: about a millisecond

# A launch is described by a frame: its length, the plan's schedule, then the bases of the plan's slots.
HEADER = 2


@inline
def execute(job: int, frame: int, mailbox: int) -> None:
    code = words_at(job)
    bases = words_at(frame) + HEADER
    box = words_at(mailbox)
    while code[0]:
        for index in range(code[1]):
            slot = code[2 + 2 * index]
            box[ARGUMENTS + index] = (box[SCRATCH_BASE] if slot == SCRATCH else bases[slot]) + code[3 + 2 * index]
        call(code[0], mailbox + 8 * ARGUMENTS)
        code += 2 + 2 * code[1]


@inline
def idle(pauses: int, give_way: int) -> None:
    pause()
    if pauses % YIELD_EVERY == YIELD_EVERY - 1:
        call(give_way, 0)


@inline
def work(job: int, phase: Words, frame: int, mailbox: int, mailboxes: int) -> None:
    """Do a thread's own job, and then the phase's further ones for as long as there are any."""
    while job:
        execute(job, frame, mailbox)
        ticket = add_to(words_at(mailboxes) + TICKET, 1) if phase[COUNT] > phase[THREADS] else phase[COUNT]
        job = phase[JOBS + ticket] if ticket < phase[COUNT] else 0


@inline
def run_phase(address: int, frame: int, mailboxes: int, give_way: int) -> None:
    phase = words_at(address)
    words_at(mailboxes)[TICKET] = phase[THREADS]
    for helper in range(1, phase[THREADS]):
        box = words_at(mailboxes) + helper * MAILBOX
        box[PHASE] = address
        box[FRAME] = frame
        box[BUSY] = 1
        swap(box + JOB, phase[JOBS + helper])
    work(phase[JOBS], phase, frame, mailboxes, mailboxes)
    for helper in range(1, phase[THREADS]):
        box = words_at(mailboxes) + helper * MAILBOX
        if peek(box + JOB) and swap(box + JOB, 0):
            execute(phase[JOBS + helper], frame, mailboxes)
            continue
        pauses = 0
        while peek(box + BUSY):
            idle(pauses, give_way)
            pauses += 1


@Kernel
def lead(frames: int, times: int, mailboxes: int, give_way: int) -> None:
    mode = flush_denormals()
    for _ in range(times):
        frame = frames
        while words_at(frame)[0]:
            phase = words_at(frame)[1]
            while words_at(phase)[COUNT]:
                run_phase(phase, frame, mailboxes, give_way)
                phase += 8 * (JOBS + words_at(phase)[COUNT])
            frame += 8 * words_at(frame)[0]
    restore_float_mode(mode)


@Kernel
def assist(mailbox: int, mailboxes: int, give_way: int) -> None:
    flush_denormals()  # for good: a helper thread runs nothing but kernels
    box = words_at(mailbox)
    pauses = 0
    while pauses < PATIENCE and peek(box + JOB) != DISMISSED:
        job = swap(box + JOB, 0) if peek(box + JOB) > 0 else 0
        if job > 0:
            work(job, words_at(box[PHASE]), box[FRAME], mailbox, mailboxes)
            swap(box + BUSY, 0)
            pauses = 0
        idle(pauses, give_way)
        pauses += 1


def frame(schedule: int, addresses: Sequence[int]) -> list[int]:
    """`addresses` are those of the shared scratch and then the buffers."""
    return [HEADER + SHARED + len(addresses), schedule, *[0] * SHARED, *addresses]


_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL around such a call


def _enter(function: Callable[[int], None], *arguments: int) -> None:
    block = array("q", arguments)
    function(block.buffer_info()[0])


class Team:
    def __init__(self) -> None:
        self._lead = _Entry(lead.address())
        self._assist = _Entry(assist.address())
        if sys.platform == "win32":
            system = ctypes.windll.kernel32.SwitchToThread
        else:
            system = ctypes.CDLL(None).sched_yield
        self._give_way = ctypes.cast(system, ctypes.c_void_p).value or 0
        self._mailboxes = aligned(8 * MAILBOX * MOST_THREADS).view(np.int64).reshape(MOST_THREADS, MAILBOX)
        self._address = self._mailboxes.ctypes.data
        self._arguments = array("q", [0, 0, self._address, self._give_way])  # the leader's
        self._reset()
        atexit.register(self._dismiss)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def run(self, frames: array[int], times: int, thread_count: int, scratch: int) -> None:
        """Run the launches in `frames`, which end with a zero. Callers in several threads take turns."""
        with self._turn:
            if thread_count > len(self.scratches) or scratch > self._scratch:
                self._grow(thread_count, scratch)
            for _, alarm in self._helpers[: thread_count - 1]:
                if not alarm.is_set():
                    alarm.set()
            self._arguments[0] = frames.buffer_info()[0]
            self._arguments[1] = times
            self._lead(self._arguments.buffer_info()[0])

    def reserve(self, thread_count: int, scratch: int) -> None:
        """Have the threads and their scratch ready, so that a lack of memory shows now."""
        with self._turn:
            self._grow(thread_count, scratch)

    def _reset(self) -> None:
        self._turn = threading.Lock()
        self._helpers: list[tuple[threading.Thread, threading.Event]] = []
        self.scratches: list[Array] = []
        self._scratch = 0
        self._dismissed = False

    def _grow(self, thread_count: int, scratch: int) -> None:
        if thread_count <= len(self.scratches) and scratch <= self._scratch:
            return
        scratch = max(scratch, self._scratch)
        copies = max(thread_count, len(self.scratches))
        limits.require_memory(4 * scratch * copies, "a layer's scratch", "lower its padding, its stride or its size")
        self.scratches = [aligned(4 * scratch) for _ in range(copies)]
        self._scratch = scratch
        self._mailboxes[: len(self.scratches), SCRATCH_BASE] = [scratch.ctypes.data for scratch in self.scratches]
        for index in range(len(self._helpers) + 1, thread_count):
            self._mailboxes[index, JOB] = 0
            alarm = threading.Event()
            thread = threading.Thread(target=self._help, args=(index, alarm), name=f"netapix-{index}", daemon=True)
            thread.start()
            self._helpers.append((thread, alarm))

    def _help(self, index: int, alarm: threading.Event) -> None:
        while alarm.wait() and not self._dismissed:
            _enter(self._assist, self._address + 8 * MAILBOX * index, self._address, self._give_way)
            if self._dismissed:
                return
            # A long serial phase can outlast a helper's patience in the middle of a run.
            if not self._turn.locked():
                alarm.clear()

    def _dismiss(self) -> None:
        with self._turn:
            self._dismissed = True
            for index, (thread, alarm) in enumerate(self._helpers, start=1):
                self._mailboxes[index, JOB] = DISMISSED
                alarm.set()
                thread.join()


_the_team = functools.cache(Team)


def team() -> Team:
    with compiling:
        return _the_team()
