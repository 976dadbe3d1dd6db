"""The way into kernel.c. Where that was not built, COMPILED is None and Python does the same work more slowly."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_ubyte, c_uint32, c_void_p
from importlib.util import find_spec

DONE, MORE, STOPPED, FILE_ENDED, WRONG_HEADER, WRONG_DATA = range(6)


class Counters(ctypes.Structure):
    """The histograms count by bit length: of nanoseconds, and of bytes less one."""

    _fields_ = [
        ("bytes", c_int64),
        ("read_ns", c_int64),
        ("waiting_since_ns", c_int64),  # 0 unless the storage has our request
        ("stopped", c_int64),
        ("sizes", c_int64 * 64),
        ("read_latency", c_int64 * 64),
        ("open_latency", c_int64 * 64),
        ("read_bytes", c_int64),
        ("scratch", c_void_p),
        ("offset", c_int64),
    ]
    __hash__ = object.__hash__


class Scan(ctypes.Structure):
    """How far a file of TFRecords has been verified."""

    _fields_ = [
        ("records", c_int64),
        ("offset", c_int64),
        ("taken", c_int64),
        ("max_record_bytes", c_int64),
        ("crc", c_uint32),
        ("header", c_ubyte * 12),
        ("footer", c_ubyte * 4),
    ]


def _load() -> ctypes.CDLL | None:
    found = find_spec("_stoker_kernel")
    if not found or not (library := ctypes.CDLL(found.origin)).prepare():
        return None
    library.crc32c.argtypes, library.crc32c.restype = [c_void_p, c_size_t, c_uint32], c_uint32
    library.read_file.argtypes = [POINTER(Counters), c_char_p, c_int64, c_int]
    library.read_on.argtypes = [POINTER(Counters), POINTER(Scan), c_int, c_int64, c_int64]
    library.scan_records.argtypes = [POINTER(Scan), c_void_p, c_int64]
    return library


COMPILED = _load()
