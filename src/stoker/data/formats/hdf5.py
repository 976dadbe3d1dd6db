"""HDF5 files. A sample is one row of each dataset, among those of the length that holds the most data.

h5py reads with one lock held, so threads could not read at once through it. It finds where the rows are, and
hdf5_columns.py then asks for the bytes that it would.
"""

import io
import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.random import Generator

from stoker.data.formats.hdf5_columns import Cached, Column, column_of
from stoker.data.formats.table import Layout, Table
from stoker.data.manifest import Recipe
from stoker.data.meter import Meter
from stoker.data.source import Corrupt, File
from stoker.data.streams import MeteredFile
from stoker.errors import SetupError

MAGIC = b"\x89HDF\r\n\x1a\n"
KEPT_BYTES = 8 << 20  # of rows that are decoded at once
MAX_OPEN_FILES = 256  # whose caches a thread remembers


class _LoggedFile(MeteredFile):
    log: list[tuple[int, int]] | None = None

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        size = super().readinto(buffer)
        if self.log is not None:
            self.log.append(self.last_read)
        return size


@dataclass
class _Opened:
    """What the library holds for a file that one thread has open."""

    file: File
    caches: dict[str, Cached] = field(default_factory=dict)


def _datasets_in(root: Any) -> list[Any]:
    """Leaves out those whose data is in other files, which are read as datasets of their own."""
    found: list[Any] = []
    root.visititems(lambda _, item: found.append(item))
    return [each for each in found if getattr(each, "shape", None) and not (each.is_virtual or each.external)]


def _of_samples(datasets: list[Any], name: str, file_bytes: int) -> list[Any]:
    """Returns the datasets of the length that holds the most data."""
    in_heaps = max(0, file_bytes - sum(each.nbytes for each in datasets))
    references = sum(each.size for each in datasets if each.dtype.hasobject) or 1
    by_length: Counter[int] = Counter()
    for each in datasets:
        by_length[len(each)] += each.nbytes + each.dtype.hasobject * in_heaps * each.size // references
    rows, size = max(by_length.items(), key=lambda item: item[1], default=(0, 0))
    if size < by_length.total() / 2:
        shapes = ", ".join(f"{each.name} {each.shape}" for each in datasets[:4])
        raise SetupError(
            f"{name}: a sample must be one row of each dataset, but no length holds half of the data ({shapes}...)"
        )
    return [each for each in datasets if len(each) == rows > 0]


class _Rows(Layout):
    def __init__(self, meter: Meter, file: File, name: str) -> None:
        self._name, self.size = name, file.size()
        source = _LoggedFile(meter, file, self.size)
        self._metadata = source.log = []
        with self._library(source) as root:
            chosen = _of_samples(_datasets_in(root), name, self.size)
            self.rows = len(chosen[0]) if chosen else 0
            source.log = None
            self._columns: dict[str, Column | None] = {each.name: column_of(each, source) for each in chosen}

    @contextmanager
    def _library(self, source: MeteredFile) -> Iterator[Any]:
        h5py = FORMAT.library("h5py")
        try:
            with h5py.File(source, "r") as root:
                yield root
        except (OSError, RuntimeError, KeyError, ValueError, OverflowError) as error:
            if getattr(error, "errno", None):
                raise
            if "truncated file" in str(error):
                raise Corrupt(f"truncated at offset {self.size}: {error}") from None
            if "plugin" in str(error) or "not registered" in str(error):
                raise SetupError(
                    f"{self._name} is compressed by a plugin, so its samples can be read but not checked: {error}"
                ) from None
            raise Corrupt(f"corrupt at or after offset {source.last_read[0]}: {error}") from None

    def read(self, meter: Meter, file: File, rows: range, keep: bool) -> Iterator[bytes]:
        columns = {name: column for name, column in self._columns.items() if column}
        if keep or len(columns) < len(self._columns):
            yield from self._decoded(meter, file, rows, keep)
            return
        caches = self._caches(meter, file)
        for row in rows:
            for name, column in columns.items():
                column.read(meter, file, row, caches[name])
            yield b""

    def _caches(self, meter: Meter, file: File) -> dict[str, Cached]:
        """Makes the small reads of an open, one after another, unless this thread has the file open."""
        opened = meter.open_files.get(self._name)
        if not opened or opened.file is not file:
            for start, end in self._metadata:
                meter.read(file, start, end, keep=False)
            if len(meter.open_files) >= MAX_OPEN_FILES:
                meter.open_files.clear()
            opened = meter.open_files[self._name] = _Opened(file, {name: Cached() for name in self._columns})
        caches: dict[str, Cached] = opened.caches
        return caches

    def _decoded(self, meter: Meter, file: File, rows: range, keep: bool) -> Iterator[bytes]:
        """Yields each row as a pickled dict."""
        at_once = max(1, KEPT_BYTES * self.rows // self.size)
        with self._library(MeteredFile(meter, file, self.size)) as root:
            datasets = {name: root[name] for name in self._columns}
            for first in range(rows.start, rows.stop, at_once):
                some = [dataset[first : min(first + at_once, rows.stop)] for dataset in datasets.values()]
                for values in zip(*some, strict=True):
                    yield pickle.dumps(dict(zip(datasets, values, strict=True))) if keep else b""


class Hdf5(Table):
    title = "HDF5"
    extensions = ("h5", "hdf5", "he5")
    package = "h5py"

    def starts_like(self, head: memoryview) -> bool:
        return head[: len(MAGIC)] == MAGIC

    def layout(self, meter: Meter, file: File, name: str) -> Layout:
        return _Rows(meter, file, name)

    def make_sample(self, recipe: Recipe, size_bytes: int, rng: Generator) -> bytes:
        return rng.bytes(recipe.sample_bytes)  # all rows are of one size

    def file_content(self, samples: Iterable[bytes]) -> list[bytes]:
        remaining, content = iter(samples), io.BytesIO()
        with self.library("h5py").File(content, "w") as root:
            row_bytes = len(first := next(remaining))
            records = root.create_dataset(
                "records", (0, row_bytes), np.uint8, maxshape=(None, row_bytes), chunks=(1, row_bytes)
            )
            for row, sample in enumerate(itertools.chain([first], remaining)):
                records.resize(row + 1, axis=0)
                records[row] = np.frombuffer(sample, np.uint8)
        return [content.getvalue()]


FORMAT = Hdf5()
