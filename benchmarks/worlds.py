"""Draws worlds with a known cause from a seed, builds them from real limits, and runs Stoker in them. Needs root.

A limit is planted first. A short run with no step time then finds the rate that it allows, and the step time is set
so that the GPUs are as busy as was drawn. Stoker is told nothing but the data and the flags.
"""

import random
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stoker.data.cache import evict
from stoker.record import load_record
from tests.support import sandbox, stoker
from tests.support.slowfs import cached_server, slow_mount

DISK_BYTES = 6 << 30
# Each has its sample's size, and the flags that make it.
LAYOUTS = {
    "many shards": (114_660, ["--files=64", "--samples-per-file=140"]),
    "few shards": (114_660, ["--files=4", "--samples-per-file=2200"]),
    "JPEGs": (110_000, ["--workload=resnet50_jpeg", "--files=9000", "--sample-size=110kB"]),
    "small JPEGs": (24_000, ["--workload=resnet50_jpeg", "--files=24000", "--sample-size=24kB"]),
    "npz": (1_000_000, ["--workload=unet3d", "--files=1000", "--sample-size=1MB"]),
}
TAR_SHARDS = (
    114_660,
    ["--workload=resnet50_webdataset", "--files=64", "--samples-per-file=140"],
)  # for watched jobs
CAUSES = [
    *2 * [(), ("bandwidth",), ("iops",), ("straggler",)],
    *[(one,) for one in ("bandwidth", "iops", "latency", "latency", "metadata", "decode")],
    ("bandwidth", "iops"),
    ("bandwidth", "decode"),
    ("iops", "decode"),
    ("latency", "bandwidth"),
]
LOADS = {
    "cpu": """import time
while True:
    until = time.monotonic() + 0.02
    while time.monotonic() < until: pass
    time.sleep(0.05)""",
    # It takes about a seventh of the disk, in spells of about a second.
    "reader": """import mmap, os, random, sys, time
file, buffer = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 128 << 10)
while True:
    until = time.monotonic() + random.uniform(0.5, 1.5)
    while time.monotonic() < until:
        os.preadv(file, [buffer], random.randrange(64) << 17)
        time.sleep(len(buffer) / (0.3 * float(sys.argv[2])))
    time.sleep(random.uniform(0.5, 1.5))""",
}


@dataclass(frozen=True)
class World:
    causes: tuple[str, ...]
    busy: float = 0.5  # the share of the time that the limit lets the GPUs be busy; over 1 with no cause
    layout: str = "many shards"
    server: bool = False  # a FUSE server with a memory cache that Stoker cannot empty, or else a local disk
    nodes: int = 1
    ranks: int = 2
    threads: int = 4
    records: bool = False  # --shuffle records
    load: str | None = None
    bytes_per_s: float = 25e6  # about what the limit allows
    second: float = 1  # what a second limit allows, over the first
    warmed: bool = False  # the server holds the data in its cache
    validate: bool = False

    def __str__(self):
        parts = [
            " and ".join(self.causes) or "no cause",
            f"{self.busy:.0%} busy" if self.causes else "",
            self.layout + " at random" * self.records,
            "a warm server" if self.warmed else "a server" if self.server else "a local disk",
            f"{self.ranks} x {self.threads} threads on {self.nodes} node{'s' * (self.nodes > 1)}",
            self.load and f"{self.load} load",
            self.validate and "validate",
        ]
        return ", ".join(filter(None, parts))


def draw(seed):
    rng = random.Random(f"world {seed}")
    causes, layouts = rng.choice(CAUSES), list(LAYOUTS)
    if "metadata" in causes:
        layouts = ["JPEGs", "small JPEGs"]
    elif "decode" in causes:
        layouts.remove("npz")
    layout = rng.choice(layouts)
    nodes = 2 if "straggler" in causes else rng.choice([1, 1, 2])
    server = bool({"latency", "metadata"} & set(causes)) or rng.random() < 0.6
    return World(
        causes=causes,
        busy=rng.uniform(0.2, 0.85) if causes else rng.uniform(1.3, 2),
        layout=layout,
        server=server,
        nodes=nodes,
        ranks=nodes * rng.choice([1, 2, 4] if "straggler" in causes else [1, 2]),
        threads=rng.choice([1, 2] if "latency" in causes else [2, 4, 8]),
        records="shards" in layout and rng.random() < 0.25,
        load=rng.choice([None, None, "cpu", "reader"]),
        bytes_per_s=rng.uniform(15e6, 40e6) / (4 if layout == "small JPEGs" else 1),
        second=rng.uniform(0.8, 1.3),
        warmed=server and not causes and rng.random() < 0.5,
        validate=nodes == 1 and rng.random() < 0.2,
    )


@cache
def dataset(root, layout):
    stoker(
        "data",
        "make",
        data := root / f"world-{layout.replace(' ', '-')}",
        *LAYOUTS.get(layout, TAR_SHARDS)[1],
    )
    return data


class Built:
    """A world with its limits in place."""

    def __init__(self, world, disk, stack):
        self.world, self._disk, self._stack = world, disk, stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._on_disk = self._data = dataset(disk.path, world.layout)
        self._sample_bytes, self._runs, self._on_n2, self._inside = (
            LAYOUTS[world.layout][0],
            0,
            "",
            disk.inside,
        )
        self._flags = [
            f"--read-threads={world.threads}",
            f"--shuffle={'records' if world.records else 'files'}",
        ]
        self._flags += ["--decode"] * ("decode" in world.causes)
        self._plant()
        rate = self._flat_out()
        batch_size = max(1, round(rate / world.ranks / 20))  # a step of the starved job takes about 50 ms
        self._flags += [
            f"--batch-size={batch_size}",
            f"--step-time={world.busy * batch_size * world.ranks / rate}",
        ]

    def _plant(self):
        world, disk, rate = self.world, self._disk, self.world.bytes_per_s
        request_bytes = min(
            self._sample_bytes if world.records or "shards" not in world.layout else 1e9, 128 << 10
        )
        faults = {}
        if "latency" in world.causes:
            faults["read_s"] = world.ranks * world.threads * request_bytes / rate
        if "metadata" in world.causes:
            faults["open_s"] = self._sample_bytes / rate
        disk.limit()
        if world.causes == ("straggler",):
            rate = self._slow_down_n2(rate / 2)
        elif world.server:
            serve = slow_mount if faults else cached_server
            self._data = self._stack.enter_context(serve(self._on_disk, preexec_fn=disk.inside, **faults))
        if faults or "decode" in world.causes:
            rate = self._flat_out() * self._sample_bytes * world.second
        limits = {"read_iops": rate / request_bytes} if "iops" in world.causes else {}
        if world.causes == ("iops", "decode"):  # the size of the disk's requests was only a guess
            disk.limit(**limits)
            self._flags.remove("--decode")
            limits["read_iops"] *= rate / (self._flat_out() * self._sample_bytes)
            self._flags.append("--decode")
        if world.causes == ("bandwidth", "iops"):
            disk.limit(**limits)
            rate = self._flat_out() * self._sample_bytes * world.second
        if not world.causes or {"bandwidth", "straggler"} & set(world.causes):
            limits["read_bps"] = rate
        disk.limit(**limits)
        if world.load:
            another = max(dataset(disk.path, "many shards").iterdir(), key=lambda file: file.stat().st_size)
            words = [sys.executable, "-c", LOADS[world.load], another, rate]
            load = subprocess.Popen(list(map(str, words)), preexec_fn=disk.inside)
            self._stack.callback(load.wait)
            self._stack.callback(load.kill)

    def _slow_down_n2(self, rate):
        """Only n2's reads, or those of a server of its own, are capped."""
        self._inside, slurmd = None, '$(cat "$STOKER_SANDBOX/slurmd-n2.pid")'
        self._on_n2 = f"echo {slurmd} >{self._disk.group}/cgroup.procs"
        if self.world.server:
            self._data = self._stack.enter_context(cached_server(self._on_disk))
            slow = self._stack.enter_context(cached_server(self._on_disk, preexec_fn=self._disk.inside))
            self._on_n2 = f"nsenter --target {slurmd} --mount mount --bind {slow} {self._data}"
        return rate

    def _stoker(self, command, *flags):
        """Runs on an empty cache, unless the world has a warm one, and with no history of reads."""
        world, self._runs = self.world, self._runs + 1
        out = self._folder / str(self._runs)
        files = [path for path in self._on_disk.rglob("*") if path.is_file()]
        evict(map(str, files))
        for path in files if world.warmed and "--step-time=0" not in flags else []:
            path.read_bytes()
        words = [command, f"--data={self._data}", f"--out={out}", *self._flags, *flags]
        options = {"env": {"XDG_STATE_HOME": f"{out}.state"}, "preexec_fn": self._inside, "status": None}
        if world.nodes == 1:
            done = stoker(*words, **options)
        else:
            submit = f"run_job --nodes=2 --ntasks={world.ranks} --ntasks-per-node={world.ranks // 2}"
            script = f"{self._on_n2}\n{submit} --output={out}.log --wrap={shlex.quote(shlex.join(['stoker', *words]))}"
            done = sandbox(script, self._folder, site=None, **options)
        record = load_record(out)
        assert record.status == "ok", (record.error, done.stderr)
        return record

    def _flat_out(self):
        flags = [
            "--step-time=0",
            "--batch-size=2",
            "--duration=2.5",
            "--shuffle-buffer=0",
            "--no-experiments",
        ]
        return self.run(*flags).measurement.steady_samples_per_s

    def run(self, *flags):
        return self._stoker("run", f"--ranks={self.world.ranks}", "--duration=6", *flags)

    def validate(self):
        size = [f"--gpus={self.world.ranks}", f"--max-gpus={self.world.ranks}"]
        return self._stoker("validate", *size, "--duration=5", "--repeats=2", "--allow-unknown-cache")


@contextmanager
def built(world, disk):
    with ExitStack() as stack:
        stack.callback(disk.limit)
        yield Built(world, disk, stack)
