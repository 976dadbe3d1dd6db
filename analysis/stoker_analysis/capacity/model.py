"""Predicts throughput as the least of what the GPUs can consume and what each ceiling allows."""

import math
from collections.abc import Sequence

from stoker.record import Limit
from stoker.schema import Frozen
from stoker.units import format_number, format_rate, format_size


class Demand(Frozen):
    gpu_samples_per_s: float
    sample_bytes: float
    measured_sample_bytes: float | None = None  # as measured in the runs, whatever --sample-size says
    read_bytes: int = 256 << 10
    samples_per_file: float | None = None  # None means so many that a read can span samples
    busy_threshold: float = 0.9

    @property
    def reads_per_sample(self) -> float:
        if self.samples_per_file is None:
            return self.sample_bytes / self.read_bytes
        return math.ceil(self.sample_bytes * self.samples_per_file / self.read_bytes) / self.samples_per_file


class Ceiling(Frozen):
    limit: Limit
    samples_per_s: float
    source: str
    # Each group of this many GPUs has the ceiling to itself, as with CPUs and links. It is 0 if all share it.
    for_each_gpus: int = 0
    lower_bound: bool = False  # the storage gave this much and was not shown to stop there
    stated: bool = False  # not measured
    scaled: bool = False  # measured on another number of nodes


class Prediction(Frozen):
    gpus: int
    samples_per_s: float
    bytes_per_s: float
    gpu_busy: float
    limit: Limit
    max_gpus: int  # the most GPUs that stay at or over the busy threshold
    lower_bound: bool  # no ceiling is known, so the figures are "at least"


def stated_ceilings(demand: Demand, bandwidth: float | None, iops: float | None) -> list[Ceiling]:
    ceilings = []
    if bandwidth:
        rate, source = bandwidth / demand.sample_bytes, f"stated: {format_rate(bandwidth)}"
        ceilings.append(Ceiling(limit="bandwidth", samples_per_s=rate, source=source, stated=True))
    if iops:
        read = format_size(demand.sample_bytes / demand.reads_per_sample)
        rate, source = (
            iops / demand.reads_per_sample,
            f"stated: {format_number(iops)} IOPS, at {read} per read",
        )
        ceilings.append(Ceiling(limit="iops", samples_per_s=rate, source=source, stated=True))
    return ceilings


def shared_ceiling(ceilings: Sequence[Ceiling]) -> Ceiling:
    """Returns the lowest known ceiling that all the GPUs share, or else the highest lower bound."""
    shared = sorted(
        (each for each in ceilings if not each.for_each_gpus), key=lambda each: each.samples_per_s
    )
    return next((each for each in shared if not each.lower_bound), shared[-1])


def predict(demand: Demand, ceilings: Sequence[Ceiling], gpus: int) -> Prediction:
    shared = shared_ceiling(ceilings)
    own = [each for each in ceilings if each.for_each_gpus]
    wanted = gpus * demand.gpu_samples_per_s
    rates = [(math.ceil(gpus / each.for_each_gpus) * each.samples_per_s, each.limit) for each in own]
    rate, limit = min([(shared.samples_per_s, shared.limit), *rates])
    rate = min(rate, wanted)
    # The margin keeps an exact fit from failing on rounding.
    enough = demand.gpu_samples_per_s * demand.busy_threshold * (1 - 1e-9)
    short = [each for each in own if each.samples_per_s < each.for_each_gpus * enough]
    tightest = min([*short, shared], key=lambda each: each.samples_per_s)
    return Prediction(
        gpus=gpus,
        samples_per_s=rate,
        bytes_per_s=rate * demand.sample_bytes,
        gpu_busy=rate / wanted,
        limit="none" if rate >= gpus * enough else limit,
        max_gpus=math.floor(tightest.samples_per_s / enough),
        lower_bound=tightest.lower_bound,
    )
