"""One thread's way to the storage: every open and read is counted and timed."""

import builtins
import mmap
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter_ns

from stoker.data.source import Corrupt, File, Source
from stoker.data.sources.posix import ALIGNMENT


class Stopped(Exception):
    """The epoch ended early."""


class Meter:
    """The histograms count by bit length: of nanoseconds, and of bytes less one."""

    def __init__(self, source: Source, read_bytes: int) -> None:
        self.bytes = self.samples = self.read_ns = 0
        self.sizes, self.read_latency, self.open_latency = [0] * 64, [0] * 64, [0] * 64
        self.name = ""  # the file in hand
        self.waiting_since_ns = 0  # 0 unless the storage has our request
        self.stopped = False
        self._source = source
        self._read_bytes = read_bytes
        self._scratch = memoryview(mmap.mmap(-1, read_bytes + 2 * ALIGNMENT, flags=mmap.MAP_PRIVATE))
        self._pool = ThreadPoolExecutor(source.reads_ahead) if source.reads_ahead else None

    def open(self, name: str, random: bool = False) -> File:
        self.name = name
        self.waiting_since_ns = start = perf_counter_ns()
        file = self._source.open(name, random)
        self.open_latency[(perf_counter_ns() - start).bit_length()] += 1
        self.waiting_since_ns = 0
        return file

    def close(self, file: File) -> None:
        """Closes the file. On a network or FUSE mount that is a request too, and can hang."""
        self.waiting_since_ns = perf_counter_ns()
        file.close()
        self.waiting_since_ns = 0

    def chunks(self, file: File, offset: int, end: int) -> Iterator[memoryview]:
        """Yields the range in chunks. Each lasts until the next is asked for. Nothing past `end` is read."""
        ahead = self._read_ahead(self._pool, file, offset, end) if self._pool else None
        read, most, scratch = file.read, self._read_bytes, self._scratch
        while offset < end:
            if self.stopped:
                raise Stopped
            self.waiting_since_ns = start = perf_counter_ns()
            if ahead:
                chunk, elapsed_ns = next(ahead)
            else:
                chunk = read(offset, most if offset + most < end else end - offset, scratch)
                elapsed_ns = perf_counter_ns() - start
            self.waiting_since_ns = 0
            if not (size := len(chunk)):
                raise Corrupt(f"truncated at offset {offset}: it had {end} bytes or more when it was listed")
            self.bytes += size
            self.read_ns += elapsed_ns
            self.sizes[(size - 1).bit_length()] += 1
            self.read_latency[elapsed_ns.bit_length()] += 1
            offset += size
            yield chunk

    def read(self, file: File, offset: int, end: int, keep: bool = True) -> builtins.bytes:
        """Reads the whole range, and returns it or, without `keep`, b""."""
        if keep:
            return b"".join(map(bytes, self.chunks(file, offset, end)))
        for _ in self.chunks(file, offset, end):
            pass
        return b""

    def _read_ahead(
        self, pool: ThreadPoolExecutor, file: File, offset: int, end: int
    ) -> Iterator[tuple[memoryview, int]]:
        def timed(at: int) -> tuple[memoryview, int]:
            size, start = min(self._read_bytes, end - at), perf_counter_ns()
            chunk = file.read(at, size, self._scratch)
            if len(chunk) < size:
                raise Corrupt(f"truncated at offset {at + len(chunk)}: it had {end} bytes when it was listed")
            return chunk, perf_counter_ns() - start

        if end - offset <= self._read_bytes:
            yield timed(offset)
            return
        in_flight: deque[Future[tuple[memoryview, int]]] = deque()
        for at in range(offset, end, self._read_bytes):
            in_flight.append(pool.submit(timed, at))
            if len(in_flight) == self._source.reads_ahead:
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()
