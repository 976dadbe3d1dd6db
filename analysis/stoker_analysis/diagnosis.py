"""Finds why the GPUs starved. A cause is named only where an experiment points to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from stoker.measurement import MIN_STEPS, Experiment, ExperimentName, Measurement
from stoker.record import Limit, Record, Settings, Verdict
from stoker.units import format_number, format_rate
from stoker_analysis.advice import advice_for

CLEARLY = 1.5  # a ratio of two rates that a few seconds of noise cannot explain
SAME = 1.25  # rates within this ratio are the same
RETRIED_SHARE = 0.01
SATURATED = 0.85
A_WHOLE_CORE = 0.7  # the share of a core that a rank can get on a busy node

_Cause = tuple[Limit, str]


@dataclass(frozen=True)
class _Case:
    record: Record
    settings: Settings
    run: Measurement
    tried: dict[ExperimentName, Experiment]

    @property
    def rate(self) -> float:
        return self.run.steady_samples_per_s or 0

    @property
    def needed(self) -> float:
        """Returns the samples per second that would feed the GPUs."""
        return (
            self.rate * self.settings.busy_threshold / self.run.gpu_busy
            if self.run.gpu_busy
            else float("inf")
        )

    def is_enough(self, experiment: Experiment) -> bool:
        """Tells whether an experiment was so fast that the part it exercised cannot have limited the run."""
        return experiment.samples_per_s > min(CLEARLY * self.rate, max(self.needed, 1.1 * self.rate))


def _per_s(rate: float, what: str = "samples") -> str:
    return f"{format_number(rate)} {what}/s"


def _throttling(case: _Case) -> _Cause | None:
    reads = case.run.reads
    if reads.retries and reads.retries >= RETRIED_SHARE * reads.reads:
        return (
            "throttling",
            f"{reads.retries:,} requests were refused or dropped and retried, for {reads.reads:,} reads",
        )
    return None


def _low_outlier(values: Sequence[float]) -> int | None:
    """Returns the index of the value that is under half of the others' median, if there is one."""
    if len(values) < 2:
        return None
    lowest = min(range(len(values)), key=values.__getitem__)
    return lowest if values[lowest] < median([*values[:lowest], *values[lowest + 1 :]]) / 2 else None


def _straggler(case: _Case) -> _Cause | None:
    """Finds a rank that the others wait for, and that is also slow when it is measured alone."""
    ranks = case.run.ranks
    slow = _low_outlier([rank.peer_wait_s for rank in ranks])
    if slow is None or median(rank.peer_wait_s for rank in ranks) < 0.04 * case.run.steady_s:
        return None
    who = f"the others wait for rank {slow} on {ranks[slow].node}"
    if ranks[slow].compute_s > SAME * median(rank.compute_s for rank in ranks if rank.rank != slow):
        return "straggler", f"{who}, whose steps take longest"
    for name, what in (("reads_only", "from the storage"), ("cached", "from memory")):
        rates = case.tried[name].rank_rates if name in case.tried else []
        if _low_outlier(rates) == slow:
            usual = _per_s(median([*rates[:slow], *rates[slow + 1 :]]), "reads")
            return (
                "straggler",
                f"{who}, which {what} makes {_per_s(rates[slow], 'reads')} against their {usual}",
            )
    return None


def _between_training_ranks(case: _Case) -> _Cause | None:
    run = case.run
    idle_share = 1 - (run.gpu_busy or 0)
    # The waits are summed, because any one rank's wait delays all ranks.
    if sum(rank.input_wait_s for rank in run.ranks) / run.steady_s >= idle_share / 4:
        return None
    found = "the ranks hardly wait for input"
    if median(rank.peer_wait_s for rank in run.ranks) / run.steady_s < idle_share / 2:
        return "client", f"{found} or for each other: the time goes to the host, between the steps"
    if (busiest := max((load.cpu_busy for load in run.loads), default=0)) > SATURATED:
        return (
            "client",
            f"{found}: the time goes to the gradients' allreduce, on CPUs that are {busiest:.0%} busy",
        )
    return "network", f"{found}: the time goes to the gradients' allreduce"


def _between_ranks(case: _Case) -> _Cause | None:
    """Finds a cause that would starve the GPUs even with no storage at all."""
    if case.settings.mode == "train":
        return _between_training_ranks(case)
    ranks, threshold = case.run.ranks, case.settings.busy_threshold
    idle = case.tried.get("no_reads")
    if not idle or idle.gpu_busy is None or idle.gpu_busy >= threshold or case.is_enough(idle):
        return None
    found = f"with no reads at all the GPUs are still only {idle.gpu_busy:.0%} busy"
    if case.settings.allreduce_bytes or len(case.record.nodes) > 1:
        return "network", f"{found}: the time goes to the exchange between ranks"
    return "client", f"{found}: this machine cannot keep {len(ranks)} ranks synchronised"


def _decoding_in_training(case: _Case) -> _Cause | None:
    waited_s = sum(rank.input_wait_s for rank in case.run.ranks)
    for_reader_s = sum(rank.reader_wait_s for rank in case.run.ranks)
    copying_s = sum(rank.copy_wait_s for rank in case.run.ranks)
    if copying_s > waited_s / 2:
        return "client", f"{copying_s / waited_s:.0%} of the wait for input was for copies to the device"
    if case.settings.mode == "train" and for_reader_s < waited_s / 2:
        return (
            "decode",
            f"the reader had samples ready for {1 - for_reader_s / waited_s:.0%} of the wait for input",
        )
    return None


def _processors(case: _Case) -> _Cause | None:
    """Finds a limit in the CPUs. This test precedes the storage's, so that storage is never blamed for a CPU."""
    cached, reads = case.tried["cached"], case.tried["reads_only"]
    limit: Limit = "decode" if case.settings.decode else "client"
    both = (
        f"from memory the ranks reach {_per_s(cached.samples_per_s)}, and when they only read "
        f"the storage gives {_per_s(reads.samples_per_s)}"
    )
    if not case.is_enough(cached) or cached.samples_per_s < min(reads.samples_per_s, CLEARLY**2 * case.rate):
        return limit, both
    if reads.cpu_busy > A_WHOLE_CORE and cached.samples_per_s < CLEARLY * reads.samples_per_s:
        return limit, f"{both}, which keeps a core busy too"
    if not case.is_enough(reads):
        return None
    if case.record.storage.caches_locally and case.run.epochs[0].cache != "warm":
        return "unknown", f"the run waited for the store behind the cache, which is now full: {both}"
    busiest = max((load.cpu_busy for load in case.run.loads), default=0)
    if busiest > SATURATED:
        return limit, f"{both}, but together they keep a node's CPUs {busiest:.0%} busy"
    return "unknown", f"{both}: neither is slow enough to explain the run"


def _storage(case: _Case) -> _Cause:
    base, threads, opens = case.tried["reads_only"], case.tried["more_threads"], case.tried["opens_only"]
    alone = f"reading alone gives {format_rate(base.bytes_per_s)} in {_per_s(base.reads_per_s, 'reads')}"
    if opens.opens_per_s < CLEARLY * base.opens_per_s:
        return "metadata", (
            f"opening files without reading them is no faster ({_per_s(opens.opens_per_s, 'opens')}) "
            f"than opening and reading them ({_per_s(base.opens_per_s, 'opens')})"
        )
    if threads.bytes_per_s > CLEARLY * base.bytes_per_s:
        return "latency", f"{alone}, and four times the threads give {format_rate(threads.bytes_per_s)}"
    alone += f"; four times the threads give {format_rate(threads.bytes_per_s)}"
    if small := case.tried.get("small_reads"):
        found = f"{alone}, and reads of 4 KiB reach {_per_s(small.reads_per_s, 'reads')}"
        by_operations = small.opens_per_s < _requests_per_file(base) * CLEARLY * base.opens_per_s
    else:
        large = case.tried["large_reads"]
        found = f"{alone}, and large reads give {format_rate(large.bytes_per_s)}"
        by_operations = large.bytes_per_s > CLEARLY * base.bytes_per_s
    if by_operations:
        return "iops", found
    return ("network" if _link_is_full(case.record) else "bandwidth"), found


def _requests_per_file(experiment: Experiment) -> float:
    return max(1, experiment.reads_per_s / experiment.opens_per_s) if experiment.opens_per_s else 1


def _link_is_full(record: Record) -> bool:
    link = record.node_network_bytes_per_s
    return bool(
        link and any(load.network_bytes_per_s > SATURATED * link for load in record.measurement.loads)
    )


def _against_limits(record: Record) -> list[str]:
    """Sets what the nodes did beside the limits that the site config states."""
    loads, storage = record.measurement.loads, record.storage
    volumes = storage.traits.volumes(len(record.nodes))
    lines = []
    if storage.bandwidth and (read := record.measurement.bytes_per_s):
        lines.append(
            f"the run read {format_rate(read)}, against a stated {format_rate(volumes * storage.bandwidth)}"
        )
    if storage.iops:
        made = record.measurement.reads.reads / record.measurement.seconds
        lines.append(
            f"the run made {_per_s(made, 'reads')}, against a stated {volumes * storage.iops:,} IOPS"
        )
    if loads:
        link = record.node_network_bytes_per_s
        lines.append(
            f"on the busiest node: CPUs {max(load.cpu_busy for load in loads):.0%} busy, "
            f"disk {max(load.disk_busy for load in loads):.0%} busy, "
            f"network {format_rate(max(load.network_bytes_per_s for load in loads))}"
            + (f" of a stated {format_rate(link)}" if link else "")
        )
    return lines


def _interference_from_writes(case: _Case) -> _Cause | None:
    """Blames the ingest and the checkpoints if the same run without them fed the GPUs."""
    quiet = case.record.quiet
    if quiet and (quiet.gpu_busy or 0) >= case.settings.busy_threshold:
        return (
            "bandwidth",
            f"with no ingest or checkpoints the same run keeps the GPUs {quiet.gpu_busy:.0%} busy",
        )
    return None


def _cause(case: _Case) -> _Cause:
    if finding := _interference_from_writes(case):
        return finding
    if case.record.quiet:
        case = _Case(case.record, case.settings, case.record.quiet, case.tried)
    tests: list[Callable[[_Case], _Cause | None]] = [
        _throttling,
        _straggler,
        _between_ranks,
        _decoding_in_training,
    ]
    if case.tried:
        tests += [_processors, _storage]
    findings = filter(None, (test(case) for test in tests))
    return next(findings, ("unknown", "no follow-up experiments were run, so nothing points to a cause"))


def diagnose(record: Record) -> Verdict:
    run, settings = record.measurement, record.settings
    if not settings or not run.epochs:
        return Verdict(limit="unknown", evidence=["nothing was measured"])
    if run.too_short:
        return Verdict(
            limit="unknown",
            evidence=[f"too short to judge: under {MIN_STEPS} steps in which every rank had a full batch"],
            advice=["Use more data, more epochs or a smaller --batch-size."],
        )
    case = _Case(record, settings, run, {experiment.name: experiment for experiment in record.experiments})
    busy = f"the GPUs were {run.gpu_busy or 0:.1%} busy, against a target of {settings.busy_threshold:.0%}"
    if (run.gpu_busy or 0) >= settings.busy_threshold:
        limit: Limit = "none"
        evidence = [busy, *([finding[1]] if (finding := _throttling(case)) else [])]
    else:
        limit, why = _cause(case)
        evidence = [busy if run.gpu_busy else f"with no step time the run reached {_per_s(case.rate)}", why]
    return Verdict(limit=limit, evidence=evidence + _against_limits(record), advice=advice_for(limit, record))
