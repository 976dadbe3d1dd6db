"""What Stoker itself costs: the loop, start-up, memory, and its commands' own start. usage: [PART...]"""

import itertools
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path
from statistics import median

from tests.support import ROOT, command, run, write_shards


def measured(data, *flags):
    with tempfile.TemporaryDirectory() as out:
        return run(out, "--data", data, "--cache=warm", "--no-experiments", *flags)


def wall_s(*words):
    times = []
    for _ in range(9):
        start = time.perf_counter()
        command(*words)
        times.append(time.perf_counter() - start)
    return median(times)


def loop(scratch):
    write_shards(scratch / "tiny", [3000] * 2, size=8)
    for (step_s, target), ranks in itertools.product(((0.0035, "98%"), (0.0003, "90%")), (1, 2)):
        flags = ["--batch-size=1", f"--ranks={ranks}", f"--step-time={step_s}", "--duration=3"]
        busy = median(measured(scratch / "tiny", *flags).measurement.gpu_busy for _ in range(5))
        print(
            f"| GPU busy with next to no I/O, {step_s * 1000:g} ms steps, ranks: {ranks} | {busy:.1%} | {target} |"
        )


def start_and_memory(scratch):
    for files in (8, 80):
        write_shards(data := scratch / f"files-{files}", [200] * files, size=114_660)
        began = datetime.now().astimezone()
        record = measured(data, "--step-time=0")
        before_s = sum(
            record.stages[name] for name in record.stages if name not in ("measuring", "taking down")
        )
        agent_s = (record.finished - record.started).total_seconds() - sum(record.stages.values())
        start_s = (record.started - began).total_seconds() + agent_s + before_s + record.measurement.startup_s
        memory = record.measurement.ranks[0].peak_memory_bytes / 1e6
        size = f"{record.dataset.bytes / 1e9:.1f} GB"
        print(
            f"| Command to first read; a rank's memory, {size} | {start_s:.1f} s; {memory:.0f} MB | 2 s; 150 MB |"
        )


print("| | Found | Target |\n|---|---|---|")
print(f"| stoker --help | {wall_s('stoker', '--help'):.2f} s | 0.3 s |")
print(f"| env/run, over a bare command | {wall_s(ROOT / 'env/run', 'true') - wall_s('true'):.3f} s | 0.2 s |")
with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    for part in (loop, start_and_memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(Path(scratch))
