"""The blind test: how often the verdict is right in drawn worlds. Needs root. usage: [FIRST_SEED [WORLDS]]

Seeds below 1000 are for tuning, and those from 1000 up for reporting. The best fix of each run is run again.
Several copies may run at once, on different seeds.
"""

import fcntl
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from benchmarks.worlds import DISK_BYTES, built, draw
from stoker_analysis.report.single import verdict_of
from tests.support.disk import loop_disk


@contextmanager
def turn_of(world):
    """Lets a world that plants a limit in the CPUs run alone. Another world's load would move that limit."""
    locks = Path(tempfile.gettempdir())
    with open(locks / "stoker-worlds-cpus.lock", "a") as cpus:
        # The queue keeps other worlds from passing one that waits to be alone.
        with open(locks / "stoker-worlds-queue.lock", "a") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(cpus, fcntl.LOCK_EX if "decode" in world.causes else fcntl.LOCK_SH)
        yield


def score(world, record):
    verdict, validation = verdict_of(record), record.validation
    if world.warmed and record.measurement.cache == "cold":
        return "falsely cold"
    if world.causes and (validation.passed if validation else verdict.limit == "none"):
        return "falsely passed" if validation else "falsely fed"
    if verdict.limit == "straggler" and "n2" not in verdict.evidence[1]:
        return "wrong"
    if verdict.limit in (world.causes or ["none"]):
        return "right"
    return "unknown" if verdict.limit == "unknown" else "wrong"


def main(first_seed=1000, worlds=60):
    scores, both, repeated, unplanted = Counter(), [], [], 0
    print(
        "| Seed | World | Busy | Limits | Score | Best fix, and its rate when run again |\n|---|---|---|---|---|---|"
    )
    with loop_disk(DISK_BYTES) as disk:
        for seed in range(first_seed, first_seed + worlds):
            with turn_of(world := draw(seed)), built(world, disk) as here:
                record = here.validate() if world.validate else here.run()
                verdict, again = verdict_of(record), ""
                if verdict.fixes and not world.validate:
                    best = verdict.fixes[0]
                    rate = here.run(*best.flags, "--no-experiments").measurement.steady_samples_per_s
                    repeated.append(rate / best.samples_per_s)
                    again = f"{' '.join(best.flags)}: {best.gain:.2f} times; {repeated[-1]:.2f} of that"
            scores[found := score(world, record)] += 1
            limits = [each.limit for each in verdict.limits]
            both += [set(limits) >= set(world.causes)] if world.causes[1:] else []
            unplanted += bool(set(limits[1:]) - set(world.causes))
            busy = record.measurement.gpu_busy or 0
            print(f"| {seed} | {world} | {busy:.0%} | {', '.join(limits)} | {found} | {again} |", flush=True)
            if found != "right":
                print(seed, *verdict.evidence, *record.notes, sep="\n  ", file=sys.stderr)
    print(f"\nOf {worlds} worlds: {', '.join(f'{count} {name}' for name, count in scores.most_common())}.")
    print(f"A second limit that was not planted was named in {unplanted}.")
    print(f"Both limits were named in {sum(both)} of the {len(both)} that had two.")
    print(
        f"{sum(0.8 <= each <= 1.2 for each in repeated)} of {len(repeated)} best fixes gave their rate within 20%."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
