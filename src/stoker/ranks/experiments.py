"""Follow-up experiments: the run's own loader for a few seconds, with one thing changed from the run that starved."""

import itertools
import os
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from pydantic import TypeAdapter

from stoker.data import cache
from stoker.data.formats.base import FileFormat
from stoker.data.loaders import loader_named
from stoker.data.loaders.base import Loader, image_decoder
from stoker.data.source import Extent, Place, connect
from stoker.measurement import Experiment, ExperimentName
from stoker.ranks.coldness import Coldness
from stoker.ranks.loop import run_epoch
from stoker.ranks.plan import RankPlan
from stoker.ranks.share import my_share
from stoker.ranks.steps.emulated import EmulatedStep
from stoker.ranks.world import World
from stoker.record import Settings

SECONDS = 2.0
MORE = 4  # times the threads
LARGER = 16  # times the read size
SMALL_READ_BYTES = 4096
MAX_EXTENTS = 20_000  # on each rank
CACHED_BYTES = 8 << 20
UNPARSED = FileFormat()  # reads each extent, and checks nothing


def _in_pieces(extents: Sequence[Extent], piece_bytes: int, most_pieces: int) -> list[Extent]:
    """Cuts extents anywhere, which serves only for reading them unparsed."""
    return [
        Extent(name, at, min(at + piece_bytes, end))
        for name, start, end in extents
        for at in range(start, end, piece_bytes)[:most_pieces]
    ]


class _Experiments:
    def __init__(self, world: World, plan: RankPlan) -> None:
        self.world, self.plan, self.settings = world, plan, plan.settings
        self.share = my_share(world, plan)
        self.extents = random.Random(world.rank).sample(
            self.share.extents, min(len(self.share.extents), MAX_EXTENTS)
        )
        self.loader = loader_named(plan.settings.loader)
        self.source = connect(plan.data, plan.settings.direct)
        self.opened: set[str] = set()
        self.seeds = itertools.count()
        if self.settings.cache == "cold":
            Coldness(world, plan, plan.data, self.extents).evict()
        world.enter("working")

    def all(self) -> Iterator[Experiment]:
        settings, extents = self.settings, self.extents
        at_random = settings.shuffle == "records" and self.share.format.holds_many_samples
        as_in_the_run = (
            _in_pieces(extents[:32], max(1, round(self.plan.sample_bytes)), 10_000) if at_random else extents
        )
        sizes, count = self.world.total([sum(end - start for _, start, end in extents), len(extents)])
        more_threads = settings.with_changes(read_threads=MORE * settings.read_threads)
        yield self.no_reads()
        yield self.reads("reads_only", as_in_the_run, settings, at_random)
        yield self.reads(
            "more_threads", as_in_the_run if at_random else self._quartered(), more_threads, at_random
        )
        if sizes / count <= 2 * settings.read_bytes:
            yield self.reads(
                "small_reads", _in_pieces(extents, SMALL_READ_BYTES, 1), settings, at_random=True
            )
        else:
            yield self.reads(
                "large_reads", extents, settings.with_changes(read_bytes=self._larger_read_bytes())
            )
        yield self.reads("opens_only", [Extent(extent.name, 0, 0) for extent in extents], settings)
        yield self.cached()

    def _quartered(self) -> list[Extent]:
        """Cuts large extents in pieces, so that a few of them can keep more threads busy."""
        least_bytes = 2 * self.settings.read_bytes
        return [
            piece
            for extent in self.extents
            for piece in _in_pieces([extent], max(-(-(extent.end - extent.start) // MORE), least_bytes), MORE)
        ]

    def _larger_read_bytes(self) -> int:
        """Stays under the size at which the file system turns to direct I/O, which would be a second change."""
        read_bytes, direct_from = self.settings.read_bytes, self.plan.caches.direct_from_bytes
        if direct_from and read_bytes < direct_from and not self.settings.direct:
            return min(read_bytes * LARGER, max(read_bytes, direct_from - SMALL_READ_BYTES))
        return min(read_bytes * LARGER, 32 << 20)

    def _time(self, name: ExperimentName, loader: Loader) -> tuple[Experiment, float]:
        """Runs the loader, and returns its rates and all ranks' samples. One clock runs until the last is done."""
        self.world.tick()
        self.world.barrier()
        start, cpu_before_s, samples = time.perf_counter(), time.process_time(), 0
        timer = threading.Timer(SECONDS, loader.stop)
        timer.start()
        try:
            for batch in loader.batches([self.world.rank, next(self.seeds)]):
                samples += len(batch)
                self.opened.update(file_name for file_name, _ in batch)
        finally:
            timer.cancel()
        own_s, cpu_s = time.perf_counter() - start, time.process_time() - cpu_before_s
        reads = sum(sum(meter.sizes) for meter in loader.meters)
        opens = sum(sum(meter.open_latency) for meter in loader.meters)
        all_bytes, all_reads, all_opens, all_cpu_s, all_samples = self.world.total(
            [loader.bytes, reads, opens, cpu_s, samples]
        )
        seconds = time.perf_counter() - start
        rates = Experiment(
            name=name,
            seconds=seconds,
            samples_per_s=all_bytes / self.plan.sample_bytes / seconds if name != "small_reads" else 0,
            bytes_per_s=all_bytes / seconds,
            reads_per_s=all_reads / seconds,
            opens_per_s=all_opens / seconds,
            cpu_busy=all_cpu_s / seconds / self.world.size,
            rank_rates=self.world.comm.gather((reads or opens) / own_s) or [],
        )
        return rates, all_samples

    def reads(
        self, name: ExperimentName, extents: Sequence[Extent], settings: Settings, at_random: bool = False
    ) -> Experiment:
        """Reads, and does nothing else: no checksum, no decoding, no step."""
        if self.settings.cache == "cold" and not self.plan.data.scheme:
            cache.evict(f"{self.plan.data.url}/{file_name}" for file_name in self.opened)
        loader = self.loader(self.source, extents, UNPARSED, settings, at_random=at_random)
        self.opened.clear()
        rates, _ = self._time(name, loader)
        self.opened.update(meter.name for meter in loader.meters if meter.name)  # those that were cut short
        return rates

    def no_reads(self) -> Experiment:
        batch_size = self.settings.batch_size
        tally = run_epoch(
            self.world,
            EmulatedStep(self.world, self.plan, self.share),
            itertools.repeat([("", b"")] * batch_size),
            batch_size,
            lambda so_far: so_far.seconds > 1 and so_far.steps > 1,
        )
        compute_s, steady_s = self.world.total([tally.compute_s, tally.steady_s])
        return Experiment(
            name="no_reads",
            seconds=tally.seconds,
            samples_per_s=tally.all_samples / tally.seconds,
            gpu_busy=min(1, compute_s / steady_s) if compute_s else None,
        )

    def _few_samples(self) -> list[bytes]:
        one_at_a_time = self.settings.with_changes(batch_size=1, read_threads=1, shuffle_buffer=0)
        loader = self.loader(self.source, self.extents, self.share.format, one_at_a_time, keep=True)
        contents, deadline = [], time.monotonic() + SECONDS / 2
        with closing(loader.batches([0])) as batches:
            for [(_, content)] in batches:
                contents.append(content)
                if loader.bytes > CACHED_BYTES or len(contents) == 64 or time.monotonic() > deadline:
                    break
        return contents

    def cached(self) -> Experiment:
        """Reads and decodes as the run did, but from files in memory that hold a few of its samples."""
        settings, file_format, contents = self.settings, self.share.format, self._few_samples()
        if file_format.holds_many_samples:
            file_bytes = min(self.extents[0].end - self.extents[0].start, CACHED_BYTES)
            in_a_file = min(max(1, round(file_bytes / self.plan.sample_bytes)), 1024)
            contents = [
                b"".join(file_format.file_content(itertools.islice(itertools.cycle(contents), in_a_file)))
            ]
        files = [_in_memory(content) for content in contents]
        emulated = settings.decode and settings.mode == "emulate"
        decode = image_decoder(file_format, settings.image_size) if emulated else None
        memory = connect(Place(url="/proc/self/fd"))
        loader = self.loader(memory, files * (200_000 // len(files)), file_format, settings, decode=decode)
        rates, samples = self._time("cached", loader)
        return rates.with_changes(samples_per_s=samples / rates.seconds)


def _in_memory(content: bytes) -> Extent:
    descriptor = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return Extent(str(descriptor), 0, len(content))


def main(plan_json: str) -> None:
    plan = RankPlan.model_validate_json(plan_json)
    world = World(plan.ranks)
    results = list(_Experiments(world, plan).all())
    world.deliver(TypeAdapter(list[Experiment]).dump_json(results).decode(), plan.result_file)
