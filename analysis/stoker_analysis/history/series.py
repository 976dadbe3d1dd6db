"""Sorts runs into series, and names them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.record import Settings
from stoker_analysis.conditions import describe_settings, label, telling_keys
from stoker_analysis.history.results import HistoryEntry, SeriesKey

BASIC = ("site", "storage", "workload", "scale", "mode", "cache")


@dataclass(frozen=True)
class Series:
    id: str
    name: str
    key: SeriesKey
    runs: Sequence[HistoryEntry]  # that measured something
    troubles: Sequence[HistoryEntry]  # that did not


def _id(key: SeriesKey) -> str:
    """Settings at their defaults are left out, so that the ID outlives a version that adds one."""
    defaults = describe_settings(Settings(workload="", batch_size=0))
    chosen = {name: value for name, value in key.conditions().items() if defaults.get(name) != value}
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:8]


def series_of(entries: Sequence[HistoryEntry]) -> list[Series]:
    """A run that failed goes with the one series that it can belong to, or else stands alone."""
    groups: dict[SeriesKey, list[HistoryEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.key].append(entry)
    whole = [key for key in groups if key.cache]
    for key in [key for key in groups if not key.cache]:
        homes = [other for other in whole if key.covers(other)]
        if homes and (len(homes) == 1 or all(key[:-1])):  # only the cache state is then in doubt
            home = max(homes, key=lambda other: groups[other][-1].started)
            groups[home] = sorted(groups[home] + groups.pop(key), key=lambda entry: entry.started)
    siblings = defaultdict(list)
    for key in groups:
        siblings[label(key.conditions(), BASIC)].append(key)
    found = []
    for basic, keys in siblings.items():
        extra = telling_keys([key.conditions() for key in keys])
        for key in keys:
            name = ", ".join(filter(None, [basic, label(key.conditions(), extra)])) or "unknown"
            runs, troubles = ([e for e in groups[key] if bool(e.problem) == bad] for bad in (False, True))
            found.append(Series(_id(key), name, key, runs, troubles))
    return sorted(found, key=lambda series: series.name)
