"""The one reader, for training and for emulation: a rank's files, as shuffled batches of raw samples."""

import contextlib
import itertools
import queue
import random
import threading
import time
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.data.formats import tfrecord
from stoker.data.meter import Meter, Stopped
from stoker.data.source import File, ListedFile, Source
from stoker.errors import SetupError, StokerError
from stoker.record import Settings
from stoker.workload import Format

Sample = tuple[str, bytes]  # its file's name, and its content if that is kept
T = TypeVar("T")

MAX_OPEN_FILES = 512  # that a shuffle by record keeps open; past that, each read opens its file
_SAMPLES_A_HANDOVER = 64


class Reader:
    """Without `keep`, samples are read and verified but their content is dropped."""

    def __init__(
        self,
        source: Source,
        files: Sequence[ListedFile],
        file_format: Format,
        settings: Settings,
        keep: bool = False,
        decode: Callable[[Sample], Sample] | None = None,
    ) -> None:
        self.source = source
        self.files = files
        self.meters = [Meter(source, settings.read_bytes) for _ in range(settings.read_threads)]
        self.wait_s = 0.0  # that the consumer spent waiting for the threads
        self.index_bytes = 0
        self._format = file_format
        self._settings = settings
        self._keep = keep or decode is not None
        self._decode = decode
        self._handover = max(1, min(settings.batch_size // settings.read_threads, _SAMPLES_A_HANDOVER))
        self._index: NDArray[Any] | None = None  # a row for each record: file, start, end
        self._open_files: dict[int, File] = {}

    @property
    def bytes(self) -> int:
        return sum(meter.bytes for meter in self.meters)

    def prepare(self, tick: Callable[[], None] = lambda: None) -> None:
        """Finds the records, if they are to be read at random. This is no part of an epoch."""
        if self._settings.shuffle == "records" and self._format == "tfrecord":
            rows = array("q")
            with ThreadPoolExecutor(len(self.meters)) as pool:
                for found in pool.map(self._find_records, range(len(self.files))):
                    rows += found
                    tick()
            self._index = np.asarray(rows).reshape(-1, 3)
            self.index_bytes = len(self._index) * tfrecord.HEADER.size

    def _find_records(self, number: int) -> "array[int]":
        name, size = self.files[number]
        meter, rows, offset = Meter(self.source, tfrecord.HEADER.size), array("q"), 0
        with _naming(meter), contextlib.closing(meter.open(name, random=True)) as file:
            while offset < size:
                header = next(meter.chunks(file, offset, min(offset + tfrecord.HEADER.size, size)))
                if offset == 0 and tfrecord.is_gzip(header):
                    raise SetupError(f"{name} is gzipped, and cannot be read at random: use --shuffle files")
                end = offset + tfrecord.payload_length(header, offset) + tfrecord.FRAME_BYTES
                rows.extend([number, offset, min(end, size)])
                offset = end
        return rows

    def batches(self, seed: Sequence[int]) -> Generator[list[Sample], None, None]:
        """One epoch: every sample once. Reading starts at the first batch, and stops when this is closed."""
        settings = self._settings
        count = len(self.files) if self._index is None else len(self._index)
        work = iter(np.random.default_rng(seed).permutation(count).data)  # next() on it is atomic
        ready: queue.Queue[list[Sample] | Exception | None]
        ready = queue.Queue(max(1, settings.prefetch * settings.batch_size // self._handover))
        threads = [
            threading.Thread(target=self._work, args=[m, work, ready], daemon=True) for m in self.meters
        ]
        for meter, thread in zip(self.meters, threads, strict=True):
            meter.stopped = False
            thread.start()
        try:
            samples = _shuffled(self._arrivals(ready), settings.shuffle_buffer, random.Random(str(seed)))
            yield from _batched(samples, settings.batch_size)
        finally:
            self._stop(threads, ready)

    def _stop(self, threads: list[threading.Thread], ready: "queue.Queue[T]") -> None:
        for meter in self.meters:
            meter.stopped = True
        for thread in threads:
            while thread.is_alive():
                self._check_for_hangs()
                with contextlib.suppress(queue.Empty):
                    while True:
                        ready.get_nowait()
                thread.join(0.001)
        while self._open_files:
            self._open_files.popitem()[1].close()

    def _arrivals(self, ready: "queue.Queue[list[Sample] | Exception | None]") -> Iterator[list[Sample]]:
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
                self._check_for_hangs()
                next_check = start + 0.5
            if item is None:
                working -= 1
            elif isinstance(item, Exception):
                raise item
            else:
                yield item

    def _check_for_hangs(self) -> None:
        limit_s = self._settings.read_timeout_s
        for meter in self.meters:
            if 0 < meter.waiting_since_ns < time.perf_counter_ns() - limit_s * 1e9:
                raise StokerError(f"reading {meter.name} has hung for {limit_s:g} s (--read-timeout)")

    def _work(
        self, meter: Meter, work: Iterator[int], ready: "queue.Queue[list[Sample] | Exception | None]"
    ) -> None:
        try:
            with _naming(meter):
                samples = self._by_file(meter, work) if self._index is None else self._by_record(meter, work)
                for some in _batched(map(self._decode, samples) if self._decode else samples, self._handover):
                    ready.put(some)
                    if meter.stopped:
                        break
            ready.put(None)
        except Stopped:
            ready.put(None)
        except Exception as error:
            meter.waiting_since_ns = 0
            ready.put(error)

    def _by_file(self, meter: Meter, work: Iterator[int]) -> Iterator[Sample]:
        for number in work:
            name, size = self.files[number]
            file = meter.open(name)
            try:
                chunks = meter.chunks(file, 0, size)
                if self._format == "tfrecord":
                    for payload in tfrecord.records(chunks, self._keep):
                        yield name, payload
                else:
                    yield name, b"".join([bytes(chunk) for chunk in chunks if self._keep])
            finally:
                meter.close(file)

    def _by_record(self, meter: Meter, work: Iterator[int]) -> Iterator[Sample]:
        assert self._index is not None
        for row in work:
            number, start, end = self._index[row].tolist()
            meter.name = name = self.files[number].name
            file = self._open_files.get(number) or meter.open(name, random=True)
            shared = number < MAX_OPEN_FILES and self._open_files.setdefault(number, file) is file
            try:
                for payload in tfrecord.records(meter.chunks(file, start, end), self._keep, start):
                    yield name, payload
            finally:
                if not shared:
                    meter.close(file)


@contextlib.contextmanager
def _naming(meter: Meter) -> Iterator[None]:
    try:
        yield
    except tfrecord.Corrupt as error:
        raise StokerError(f"{meter.name}: {error}") from None
    except OSError as error:
        raise StokerError(f"cannot read {meter.name}: {error.strerror or error}") from None


def _shuffled(arrivals: Iterable[list[T]], buffer_size: int, rng: random.Random) -> Iterator[T]:
    buffer: list[T] = []
    for items in arrivals:
        if not buffer_size:
            yield from items
            continue
        for item in items:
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
