"""Chooses files for each trial: those not yet read, and when they run out, those read longest ago."""

import numpy as np

from stoker.data.catalog import Catalog


class ReadHistory:
    def __init__(self, catalog: Catalog, seed: int) -> None:
        self._catalog = catalog
        self._order = np.random.default_rng(seed).permutation(catalog.files)
        self._sizes = np.concatenate([catalog.sizes(part) for part in catalog.parts])[self._order]
        self._next = 0  # a place in the order, which counts on past its end
        self._trials: list[tuple[int, int]] = []  # where each one's files end, and the bytes that it read

    def take(self, at_least_files: int, at_least_bytes: float) -> tuple[Catalog, int | None]:
        """Returns the files, and the bytes read since any of them was last read, or None if none has been."""
        files = self._catalog.files
        enough = int(np.searchsorted(np.roll(self._sizes, -self._next).cumsum(), at_least_bytes)) + 1
        count = min(files, max(at_least_files, enough))
        numbers = self._order.take(np.arange(self._next, self._next + count) % files)
        chosen = self._catalog.subset(numbers, f"trial-{self._next}")
        self._next += count
        last_lap = self._next - files  # the files up to here are now on their second reading
        starts = [0, *(end for end, _ in self._trials)]
        since = sum(read for start, (_, read) in zip(starts, self._trials, strict=False) if start >= last_lap)
        return chosen, since if last_lap > 0 else None

    def done(self, read_bytes: int) -> None:
        self._trials.append((self._next, read_bytes))
