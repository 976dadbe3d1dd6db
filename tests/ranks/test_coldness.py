import threading
from types import SimpleNamespace

import pytest

from stoker.errors import StokerError
from stoker.ranks import coldness


def test_a_flush_may_outlast_the_time_limit_unless_the_storage_stops_answering(tmp_path, monkeypatch):
    rank, asked, released = object.__new__(coldness.Coldness), [], threading.Event()
    rank._data = SimpleNamespace(url="the data")
    rank._plan = SimpleNamespace(settings=SimpleNamespace(read_timeout_s=0.5))
    monkeypatch.setattr(coldness.posix, "flush", lambda _: released.wait(30))
    monkeypatch.setattr(coldness.os, "statvfs", lambda _: asked.append(1) or (asked[2:] and released.set()))
    rank._flush(str(tmp_path))
    assert len(asked) >= 3

    released.clear()
    monkeypatch.setattr(coldness.os, "statvfs", lambda _: released.wait(30))
    with pytest.raises(StokerError, match="looking at the files of the data has hung"):
        rank._flush(str(tmp_path))
    released.set()
