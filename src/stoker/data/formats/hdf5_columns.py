"""The reads that the HDF5 library makes for one row of a dataset, by how the dataset is stored."""

import math
import struct
import zlib
from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from stoker.data.meter import Meter
from stoker.data.source import Corrupt, File
from stoker.data.streams import MeteredFile

SIEVE_BYTES = 64 << 10  # that the library reads at least, from a contiguous dataset
HEAP_HEAD_BYTES = 4096
_COMPACT, _DEFLATE = 0, 1
_REFERENCE = struct.Struct(
    "<IQI"
)  # to a value of variable length: its length, its heap's offset, its number there


@dataclass
class Cached:
    """What the library has cached of a dataset. Only the latest read of its data is remembered."""

    start: int = 0
    end: int = 0
    content: bytes = b""  # of a dataset of references
    heap: int = 0
    index_nodes: set[int] = field(default_factory=set)


class Column(Protocol):
    def read(self, meter: Meter, file: File, row: int, cached: Cached) -> object: ...


class _Absent:
    """A dataset that was never written, or that lies in its own header."""

    def read(self, meter: Meter, file: File, row: int, cached: Cached) -> None:
        pass


@dataclass
class _Contiguous:
    offset: int
    row_bytes: int
    rows: int
    keep: bool

    def read(self, meter: Meter, file: File, row: int, cached: Cached) -> bytes:
        start = self.offset + row * self.row_bytes
        if not cached.start <= start <= cached.end - self.row_bytes:
            end = min(start + max(self.row_bytes, SIEVE_BYTES), self.offset + self.rows * self.row_bytes)
            cached.start, cached.end, cached.content = start, end, meter.read(file, start, end, self.keep)
        return cached.content[start - cached.start :][: self.row_bytes] if self.keep else b""


class _Chunked:
    """A chunk is read whole, unless it is uncompressed and larger than the library's cache."""

    def __init__(self, dataset: Any, source: MeteredFile, filters: list[int], keep: bool) -> None:
        self._rows, self._keep, self._deflated = dataset.chunks[0], keep, bool(filters)
        found = array("q")
        # The library has just read the node of its index that names the chunk.
        dataset.id.chunk_iter(
            lambda chunk: found.extend(
                [chunk.chunk_offset[0], chunk.byte_offset, chunk.size, *source.last_read]
            )
        )
        table = np.asarray(found).reshape(-1, 5)
        self._chunks = table[table[:, 0].argsort(kind="stable")]
        self._first_rows = self._chunks[:, 0].copy()
        cache_bytes = dataset.file.id.get_access_plist().get_cache()[2]
        self._whole = (
            bool(filters) or keep or math.prod(dataset.chunks) * dataset.dtype.itemsize <= cache_bytes
        )

    def read(self, meter: Meter, file: File, row: int, cached: Cached) -> bytes:
        first_row = row - row % self._rows
        if not (self._whole and cached.start <= row < cached.end):
            cached.start, cached.end, cached.content = first_row, first_row + self._rows, b""
            first, stop = self._first_rows.searchsorted([first_row, first_row + 1]).tolist()
            for _, start, size, node_start, node_end in self._chunks[first:stop].tolist():
                if node_start not in cached.index_nodes:
                    cached.index_nodes.add(node_start)
                    meter.read(file, node_start, node_end, keep=False)
                if not self._whole:
                    start, size = start + size // self._rows * (row - first_row), size // self._rows
                content = meter.read(file, start, start + size, self._keep)
                try:
                    cached.content = zlib.decompress(content) if content and self._deflated else content
                except zlib.error as error:
                    raise Corrupt(f"the chunk at offset {start} is corrupt: {error}") from None
        at = (row - first_row) * _REFERENCE.size
        return cached.content[at : at + _REFERENCE.size]


@dataclass
class _VariableLength:
    """A row is a reference into a heap, which is read whole: first its head, which gives its size."""

    references: _Contiguous | _Chunked
    base_offset: int
    file_bytes: int

    def read(self, meter: Meter, file: File, row: int, cached: Cached) -> None:
        reference = self.references.read(meter, file, row, cached)
        heap = _REFERENCE.unpack(reference)[1] if reference else 0
        if heap and heap != cached.heap:
            cached.heap, start = heap, self.base_offset + heap
            head = meter.read(
                file, min(start, self.file_bytes), min(start + HEAP_HEAD_BYTES, self.file_bytes)
            )
            if not head.startswith(b"GCOL"):
                raise Corrupt(f"the heap at offset {start} is corrupt")
            meter.read(file, start + len(head), start + int.from_bytes(head[8:16], "little"), keep=False)


def column_of(dataset: Any, source: MeteredFile) -> Column | None:
    """Returns None for a dataset that only the library can follow."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(number)[0] for number in range(properties.get_nfilters())]
    variable = dataset.dtype.hasobject
    if variable and not (
        "vlen" in (dataset.dtype.metadata or {}) and dataset.ndim == 1 and filters in ([], [_DEFLATE])
    ):
        return None
    stored: _Contiguous | _Chunked
    if dataset.chunks:
        stored = _Chunked(dataset, source, filters, variable)
    elif properties.get_layout() == _COMPACT or not dataset.id.get_storage_size():
        return _Absent()
    else:
        rows = len(dataset)
        stored = _Contiguous(dataset.id.get_offset(), dataset.id.get_storage_size() // rows, rows, variable)
    return _VariableLength(stored, dataset.file.userblock_size, source.seek(0, 2)) if variable else stored
