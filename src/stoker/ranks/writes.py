"""Writing while training reads: the next dataset arriving, and checkpoints."""

import itertools
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from stoker.data.meter import Meter
from stoker.data.source import ListedFile, Repeatable, connect
from stoker.errors import StokerError
from stoker.measurement import Checkpoint
from stoker.ranks.coldness import Coldness
from stoker.ranks.plan import INGEST_BYTES_A_NODE, RankPlan
from stoker.ranks.world import World

BLOCK_BYTES = 8 << 20


class Writes:
    """Does nothing unless the settings ask for ingest or checkpoints."""

    def __init__(self, world: World, plan: RankPlan) -> None:
        self._world, self._plan = world, plan
        self._rng = np.random.default_rng([plan.settings.seed, world.rank])
        self._block = self._rng.integers(0, 1 << 63, BLOCK_BYTES // 8 if plan.writes else 0)
        self._checkpoint = ListedFile(
            f"checkpoint-{world.rank}", -(-(plan.settings.checkpoint_bytes or 0) // world.size)
        )
        self._steps = 0
        self.checkpoints: list[Checkpoint] = []
        self.ingested_bytes = 0
        if plan.writes:
            self._target = connect(plan.writes)

    @property
    def retries(self) -> int:
        return self._target.retries if self._plan.writes else 0

    def _write(self, name: str, size: int) -> None:
        def blocks() -> Iterator[memoryview]:
            # A fresh mask for each block defeats deduplication, at a tenth of the cost of fresh random bytes.
            for offset in range(0, size, BLOCK_BYTES):
                yield (self._block ^ self._rng.integers(1 << 63)).data.cast("B")[: size - offset]

        try:
            self._target.write(name, Repeatable(blocks), durable=True)
        except OSError as error:
            raise StokerError(f"cannot write {name}: {error.strerror}") from None

    @contextmanager
    def ingesting(self) -> Iterator[None]:
        """Has one rank on each node write its node's share of the ingest meanwhile."""
        rate = self._plan.settings.ingest_bytes_per_s
        nodes = self._world.total([self._world.local_rank == 0])[0]
        if not rate or self._world.local_rank:
            yield
            return
        done = threading.Event()
        pool = ThreadPoolExecutor(1)
        writing = pool.submit(self._ingest, rate / nodes, done)
        try:
            yield
        finally:
            done.set()
        writing.result(self._plan.settings.read_timeout_s)

    def _ingest(self, bytes_per_s: float, done: threading.Event) -> None:
        file_bytes = int(min(max(bytes_per_s / 4, 4096), INGEST_BYTES_A_NODE / 4))
        start = time.monotonic()
        for number in itertools.count():
            if done.wait(start + number * file_bytes / bytes_per_s - time.monotonic()):
                return
            self._write(
                f"ingest-{self._world.rank}-{number % (INGEST_BYTES_A_NODE // file_bytes)}", file_bytes
            )
            self.ingested_bytes += file_bytes

    def after_step(self) -> None:
        self._steps += 1
        if self._checkpoint.size and self._steps % self._plan.settings.checkpoint_every == 0:
            start = time.perf_counter()
            self._write(*self._checkpoint)
            written = int(self._world.total([self._checkpoint.size])[0])  # so it waits for the slowest
            self.checkpoints.append(
                Checkpoint(step=self._steps, bytes=written, stall_s=time.perf_counter() - start)
            )

    def read_back(self) -> None:
        """Reads the last checkpoint back, cold."""
        if not (self.checkpoints and self._plan.writes):
            return
        alone = self._plan.with_changes(dataset_bytes=self.checkpoints[-1].bytes, just_written=True)
        coldness = Coldness(self._world, alone, self._plan.writes, [self._checkpoint.whole])
        coldness.evict()
        coldness.start()
        start, meter = time.perf_counter(), Meter(self._target, BLOCK_BYTES)
        with closing(meter.open(self._checkpoint.name)) as file:
            for _ in meter.chunks(file, 0, self._checkpoint.size):
                self._world.tick()
        self._world.total([0])
        read_s = time.perf_counter() - start
        coldness.stop(meter.bytes)
        cache, _ = coldness.judge(first_epoch=False)
        self.checkpoints[-1] = self.checkpoints[-1].with_changes(read_s=read_s, read_cache=cache)
