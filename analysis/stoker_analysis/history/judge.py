"""Judges whether the last of a series of rates is a drop, or the end of a drift.

It works in logarithms, so that noise and drops are shares of the rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Literal

ENOUGH_RUNS = 5
RUNS_FOR_NOISE = 10
USUAL_NOISE = 0.03
_SIGMAS = 3
_BASELINE_RUNS = 30
_NOISE_RUNS = 60
_RECENT_RUNS = 5
_LONGEST_DIP = 2


@dataclass(frozen=True)
class Judgement:
    state: Literal["learning", "ok", "drop", "drift"]
    baseline: float | None = None
    noise: float = USUAL_NOISE
    allowed: float | None = None  # the largest loss, as a share of the baseline, that raises no alarm
    loss: float | None = None
    since: int = 0  # the first run at the present level
    before: int = 0  # a run at the baseline's level


def _without_outliers(logs: Sequence[float]) -> list[float]:
    middle = median(logs)
    reach = 4 * max(USUAL_NOISE, 1.4826 * median(abs(value - middle) for value in logs))
    return [value for value in logs if abs(value - middle) <= reach]


def _level_and_noise(logs: Sequence[float]) -> tuple[float, float]:
    typical = _without_outliers(logs[-_NOISE_RUNS:])
    level = fmean(typical[-_BASELINE_RUNS:])
    if len(logs) < RUNS_FOR_NOISE:
        return level, USUAL_NOISE
    mean, freedom = fmean(typical), len(typical) - 1
    noise = math.sqrt(sum((value - mean) ** 2 for value in typical) / freedom)
    # A few runs often overstate their noise, and that would hide real drops. So an excess over the usual
    # noise counts only when it is beyond what chance gives.
    by_chance = USUAL_NOISE * (1 + 2.5 / math.sqrt(2 * freedom))
    return level, noise if noise > by_chance else min(noise, USUAL_NOISE)


def _allowed(threshold: float, noise: float, runs: int) -> float:
    return max(threshold, -math.expm1(-_SIGMAS * noise * math.sqrt(1 + 1 / runs)))


def _drift(logs: Sequence[float], threshold: float) -> Judgement | None:
    """Compares the last few runs with the best earlier window of runs, which a moving baseline has forgotten."""
    earlier, recent = logs[:-_RECENT_RUNS], logs[-_RECENT_RUNS:]
    if len(earlier) < ENOUGH_RUNS:
        return None
    length = min(10, max(ENOUGH_RUNS, len(logs) // 3))
    starts = range(0, len(earlier) - length + 1, length)
    best, start = max((fmean(_without_outliers(earlier[start : start + length])), start) for start in starts)
    # The differences from one run to the next give the noise without the trend.
    noise = 1.0483 * median(abs(b - a) for a, b in pairwise(logs[-_NOISE_RUNS:]))
    allowed = _allowed(threshold, noise if len(logs) > RUNS_FOR_NOISE else USUAL_NOISE, length)
    loss = -math.expm1(median(recent) - best)
    recovered = -math.expm1(logs[-1] - best) < allowed / 2
    if loss <= allowed or recovered:
        return None
    return Judgement("drift", math.exp(best), noise, allowed, loss, len(earlier), start + length - 1)


def judge(rates: Sequence[float], threshold: float = 0.1, enough: int = ENOUGH_RUNS) -> Judgement:
    """Judges the last rate.

    A lasting drop stays out of the baseline, and so alarms until it is accepted. A brief dip counts as noise.
    """
    logs = [math.log(rate) for rate in rates]
    if len(logs) <= enough:
        return Judgement("learning")
    normal, last_normal = logs[:enough], enough - 1
    for index in range(enough, len(logs)):
        level, noise = _level_and_noise(normal)
        allowed, loss = _allowed(threshold, noise, len(normal)), -math.expm1(logs[index] - level)
        before = last_normal
        if loss <= allowed:
            normal += logs[before + 1 if index - before <= _LONGEST_DIP + 1 else index : index + 1]
            last_normal = index
    latest = Judgement(
        "drop" if loss > allowed else "ok", math.exp(level), noise, allowed, loss, before + 1, before
    )
    sudden = (
        latest.state == "drop" and -math.expm1(logs[before + 1] - median(normal[-_RECENT_RUNS:])) > allowed
    )
    return latest if sudden else _drift(logs, threshold) or latest
