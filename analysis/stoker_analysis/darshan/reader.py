"""Reads one log into arrays.

This calls Darshan's C library through PyDarshan's bindings. PyDarshan's own wrappers take an error for the
end of the records, and make a dictionary of every DXT segment.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from darshan.backend import cffi_backend as backend
from numpy.lib.recfunctions import repack_fields
from numpy.typing import NDArray

from stoker.errors import SetupError
from stoker_analysis.darshan.header import DAMAGED

Array = NDArray[Any]
T = TypeVar("T")
ffi, library = backend.ffi, backend.libdutil

SIZE_COUNTERS = [name for name in backend.counter_names("POSIX") if name.startswith("POSIX_SIZE_READ")]
_POSIX = np.dtype(
    [("id", "u8"), ("rank", "i8")]
    + [(name, "i8") for name in backend.counter_names("POSIX")]
    + [(name, "f8") for name in backend.fcounter_names("POSIX")]
)
_KEPT = ["id", "rank", *SIZE_COUNTERS] + [
    f"POSIX_{name}"
    for name in (
        *("OPENS", "READS", "WRITES", "BYTES_READ", "BYTES_WRITTEN", "MAX_BYTE_READ", "SEQ_READS"),
        *("CONSEC_READS", "SLOWEST_RANK", "SLOWEST_RANK_BYTES", "F_SLOWEST_RANK_TIME"),
        *("F_READ_TIME", "F_WRITE_TIME", "F_META_TIME", "F_READ_START_TIMESTAMP", "F_READ_END_TIMESTAMP"),
        *("F_WRITE_START_TIMESTAMP", "F_WRITE_END_TIMESTAMP"),
    )
]
_SEGMENT = np.dtype(
    {
        "names": ["length", "start", "end"],
        "formats": ["i8", "f8", "f8"],
        "offsets": [8, 16, 24],
        "itemsize": ffi.sizeof("struct segment_info"),
    }
)
SPAN = np.dtype([("rank", "i4"), ("write", "?"), ("start", "f8"), ("end", "f8"), ("bytes", "f8")])
_MOST_RANKS = 1 << 24
_KNOWN_VERSIONS = {"LUSTRE": 2, "HEATMAP": 1, "DXT_POSIX": 1}  # the newest that PyDarshan 3.5 reads


@dataclass(frozen=True)
class Log:
    name: str
    ranks: int
    start_s: float
    run_s: float | None  # None in what a killed job left behind
    command: str
    modules: list[str]
    skipped_modules: list[str]
    partial: bool
    posix: Array  # a row for each file and rank; rank -1 stands for all
    names: dict[int, str]
    mounts: dict[str, str]
    osts: dict[int, list[int]]
    hosts: dict[int, str]
    spans: Array  # of SPAN: bytes that moved between two times
    spans_source: str


def _text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def _records(log: Any, module: str, struct: str) -> Iterator[Any]:
    """Yields a module's records. Each is valid only until the next, and the library needs all of them to be read."""
    if not (found := backend.log_get_modules(log).get(module)):
        return
    pointer = ffi.new("void **")
    while status := library.darshan_log_get_record(log["handle"], found["idx"], pointer):
        if status < 0:
            raise SetupError(DAMAGED)
        yield ffi.cast(f"struct {struct} *", pointer[0])
        library.darshan_free(pointer[0])
        pointer[0] = ffi.NULL


def _names(log: Any) -> dict[int, str]:
    records, count = ffi.new("struct darshan_name_record **"), ffi.new("int *", -1)
    library.darshan_log_get_name_records(log["handle"], records, count)
    if count[0] < 0:
        log["handle"] = ffi.NULL  # the library has closed it
        raise SetupError(DAMAGED)
    names = {}
    for record in records[0][0 : count[0]]:
        names[record.id] = _text(record.name)
        library.darshan_free(record.name)
    library.darshan_free(records[0])
    return names


def _mounts(log: Any) -> dict[str, str]:
    mounts, count = ffi.new("struct darshan_mnt_info **"), ffi.new("int *")
    library.darshan_log_get_mounts(log["handle"], mounts, count)
    found = {_text(mounts[0][index].mnt_path): _text(mounts[0][index].mnt_type) for index in range(count[0])}
    library.darshan_free(mounts[0])
    return found


def _posix(log: Any) -> Array:
    records = (ffi.buffer(record)[:] for record in _records(log, "POSIX", "darshan_posix_file"))
    parts = [repack_fields(np.empty(0, _POSIX)[_KEPT])]
    while chunk := b"".join(islice(records, 10_000)):
        parts.append(repack_fields(np.frombuffer(chunk, _POSIX)[_KEPT]))
    return np.concatenate(parts)


def _spans(rank: Any, write: Any, start: Array, end: Array, size: Array) -> Array:
    spans = np.empty(len(size), SPAN)
    for field, values in zip(
        ("rank", "write", "start", "end", "bytes"), (rank, write, start, end, size), strict=True
    ):
        spans[field] = values
    kept: Array = spans[(size > 0) & np.isfinite(start + end)]
    return kept


def _osts(log: Any) -> dict[int, list[int]]:
    return {
        record.base_rec.id: [ost for ost in ffi.unpack(record.ost_ids, record.num_stripes) if ost >= 0]
        for record in _records(log, "LUSTRE", "darshan_lustre_record")
        if record.num_stripes > 0
    }


def _heat_map(log: Any, names: dict[int, str]) -> list[Array]:
    parts = []
    for record in _records(log, "HEATMAP", "darshan_heatmap_record"):
        if names.get(record.base_rec.id) == "heatmap:POSIX":
            edges = np.arange(record.nbins + 1) * record.bin_width_seconds
            for write, bins in enumerate((record.read_bins, record.write_bins)):
                size = np.frombuffer(ffi.buffer(bins, 8 * record.nbins), "i8")
                parts.append(_spans(record.base_rec.rank, write, edges[:-1], edges[1:], size))
    return parts


def _dxt(log: Any, keep_segments: bool) -> tuple[dict[int, str], list[Array]]:
    hosts, parts = {}, []
    for record in _records(log, "DXT_POSIX", "dxt_file_record"):
        hosts[record.base_rec.rank] = _text(record.hostname)
        if keep_segments:
            count = record.write_count + record.read_count
            found = np.frombuffer(ffi.buffer(record + 1, count * _SEGMENT.itemsize), _SEGMENT)
            write = np.arange(count) < record.write_count
            parts.append(_spans(record.base_rec.rank, write, found["start"], found["end"], found["length"]))
    return hosts, parts


def _first_to_last(posix: Array) -> list[Array]:
    return [
        _spans(
            posix["rank"],
            verb == "WRITE",
            posix[f"POSIX_F_{verb}_START_TIMESTAMP"],
            posix[f"POSIX_F_{verb}_END_TIMESTAMP"],
            posix[counter],
        )
        for verb, counter in (("READ", "POSIX_BYTES_READ"), ("WRITE", "POSIX_BYTES_WRITTEN"))
    ]


def _read(log: Any, name: str) -> Log:
    job, run_s, command = ffi.new("struct darshan_job *"), ffi.new("double *"), ffi.new("char[]", 8192)
    if library.darshan_log_get_job(log["handle"], job) < 0 or not 0 < job.nprocs <= _MOST_RANKS:
        raise SetupError(DAMAGED)
    library.darshan_log_get_job_runtime(log["handle"], job[0], run_s)
    library.darshan_log_get_exe(log["handle"], command)
    modules, mounts, names, posix = backend.log_get_modules(log), _mounts(log), _names(log), _posix(log)
    skipped = []

    def optional(module: str, read: Callable[[], T], otherwise: T) -> T:
        """Reads a module, and skips it if its version is too new, so that the totals can still be given."""
        try:
            return read()
        except SetupError:
            if modules[module]["ver"] <= _KNOWN_VERSIONS[module]:
                raise
            skipped.append(module)
            return otherwise

    osts: dict[int, list[int]] = optional("LUSTRE", lambda: _osts(log), {})
    heat_map: list[Array] = optional("HEATMAP", lambda: _heat_map(log, names), [])
    untraced: tuple[dict[int, str], list[Array]] = ({}, [])
    hosts, segments = optional("DXT_POSIX", lambda: _dxt(log, keep_segments=not heat_map), untraced)
    spans = np.concatenate(heat_map or segments or _first_to_last(posix))
    source = "each file's first and last access"
    if segments:
        source = "an incomplete DXT trace" if modules["DXT_POSIX"]["partial_flag"] else "the DXT trace"
    ranks = np.concatenate([posix["rank"], spans["rank"]])
    times = posix["POSIX_F_READ_TIME"] + posix["POSIX_F_WRITE_TIME"] + posix["POSIX_F_META_TIME"]
    if ((ranks < -1) | (ranks >= job.nprocs)).any() or not np.isfinite(times).all():
        raise SetupError(DAMAGED)
    return Log(
        name=name,
        ranks=job.nprocs,
        start_s=job.start_time_sec + job.start_time_nsec / 1e9,
        run_s=run_s[0] if run_s[0] >= 0 else None,
        command=_text(command).strip(),
        modules=list(modules),
        skipped_modules=skipped,
        partial="POSIX" in modules and modules["POSIX"]["partial_flag"],
        posix=posix,
        names=names,
        mounts=mounts,
        osts=osts,
        hosts=hosts,
        spans=spans,
        spans_source="the heat map" if heat_map else source,
    )


def read_log(path: Path, name: str) -> Log:
    log = {"handle": library.darshan_log_open(os.fsencode(path)), "modules": None}
    try:
        if not log["handle"]:
            raise SetupError(DAMAGED)
        return _read(log, name)
    finally:
        if log["handle"]:
            library.darshan_log_close(log["handle"])
