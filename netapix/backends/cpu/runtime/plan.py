"""Plans: the kernel calls that carry out one operation on given shapes, for whichever buffers it is later given.

A plan is a row of phases, and a phase is a list of calls for each of its parts. Calls in one list run in
order on one core, which is all that fusion needs: each finds its input still in cache. Lists of one phase run at
the same time and must not write the same memory. A phase may have more lists than there are threads, and the further
ones go to whoever is free first. Which thread runs a list never changes its result.
"""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.types import Array

P = ParamSpec("P")
T = TypeVar("T")

# An argument is stored as a slot and an offset, and at run time is the sum of the slot's base and the offset.
ABSOLUTE, SCRATCH, SHARED, FIRST_BUFFER = range(4)
# A phase is stored as how many jobs it has, how many threads take part, and then the jobs.
COUNT, THREADS, JOBS = range(3)
LINE = 16  # floats in a cache line
WORTH_A_THREAD = 4000  # vector instructions; handing work over and moving its data costs about this much
WORTH_A_TAIL = 50_000
TAILS = (0.1, 0.2)  # of a thread's share


class Address(NamedTuple):
    """A place in a buffer that is not known yet. Adding to it counts 4-byte elements."""

    slot: int
    offset: int = 0

    def __add__(self, elements: int) -> Address:  # type: ignore[override]
        return Address(self.slot, self.offset + 4 * elements)


NOWHERE = Address(ABSOLUTE)


class Part:
    """The calls that one thread makes in one phase."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.code: list[int] = []
        self.expected: list[tuple[Address, int, int]] = []

    def expect(self, start: Address, floats: int, stride: int = 0) -> None:
        """Have the next product prefetch these floats or, with a `stride`, rows of so many.

        A product is bound by arithmetic and the passes around it by memory, so this lets the two overlap.
        """
        self.expected.append((start, floats, stride))

    def call(self, kernel: Kernel, *arguments: Address | float) -> None:
        constants: list[int] = []
        passed: list[Address | int] = []
        for kind, value in zip(kernel.annotations, arguments, strict=True):
            if isinstance(value, Address):
                passed.append(value)
            elif kind == "float":
                passed.append(int.from_bytes(struct.pack("<f", value), "little"))
            elif kind == "Constant":
                constants.append(int(value))
            else:
                passed.append(int(value))
        self.call_address(kernel.address(*constants), *passed)

    def call_address(self, function: int, *arguments: Address | int) -> None:
        self.code += function, len(arguments)
        for argument in arguments:
            self.code += argument if isinstance(argument, Address) else (ABSOLUTE, argument)


class Plan:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.sizes = {SCRATCH: 0, SHARED: 0}
        self.kept: dict[object, Array] = {}  # arrays that the calls point into
        self.schedule = 0  # the address that the team starts from, once the plan is sealed
        self.halves: tuple[int, int] | None = None  # the same for the phases that pack weights, and for the rest
        self.widest = 1
        self._packing = 0

        self._phases: list[list[Part]] = []

    def buffers(self, count: int) -> list[Address]:
        """The buffers that the plan will be launched with, in order."""
        return [Address(FIRST_BUFFER + index) for index in range(count)]

    def scratch(self, floats: int) -> Address:
        """Scratch that each thread has a copy of. It keeps its content for the length of one part."""
        return self._reserve(SCRATCH, floats)

    def shared(self, floats: int) -> Address:
        """Scratch that all threads see. It keeps its content for the length of the plan."""
        return self._reserve(SHARED, floats)

    def table(self, key: object, values: Array) -> Address:
        return Address(ABSOLUTE, self.kept.setdefault(key, values).ctypes.data)

    def threads_for(self, work: float, most: int) -> int:
        """How many threads to give `work` vector instructions that can be cut into at `most` pieces."""
        return max(1, min(self.threads, most, int(work / WORTH_A_THREAD)))

    def with_tails(self, shares: Sequence[Sequence[T]], work: float, overhead: float = 0) -> list[Sequence[T]]:
        """Cut the ends off the threads' shares of some `work`, as further parts for whichever thread is free first.

        Cores are seldom equally quick: some are efficiency cores, and others have a busy neighbour. Each further part
        must be worth its `overhead`, which like the work is in vector instructions.
        """
        if len(shares) == 1:
            return list(shares)
        each = work / sum(map(len, shares))
        heads = []
        tails = []
        for share in shares:
            stop = len(share)
            for fraction in TAILS:
                count = max(1, round(fraction * len(share)))
                if count * each > WORTH_A_TAIL + 16 * overhead and stop - count > len(share) / 2:
                    tails.append(share[stop - count : stop])
                    stop -= count
            heads.append(share[:stop])
        return heads + sorted(tails, key=len, reverse=True)

    def phase(self, parts: int = 1) -> list[Part]:
        self._phases.append([Part(self) for _ in range(parts)])
        return self._phases[-1]

    def split(self, count: int, work: float, unit: int = 1) -> list[tuple[Part, int, int]]:
        """A new phase that shares out `count` items, as (part, first item, items). Cuts fall on multiples of `unit`."""
        parts = self.phase(self.threads_for(work, ceiling(count, unit)))
        return [(part, *piece) for part, piece in zip(parts, pieces(count, len(parts), unit), strict=True)]

    def packed(self) -> None:
        """The phases so far read nothing but weights, so they need not be repeated while those stay."""
        self._packing = len(self._phases)

    def seal(self) -> None:
        phases = []
        for phase in self._phases:
            lists = [self.table(part, np.array([*part.code, 0], np.int64)).offset for part in phase if part.code]
            thread_count = min(len(lists), self.threads)
            phases.append([len(lists), thread_count, *lists] if lists else [])
            self.widest = max(self.widest, thread_count)
            for part in phase:
                part.code.clear()

        def stored(name: str, some: list[list[int]]) -> int:
            return self.table(name, np.array([*itertools.chain(*some), 0], np.int64)).offset

        self.schedule = stored("schedule", phases)
        if self._packing:
            self.halves = stored("packing", phases[: self._packing]), stored("rest", phases[self._packing :])

    def _reserve(self, slot: int, floats: int) -> Address:
        start = Address(slot) + self.sizes[slot]
        self.sizes[slot] += (ceiling(floats, LINE) + 1) * LINE  # a spare line lets a last vector run over
        return start


def planner(build: Callable[Concatenate[Plan, P], None]) -> Callable[Concatenate[int, P], Plan]:
    """Turn a function that fills in a plan into one that takes a thread count, and remembers its plans."""

    @functools.lru_cache(maxsize=512)
    def make(threads: int, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        plan = Plan(threads)
        build(plan, *args, **kwargs)
        plan.seal()
        return plan

    return make  # type: ignore[return-value]


def ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def whole_vectors(floats: int) -> int:
    return ceiling(floats, LANES) * LANES


def spaced(floats: int) -> int:
    """A stride of at least `floats` whose rows do not crowd into a few cache sets: an odd number of lines."""
    return whole_vectors(floats) if floats <= 4 * LINE else (ceiling(floats, LINE) | 1) * LINE


def pieces(count: int, parts: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """Cut `count` items into `parts` nearly equal runs, as (first item, items), on multiples of `unit`."""
    units = ceiling(count, unit)
    cuts = [min(count, units * index // parts * unit) for index in range(parts + 1)]
    return ((start, stop - start) for start, stop in itertools.pairwise(cuts))


def runs(count: int, most: int, unit: int = 1) -> Iterator[tuple[int, int]]:
    """Cut `count` items into the fewest nearly equal runs of at `most` items, or of one `unit` if that is more."""
    return pieces(count, ceiling(ceiling(count, unit), max(1, most // unit)), unit)
