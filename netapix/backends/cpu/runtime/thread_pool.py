"""The pool of threads that run plans.

A *plan* is one op's kernel calls, in *phases* with a barrier after each. A *launch* runs a plan on given buffers, and
a *frame* is the int64 words that describe a launch. Each worker polls its *mailbox*, a block of words, for a job: one
thread's calls in a phase. A call's argument is an offset into a *slot*, which is a numbered region of memory.

A training step of a small network lasts tens of microseconds and has a dozen phases, while one launch of a numba
parallel loop takes 5 to 44 µs. So workers spin in native code, which is in `dispatch`, and a phase is handed over in a
fraction of a microsecond. Workers that stay idle go to sleep.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import sys
import threading
from array import array
from collections.abc import Sequence

import numpy as np

from netapix import limits
from netapix.backends.cpu.compiler.kernel import compile_lock, load_pending
from netapix.backends.cpu.runtime import dispatch
from netapix.backends.cpu.runtime.sizes import FLOAT_BYTES, WORD_BYTES
from netapix.backends.memory import aligned_bytes
from netapix.backends.types import Array

MAX_THREADS = 1024
_MAILBOX_BYTES = WORD_BYTES * dispatch.MAILBOX_WORDS
_FRAMES, _REPEAT_COUNT = range(2)  # the arguments of `leader_loop` that change from run to run

_NativeFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL around such a call


def launch_frame(schedule_address: int, addresses: Sequence[int]) -> list[int]:
    """A frame: its length, the address of the phases to run, and the base address of each slot.

    `addresses` are the shared scratch's and then the buffers'.
    """
    absolute_base = 0  # the first slot holds plain numbers and absolute addresses
    thread_scratch_base = 0  # unused: each thread finds its own scratch in its mailbox
    bases = [absolute_base, thread_scratch_base, *addresses]
    return [dispatch.FRAME_BASES + len(bases), schedule_address, *bases]


class ThreadPool:
    """The workers, with their mailboxes and scratch. It grows on demand, and the calling thread is its leader."""

    def __init__(self) -> None:
        dispatch.worker_loop.entry()  # so that the two are compiled side by side
        self._leader_loop = _NativeFunction(dispatch.leader_loop.address())
        self._worker_loop = _NativeFunction(dispatch.worker_loop.address())
        self._yield_function = _yield_function_address()
        self._mailboxes = aligned_bytes(_MAILBOX_BYTES * MAX_THREADS).view(np.int64).reshape(MAX_THREADS, -1)
        self._mailboxes_address = self._mailboxes.ctypes.data
        self._leader_arguments = array("q", [0, 0, self._mailboxes_address, self._yield_function])
        self._reset()
        atexit.register(self._shut_down)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # a child inherits no threads

    def run(self, frames: array[int], repeat_count: int, thread_count: int, scratch_size: int) -> None:
        """Run the launches in `frames`, which end with a zero. Callers in several threads take turns."""
        load_pending()
        with self._lock:
            if thread_count > len(self.scratches) or scratch_size > self._scratch_size:
                self._grow(thread_count, scratch_size)
            for _, wake_event in self._workers[: thread_count - 1]:
                if not wake_event.is_set():
                    wake_event.set()
            self._leader_arguments[_FRAMES] = frames.buffer_info()[0]
            self._leader_arguments[_REPEAT_COUNT] = repeat_count
            self._leader_loop(self._leader_arguments.buffer_info()[0])

    def reserve(self, thread_count: int, scratch_size: int) -> None:
        """Have the threads and their scratch ready, so that a lack of memory shows now."""
        with self._lock:
            self._grow(thread_count, scratch_size)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[tuple[threading.Thread, threading.Event]] = []
        self.scratches: list[Array] = []  # one for each thread
        self._scratch_size = 0  # in floats
        self._is_shut_down = False

    def _grow(self, thread_count: int, scratch_size: int) -> None:
        """Enlarge every thread's scratch to `scratch_size` floats, and start any workers that are missing."""
        if thread_count <= len(self.scratches) and scratch_size <= self._scratch_size:
            return
        scratch_size = max(scratch_size, self._scratch_size)
        scratch_bytes = FLOAT_BYTES * scratch_size
        copy_count = max(thread_count, len(self.scratches))
        limits.require_memory(
            scratch_bytes * copy_count, "a layer's scratch", "lower its padding, its stride or its size"
        )
        self.scratches = [aligned_bytes(scratch_bytes) for _ in range(copy_count)]
        self._scratch_size = scratch_size
        self._mailboxes[:copy_count, dispatch.SCRATCH_BASE] = [scratch.ctypes.data for scratch in self.scratches]

        for index in range(len(self._workers) + 1, thread_count):  # thread 0 is the leader
            self._mailboxes[index, dispatch.JOB] = 0
            wake_event = threading.Event()
            thread = threading.Thread(
                target=self._run_worker, args=(index, wake_event), name=f"netapix-{index}", daemon=True
            )
            thread.start()
            self._workers.append((thread, wake_event))

    def _run_worker(self, index: int, wake_event: threading.Event) -> None:
        """A worker's life: sleep until woken, and then run jobs in native code until it has been idle for a while."""
        mailbox_address = self._mailboxes_address + _MAILBOX_BYTES * index
        arguments = array("q", [mailbox_address, self._mailboxes_address, self._yield_function])
        while wake_event.wait() and not self._is_shut_down:
            self._worker_loop(arguments.buffer_info()[0])
            if self._is_shut_down:
                return
            # A long serial phase can make a worker idle in the middle of a run, and then it must not sleep.
            if not self._lock.locked():
                wake_event.clear()

    def _shut_down(self) -> None:
        with self._lock:
            self._is_shut_down = True
            for index, (thread, wake_event) in enumerate(self._workers, start=1):
                self._mailboxes[index, dispatch.JOB] = dispatch.SHUTDOWN
                wake_event.set()
                thread.join()


def _yield_function_address() -> int:
    """The address of the system's function that gives the core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


_cached_pool = functools.cache(ThreadPool)


def thread_pool() -> ThreadPool:
    """The process's one thread pool."""
    with compile_lock:  # `functools.cache` alone could let two threads each make one
        return _cached_pool()
