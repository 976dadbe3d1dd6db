"""Gives each rank of a node a block of neighbouring cores, whatever order the launcher dealt them in."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.ranks.mpi import MPI


class Cpu(NamedTuple):
    """The fields' order sorts neighbours together."""

    socket: int
    memory_domain: str
    core: int
    number: int


def _describe(number: int) -> Cpu:
    folder = Path(f"/sys/devices/system/cpu/cpu{number}")
    socket, core = (
        int((folder / "topology" / name).read_text()) for name in ("physical_package_id", "core_id")
    )
    return Cpu(socket, next(folder.glob("node[0-9]*"), folder.parent).name, core, number)


def share_of(cpus: Collection[Cpu], rank: int, ranks: int, whole_sockets: bool) -> set[int]:
    """Returns a rank's CPUs. If there are fewer CPUs than ranks, all share them."""
    block = sorted(cpus)
    if len(cpus) >= ranks:
        block = block[rank * len(cpus) // ranks : (rank + 1) * len(cpus) // ranks]
    sockets = {cpu.socket for cpu in block} if whole_sockets else set()
    return {cpu.number for cpu in cpus if cpu in block or cpu.socket in sockets}


def bind(whole_sockets: bool) -> None:
    """Pools the CPUs that the launcher gave this node's ranks, and takes this rank's share of them."""
    on_node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    pooled = set().union(*on_node.allgather({_describe(number) for number in os.sched_getaffinity(0)}))
    share = share_of(pooled, on_node.rank, on_node.size, whole_sockets)
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # the thread has ended, or a cgroup holds the rank where the launcher put it
            os.sched_setaffinity(int(thread), share)
