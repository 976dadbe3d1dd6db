"""Measures how much a storage's own counters grow during the epochs."""

from collections import Counter
from collections.abc import Callable


class EpochCounters:
    """The totals leave out the time between epochs, in which Stoker opens the files to evict them."""

    def __init__(self, read: Callable[[], dict[str, int]]) -> None:
        self._read = read
        self._before: dict[str, int] = {}
        self.totals: Counter[str] = Counter()

    def start(self) -> None:
        self._before = self._read()

    def stop(self) -> None:
        now = self._read()
        self.totals.update({name: now[name] - before for name, before in self._before.items() if name in now})
