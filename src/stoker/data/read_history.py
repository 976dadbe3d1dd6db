"""Files for each trial: those not yet read, and when they run out, those read longest ago."""

import random
from dataclasses import replace

from stoker.data.listing import Listing
from stoker.data.source import ListedFile


class ReadHistory:
    def __init__(self, listing: Listing, seed: int) -> None:
        self._listing = listing
        self._files = random.Random(seed).sample(listing.files, len(listing.files))
        self._next = 0  # counts on past the end
        self._taken: list[
            tuple[int, int]
        ] = []  # for each trial, where its files end and the bytes that it read

    def take(self, at_least_files: int, at_least_bytes: float) -> tuple[Listing, int | None]:
        """Also gives the bytes read since any of these files was last read, or None if none has been."""
        count, size = len(self._files), 0
        files: list[ListedFile] = []
        while len(files) < count and (len(files) < at_least_files or size < at_least_bytes):
            files.append(self._files[(self._next + len(files)) % count])
            size += files[-1].size
        self._next += len(files)
        last_lap = self._next - count  # the files up to here are now on their second reading
        starts = [0, *(end for end, _ in self._taken)]
        since = sum(read for start, (_, read) in zip(starts, self._taken, strict=False) if start >= last_lap)
        return replace(self._listing, files=sorted(files)), since if last_lap > 0 else None

    def done(self, read_bytes: int) -> None:
        self._taken.append((self._next, read_bytes))
