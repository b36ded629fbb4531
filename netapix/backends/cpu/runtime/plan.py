"""Plans: the kernel calls that carry out one op on given shapes, for whichever buffers it is later launched on.

A plan is a sequence of phases, with a barrier after each. A phase is a set of jobs, and a job is a list of kernel
calls. One job's calls run in order on one core, which is all that fusion needs: each finds its input still in cache.
The jobs of a phase run at the same time and must not write the same memory. A phase may have more jobs than there are
threads, and the extra ones go to whichever thread is free first. Which thread runs a job never changes its result.

Work is estimated in vector instructions throughout.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.runtime.sizes import CACHE_LINE, FLOAT_BYTES, ceil_div, split_evenly
from netapix.backends.types import Array

P = ParamSpec("P")
T = TypeVar("T")

# A slot numbers a region of memory. An argument is stored as a slot and an offset, and at run time is the slot's base
# address plus the offset. The base of `ABSOLUTE` is 0, so that slot also carries plain numbers.
ABSOLUTE, SCRATCH, SHARED, FIRST_BUFFER = range(4)
# The words of a stored phase: its number of jobs, its number of threads, and from there on the jobs' addresses.
COUNT, THREADS, JOBS = range(3)

MIN_THREAD_WORK = 4000  # handing work to a thread and moving its data costs about this much
# For `split_off_tails`. A tail is the end of a thread's items, cut off as an extra job.
MIN_TAIL_WORK = 50_000
MIN_TAIL_WORK_PER_OVERHEAD = 16  # on top of that, a tail must be this many times its overhead
TAIL_FRACTIONS = (0.1, 0.2)  # the size of each tail, as a fraction of the thread's items


class Address(NamedTuple):
    """A pointer into a buffer that is not known yet. Adding to it counts 4-byte elements."""

    slot: int
    offset: int = 0  # in bytes

    def __add__(self, elements: int) -> Address:  # type: ignore[override]
        return Address(self.slot, self.offset + FLOAT_BYTES * elements)

    def __sub__(self, elements: int) -> Address:
        return self + -elements


NULL = Address(ABSOLUTE)


class Prefetch(NamedTuple):
    """Memory that a matrix product prefetches, a little for each tile of its output.

    Without a `stride`, that is `size` floats in all. With one, it is a row of `size` floats for each tile.
    """

    start: Address
    size: int
    stride: int


class ThreadJob:
    """The kernel calls that one thread makes in one phase."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.code: list[int] = []  # for each call: its entry, its argument count, and a slot and an offset for each
        self.pending_prefetches: list[Prefetch] = []

    def prefetch(self, start: Address, size: int, stride: int = 0) -> None:
        """Have this job's next matrix product prefetch some memory.

        A product is bound by arithmetic and the passes around it by memory, so this lets the two overlap.
        """
        self.pending_prefetches.append(Prefetch(start, size, stride))

    def call(self, kernel: Kernel, *arguments: Address | float) -> None:
        """Append a call. The kernel is compiled for the values of its `Constant` arguments."""
        constants: list[int] = []
        runtime_arguments: list[Address | int] = []
        for annotation, value in zip(kernel.annotations, arguments, strict=True):
            if isinstance(value, Address):
                runtime_arguments.append(value)
            elif annotation == "float":
                float32_bits = int.from_bytes(struct.pack("<f", value), "little")
                runtime_arguments.append(float32_bits)
            elif annotation == "Constant":
                constants.append(int(value))
            else:
                runtime_arguments.append(int(value))
        self.call_entry(kernel.entry(*constants), *runtime_arguments)

    def call_entry(self, entry: int, *arguments: Address | int) -> None:
        """Append a call of the kernel with this `entry`, the word that will hold the address of its machine code."""
        self.code += (entry, len(arguments))
        for argument in arguments:
            self.code += argument if isinstance(argument, Address) else (ABSOLUTE, argument)


class Plan:
    """The phases of one op, with the scratch memory and the tables that their calls use."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.sizes = {SCRATCH: 0, SHARED: 0}  # floats of each kind of scratch
        self.keep_alive: dict[Hashable, Array] = {}  # arrays that the calls point into, and so must stay alive
        self._phases: list[list[ThreadJob]] = []
        self._packing_phase_count = 0
        self.packed_layout: Hashable = None  # plans that have the same one can share their packed weights

        # Set by `finalize`. A schedule is the address of some stored phases.
        self.schedule_address = 0
        self.packing_schedule_address = 0  # only the phases that pack weights, if there are any
        self.compute_schedule_address = 0  # only the phases after the packing
        self.max_threads = 1

    # Memory

    def buffers(self, count: int) -> list[Address]:
        """The addresses of the buffers that the plan will be launched with, in order."""
        return [Address(FIRST_BUFFER + index) for index in range(count)]

    def scratch(self, floats: int) -> Address:
        """Reserve scratch that each thread has a copy of. It keeps its content for the length of one job."""
        return self._reserve(SCRATCH, floats)

    def shared_scratch(self, floats: int) -> Address:
        """Reserve scratch that all threads see. It keeps its content for the length of the plan."""
        return self._reserve(SHARED, floats)

    def table(self, key: Hashable, values: Array) -> Address:
        """The address of a constant array. If one is already stored under `key`, that one is used."""
        return Address(ABSOLUTE, self.keep_alive.setdefault(key, values).ctypes.data)

    def _reserve(self, slot: int, floats: int) -> Address:
        start = Address(slot) + self.sizes[slot]
        line_count = ceil_div(floats, CACHE_LINE) + 1  # a spare line lets a last vector run over
        self.sizes[slot] += line_count * CACHE_LINE
        return start

    # Phases

    def phase(self, job_count: int = 1) -> list[ThreadJob]:
        """Add a phase, and return its empty jobs."""
        jobs = [ThreadJob(self) for _ in range(job_count)]
        self._phases.append(jobs)
        return jobs

    def serial_phase(self) -> ThreadJob:
        """Add a phase of one job."""
        return self.phase()[0]

    def parallel_phase(self, count: int, work: float, unit: int = 1) -> list[tuple[ThreadJob, int, int]]:
        """Add a phase that divides `count` items among as many threads as its `work` merits.

        Returns each job with its first item and its number of items. The cuts fall on multiples of `unit`.
        """
        jobs = self.phase(self.thread_count_for(work, ceil_div(count, unit)))
        pieces = split_evenly(count, len(jobs), unit)
        return [(job, start, size) for job, (start, size) in zip(jobs, pieces, strict=True)]

    def thread_count_for(self, work: float, max_pieces: int) -> int:
        """The number of threads to give to `work` that can be cut into at most `max_pieces` pieces."""
        return max(1, min(self.threads, max_pieces, int(work / MIN_THREAD_WORK)))

    def split_off_tails(self, item_lists: Sequence[Sequence[T]], work: float, overhead: float = 0) -> list[Sequence[T]]:
        """Cut the ends off the threads' lists of items, as extra jobs for whichever thread is free first.

        Cores are seldom equally quick: some are efficiency cores, and others have a busy neighbour. Each extra job
        must be worth the `overhead` that it adds to the total `work`. Returns the shortened lists, and then the
        tails from the longest to the shortest.
        """
        if len(item_lists) == 1:
            return list(item_lists)
        work_per_item = work / sum(map(len, item_lists))
        heads = []
        tails = []
        for items in item_lists:
            stop = len(items)
            for fraction in TAIL_FRACTIONS:
                count = max(1, round(fraction * len(items)))
                is_worthwhile = count * work_per_item > MIN_TAIL_WORK + MIN_TAIL_WORK_PER_OVERHEAD * overhead
                leaves_over_half = stop - count > len(items) / 2
                if is_worthwhile and leaves_over_half:
                    tails.append(items[stop - count : stop])
                    stop -= count
            heads.append(items[:stop])
        return heads + sorted(tails, key=len, reverse=True)

    def end_packing(self, layout: Hashable = None) -> None:
        """Declare that the phases so far only pack weights, and so need to run again only if the weights change.

        A `layout` promises that the shared scratch holds nothing else, and says how they are packed.
        """
        self._packing_phase_count = len(self._phases)
        self.packed_layout = layout

    def finalize(self) -> None:
        """Store the jobs and the phases as the arrays of words that the threads interpret."""
        stored_phases = []
        for jobs in self._phases:
            job_addresses = [self._store_words(job, job.code) for job in jobs if job.code]
            thread_count = min(len(job_addresses), self.threads)
            stored_phases.append([len(job_addresses), thread_count, *job_addresses] if job_addresses else [])
            self.max_threads = max(self.max_threads, thread_count)
            for job in jobs:
                job.code.clear()

        self.schedule_address = self._store_words("schedule", itertools.chain(*stored_phases))
        boundary = self._packing_phase_count
        if boundary:
            self.packing_schedule_address = self._store_words("packing", itertools.chain(*stored_phases[:boundary]))
            self.compute_schedule_address = self._store_words("compute", itertools.chain(*stored_phases[boundary:]))

    def _store_words(self, key: Hashable, words: Iterable[int]) -> int:
        """The address of a zero-terminated copy of `words`."""
        return self.table(key, np.array([*words, 0], np.int64)).offset


def planner(build: Callable[Concatenate[Plan, P], None]) -> Callable[Concatenate[int, P], Plan]:
    """Decorator: `build(plan, ...)` becomes `get_plan(threads, ...)`, which returns the finished plan and caches it."""

    @functools.lru_cache(maxsize=512)
    def get_plan(threads: int, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        plan = Plan(threads)
        build(plan, *args, **kwargs)
        plan.finalize()
        return plan

    return get_plan  # type: ignore[return-value]
