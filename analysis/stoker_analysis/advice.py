"""Advises what to change, given the limit and the storage."""

from stoker.measurement import SMALL_FILE_BYTES
from stoker.record import Limit, Record
from stoker.units import format_rate

PACK = "Pack the files into shards of 100 MB or more: `stoker data make SHARDS --pack FOLDERS`."
PACK_FOR_PYTORCH = "Pack the files: `stoker data make SHARDS --pack FOLDERS --workload resnet50_webdataset`."
STAGE = "Stage the data to the nodes' own disks (a storage of kind local, or BeeOND)."
CACHE = "Put a node-local cache in front of the store (a storage of kind fuse), so that only the first epoch reads it."

_BY_STORAGE: dict[tuple[Limit, str], str] = {
    ("bandwidth", "beeond"): (
        "Give BeeOND more nodes or faster disks, and stripe over all its targets (stripe_count)."
    ),
    ("bandwidth", "lustre"): (
        "Stripe the files over more OSTs (stripe_count); if they cover all already, add OSTs."
    ),
    ("bandwidth", "hdfs"): "Add DataNodes: their network links add up to the ceiling.",
    ("bandwidth", "local"): "Stripe several disks in each node, or use faster ones.",
    ("bandwidth", "fuse"): "Preload the cache, and keep it on a fast disk that holds the node's whole share.",
    ("bandwidth", "object"): CACHE,
    ("metadata", "beeond"): "Start more metadata servers (metadata_servers).",
    ("metadata", "lustre"): "Spread the folders over more metadata targets (`lfs mkdir -c`).",
    ("metadata", "fuse"): "Let the mount cache attributes and listings for the whole job.",
    ("latency", "object"): CACHE,
    ("throttling", "hdfs"): "Look for a dead DataNode or a busy NameNode: each failover counts as a retry.",
    ("unknown", "fuse"): "Preload the cache. To learn what limits the store, run on its URL with no cache.",
    ("throttling", "object"): (
        "Spread the objects over more prefixes, or ask the provider for a higher request rate."
    ),
}
_IF_STILL_WARM = {
    "beeond": "Repeat it with --direct, which bypasses the caches of BeeOND's servers and needs no root."
}
_GENERAL: dict[Limit, list[str]] = {
    "iops": ["Use storage rated for more IOPS; more MB/s would not help."],
    "throttling": ["Make fewer, larger requests (--read-size).", CACHE],
    "decode": [
        "Give each GPU more cores, decode on the GPU (DALI), or store the images at the size that the model uses. "
        "Faster storage would not help."
    ],
    "network": [
        "Check that NCCL and UCX use the fast fabric (the site config's environment), or use a faster link."
    ],
    "straggler": ["Look at that node (disk, link, other jobs), or leave it out with `sbatch --exclude`."],
    "client": ["Give the ranks more cores, or spread them over more nodes. The storage is not the limit."],
    "unknown": ["Repeat the run for longer on otherwise idle nodes, with the follow-up experiments on."],
}


def _family(record: Record) -> str:
    """Returns the key of the storage's own advice. A plain folder is known by its mount's type."""
    storage = record.storage
    return storage.traits.advice_family or (storage.mount.type.partition(".")[0] if storage.mount else "")


def _tried(record: Record, flag: str) -> bool:
    """Tells whether a remedy was measured. If it helped, it is among the fixes, and needs no advice."""
    return any(flag in each.flags and each.samples_per_s for each in record.experiments)


def _large_reads_gain_nothing(record: Record) -> bool:
    return any(
        each.name == "large_reads" and each.gains and min(each.gains) < 1.1 for each in record.experiments
    )


def _about_reading(limit: Limit, record: Record) -> list[str]:
    settings, dataset = record.settings, record.dataset
    advice = []
    small_files = dataset and dataset.bytes < SMALL_FILE_BYTES * dataset.files
    if small_files and limit in ("iops", "metadata", "latency", "throttling"):
        advice.append(PACK_FOR_PYTORCH if settings and settings.loader == "pytorch" else PACK)
    elif settings and limit == "iops" and settings.shuffle == "records":
        if not _tried(record, "--shuffle"):
            advice.append("Shuffle by file with a buffer (--shuffle files).")
    elif limit == "iops" and not _tried(record, "--read-size") and not _large_reads_gain_nothing(record):
        advice.append("Use larger reads (--read-size 4MiB).")
    if (
        settings
        and dataset
        and limit == "latency"
        and dataset.files < 2 * record.ranks * settings.read_threads
    ):
        advice.append("Split the dataset into more shards: each thread needs one of its own.")
    elif settings and limit == "latency" and not _tried(record, "--read-threads"):
        advice.append(f"Read with more threads (--read-threads {4 * settings.read_threads}).")
    return advice


def _about_caches(record: Record) -> list[str]:
    """Advises on a cache that eviction did not empty. This precedes any advice that rests on warm figures."""
    settings = record.settings
    evicted = settings and settings.cache == "cold" and not settings.direct
    advice = _IF_STILL_WARM.get(_family(record))
    return [advice] if advice and evicted and record.measurement.cache == "warm" else []


def advice_for(limit: Limit, record: Record) -> list[str]:
    advice = _about_caches(record)
    if limit == "none":
        cold = record.measurement.cache == "cold"
        return (
            []
            if cold
            else advice
            or ["Repeat the run with caches that are shown to be cold before you rely on this storage."]
        )
    advice += _about_reading(limit, record)
    advice += filter(None, [_BY_STORAGE.get((limit, _family(record)))])
    advice += _GENERAL.get(limit, [])
    if (
        limit == "bandwidth"
        and (busy := record.measurement.gpu_busy)
        and (rate := record.measurement.bytes_per_s)
    ):
        advice.append(f"Keeping these GPUs fully busy takes about {format_rate(rate / busy)}.")
    on_disk = record.storage.mount and record.storage.mount.source.startswith("/dev/")
    if (
        limit in ("bandwidth", "iops", "latency", "metadata")
        and record.storage.traits.location != "nodes"
        and not on_disk
        and not _tried(record, "--storage")
    ):
        advice.append(STAGE)
    return advice
