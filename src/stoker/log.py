"""Progress for people. It goes to standard error, which leaves standard output to results."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

PROGRESS_EVERY_S = 15
MAX_SILENCE_S = 20

_said_at = 0.0


def write_line(text: str, stream: TextIO) -> None:
    """A closed terminal, a broken pipe or a full disk must not change how a job ends."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:  # or Python's last flush would fail, and set the exit status
            os.dup2(nowhere.fileno(), stream.fileno())


def say(text: str) -> None:
    global _said_at
    _said_at = time.monotonic()
    write_line(f"[{time.strftime('%H:%M:%S')}] {text}", sys.stderr)


@contextmanager
def never_silent(what: str) -> Iterator[None]:
    """For work that has no progress of its own to tell, such as TensorFlow's start."""
    start, done = time.monotonic(), threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if time.monotonic() - max(_said_at, start) > MAX_SILENCE_S:
                say(f"{what}: still under way after {time.monotonic() - start:.0f} s")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Every:
    """True at most once in each interval."""

    def __init__(self, interval_s: float = PROGRESS_EVERY_S) -> None:
        self._interval_s = interval_s
        self._last = time.monotonic()

    def due(self) -> bool:
        now = time.monotonic()
        if now - self._last < self._interval_s:
            return False
        self._last = now
        return True
