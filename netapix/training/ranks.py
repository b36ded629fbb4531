"""The processes of one run. Alone, every collective is a no-op; under `mpiexec`, it goes through mpi4py."""

import os
from typing import Any, TypeVar

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import UnavailableError, missing_extra
from netapix.machine import usable_cores

T = TypeVar("T")
# What launchers set. Slurm's own variables also appear in jobs that start one process, so they are not among them.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


class Ranks:
    rank = 0
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def cores(self) -> int:
        return usable_cores()

    def add_up(self, values: Array) -> Array:
        """Sum over all ranks, in place."""
        return values

    def from_leader(self, value: T) -> T:
        return value

    def wait_for_all(self) -> None:
        self.add_up(np.zeros(1))

    def abort(self, status: int) -> None:
        """End every rank, since the others would wait for this one for ever."""


class MpiRanks(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD
        self.rank, self.size = self._world.Get_rank(), self._world.Get_size()
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        # A launcher may already have bound each rank to cores of its own.
        neighbours = self._world.Split_type(mpi.COMM_TYPE_SHARED).allgather(allowed)
        self._rivals = sum(bool(allowed & other) for other in neighbours)
        if self.leads:
            warn_of_binding(len(set().union(*neighbours)))

    def cores(self) -> int:
        return max(1, usable_cores() // self._rivals)

    def add_up(self, values: Array) -> Array:
        self._world.Allreduce(self._mpi.IN_PLACE, np.asarray(values))
        return values

    def from_leader(self, value: T) -> T:
        return self._world.bcast(value)

    def abort(self, status: int) -> None:
        self._world.Abort(status)
        os._exit(status)  # MPICH can return before the launcher has acted


def warn_of_binding(cores_in_use: int) -> None:
    """Open MPI binds each of up to two ranks to one core, whatever the machine has."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and hasattr(os, "sched_getaffinity"):
        offered = len(os.sched_getaffinity(os.getppid()))  # the launcher's, which is not bound
        if cores_in_use < offered:
            notices.warn(
                f"Open MPI has bound the ranks on this machine to {cores_in_use} of its {offered} cores; "
                "start them with `mpiexec --bind-to none` to use all"
            )


def join_ranks() -> Ranks:
    launched = next((int(os.environ[name]) for name in _SIZES if os.environ.get(name, "").isdigit()), None)
    if launched is None and "PMIX_RANK" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS", "").isdigit():
        launched = int(os.environ["SLURM_STEP_NUM_TASKS"])
    if launched in (None, 1):
        warn_of_binding(usable_cores())
        return Ranks()
    try:
        from mpi4py import MPI
    except ImportError:
        raise missing_extra(f"Training on {launched} ranks", "mpi4py", "mpi") from None
    except RuntimeError:
        raise UnavailableError(
            "mpi4py finds no MPI library: load your system's MPI, or run `pip install mpich`"
        ) from None
    if MPI.COMM_WORLD.Get_size() != launched:
        raise UnavailableError(
            f"{launched} ranks were launched, but MPI sees {MPI.COMM_WORLD.Get_size()}: "
            "use the mpiexec of the MPI that mpi4py loads"
        )
    return MpiRanks(MPI)
