"""The pytorch loader beside the real DataLoader, for each format, on a disk that is capped. Needs root and PyTorch.

usage: [FORMAT...]
"""

import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from benchmarks.timing import processor
from stoker.data.cache import evict
from stoker.ranks.counters import disk_of, disk_reads
from tests.support import command, run, stoker
from tests.support.disk import loop_disk
from tests.support.slowfs import slow_mount

WORKERS, BATCH = 4, 8
# Each has its workload, and the flags that make about 100 MB of it. Parquet's few, large reads need more.
FORMATS = {
    "jpeg": ("retinanet", "--files=960", "--sample-size=110kB"),
    "npz": ("unet3d", "--files=192", "--sample-size=600kB"),
    "webdataset": ("resnet50_webdataset", "--files=8", "--samples-per-file=120"),
    "parquet": ("flux", "--files=4", "--samples-per-file=1024", "--sample-size=100kB"),
    "hdf5": ("hdf5", "--files=4", "--samples-per-file=240", "--sample-size=110kB"),
    "tokens": ("llm_tokens", "--files=1", "--samples-per-file=12000"),
}
LIMITS = {"bandwidth": {"read_bps": 20e6}, "IOPS": {"read_iops": 250}, "latency": {}}
PARQUET_IOPS = 30  # at 250, the real loader's CPU would set its rate
LATENCY_S = 0.04  # long enough that the real loader's decoding is not what limits it


def ours(data, workload, inside):
    with tempfile.TemporaryDirectory() as out:
        flags = [
            f"--workload={workload}",
            "--loader=pytorch",
            f"--read-threads={WORKERS}",
            f"--batch-size={BATCH}",
        ]
        measured = run(
            out, f"--data={data}", *flags, "--step-time=0", "--no-experiments", preexec_fn=inside
        ).measurement
    [rank] = measured.ranks
    return {
        "samples": measured.samples,
        "seconds": measured.seconds,
        "cpu_s": rank.cpu_s,
        "memory": rank.peak_memory_bytes,
    }


def theirs(data, name, inside):
    words = [sys.executable, Path(__file__).with_name("real_data_loader.py"), name, data, WORKERS, BATCH]
    return json.loads(command(*words, preexec_fn=inside).stdout)


def compare(disk, name, limit):
    data, found = disk.path / name, []
    for measure, which in ((ours, FORMATS[name][0]), (theirs, name)):
        evict(map(str, filter(Path.is_file, data.rglob("*"))))
        disk.limit(**({"read_iops": PARQUET_IOPS} if (name, limit) == ("parquet", "IOPS") else LIMITS[limit]))
        with slow_mount(data, read_s=LATENCY_S) if limit == "latency" else nullcontext(data) as folder:
            before = disk_reads(disk_of(str(data)))[0]
            found.append(measure(folder, which, disk.inside))
            found[-1]["requests"] = disk_reads(disk_of(str(data)))[0] - before
    disk.limit()
    mine, real = found
    assert mine["samples"] == real["samples"], found
    ratios = [
        real["seconds"] / mine["seconds"],
        mine["requests"] / real["requests"],
        mine["cpu_s"] / real["cpu_s"],
    ]
    cells = [name, limit, f"{real['samples'] / real['seconds']:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]
    print(f"| {' | '.join(cells)} | {mine['memory'] / 1e6:.0f} MB |", flush=True)


print(f"On {processor()}. Targets: rate and requests within 10%, a fifth of the CPU, and 150 MB.")
print(
    "| Format | Cap | The DataLoader's samples/s | Rate | Device requests | CPU | Memory |\n"
    + "|---" * 7
    + "|"
)
with loop_disk() as capped:
    for format_name in sys.argv[1:] or FORMATS:
        chosen, *sizes = FORMATS[format_name]
        stoker("data", "make", capped.path / format_name, f"--workload={chosen}", *sizes)
        for each in LIMITS:
            compare(capped, format_name, each)
