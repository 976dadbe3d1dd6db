"""Works out a job's I/O over time, in equal slices."""

import math

import numpy as np

from stoker_analysis.darshan.job import DarshanJob
from stoker_analysis.darshan.rows import Array
from stoker_analysis.darshan.summary import IoTimeline

_SLICES = 100
_MOST_ROWS = 64


def spread(row: Array, start: Array, end: Array, size: Array, rows: int, slices: int) -> Array:
    """Returns bytes by row and slice. Each span is spread evenly from its start to its end, both counted in slices."""
    first, last = (np.minimum(time.astype(int), slices - 1) for time in (start, end))
    within = first == last
    rate = np.where(within, 0, size / np.where(within, 1, end - start))

    def at(column: Array, values: Array) -> Array:
        return np.bincount(row * slices + column, values, rows * slices).reshape(rows, slices)

    ends = at(first, np.where(within, size, rate * (first + 1 - start))) + at(last, rate * (end - last))
    between = np.where(last - first > 1, rate, 0)
    steps = at(np.minimum(first + 1, last), between) - at(last, between)
    total: Array = (ends + steps.cumsum(axis=1)).clip(0)
    return total


def timeline(job: DarshanJob) -> IoTimeline | None:
    origin_s = min(log.start_s for log in job.logs)
    placed = [(log, first) for log, first in zip(job.logs, job.first_ranks, strict=True) if len(log.spans)]
    seconds = max((log.start_s - origin_s + log.spans["end"].max() for log, _ in placed), default=0)
    if seconds <= 0:
        return None
    slice_s = seconds / _SLICES
    group = math.ceil(job.ranks / _MOST_ROWS)
    members = np.bincount(np.arange(job.ranks) // group)
    rows = len(members)
    moved = np.zeros((2, rows, _SLICES))
    for log, first in placed:
        shares = np.bincount((first + np.arange(log.ranks)) // group, minlength=rows) / log.ranks
        for write in (0, 1):
            spans = log.spans[log.spans["write"] == write]
            start, end = (
                ((log.start_s - origin_s + spans[edge]) / slice_s).clip(0, _SLICES)
                for edge in ("start", "end")
            )
            # The extra row collects what belongs to all ranks.
            row = np.where(spans["rank"] < 0, rows, (first + spans["rank"]) // group)
            table = spread(row, start, np.maximum(start, end), spans["bytes"], rows + 1, _SLICES)
            moved[write] += table[:-1] + np.outer(shares, table[-1])
    rates = moved / slice_s
    return IoTimeline(
        source=" and ".join(dict.fromkeys(log.spans_source for log, _ in placed)),
        slice_s=slice_s,
        read_bytes_per_s=rates[0].sum(axis=0).round().tolist(),
        written_bytes_per_s=rates[1].sum(axis=0).round().tolist(),
        ranks_a_row=group,
        rank_bytes_per_s=(rates.sum(axis=0) / members[:, None]).round().tolist(),
    )
