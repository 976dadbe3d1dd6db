"""What this process has seen, and the thread that writes it for `stoker watch`.

Only that thread touches the results' file system, so the job goes on if that hangs.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections import deque
from typing import Any

from . import FOLDER_VARIABLE, faults
from .steps import Steps

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 1, 30  # between two writes; the pause is a tenth of the process's age
LAST_WRITE_S = 1
MOST_NAMES = 100_000  # of opened files

_current: dict[int, Process] = {}  # by process ID, since a fork must not count what its parent did


class Process:
    def __init__(self) -> None:
        self.steps = Steps()
        self.fetches: dict[str, dict[str, float]] = {}  # by dataset
        self._names: deque[tuple[str, str]] = deque(
            maxlen=MOST_NAMES
        )  # the dataset, and a file that it opened
        self._names_seen = 0
        self._node = os.environ.get("SLURMD_NODENAME") or os.uname().nodename
        self._pid = os.getpid()
        self._path = os.path.join(
            os.environ.get(FOLDER_VARIABLE, ""), f"{self._node}-{self._pid}-{time.time_ns()}"
        )
        self._ending, self._ended = threading.Event(), threading.Event()
        # The thread starts with every signal blocked, so that it takes none that the job waits for.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._keep_writing, name="stoker-watch", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        atexit.register(self._end)
        multiprocessing.util.Finalize(None, self._end, exitpriority=0)  # a worker skips atexit

    def opened(self, dataset: str, path: str) -> None:
        self._names_seen += 1
        if self._names_seen <= MOST_NAMES:
            self._names.append((dataset, path))

    def _end(self) -> None:
        if os.getpid() == self._pid and not self._ending.is_set():
            self._ending.set()
            self._ended.wait(LAST_WRITE_S)

    def _summary(self, ended: bool) -> dict[str, Any]:
        distributed = sys.modules.get("torch.distributed")
        in_step = getattr(distributed, "is_initialized", bool)() or "horovod" in sys.modules
        return {
            "node": self._node,
            "rank": os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or "",
            "cores": sorted(os.sched_getaffinity(0)),
            "in_step_with_others": in_step,
            "streams": [stream.summary() for stream in list(self.steps.streams.values())],
            "fetches": self.fetches,
            "names_left_out": self._names_seen > MOST_NAMES,
            "faults": faults,
            "ended": ended,
        }

    def _write(self, ended: bool) -> None:
        if names := [self._names.popleft() for _ in range(len(self._names))]:
            with open(f"{self._path}.names", "a") as file:
                file.write(json.dumps([[dataset, os.path.abspath(path)] for dataset, path in names]) + "\n")
        text = json.dumps(self._summary(ended))
        with open(f"{self._path}.partial", "w") as file:
            file.write(text)
        os.replace(f"{self._path}.partial", f"{self._path}.json")

    def _keep_writing(self) -> None:
        began, ended = time.monotonic(), False
        while not ended:
            ended = self._ending.wait(
                min(max(SHORTEST_PAUSE_S, (time.monotonic() - began) / 10), LONGEST_PAUSE_S)
            )
            with contextlib.suppress(Exception):
                self._write(ended)
        self._ended.set()


def this_process() -> Process:
    if (pid := os.getpid()) not in _current:
        _current[pid] = Process()
    return _current[pid]
