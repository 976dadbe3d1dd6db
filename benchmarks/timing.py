"""What one command costs, start-up and child processes included."""

import os
import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    memory_bytes: int  # the sum of its processes' peaks

    def __str__(self) -> str:
        return f"{self.wall_s:.1f} s, {self.cpu_s:.1f} s of CPU, {self.memory_bytes / 1e6:.0f} MB"


def cost(*words: object, statuses: tuple[int, ...] = (0,)) -> Cost:
    peaks_kib: dict[int, int] = {}
    before, start = os.times(), time.monotonic()
    with psutil.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for each in (process, *process.children(recursive=True)):
                    for peak in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text()):
                        peaks_kib[each.pid] = int(peak)
            time.sleep(0.02)
    wall_s, after = time.monotonic() - start, os.times()
    if process.returncode not in statuses:
        raise SystemExit(f"{words} exited with status {process.returncode}")
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(wall_s, cpu_s, 1024 * sum(peaks_kib.values()))


def middle_cost(*words: object, statuses: tuple[int, ...] = (0,)) -> Cost:
    """Of three runs."""
    return sorted((cost(*words, statuses=statuses) for _ in range(3)), key=lambda each: each.wall_s)[1]


def processor() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{os.cpu_count()} cores of {fields.get('model name')} (family {fields.get('cpu family')})"
