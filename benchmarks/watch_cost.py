"""What `stoker watch` costs a job with steps of 20 ms, and whether its memory grows. Needs PyTorch."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.timing import processor
from tests.support import TRAIN, command, stoker

ROUNDS = 3
LONG_S = 90


def memory_of(job):
    """Returns the megabytes of the watcher, and of the process that trains."""
    running = [each for each in job.children() if each.status() != psutil.STATUS_ZOMBIE]
    [trainer] = [each for each in running if str(TRAIN) in each.cmdline()]
    return [round(each.memory_info().rss / 1e6, 1) for each in (job, trainer)]


with tempfile.TemporaryDirectory() as scratch:
    data = Path(scratch, "data")
    stoker("data", "make", data, "--workload=resnet50_jpeg", "--files=4000", "--sample-size=20kB")
    print(f"On {processor()}. The target is a cost of under 2%.")
    for workers in (2, 0):
        script, costs = [sys.executable, TRAIN, data, "--step=0.02", f"--workers={workers}"], []
        for number in range(ROUNDS):
            watch = ["stoker", "watch", "--no-experiments", "--out", f"{scratch}/{workers}-{number}", "--"]
            alone, watched = (float(command(*words).stdout.split()[0]) for words in (script, watch + script))
            costs.append(alone / watched - 1)
        print(f"With {workers} workers: {median(costs):.2%} ({min(costs):.2%} to {max(costs):.2%})")

    # With no step time, this takes as many steps and epochs as hours of a real job would.
    script = [sys.executable, TRAIN, data, "--step=0", "--epochs=1000000", "--batch=2"]
    with psutil.Popen(
        ["stoker", "watch", "--out", f"{scratch}/long", "--", *script], stderr=subprocess.DEVNULL
    ) as job:
        for _ in range(3):
            time.sleep(LONG_S / 3)
            print("Megabytes of the watcher, and of the job:", *memory_of(job), flush=True)
        job.terminate()
    print(stoker("report", f"{scratch}/long").stdout.splitlines()[4])
