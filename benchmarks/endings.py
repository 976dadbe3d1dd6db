"""Ends jobs on the sandbox's Slurm at random moments in random ways. usage: [JOBS [SEED]]

An ending is clean if the job is over within a minute, no mount, process or staged file is left, and the record
says how it ended. The epilog is turned off, except where SIGKILL leaves no process to clean up.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from stoker.record import UNFINISHED
from tests.support import write_shards
from tests.support.jobs import NO_EPILOG, job

HUNG_S = 60
FLAGS = ["--mode=emulate", "--batch-size=4", "--step-time=0.01", "--epochs=3", "--no-experiments"]
SITE = """
launcher: {kind: %s}
storages:
  beeond: {kind: beeond, stand_in: true, command: beeond, disk: $STOKER_SANDBOX/local}
  local: {kind: local, path: $STOKER_SANDBOX/local}
  shared: {kind: folder, path: $STOKER_SANDBOX/shared}
"""
# `strike SIGNAL COMMAND` waits until the command prints a process, or the job is over.
STRIKE = """
strike() {
    until pids=$("${@:2}") && [ -n "$pids" ] && kill -"$1" $pids; do squeue -h | grep -q . || return 0; done
    touch struck
}
cancel() { squeue -h -t R | grep -q . && scancel "$@" $job && touch struck || true; }
everything() { pgrep '^(python.*|stoker|srun|mpirun)$' | grep -vxFf <(pgrep -f ^/opt/beegfs; echo 0); }
"""
WAYS = {
    "scancel": "cancel",
    "the time limit's early signal": "cancel --batch --signal=USR1",
    "the early signal, then scancel": "cancel --batch --signal=USR1; sleep {pause}; cancel",
    "SIGTERM to the driver": "strike TERM driver",
    "SIGINT to the driver, twice": "strike INT driver; sleep {pause}; kill -INT $(driver) 2>/dev/null || true",
    "SIGHUP to the driver": "strike HUP driver",
    "SIGKILL to the driver": "strike KILL driver",
    "SIGKILL to a rank": "strike KILL pgrep -n -f '^[^ ]*python[^ ]* -P -m stoker.ranks'",
    "SIGKILL to an agent": "strike KILL agent_on {node}",
    "SIGTERM to an agent": "strike TERM agent_on {node}",
    "SIGKILL to the agents' srun": "strike KILL pgrep -o -f '^srun --job-name=stoker-agent'",
    "SIGKILL to everything": "strike KILL everything",
}
NO_LAST_WORD = {"SIGKILL to the driver", "SIGKILL to everything"}


def end_a_job(data, storage, launcher, way=None, meanwhile=""):
    """Returns what was wrong with the ending, whether the blow landed, and the seconds that the job ran."""
    with tempfile.TemporaryDirectory() as name:
        (site := (folder := Path(name)) / "site.yaml").write_text(SITE % launcher)
        before = STRIKE + ("" if way == "SIGKILL to everything" else NO_EPILOG)
        meanwhile = f"until driver >/dev/null; do :; done; touch began; {meanwhile}"
        try:
            flags = [f"--data={data}", f"--storage={storage}", *FLAGS]
            done = job(folder, *flags, site=site, before=before, meanwhile=meanwhile, timeout=3 * HUNG_S)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            return [str(error)[-2000:]], True, 0
        ended, struck = (folder / "job.state").stat().st_mtime, folder / "struck"
        faults = [f"left {each}" for each in done.left]
        if struck.exists() and ended - struck.stat().st_mtime > HUNG_S:
            faults.append("hung")
        if (
            not done.record
        ):  # a job that is ended while Python starts has made nothing, and has no record to lose
            faults += ["no record"] if "] " in done.log or not struck.exists() else []
        elif way not in NO_LAST_WORD and (not done.record.finished or done.record.error == UNFINISHED):
            faults.append("the record does not say how the job ended")
        elif "epoch 2:" in done.log and not done.record.measurement.samples and way not in NO_LAST_WORD:
            faults.append("the record lacks the finished epochs")
        faults += [done.log] if faults else []
        return faults, struck.exists(), ended - (folder / "began").stat().st_mtime


def main(jobs=100, seed=0):
    rng, tried, clean, usual_s = random.Random(seed), Counter(), Counter(), {}
    with tempfile.TemporaryDirectory() as data:
        write_shards(data, [2] * 200, size=200_000)
        while tried.total() < jobs:
            storage, launcher = rng.choice(["beeond", "local", "shared"]), rng.choice(["srun", "mpirun"])
            if storage not in usual_s:
                faults, _, usual_s[storage] = end_a_job(data, storage, launcher)
                assert not faults, faults
            way, moment_s = rng.choice(list(WAYS)), rng.random() * usual_s[storage]
            blow = WAYS[way].format(pause=rng.random(), node=rng.choice(["n1", "n2"]))
            faults, struck, _ = end_a_job(data, storage, launcher, way, f"sleep {moment_s}; {blow}")
            if struck or faults:  # a job that was over before the blow does not count
                tried[way] += 1
                clean[way] += not faults
            if faults:
                print(
                    f"{time.strftime('%T')} {blow} after {moment_s:.1f} s, on {storage}, through {launcher}:"
                )
                print(*faults, sep="\n", flush=True)
    print("| Ending | Clean |\n|---|---|")
    for way in WAYS:
        print(f"| {way} | {clean[way]} of {tried[way]} |")
    print(f"| All | {clean.total()} of {tried.total()} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
