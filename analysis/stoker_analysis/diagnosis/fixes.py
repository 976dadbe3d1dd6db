"""Picks the remedies that were measured to help."""

import math

from stoker.record import Fix, Limit
from stoker_analysis.diagnosis.case import Case

WORTHWHILE = 1.15  # times the rate, for a remedy that does not feed the GPUs
NOTICEABLE = 1.05  # for one that does


def fixes_of(case: Case, limits: dict[Limit, float]) -> list[Fix]:
    """Returns the best first. A remedy must beat both the run and the control that followed it."""
    fixes, most_when_cold = [], limits.get("bandwidth", limits.get("network", math.inf))
    for each in case.record.experiments:
        if each.name != "remedy" or not each.gains or not case.rate:
            continue
        if each.reread and each.samples_per_s > NOTICEABLE * most_when_cold:
            continue  # only a cache can have given that
        gain, feeds = each.samples_per_s / case.rate, (each.gpu_busy or 0) >= case.settings.busy_threshold
        if min(gain, *each.gains) >= (NOTICEABLE if feeds else WORTHWHILE):
            fixes.append(
                Fix(
                    flags=each.flags,
                    samples_per_s=each.samples_per_s,
                    gain=gain,
                    feeds=feeds,
                    reread=each.reread,
                )
            )
    return sorted(fixes, key=lambda fix: -fix.samples_per_s)
