"""A loader decides which bytes of a rank's extents are asked for, in what order and sizes, and how many at once."""

import contextlib
import time
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from stoker.data import images
from stoker.data.formats.base import CannotSplit, FileFormat
from stoker.data.meter import Meter
from stoker.data.source import Corrupt, Extent, Source
from stoker.errors import SetupError, StokerError
from stoker.record import Settings

Sample = tuple[str, bytes]  # its file's name, and its content if that is kept
Batches = Generator[list[Sample], None, None]
Decode = Callable[[Sample], Sample]


class Loader:
    """Reads through `meters`, one for each thread. A subclass defines `batches`, with `order` and `note_read`.

    Without `keep`, samples are read and verified but their content is dropped. `decode` runs in the reading threads.
    With `at_random`, the kernel is told not to read ahead.
    """

    def __init__(
        self,
        source: Source,
        extents: Sequence[Extent],
        file_format: FileFormat,
        settings: Settings,
        keep: bool = False,
        decode: Decode | None = None,
        at_random: bool = False,
    ) -> None:
        self.source, self.format, self.settings = source, file_format, settings
        self.keep, self.decode, self.at_random = keep or decode is not None, decode, at_random
        self.meters = [Meter(source, settings.read_bytes) for _ in range(settings.read_threads)]
        self._take(extents)
        self.wait_s = 0.0  # that the consumer spent waiting for the threads
        self.index_bytes = 0
        self.priority: NDArray[np.float64] | None = None  # of each extent; the lowest are read first

    def _take(self, extents: Sequence[Extent]) -> None:
        self.extents = extents
        self.bytes_read_of, self.time_read_of = array("q", [0]) * len(extents), array("d", [0]) * len(extents)

    def batches(self, seed: Sequence[int]) -> Batches:
        """Yields one epoch: every sample once. Reading starts at the first batch, and stops when this is closed."""
        raise NotImplementedError

    def order(self, seed: Sequence[int]) -> NDArray[np.int64]:
        """Returns the numbers of the extents in the order for an epoch, which is random within each priority."""
        numbers = np.random.default_rng(seed).permutation(len(self.extents))
        return numbers if self.priority is None else numbers[self.priority[numbers].argsort(kind="stable")]

    def note_read(self, number: int, size_bytes: int) -> None:
        """Notes for the read history that this much has just been read from the start of an extent."""
        if size_bytes > self.bytes_read_of[number]:
            self.bytes_read_of[number] = size_bytes
        self.time_read_of[number] = time.time()

    @property
    def bytes(self) -> int:
        return sum(meter.bytes for meter in self.meters)

    def prepare(self, tick: Callable[[], None] = lambda: None) -> None:
        """Makes each sample an extent of its own, if they are to be read at random. This is no part of an epoch."""
        if self.settings.shuffle == "records" and self.format.holds_many_samples:
            rows = array("q")
            with ThreadPoolExecutor(len(self.meters)) as pool:
                for found, read_bytes in pool.map(self._find_samples, range(len(self.extents))):
                    rows += found
                    self.index_bytes += read_bytes
                    tick()
            self._take(_SampleExtents(self.extents, rows))
            self.at_random = True

    def _find_samples(self, number: int) -> tuple["array[int]", int]:
        extent, meter = self.extents[number], Meter(self.source, 4096)
        try:
            with naming_the_file(meter), contextlib.closing(meter.open(extent.name, random=True)) as file:
                starts = list(self.format.sample_offsets(meter, file, extent))
        except CannotSplit as error:
            raise SetupError(f"{error}, and cannot be read at random: use --shuffle files") from None
        rows = zip(starts, [*starts[1:], extent.end], strict=True)
        return array("q", [value for start, end in rows for value in (number, start, end)]), meter.bytes

    def stop(self) -> None:
        """Ends the epoch at each thread's next read. Any thread may call it."""
        for meter in self.meters:
            meter.stopped = True

    def check_for_hangs(self) -> None:
        limit_s = self.settings.read_timeout_s
        for meter in self.meters:
            if 0 < meter.waiting_since_ns < time.perf_counter_ns() - limit_s * 1e9:
                raise StokerError(f"reading {meter.name} has hung for {limit_s:g} s (--read-timeout)")


class _SampleExtents(Sequence[Extent]):
    """An extent for each sample, in 24 bytes."""

    def __init__(self, extents: Sequence[Extent], rows: "array[int]") -> None:
        self._extents, self._rows = extents, np.asarray(rows).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Extent:  # type: ignore[override]
        number, start, end = self._rows[row].tolist()
        return Extent(self._extents[number].name, start, end)


@contextlib.contextmanager
def naming_the_file(meter: Meter) -> Iterator[None]:
    try:
        yield
    except Corrupt as error:
        raise StokerError(f"{meter.name}: {error}") from None
    except OSError as error:
        raise StokerError(f"cannot read {meter.name}: {error.strerror or error}") from None


def image_decoder(file_format: FileFormat, image_size: int) -> Decode:
    def decode(sample: Sample) -> Sample:
        name, content = sample
        try:
            images.decode(file_format.image(content), image_size)
        except ValueError as error:
            raise StokerError(f"cannot decode an image in {name}: {error}") from None
        return name, b""

    return decode
