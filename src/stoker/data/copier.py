"""One node's part in staging: find what is there already, copy the rest, and read it back."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

from crc32c import crc32c

from stoker.data import cache, watchdog
from stoker.data.formats.tfrecord import Corrupt
from stoker.data.meter import Meter
from stoker.data.source import ListedFile, Place, Repeatable, connect
from stoker.data.sources import posix
from stoker.errors import SetupError, StokerError
from stoker.log import Every

LEDGERS = ".staged"  # in a folder that is kept: the checksums of the files that are whole
LEDGER_EVERY_S = 30


class Copier:
    """`writer` names this job and node. `tick` is called twice a second with the bytes read so far."""

    def __init__(
        self,
        origin: Place,
        target: Place,
        files: Sequence[ListedFile],
        writer: str,
        by_checksum: bool,
        timeout_s: float,
        tick: Callable[[int], None],
    ) -> None:
        self.missing = files
        self.source = connect(origin)
        self.destination = connect(target.with_changes(options={**target.options, "writer": writer}))
        self._target, self._writer, self._by_checksum = target, writer, by_checksum
        self._timeout_s, self._tick = timeout_s, tick
        self._checksums: dict[str, int] = {}
        self._unsaved: list[str] | None = None  # None where no ledger is kept
        self._saving, self._save_every = threading.Lock(), Every(LEDGER_EVERY_S)

    def resume(self) -> None:
        """Leaves in `missing` the files that no earlier job copied, or that have changed since."""
        self._unsaved = []
        self._checksums = watchdog.within(self._timeout_s, f"reading {self._target.url}", self._ledgers)
        whole = set()

        def look(meter: Meter, entry: ListedFile) -> None:
            with suppress(OSError, Corrupt):
                self._read_back(meter, entry)
                whole.add(entry)

        self._on_target([entry for entry in self.missing if entry.name in self._checksums], look)
        self.missing = [entry for entry in self.missing if entry not in whole]

    def copy(self) -> None:
        def doing(name: str) -> str:
            return f"staging {name} to {self._target.url}"

        try:
            watchdog.each_file(self.source, self.missing, self._copy, doing, self._timeout_s, self._tick)
        finally:
            with suppress(OSError, StokerError):  # without it the next job only copies more
                watchdog.within(watchdog.STOP_GRACE_S, "", self._save_ledger)
        if not self._target.scheme:
            posix.flush(self._target.url)

    def verify(self) -> None:
        self._on_target(self.missing, self._read_back)

    def _copy(self, meter: Meter, entry: ListedFile) -> None:
        checksum = 0

        def chunks() -> Iterator[memoryview]:
            nonlocal checksum
            checksum = 0
            with closing(meter.open(entry.name)) as file:
                for chunk in meter.chunks(file, 0, entry.size):
                    checksum = crc32c(chunk, checksum)
                    yield chunk

        self.destination.write(entry.name, Repeatable(chunks))
        self._checksums[entry.name] = checksum
        if self._unsaved is not None:
            self._unsaved.append(entry.name)
            if self._save_every.due():
                self._save_ledger()

    def _on_target(self, files: Sequence[ListedFile], work: Callable[[Meter, ListedFile], None]) -> None:
        def doing(name: str) -> str:
            return f"verifying {name} in {self._target.url}"

        watchdog.each_file(self.destination, files, work, doing, self._timeout_s, self._tick)

    def _read_back(self, meter: Meter, entry: ListedFile) -> None:
        if self._by_checksum and not self._target.scheme:
            cache.evict([f"{self._target.url}/{entry.name}"])  # or this would verify the node's memory
        checksum = 0
        with closing(meter.open(entry.name)) as file:
            for chunk in meter.chunks(file, 0 if self._by_checksum else entry.size - 1, entry.size):
                checksum = crc32c(chunk, checksum)
        if self._by_checksum and checksum != self._checksums[entry.name]:
            raise Corrupt("it reads back with another checksum than it was written with: check the storage")

    def _save_ledger(self) -> None:
        with self._saving:
            if self._unsaved:
                names = [self._unsaved.pop() for _ in range(len(self._unsaved))]
                content = json.dumps({name: self._checksums[name] for name in names}).encode()
                self.destination.write(
                    f"{LEDGERS}/{time.time_ns()}{self._writer}.json", [memoryview(content)]
                )

    def _ledgers(self) -> dict[str, int]:
        source, found = connect(self._target / LEDGERS), {}
        meter = Meter(source, watchdog.FILE_BYTES)
        with suppress(SetupError):  # there is none yet
            for name, size in sorted(source.list()):
                with suppress(OSError, ValueError, TypeError, Corrupt), closing(meter.open(name)) as file:
                    found.update(json.loads(b"".join(map(bytes, meter.chunks(file, 0, size)))))
        return found
