"""The processes of one run. Alone, every collective is a no-op; under `mpiexec`, it goes through mpi4py."""

import os
from typing import Any, TypeVar

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import UnavailableError, missing_extra
from netapix.machine import usable_cores

T = TypeVar("T")
# What MPI launchers set. Slurm's task count is not enough, since it also appears in jobs that start one process.
_WORLD_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


class Ranks:
    """The processes of one run, with MPI's collectives. This base class is a single process."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def shard(self, count: int) -> slice:
        """This rank's part of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def cores(self) -> int:
        """The number of cores for this rank."""
        return usable_cores()

    def all_reduce(self, values: Array) -> Array:
        """Sum over all ranks, in place."""
        return values

    def broadcast(self, value: T) -> T:
        """The leader's `value`, on every rank."""
        return value

    def barrier(self) -> None:
        self.all_reduce(np.zeros(1))

    def abort(self, status: int) -> None:
        """End every rank, since the others would wait for this one for ever."""


class MpiRanks(Ranks):
    """The ranks that `mpiexec` has started. `mpi` is the module `mpi4py.MPI`."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self._world = mpi.COMM_WORLD
        self.rank = self._world.Get_rank()
        self.size = self._world.Get_size()
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        # A launcher may already have bound each rank to cores of its own.
        local_affinities = self._world.Split_type(mpi.COMM_TYPE_SHARED).allgather(affinity)
        self._ranks_sharing_cores = sum(bool(affinity & other) for other in local_affinities)
        if self.is_leader:
            warn_of_binding(len(set().union(*local_affinities)))

    def cores(self) -> int:
        return max(1, usable_cores() // self._ranks_sharing_cores)

    def all_reduce(self, values: Array) -> Array:
        self._world.Allreduce(self._mpi.IN_PLACE, np.asarray(values))
        return values

    def broadcast(self, value: T) -> T:
        return self._world.bcast(value)

    def abort(self, status: int) -> None:
        self._world.Abort(status)
        os._exit(status)  # MPICH can return before the launcher has acted


def warn_of_binding(cores_in_use: int) -> None:
    """Warn if Open MPI leaves cores idle. By default it binds each of up to two ranks to one core."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and hasattr(os, "sched_getaffinity"):
        available = len(os.sched_getaffinity(os.getppid()))  # the launcher's, which is not bound
        if cores_in_use < available:
            notices.warn(
                f"Open MPI has bound the ranks on this machine to {cores_in_use} of its {available} cores; "
                "start them with `mpiexec --bind-to none` to use all"
            )


def init_ranks() -> Ranks:
    """Return `MpiRanks` if a launcher has started several processes, and otherwise a single-process `Ranks`."""
    world_size = _launched_world_size()
    if world_size in (None, 1):
        warn_of_binding(usable_cores())
        return Ranks()
    try:
        from mpi4py import MPI
    except ImportError:
        raise missing_extra(f"Training on {world_size} ranks", "mpi4py", "mpi") from None
    except RuntimeError:
        raise UnavailableError(
            "mpi4py finds no MPI library: load your system's MPI, or run `pip install mpich`"
        ) from None
    if MPI.COMM_WORLD.Get_size() != world_size:
        raise UnavailableError(
            f"{world_size} ranks were launched, but MPI sees {MPI.COMM_WORLD.Get_size()}: "
            "use the mpiexec of the MPI that mpi4py loads"
        )
    return MpiRanks(MPI)


def _launched_world_size() -> int | None:
    """The number of ranks by the launcher's environment variables, which are known without importing MPI."""
    variables = list(_WORLD_SIZE_VARIABLES)
    if "PMIX_RANK" in os.environ:  # a PMIx launcher such as srun started this process, so that count does hold
        variables.append("SLURM_STEP_NUM_TASKS")
    for variable in variables:
        if os.environ.get(variable, "").isdigit():
            return int(os.environ[variable])
    return None
