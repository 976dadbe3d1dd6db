"""Reads as tf.data does: each thread reads one extent at a time, and samples are batched as they arrive."""

import contextlib
import itertools
import queue
import random
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TypeVar

from stoker.data import kernel
from stoker.data.loaders.base import Batches, Loader, Sample, naming_the_file
from stoker.data.meter import Meter, Stopped
from stoker.data.source import Extent, File

T = TypeVar("T")
Handovers = queue.Queue[list[Sample] | Exception | None]  # None says that a thread has finished

MAX_OPEN_FILES = 512  # that reading at random keeps open; past that, each read opens its file


class TensorFlowLoader(Loader):
    def _take(self, extents: Sequence[Extent]) -> None:
        super()._take(extents)
        skims = self.meters[0].compiled and not self.keep and not self.format.holds_many_samples
        self._files = kernel.Files(extents, self.bytes_read_of, self.time_read_of) if skims else None

    def batches(self, seed: Sequence[int]) -> Batches:
        settings = self.settings
        self._open_files: dict[str, File] = {}
        self._handover = max(1, settings.batch_size // settings.read_threads)
        work = iter((order := self.order(seed)).data)  # next() on it is atomic
        if self._files:
            self._files.begin(order, self.at_random)
        ready = Handovers(max(1, settings.prefetch * settings.batch_size // self._handover))
        threads = [
            threading.Thread(target=self._work, args=[m, work, ready], daemon=True) for m in self.meters
        ]
        for meter, thread in zip(self.meters, threads, strict=True):
            meter.stopped, meter.samples_at_once = False, self._handover
            thread.start()
        try:
            samples = _shuffled(self._arrivals(ready), settings.shuffle_buffer, random.Random(str(seed)))
            yield from _batched(samples, settings.batch_size)
        finally:
            self._finish(threads, ready)

    def _finish(self, threads: list[threading.Thread], ready: Handovers) -> None:
        self.stop()
        for thread in threads:
            while thread.is_alive():
                self.check_for_hangs()
                with contextlib.suppress(queue.Empty):
                    while True:
                        ready.get_nowait()
                thread.join(0.001)
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _arrivals(self, ready: Handovers) -> Iterator[list[Sample]]:
        working = len(self.meters)
        next_check = 0.0
        while working:
            start = time.perf_counter()
            try:
                item = ready.get(timeout=0.5)
            except queue.Empty:
                item = []
            self.wait_s += time.perf_counter() - start
            if start > next_check:
                self.check_for_hangs()
                next_check = start + 0.5
            if item is None:
                working -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item

    def _work(self, meter: Meter, work: Iterator[int], ready: Handovers) -> None:
        samples = self._skimmed(meter, self._files) if self._files else self._samples(meter, work)
        try:
            with naming_the_file(meter), contextlib.closing(samples):
                for some in _batched(map(self.decode, samples) if self.decode else samples, self._handover):
                    meter.samples += len(some)
                    ready.put(some)
                    if meter.stopped:
                        break
            ready.put(None)
        except Exception as error:
            meter.waiting_since_ns = 0
            ready.put(error)

    def _skimmed(self, meter: Meter, files: kernel.Files) -> Generator[Sample, None, None]:
        """Does what `_samples` does for files of one sample that are not kept, in the compiled kernel."""
        before = meter.bytes
        with contextlib.suppress(Stopped):
            for files_read in meter.skim_files(files):
                yield from itertools.repeat(
                    ("", b""), self.format.count(files_read, before, before := meter.bytes)
                )

    def _samples(self, meter: Meter, work: Iterator[int]) -> Generator[Sample, None, None]:
        extents, read, keep, at_random = self.extents, self.format.samples, self.keep, self.at_random
        share_files = at_random and self.format.holds_many_samples
        for number in work:
            if meter.stopped:
                return
            extent = extents[number]
            name, bytes_before = extent.name, meter.bytes
            file, shared = (
                self._shared_file(meter, name) if share_files else (meter.open(name, at_random), False)
            )
            try:
                for content in read(meter, file, extent, keep):
                    yield name, content
            except Stopped:  # the samples that this thread holds still count
                return
            finally:
                self.note_read(number, meter.bytes - bytes_before)
                if not shared:
                    meter.close(file)

    def _shared_file(self, meter: Meter, name: str) -> tuple[File, bool]:
        """Returns the open file, and whether it stays open for the other threads."""
        meter.name = name
        if file := self._open_files.get(name):
            return file, True
        file = meter.open(name, random=True)
        return file, len(self._open_files) < MAX_OPEN_FILES and self._open_files.setdefault(
            name, file
        ) is file


def _shuffled(arrivals: Iterable[list[T]], buffer_size: int, rng: random.Random) -> Iterator[T]:
    return (
        _through_buffer(arrivals, buffer_size, rng)
        if buffer_size
        else itertools.chain.from_iterable(arrivals)
    )


def _through_buffer(arrivals: Iterable[list[T]], buffer_size: int, rng: random.Random) -> Iterator[T]:
    buffer: list[T] = []
    for item in itertools.chain.from_iterable(arrivals):
        if len(buffer) < buffer_size:
            buffer.append(item)
        else:
            slot = int(rng.random() * buffer_size)
            yield buffer[slot]
            buffer[slot] = item
    rng.shuffle(buffer)
    yield from buffer


def _batched(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(itertools.islice(items, size)):
        yield batch


LOADER = TensorFlowLoader
