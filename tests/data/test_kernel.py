"""The compiled kernel gives the same results as the Python that it stands in for."""

import platform
import random

import pytest
from fastcrc.crc32 import iscsi
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.data import kernel
from stoker.data.formats import tfrecord
from stoker.data.meter import Meter, Stopped
from stoker.data.source import Corrupt, Extent, Place, connect

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    assert kernel.COMPILED
    return tmp_path_factory.mktemp("kernel")


def both_ways(folder, read_bytes, read):
    """What `read` gave or raised, and what was counted, with the kernel and without."""
    for compiled in (kernel.COMPILED, None):
        meter, given = Meter(connect(Place(url=str(folder))), read_bytes), []
        meter.compiled, meter.samples_at_once = compiled, 3
        try:
            for each in read(meter):
                given.append(each)
        except (Corrupt, OSError, Stopped) as error:
            given.append((type(error), getattr(error, "errno", None) or str(error)))
        yield given, meter.bytes, list(meter.sizes), sum(meter.read_latency), sum(meter.open_latency)


def test_the_checksum_is_crc32c_at_every_length_and_alignment(folder):
    content = random.Random(0).randbytes(200_000)
    for size in [*range(800), *range(47_000, 47_300), 199_000]:
        piece = content[size % 7 : size % 7 + size]
        assert kernel.COMPILED.crc32c(piece, size, size) == iscsi(piece, size)


@settings(max_examples=400)
@given(
    payloads=st.lists(st.binary(max_size=500), min_size=1, max_size=8),
    read_bytes=st.integers(12, 700),
    damage=st.sampled_from(["none", "flipped", "cut", "shrunk"]),
    data=st.data(),
)
def test_records_and_their_damage_are_found_alike(folder, payloads, read_bytes, damage, data):
    content = bytearray(b"".join(map(tfrecord.frame, payloads)))
    at, listed_bytes = data.draw(st.integers(0, len(content) - 1)), len(content)
    content[at] ^= damage == "flipped"
    (folder / "file").write_bytes(content[:at] if damage in ("cut", "shrunk") else content)
    extent = Extent("file", 0, at if damage == "cut" else listed_bytes)

    def read(meter):
        file = meter.open("file")
        try:
            yield from tfrecord.FORMAT.samples(meter, file, extent, False)
        finally:
            file.close()

    compiled, plain = both_ways(folder, read_bytes, read)
    if damage in ("none", "cut"):
        assert compiled == plain
    else:  # Python sees a wrong checksum only with the next header, which may take another read
        assert compiled[0][-1] == plain[0][-1]
    assert (compiled[0] == [b""] * len(payloads)) == (damage == "none")


@pytest.mark.parametrize(
    ("extent", "stopped", "error"),
    [
        (("whole", 0, 2500), False, None),
        (("whole", 700, 1700), False, None),
        (("whole", 0, 0), False, None),
        (("whole", 0, 2600), False, Corrupt),
        (("gone", 0, 10), False, FileNotFoundError),
        ((".", 0, 10), False, IsADirectoryError),
        (("whole", 0, 2500), True, Stopped),
    ],
)
def test_whole_files_are_read_alike(folder, extent, stopped, error):
    (folder / "whole").write_bytes(bytes(2500))

    def read(meter):
        meter.stopped = stopped
        yield meter.read_file(Extent(*extent), False)

    compiled, plain = both_ways(folder, 1000, read)
    assert compiled == plain and (compiled[0][0][0] if error else None) == error
