"""The ceilings that runs and probes of one storage have shown."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from stoker.record import Limit, Record
from stoker.units import format_rate, format_size
from stoker_analysis.capacity.model import Ceiling, Demand
from stoker_analysis.diagnosis import diagnose
from stoker_analysis.words import count

_SHARED: set[Limit] = {"bandwidth", "iops", "metadata", "throttling"}
_EACH_GPU: set[Limit] = {"latency", "decode", "network", "client", "straggler"}
_ALIKE = 0.85  # rates this close are the same rate


@dataclass(frozen=True)
class Observation:
    bytes_per_s: float
    source: str
    limit: Limit | None = None  # what held it there, if it is known to have been held
    gpus: int = 0  # 0 where the rate was not that of the run's own settings
    flat_out: bool = False


def _run(record: Record, demand: Demand) -> Iterator[Observation]:
    measurement = record.measurement
    epochs = [
        epoch for epoch in measurement.epochs if epoch.cache != "warm" and epoch.samples and epoch.seconds
    ]
    if not epochs:
        return
    rate = sum(epoch.bytes for epoch in epochs) / sum(epoch.seconds for epoch in epochs)
    source = f"a run on {count(record.ranks, 'GPU')}"
    if measurement.cache == "warm" or measurement.too_short:
        yield Observation(rate, source)
        return
    limit = diagnose(record).limit
    flat_out = measurement.gpu_busy is None
    sample_bytes = min(measurement.bytes_read / measurement.samples, demand.measured_sample_bytes or math.inf)
    steady = (measurement.steady_samples_per_s or 0) * sample_bytes
    rate = steady if limit == "none" and not flat_out else min(rate, steady)
    held = limit != "none" and not (flat_out and limit == "unknown")
    yield Observation(rate, source, limit if held else None, record.ranks, flat_out)
    # A run that met the ceiling is the better measure of it. And the experiments read the run's data again,
    # so they count only where the caches are known to empty.
    if limit not in _SHARED and measurement.cache == "cold":
        for each in record.experiments:
            if each.name in ("reads_only", "more_threads"):
                yield Observation(each.bytes_per_s, f"an experiment after {source}")


def _trials(record: Record, demand: Demand) -> Iterator[Observation]:
    assert record.validation
    for trial in record.validation.trials:
        if trial.bytes_per_s and trial.cache != "warm":
            limit = None if trial.fed else record.validation.verdict.limit
            used = (trial.samples_per_s or 0) * (demand.measured_sample_bytes or demand.sample_bytes)
            yield Observation(
                min(trial.bytes_per_s, used), f"a trial on {count(trial.gpus, 'GPU')}", limit, trial.gpus
            )


def _probe(record: Record, demand: Demand) -> Iterator[Observation]:
    assert record.probe
    reads = [point for point in record.probe.files if point.phase == "read" and point.bytes_per_s]
    reads = [point for point in reads if point.cache != "warm"]
    if not reads:
        return
    file_bytes = demand.sample_bytes * (demand.samples_per_file or 1e6)
    nearest = min((point.file_bytes for point in reads), key=lambda size: abs(math.log(size / file_bytes)))
    row = sorted((point for point in reads if point.file_bytes == nearest), key=lambda point: point.threads)
    best = max(point.bytes_per_s for point in row)
    levelled = any(point.bytes_per_s >= _ALIKE * best for point in row[:-1])
    # The best of many short readings flatters; the middle of the plateau does not.
    rate = median(point.bytes_per_s for point in row if point.bytes_per_s >= _ALIKE * best)
    limit: Limit = "metadata" if best < 0.7 * max(point.bytes_per_s for point in reads) else "bandwidth"
    if limit == "metadata":  # then it is files a second that carry over to another size
        rate *= min(1, file_bytes / nearest)
    source = f"probe files on {count(len(record.nodes), 'node')}, at {format_size(nearest)} a file"
    yield Observation(rate, source, limit if levelled else None)


def _with_plateau(seen: list[Observation]) -> list[Observation]:
    """Reading flat out has met a ceiling when many more ranks read no faster."""
    return [
        replace(each, limit="unknown")
        if each.flat_out
        and not each.limit
        and any(0 < o.gpus <= each.gpus / 1.5 and o.bytes_per_s >= _ALIKE * each.bytes_per_s for o in seen)
        else each
        for each in seen
    ]


def measured_ceilings(records: Sequence[Record], demand: Demand) -> list[Ceiling]:
    runs = _with_plateau(
        [
            seen
            for record in records
            if not record.probe
            for seen in (_trials if record.validation else _run)(record, demand)
        ]
    )
    probes = [seen for record in records if record.probe for seen in _probe(record, demand)]
    if not (everything := [seen for seen in runs + probes if seen.bytes_per_s]):
        return []

    def ceiling(seen: Observation, bytes_per_s: float, lower_bound: bool = False, each: int = 0) -> Ceiling:
        return Ceiling(
            limit=seen.limit if seen.limit and not lower_bound else "unknown",
            samples_per_s=bytes_per_s / demand.sample_bytes,
            source=f"{seen.source} read {format_rate(seen.bytes_per_s)}",
            lower_bound=lower_bound,
            for_each_gpus=each,
        )

    # A run that met the ceiling has the workload's own pattern of reads, so it outranks any probe.
    most = max((seen.bytes_per_s for seen in runs), default=0)
    ceilings = []
    for group in (runs, probes):
        held = [s for s in group if s.limit and s.limit not in _EACH_GPU and s.bytes_per_s >= _ALIKE * most]
        if held:
            named = max(held, key=lambda seen: (seen.limit != "unknown", seen.gpus))
            ceilings.append(ceiling(named, median(seen.bytes_per_s for seen in held)))
            break
    else:
        best = max(everything, key=lambda seen: seen.bytes_per_s)
        ceilings.append(ceiling(best, best.bytes_per_s, lower_bound=True))
    fastest = max((seen for seen in runs if seen.gpus), key=lambda s: s.bytes_per_s / s.gpus, default=None)
    if fastest and fastest.limit and fastest.limit not in _SHARED:
        ceilings.append(ceiling(fastest, fastest.bytes_per_s / fastest.gpus, each=1))
    return ceilings
