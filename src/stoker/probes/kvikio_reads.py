"""Reads at random into GPU memory through KvikIO, where there is no gdsio, and prints gdsio's figures.

python -m stoker.probes.kvikio_reads write|direct|bounce GPU WORKERS FILE_BYTES TRANSFER_BYTES SECONDS
"""

import mmap
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import kvikio
import numpy


def _write(file_bytes: int, worker: int) -> None:
    with open(str(worker), "xb") as file:
        file.writelines(random.randbytes(1 << 20) for _ in range(file_bytes >> 20))
        file.flush()
        os.fsync(file.fileno())


def _reader(path: str, name: str, size: int) -> Callable[[int], int]:
    target = cupy.empty(size, "uint8")
    if path == "direct":
        # CuFile.read() would send small reads through the host without telling cuFile.
        return partial(kvikio.CuFile(name, "r").raw_read, target, size)
    # KvikIO's own compatibility mode would read through the page cache.
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECT)
    bounce = memoryview(mmap.mmap(-1, size))
    host = numpy.frombuffer(bounce, "uint8")
    cupy.cuda.runtime.hostRegister(host.ctypes.data, size, 0)

    def read(offset: int) -> int:
        count = os.preadv(descriptor, [bounce], offset)
        target.set(host)
        return count

    return read


def main(path: str, gpu: int, workers: int, file_bytes: int, size: int, seconds: int) -> None:
    together = threading.Barrier(workers)

    def work(worker: int) -> tuple[int, float, float]:
        with cupy.cuda.Device(gpu):
            try:
                read = _reader(path, str(worker), size)
                read(0)
            except BaseException:
                together.abort()
                raise
            try:
                together.wait()
            except threading.BrokenBarrierError:
                return 0, 0, 0  # the worker that failed says why
            reads, start = 0, time.monotonic()
            while (now := time.monotonic()) < start + seconds:
                if read(random.randrange(file_bytes // size) * size) != size:
                    raise OSError("a read came back short")
                reads += 1
            return reads, start, now

    with ThreadPoolExecutor(workers) as pool:
        if path == "write":
            list(pool.map(partial(_write, file_bytes), range(workers)))
            return
        counts, starts, ends = zip(*pool.map(work, range(workers)), strict=True)
    latency_s = (sum(ends) - sum(starts)) / sum(counts)
    print(
        f"DataSetSize: {sum(counts) * size >> 10}/{workers * file_bytes >> 10}(KiB) "
        f"Avg_Latency: {latency_s * 1e6:f} usecs total_time {max(ends) - min(starts):f} secs"
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
