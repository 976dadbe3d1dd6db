"""The ranks' part in keeping epochs cold: evict on every node, then gather the evidence."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from stoker.cluster import host
from stoker.data import cache, watchdog
from stoker.data.source import Extent, Place
from stoker.data.sources import posix
from stoker.measurement import CacheState
from stoker.ranks import counters
from stoker.ranks.plan import RankPlan
from stoker.ranks.world import World

A = TypeVar("A")
R = TypeVar("R")

EVICT_AT_ONCE = 200


class Coldness:
    def __init__(self, world: World, plan: RankPlan, data: Place, extents: Sequence[Extent]) -> None:
        self._world, self._plan, self._data = world, plan, data
        self._extents = [] if data.scheme else extents
        self._file_system = None if data.scheme else host.mount_of(data.url).type
        self._server_disk = counters.disk_of(plan.caches.server_folder)
        self.node_counters = counters.NodeCounters(self._server_disk or counters.disk_of(data.url))
        self._resident: float | None = None
        self._device_bytes = 0
        self._evicted = False
        # A fresh mount has nothing to evict, and to open a file can be to fetch it into the node's cache.
        self._fresh = plan.caches.on_nodes and not plan.caches.preloaded

    def _watched(self, look: Callable[[A], R], at: A) -> R:
        """Calls `look` with a time limit, since the storage can hang between epochs too."""
        doing = f"looking at the files of {self._data.url}"
        return watchdog.within(self._plan.settings.read_timeout_s, doing, partial(look, at))

    def evict(self) -> None:
        world, caches = self._world, self._plan.caches
        self._evicted = True
        if world.local_rank == 0:
            for folder in filter(
                partial(self._watched, os.path.isdir), [self._data.url, caches.server_folder or ""]
            ):
                posix.flush(folder)
        world.barrier()
        for start in range(0, 0 if self._fresh else len(self._extents), EVICT_AT_ONCE):
            some = self._extents[start : start + EVICT_AT_ONCE]
            self._watched(cache.evict, {f"{self._data.url}/{extent.name}" for extent in some})
            world.tick()
        world.barrier()
        if world.local_rank == 0:
            for folder, _, names in os.walk(caches.server_folder or ""):
                cache.evict(f"{folder}/{name}" for name in names)
                world.tick()
        world.barrier()
        if caches.node_commands or caches.server_command:
            world.ask_driver("drop caches")

    def start(self) -> None:
        self._world.barrier()
        if self._file_system in cache.SAFE_TO_LOOK_AT:
            sample = self._extents[:: max(1, len(self._extents) // 16)]
            self._resident = self._watched(
                cache.resident_share, [each._replace(name=f"{self._data.url}/{each.name}") for each in sample]
            )
        self._device_bytes = counters.device_bytes()
        if self._world.local_rank == 0:
            self.node_counters.start()

    def judge(self, read_bytes: int, first_epoch: bool) -> tuple[CacheState, str]:
        """Judges whether all ranks' reads since `start` came from a cache."""
        disk_bytes = self.node_counters.stop() if self._world.local_rank == 0 else 0
        mine = [read_bytes, counters.device_bytes() - self._device_bytes, disk_bytes, not self._server_disk]
        read, fetched, disks, blind, resident, sampled = self._world.total(
            [*mine, self._resident or 0, self._resident is not None]
        )
        evidence = cache.Evidence(
            file_system=self._file_system,
            read_bytes=int(read),
            device_bytes=int(fetched),
            server_disk_bytes=None if blind else int(disks),
            resident_share=resident / sampled if sampled else None,
            evicted=self._evicted,
            direct=self._plan.settings.direct,
            first_epoch=first_epoch,
            dataset_bytes=self._plan.dataset_bytes,
            client_memory=self._plan.client_memory,
        )
        self._evicted = self._fresh = False
        return cache.judge(evidence, self._plan.caches)
