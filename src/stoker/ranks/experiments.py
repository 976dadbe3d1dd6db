"""Follow-up experiments: a few seconds each, with one thing changed from the run that starved."""

import itertools
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import NamedTuple

from pydantic import TypeAdapter

from stoker.data import cache
from stoker.data.decoding import decoder
from stoker.data.formats import tfrecord
from stoker.data.loaders.tensorflow import Reader
from stoker.data.meter import Meter, Stopped
from stoker.data.source import File, ListedFile, Place, connect
from stoker.measurement import Experiment, ExperimentName
from stoker.ranks.coldness import Coldness
from stoker.ranks.loop import run_epoch
from stoker.ranks.plan import RankPlan
from stoker.ranks.shards import my_shard
from stoker.ranks.steps.emulated import EmulatedStep
from stoker.ranks.world import World

SECONDS = 2.0
MORE = 4  # times the threads
LARGER = 16  # times the read size
SMALL_READ_BYTES = 4096
MAX_FILES = 20_000  # on each rank
CACHED_BYTES = 8 << 20


class Span(NamedTuple):
    name: str
    start: int
    end: int


class _Experiments:
    def __init__(self, world: World, plan: RankPlan) -> None:
        self.world, self.plan, self.settings = world, plan, plan.settings
        shard = my_shard(world, plan.listing_file)
        self.format = shard.format
        self.rng = random.Random(world.rank)
        self.files = self.rng.sample(shard.files, min(len(shard.files), MAX_FILES))
        self.source = connect(plan.data, plan.settings.direct)
        self.touched: set[str] = set()
        self.at_random = plan.settings.shuffle == "records" and shard.format == "tfrecord"
        if self.settings.cache == "cold":
            Coldness(world, plan, plan.data, self.files).evict()
        world.enter("working")

    def all(self) -> Iterator[Experiment]:
        threads, read_bytes = self.settings.read_threads, self.settings.read_bytes
        sizes, files = self.world.total([sum(entry.size for entry in self.files), len(self.files)])
        small_files = sizes / files <= 2 * read_bytes
        yield self.no_reads()
        yield self.raw("reads_only", self._as_in_the_run(1), threads, read_bytes, self.at_random)
        yield self.raw("more_threads", self._as_in_the_run(MORE), threads * MORE, read_bytes, self.at_random)
        if small_files:
            heads = (Span(name, 0, min(size, SMALL_READ_BYTES)) for name, size in self._shuffled())
            yield self.raw("small_reads", heads, threads, read_bytes, hint_random=True)
        else:
            yield self.raw("large_reads", self._whole_files(1), threads, self._larger_read_bytes())
        yield self.raw("opens_only", (Span(name, 0, 0) for name, _ in self._shuffled()), threads, read_bytes)
        yield self.cached()

    def _larger_read_bytes(self) -> int:
        """Stays under the size at which the file system turns to direct I/O, which would be a second change."""
        read_bytes, direct_from = self.settings.read_bytes, self.plan.caches.direct_from_bytes
        if direct_from and read_bytes < direct_from and not self.settings.direct:
            return min(read_bytes * LARGER, max(read_bytes, direct_from - SMALL_READ_BYTES))
        return min(read_bytes * LARGER, 32 << 20)

    def _shuffled(self) -> list[ListedFile]:
        return self.rng.sample(self.files, len(self.files))

    def _whole_files(self, parts: int) -> Iterator[Span]:
        """In parts where they are large, so that a few files can keep more threads busy."""
        for name, size in self._shuffled():
            step = max(-(-size // parts), 2 * self.settings.read_bytes)
            yield from (Span(name, start, min(start + step, size)) for start in range(0, size, step))

    def _as_in_the_run(self, parts: int) -> Iterable[Span]:
        if not self.at_random:
            return self._whole_files(parts)
        length = max(1, round(self.plan.sample_bytes))
        spans = (
            Span(name, start, min(start + length, size))
            for name, size in self._shuffled()[:32]
            for start in range(0, size, length)[:10_000]
        )
        return sorted(spans, key=lambda _: self.rng.random())

    def _start(self) -> tuple[float, float]:
        self.world.tick()
        self.world.barrier()
        return time.perf_counter(), time.process_time()

    def _result(self, name: ExperimentName, began: tuple[float, float], meters: list[Meter]) -> Experiment:
        """Rates go by one clock: until the last rank is done."""
        own_s, cpu_s = time.perf_counter() - began[0], time.process_time() - began[1]
        reads, opens = (
            sum(sum(getattr(meter, kind)) for meter in meters) for kind in ("sizes", "open_latency")
        )
        totals = self.world.total([sum(meter.bytes for meter in meters), reads, opens, cpu_s])
        seconds = time.perf_counter() - began[0]
        return Experiment(
            name=name,
            seconds=seconds,
            samples_per_s=totals[0] / self.plan.sample_bytes / seconds if name != "small_reads" else 0,
            bytes_per_s=totals[0] / seconds,
            reads_per_s=totals[1] / seconds,
            opens_per_s=totals[2] / seconds,
            cpu_busy=totals[3] / seconds / self.world.size,
            rank_rates=self.world.comm.gather((reads or opens) / own_s) or [],
        )

    def raw(
        self,
        name: ExperimentName,
        spans: Iterable[Span],
        threads: int,
        read_bytes: int,
        hint_random: bool = False,
    ) -> Experiment:
        """Reads and nothing else: no checksum, no decoding, no step."""
        if self.settings.cache == "cold" and not self.plan.data.scheme:
            cache.evict(f"{self.plan.data.url}/{name}" for name in self.touched)
        self.touched.clear()
        work, meters = iter(list(spans)), [Meter(self.source, read_bytes) for _ in range(threads)]
        kept_open: dict[str, File] = {}
        keep = self.at_random and hint_random

        def read(meter: Meter) -> None:
            for file_name, start, end in work:
                self.touched.add(file_name)
                file = kept_open.get(file_name) or meter.open(file_name, hint_random)
                try:
                    for _ in meter.chunks(file, start, end):
                        pass
                except Stopped:
                    return
                finally:
                    if not (keep and kept_open.setdefault(file_name, file) is file):
                        file.close()
                if meter.stopped:
                    return

        began = self._start()
        with ThreadPoolExecutor(threads) as pool, _stopping(meters):
            list(pool.map(read, meters))
        result = self._result(name, began, meters)
        for file in kept_open.values():
            file.close()
        return result

    def no_reads(self) -> Experiment:
        settings = self.settings
        batches = itertools.repeat([("", b"")] * settings.batch_size)
        step = EmulatedStep(self.world, settings)
        tally = run_epoch(
            self.world,
            step,
            batches,
            settings.batch_size,
            lambda so_far: so_far.seconds > 1 and so_far.steps > 1,
        )
        compute_s, steady_s = self.world.total([tally.compute_s, tally.steady_s])
        return Experiment(
            name="no_reads",
            seconds=tally.seconds,
            samples_per_s=tally.all_samples / tally.seconds,
            gpu_busy=min(1, compute_s / steady_s) if compute_s else None,
        )

    def cached(self) -> Experiment:
        """The run's own reader and decoding, over a few of its samples held in memory."""
        one_at_a_time = {"batch_size": 1, "read_threads": 1, "shuffle": "files", "shuffle_buffer": 0}
        few = Reader(
            self.source, self.files, self.format, self.settings.with_changes(**one_at_a_time), keep=True
        )
        contents, deadline = [], time.monotonic() + SECONDS / 2
        with closing(few.batches([0])) as batches:
            for [(_, content)] in batches:
                contents.append(content)
                if few.bytes > CACHED_BYTES or len(contents) == 64 or time.monotonic() > deadline:
                    break
        if self.format == "tfrecord":
            in_a_file = min(max(1, round(self.files[0].size / self.plan.sample_bytes)), 1024)
            in_a_file = min(in_a_file, max(1, int(CACHED_BYTES / self.plan.sample_bytes)))
            contents = [b"".join(map(tfrecord.frame, itertools.islice(itertools.cycle(contents), in_a_file)))]
        files = [_in_memory(content) for content in contents]
        settings = self.settings.with_changes(shuffle="files")
        emulated = settings.decode and settings.mode == "emulate"
        decode = decoder(self.format, settings.image_size) if emulated else None
        memory = connect(Place(url="/proc/self/fd"))
        reader = Reader(memory, files * (200_000 // len(files)), self.format, settings, decode=decode)
        began = self._start()
        with _stopping(reader.meters):
            samples = sum(map(len, reader.batches([0])))
        result = self._result("cached", began, reader.meters)
        return result.with_changes(samples_per_s=self.world.total([samples])[0] / result.seconds)


@contextmanager
def _stopping(meters: list[Meter]) -> Iterator[None]:
    def stop() -> None:
        for meter in meters:
            meter.stopped = True

    timer = threading.Timer(SECONDS, stop)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _in_memory(content: bytes) -> ListedFile:
    descriptor = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return ListedFile(str(descriptor), len(content))


def main(plan_json: str) -> None:
    plan = RankPlan.model_validate_json(plan_json)
    world = World(plan.ranks)
    results = list(_Experiments(world, plan).all())
    world.deliver(TypeAdapter(list[Experiment]).dump_json(results).decode(), plan.result_file)
