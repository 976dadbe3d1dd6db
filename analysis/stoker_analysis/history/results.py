"""Reads a results folder, keeping of each record only what its history needs."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, ValidationError

from stoker.errors import SetupError
from stoker.measurement import CacheState
from stoker.record import FILE_NAME, MAX_RECORD_BYTES, UNFINISHED, Dataset, Settings, StorageFacts
from stoker.schema import Frozen
from stoker_analysis.conditions import describe_settings, storage_name
from stoker_analysis.inputs import contents, load_checked_record
from stoker_analysis.words import count


# A year's records hold millions of per-rank figures, which take most of the time that loading a Record does.
class _Epoch(Frozen):
    samples: int
    bytes: int
    seconds: float
    cache: CacheState


class _Measurement(Frozen):
    epochs: tuple[_Epoch, ...] = ()
    versions: dict[str, str] = {}


class _Node(Frozen):
    name: str


class _Outline(Frozen):
    format: Literal[1] = 1
    kind: str = "run"
    status: Literal["ok", "failed", "cancelled"]
    error: str | None = None
    started: AwareDatetime
    finished: AwareDatetime | None = None
    site: str | None = None
    nodes: tuple[_Node, ...] = ()
    ranks: int = 0
    versions: dict[str, str] = {}
    settings: Settings | None = None
    storage: StorageFacts = StorageFacts()
    dataset: Dataset | None = None
    measurement: _Measurement = _Measurement()


class SeriesKey(NamedTuple):
    """The runs of a series share these values. One is None if the run failed too early to record it."""

    site: str | None
    storage: str | None
    scale: str | None
    settings: tuple[tuple[str, str], ...] | None
    cache: str | None

    def covers(self, other: "SeriesKey") -> bool:
        return all(mine is None or mine == theirs for mine, theirs in zip(self, other, strict=True))

    def conditions(self) -> dict[str, str]:
        settings = dict(self.settings or ())
        named = {"site": self.site, "storage": self.storage, "workload": settings.get("workload")}
        named |= {"scale": self.scale, "mode": settings.get("mode"), "cache": self.cache}
        return {name: value for name, value in named.items() if value} | settings


@dataclass(frozen=True, slots=True)
class HistoryEntry:
    folder: str
    key: SeriesKey
    started: datetime
    finished: datetime | None
    problem: str | None
    samples_per_s: float
    bytes_per_s: float
    circumstances: Mapping[str, str]  # what may explain a change


@functools.lru_cache(1024)
def _described(settings: Settings) -> tuple[tuple[str, str], ...]:
    return tuple(describe_settings(settings).items())


def _circumstances(run: _Outline) -> dict[str, str]:
    mount, dataset = run.storage.mount, run.dataset
    found = {f"version of {name}": text for name, text in (run.versions | run.measurement.versions).items()}
    found |= run.storage.details
    found["nodes"] = ",".join(sorted(node.name for node in run.nodes))
    if mount:
        found |= {"mount type": mount.type, "mount source": mount.source, "mount options": mount.options}
    if dataset:
        found["dataset"] = f"{dataset.source} ({dataset.files:,} files, {dataset.bytes:,} bytes)"
    return found


def _entry(folder: str, run: _Outline) -> HistoryEntry:
    epochs = run.measurement.epochs
    seconds, samples = sum(epoch.seconds for epoch in epochs), sum(epoch.samples for epoch in epochs)
    problem = None
    if not run.finished:
        problem = "never finished" + ("" if run.error in (None, UNFINISHED) else f": {run.error}")
    elif run.status != "ok":
        problem = ("failed" if run.status == "failed" else "was cancelled") + (
            f": {run.error}" if run.error else ""
        )
    elif samples <= 0 or seconds <= 0:
        problem = "measured nothing"
    states = {epoch.cache for epoch in epochs}
    cache = "warm" if "warm" in states else "cold" if states == {"cold"} else "unknown"
    scale = f"{count(run.ranks, 'rank')} on {count(len(run.nodes), 'node')}"
    key = SeriesKey(
        site=run.site or (run.nodes[0].name if run.nodes else None),
        storage=storage_name(run),
        scale=scale if run.ranks and run.nodes else None,
        settings=_described(run.settings) if run.settings else None,
        cache=None if problem else cache,
    )
    rates = (0.0, 0.0) if problem else (samples / seconds, sum(epoch.bytes for epoch in epochs) / seconds)
    return HistoryEntry(folder, key, run.started, run.finished, problem, *rates, _circumstances(run))


def _outline(path: str) -> _Outline:
    try:
        if 0 < os.path.getsize(path) <= MAX_RECORD_BYTES:
            with open(path, "rb") as file:
                return _Outline.model_validate_json(file.read())
    except (OSError, ValidationError):
        pass  # the full reader says what is wrong
    return _Outline.model_validate(load_checked_record(Path(path)).model_dump())


def read_results(results: Path) -> tuple[list[HistoryEntry], list[str]]:
    """Returns the runs, oldest first, and a message for each record that could not be read."""
    if not results.is_dir():
        raise SetupError(f"{results}: not a folder. Name the folder that holds the runs' folders")
    entries: list[HistoryEntry] = []
    unreadable: list[str] = []
    for path in contents(results, unreadable):
        try:
            if path.endswith(FILE_NAME) and (run := _outline(path)).kind == "run":
                entries.append(_entry(os.path.dirname(path), run))
        except SetupError as error:
            unreadable.append(str(error))
    return sorted(entries, key=lambda entry: (entry.started, entry.folder)), sorted(unreadable)
