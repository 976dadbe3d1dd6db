"""Finds which of the storage's limits holds the reads back, and any that lies close behind it."""

from stoker.measurement import Experiment
from stoker.record import Limit, Record
from stoker.units import format_rate
from stoker_analysis.diagnosis.case import CLEARLY, SAME, SATURATED, Case, Finding, per_s

RETRIED_SHARE = 0.01
LIFTED = 1.2  # a gain that repeats, and is this large, is real
NUDGED = 1.1  # and so is this one, if it comes three times in three
DISPLACED = 0.8  # of the rate, once small reads are added
SMALL_READ_BYTES = 4096
LARGEST_REQUEST_BYTES = 1 << 20  # that sequential reads are usually cut into


def throttling(case: Case) -> Finding | None:
    reads = case.run.reads
    if reads.retries and reads.retries >= RETRIED_SHARE * reads.reads:
        found = f"{reads.retries:,} requests were refused or dropped and retried, for {reads.reads:,} reads"
        return Finding("throttling", found)
    return None


def _does_not_explain(case: Case, base: Experiment) -> Finding | None:
    """Checks the control against the run. Unless they agree, the experiments met another storage than the run did."""
    rates = f"reading alone gives {per_s(base.samples_per_s)} against the run's {per_s(case.rate)}"
    if base.samples_per_s < case.rate / 2:
        return Finding("unknown", f"{rates}: it has become slower since the run")
    if base.samples_per_s < (1.15 if base.reread else 1.35) * case.rate:
        return None
    if case.record.storage.caches_locally and case.run.epochs[0].cache != "warm":
        return Finding(
            "unknown", f"the run waited for the store behind the cache, which is now full: {rates}"
        )
    if base.reread:
        return Finding(
            "unknown",
            f"the experiments had no unread data, and what they read again came from a cache: {rates}",
            advice="Leave the experiments some unread data, with a --duration that is shorter than an epoch or a "
            "larger dataset. Or give the storage a drop_server_caches.",
        )
    remedies = [each for each in case.record.experiments if "--prefetch" in each.flags]
    lifted = [each for each in remedies if each.gains and min(each.gains) > 1.05]
    # Prefetch also evens out decoding on busy CPUs, so it points to the storage only if those have room to spare.
    cached = case.tried.get("cached")
    if lifted and not (cached and case.has_little_to_spare(cached)):
        found = f"{rates}, but unevenly: with more prefetch the GPUs are {lifted[0].gpu_busy or 0:.0%} busy"
        return Finding("latency", found, cause="the storage's occasional slow reads")
    return Finding("unknown", f"{rates}: it was slower during the run, or stalls now and then")


def storage_limits(case: Case) -> list[Finding]:
    """Returns the limits with the rate that each allows, or one `unknown` that says why there are none."""
    finding = _does_not_explain(case, case.tried["reads_only"])
    return [finding] if finding else _limits_of_reading(case)


def storage_behind(case: Case) -> list[Finding]:
    """Returns the limit that reading alone met, where the run itself was held back by something else."""
    base = case.tried["reads_only"]
    return [] if base.reread or base.samples_per_s < case.rate else _limits_of_reading(case)[:1]


def _limits_of_reading(case: Case) -> list[Finding]:
    tried = case.tried
    base, threads, opens = tried["reads_only"], tried.get("more_threads"), tried.get("opens_only")
    dataset, rate = case.record.dataset, base.samples_per_s
    # The experiments read pieces, so they may open files more often than the run did.
    opens_per_s = min(base.opens_per_s, 1.2 * case.run.reads.opens / case.run.seconds)
    if opens and opens.opens_per_s < CLEARLY * opens_per_s:
        found = (
            f"opening files without reading them is no faster ({per_s(opens.opens_per_s, 'opens')}) "
            f"than opening and reading them ({per_s(base.opens_per_s, 'opens')})"
        )
        return [Finding("metadata", found, rate)]
    if not threads or not dataset:
        return [_CUT_SHORT]
    gain = case.gain(threads)
    alone = f"reading alone gives {format_rate(base.bytes_per_s)} in {per_s(base.reads_per_s, 'reads')}"
    found = f"{alone}, and four times the threads give {gain:.2f} times that"
    if gain < (LIFTED if threads.gains[1:] else CLEARLY):
        ceilings = _ceilings(case, base, found)
        return ceilings if ceilings[0].limit == "unknown" else [*ceilings, *_latency_behind(case, base)]
    behind = _ceilings(case, threads, found) if "mixed_reads" in tried else []
    # A thread's first read of a piece is one request, where later ones may be cut in two.
    if gain < 1.35 and behind and behind[0].limit == "iops":
        return _ceilings(case, base, found)
    # If the run went faster than these threads, what held them back is no ceiling.
    if threads.samples_per_s < case.rate:
        behind = []
    # If large reads went faster, it is not the bandwidth.
    if (large := tried.get("large_reads")) and large.bytes_per_s > LIFTED * threads.bytes_per_s:
        behind = [each for each in behind if each.limit == "iops"]
    return [Finding("latency", found, rate), *(each for each in behind if each.limit != "unknown")]


def _latency_behind(case: Case, base: Experiment) -> list[Finding]:
    """Finds what the latency would allow. If half the threads fall well short of the rate, it is twice theirs."""
    more, fewer = case.tried["more_threads"], case.tried.get("fewer_threads")
    if more.gains[2:] and min(more.gains) > NUDGED:
        return [Finding("latency", "", base.samples_per_s)]
    if not fewer or not fewer.gains[1:] or (kept := case.gain(fewer)) > DISPLACED:
        return []
    threads, resting = case.settings.read_threads, fewer.rank_rates.count(0)
    share = 1 - resting / len(fewer.rank_rates) if resting else max(1, threads // 2) / threads
    return [Finding("latency", "", base.samples_per_s * max(1, kept / share))]


_CUT_SHORT = Finding(
    "unknown",
    "the storage limits the run, but the experiments ended before they could tell why",
    advice="Leave the experiments more unread data (a shorter --duration, or a larger dataset) and more "
    "--experiment-time.",
)


def _ceilings(case: Case, base: Experiment, found: str) -> list[Finding]:
    """Tells bandwidth from IOPS, where more threads than those of `base` do not help."""
    tried, rate = case.tried, base.samples_per_s
    small, large, mixed = tried.get("small_reads"), tried.get("large_reads"), tried.get("mixed_reads")
    by_bytes: Limit = "network" if _link_is_full(case.record) else "bandwidth"
    if large and base.name == "reads_only":
        size_gain = case.gain(large)
        found += f"; large reads give {size_gain:.2f} times that"
        if size_gain > (LIFTED if large.gains[1:] else CLEARLY) and not _refuted(case, "--read-size"):
            # Reads four times as large would give four times the rate, if nothing else held them back.
            behind = [Finding(by_bytes, found, rate * size_gain)] if size_gain < 2 else []
            return [Finding("iops", found, rate), *behind]
    if not mixed:
        return [_without_mixed_reads(base, small, large, by_bytes, found)]
    kept = case.gain(mixed)
    found += f"; with reads of 4 KiB beside them, {kept:.0%} of the rate is left"
    if (
        base.bytes_per_s < 2 * SMALL_READ_BYTES * base.reads_per_s
        and case.settings.read_bytes > 2 * SMALL_READ_BYTES
    ):
        if small and small.reads_per_s > CLEARLY**2 * base.reads_per_s:
            found += f", and with no read-ahead such reads reach {per_s(small.reads_per_s, 'reads')}"
            return [Finding(by_bytes, f"{found}: the bandwidth goes to what is read ahead around each", rate)]
        return [
            Finding("iops", f"{found}: the samples are themselves small reads", rate),
            Finding(by_bytes, found, rate),
        ]
    if kept > DISPLACED:
        return [Finding(by_bytes, found, rate)]
    if not small:  # a milder loss can be another reader's doing
        return [Finding("iops", found, rate) if kept < DISPLACED**2 else _CUT_SHORT]
    found += f", and by themselves those reach {per_s(small.reads_per_s, 'reads')}"
    request_bytes = base.bytes_per_s / small.reads_per_s
    if request_bytes < 2 * SMALL_READ_BYTES < base.bytes_per_s / base.reads_per_s:
        return [Finding(by_bytes, f"{found}, which is nearly as many bytes", rate)]
    on_disks = sum(load.disk_reads_per_s for load in case.run.loads)
    at_the_disks_limit = small.reads_per_s / SAME < on_disks < small.reads_per_s * SAME
    if request_bytes > max(LARGEST_REQUEST_BYTES, 2 * case.settings.read_bytes) and not at_the_disks_limit:
        return [Finding(by_bytes, f"{found}: they pay for seeks, which the run's reads do not", rate)]
    if mixed.small_reads_per_s < (1 - DISPLACED) * small.reads_per_s:
        return [Finding(by_bytes, f"{found}: operations were to spare", rate)]
    # Each file that the control opened took an operation, so the small reads may only have been short of CPU.
    operations_per_s = max(small.reads_per_s, base.opens_per_s)
    if (headroom := _operations_headroom(kept, mixed, operations_per_s)) < SAME:
        return [Finding("iops", found, rate), *_bandwidth_behind(case, base, by_bytes, found)]
    return [Finding(by_bytes, found, rate), Finding("iops", found, rate * headroom)]


def _bandwidth_behind(case: Case, base: Experiment, by_bytes: Limit, found: str) -> list[Finding]:
    """Finds the limit that held back large reads which did spare the disk operations.

    A server may cut large reads into small requests, so without a local disk's counters they show nothing.
    """
    large = case.tried.get("large_reads")
    if not large or not 0 < CLEARLY * base.disk_request_bytes < large.disk_request_bytes:
        return []
    return [Finding(by_bytes, found, max(base.samples_per_s, case.gain(large) * case.rate))]


def _operations_headroom(kept: float, mixed: Experiment, operations_per_s: float) -> float:
    """Returns the least rate that the IOPS allow, over the control's.

    The small reads took their share of all the operations, and the usual ones had the rest. That rest is a
    difference of two noisy rates, so it is taken at its largest.
    """
    share_left = max(0.2, 1 - mixed.small_reads_per_s / (1.1 * operations_per_s))
    usual_share = mixed.bytes_per_s / (mixed.bytes_per_s + mixed.small_reads_per_s * SMALL_READ_BYTES)
    return kept * usual_share / share_left


def _refuted(case: Case, flag: str) -> bool:
    """Tells whether a gain vanished when it was tried for longer, as one does that came from burst credits."""
    tried = (each for each in case.record.experiments if flag in each.flags)
    return any(0 < each.samples_per_s < min(1.1 * case.rate, case.needed) for each in tried)


def _without_mixed_reads(
    base: Experiment, small: Experiment | None, large: Experiment | None, by_bytes: Limit, found: str
) -> Finding:
    """Judges a record from before there were mixed reads, or one whose experiments ended early."""
    if small:
        requests_a_file = max(1, base.reads_per_s / base.opens_per_s) if base.opens_per_s else 1
        by_operations = small.opens_per_s < requests_a_file * CLEARLY * base.opens_per_s
        found += f", and reads of 4 KiB reach {per_s(small.reads_per_s, 'reads')}"
        return Finding("iops" if by_operations else by_bytes, found, base.samples_per_s)
    return Finding(by_bytes, found, base.samples_per_s) if large else _CUT_SHORT


def _link_is_full(record: Record) -> bool:
    link = record.node_network_bytes_per_s
    return bool(
        link and any(load.network_bytes_per_s > SATURATED * link for load in record.measurement.loads)
    )
