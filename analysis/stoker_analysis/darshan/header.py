"""Checks a file before Darshan's library gets it, because the library would report a bad one as empty."""

import gzip
import shutil
import struct
import zlib
from pathlib import Path

from stoker.errors import SetupError

DAMAGED = (
    "a damaged Darshan log, or one newer than the installed PyDarshan. Copy it again, or upgrade PyDarshan"
)
_MAGIC = 6567223
_HEAD_BYTES = 2048
_CHUNK_BYTES = 16 << 10
_ZLIB = 0


def _regions(head: bytes) -> list[tuple[int, int]]:
    """Returns the start and the length of the names and of each module, as `struct darshan_header` lays them out."""
    if not head:
        raise SetupError("an empty file. Darshan leaves one when the job dies while it writes the log")
    order = next((order for order in "<>" if head[8:16] == struct.pack(f"{order}q", _MAGIC)), None)
    if not order:
        raise SetupError("not a Darshan log, nor a record.json")
    version = head[:8].partition(b"\0")[0].decode(errors="replace")
    if not version.startswith("3."):
        raise SetupError(f"a Darshan log of format {version}; only 3.x can be read")
    offset, regions = (32, 65) if version >= "3.41" else (24, 17)
    if len(head) < offset + 16 * regions:
        return [(0, offset + 16 * regions)]
    return list(struct.iter_unpack(f"{order}QQ", head[offset : offset + 16 * regions]))


def _whole_streams(path: Path, start: int, length: int) -> bool:
    """Checks that each rank's zlib stream is complete. The library takes a broken one for the end of the records."""
    stream = None
    with path.open("rb") as file:
        file.seek(start)
        for left in range(length, 0, -_CHUNK_BYTES):
            data = file.read(min(left, _CHUNK_BYTES))
            while data:
                stream = stream or zlib.decompressobj()
                try:
                    stream.decompress(data)
                except zlib.error:
                    return False
                data, stream = stream.unused_data, None if stream.eof else stream
    return stream is None


def checked_log(path: Path, scratch: Path) -> Path:
    """Checks a log, and returns its path, or that of a copy in `scratch` if it was gzipped."""
    try:
        if path.exists() and not path.is_file():
            raise SetupError("not a plain file")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"\x1f\x8b"):
            with gzip.open(path) as packed, (scratch / "log").open("wb") as plain:
                _regions(head := packed.read(_HEAD_BYTES))
                plain.write(head)
                shutil.copyfileobj(packed, plain)
            path = scratch / "log"
        regions, size = _regions(head), path.stat().st_size
        stated = max((start + length for start, length in regions if length), default=0)
        if (
            size >= stated
            and head[16] == _ZLIB
            and not all(_whole_streams(path, *each) for each in regions if each[1])
        ):
            raise SetupError(DAMAGED)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise SetupError("a truncated or damaged gzip file. Copy it again") from None
    except OSError as error:
        raise SetupError(error.strerror) from None
    if size < stated:
        raise SetupError(f"a truncated Darshan log: {size:,} bytes of at least {stated:,}. Copy it again")
    return path
