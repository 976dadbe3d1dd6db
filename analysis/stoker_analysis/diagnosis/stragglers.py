"""Finds the node or the rank that the others wait for.

Among thousands of ranks some are always slowest. So a straggler has to stand out from the others' own spread, and
to do so twice: in the run, and in an experiment.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median

from stoker.measurement import Rank
from stoker_analysis.diagnosis.case import CLEARLY, SAME, Case, Finding, per_s
from stoker_analysis.words import some

WAITING_SHARE = 0.04  # of the time. With less, the ranks wait for nobody
Groups = dict[str, list[int]]  # the ranks of each node, or each rank by itself


def low_outliers(values: Sequence[float]) -> list[int]:
    """Returns the indexes of the values that lie further below the rest than chance would put any of so many."""
    logs = [math.log(max(value, 1e-12)) for value in values]
    ordered = sorted(logs)
    usual = ordered[len(logs) // 2]
    # The faster half gives the spread, which up to half of them being slow then cannot widen.
    spread = 1.48 * median(each - usual for each in ordered[len(logs) // 2 :]) if len(logs) > 4 else 0
    margin = max(math.log(SAME), (math.sqrt(2 * math.log(len(logs))) + 1.5) * spread)
    return [index for index, each in enumerate(logs) if each < usual - margin]


def _groupings(ranks: Sequence[Rank]) -> Iterator[Groups]:
    nodes = defaultdict(list)
    for number, rank in enumerate(ranks):
        nodes[f"node {rank.node}"].append(number)
    if len(nodes) > 1:
        yield nodes
    if len(ranks) > len(nodes):
        yield {f"rank {rank.rank} on {rank.node}": [number] for number, rank in enumerate(ranks)}


def _slow(groups: Groups, rates: Sequence[float]) -> Groups:
    """A node is as fast as its median rank, so that one slow rank does not make it slow."""
    names = list(groups)
    typical = [sorted(rates[number] for number in groups[name])[len(groups[name]) // 2] for name in names]
    return {names[index]: groups[names[index]] for index in low_outliers(typical)}


def _split(slow: Groups, values: Sequence[float]) -> tuple[float, float]:
    """Returns the mean of the slow ranks' values, and the median of the others'."""
    numbers = {number for group in slow.values() for number in group}
    others = [value for number, value in enumerate(values) if number not in numbers]
    return fmean(values[number] for number in numbers), median(others)


def _waited_for(case: Case, slow: Groups) -> Groups:
    """Returns those of the slow that the others waited for in the run."""
    ranks = case.run.ranks
    if not slow:
        return {}
    _, usual_peer_s = _split(slow, [rank.peer_wait_s for rank in ranks])
    _, usual_input_s = _split(slow, [rank.input_wait_s for rank in ranks])
    if usual_peer_s < max(WAITING_SHARE * case.run.steady_s, 3 * usual_input_s):
        return {}  # the others would have had time to fill their prefetch
    return {
        name: group
        for name, group in slow.items()
        if (
            fmean(ranks[number].peer_wait_s for number in group) < usual_peer_s / 2
            or fmean(ranks[number].input_wait_s for number in group) > 2 * usual_input_s + usual_peer_s / 8
        )
    }


def _finding(slow: Groups, why: str) -> Finding:
    names = some(list(slow))
    return Finding("straggler", f"the others wait for {names}, {why}", cause=f"a straggler ({names})")


def _slow_reading(case: Case, groups: Groups) -> Finding | None:
    together, alone = case.tried.get("reads_only"), case.tried.get("slow_ranks_alone")
    if not together or not together.rank_rates:
        return None
    if not (slow := _waited_for(case, _slow(groups, together.rank_rates))):
        return None
    own, usual = _split(slow, together.rank_rates)
    found = f"where a rank makes {per_s(own, 'reads')} from the storage against the others' {per_s(usual, 'reads')}"
    if not alone:
        return _finding(slow, found)
    rates = [alone.rank_rates[number] for group in slow.values() for number in group]
    own_alone = fmean([rate for rate in rates if rate] or [math.inf])
    if own_alone > min(usual / SAME, 1.5 * own):  # they only lost the race for a storage that all share
        return None
    if own_alone * together.samples_per_s / together.reads_per_s > CLEARLY * case.rate / len(case.run.ranks):
        return None  # they are not slow enough to explain the run
    return _finding(slow, f"{found}, and {per_s(own_alone, 'reads')} while the others rest")


def straggler(case: Case) -> Finding | None:
    ranks, cached = case.run.ranks, case.tried.get("cached")
    for groups in _groupings(ranks):
        if all(rank.compute_s for rank in ranks) and (
            slow := _waited_for(case, _slow(groups, [1 / rank.compute_s for rank in ranks]))
        ):
            return _finding(slow, "whose steps take longest")
        if finding := _slow_reading(case, groups):
            return finding
        if cached and cached.rank_rates and (slow := _waited_for(case, _slow(groups, cached.rank_rates))):
            own, usual = _split(slow, cached.rank_rates)
            if own < usual / 2 and cached.samples_per_s * own / fmean(cached.rank_rates) < 2 * case.rate:
                rates = f"{per_s(own, 'reads')} from memory against the others' {per_s(usual, 'reads')}"
                return _finding(slow, f"where a rank makes {rates}")
    return None
