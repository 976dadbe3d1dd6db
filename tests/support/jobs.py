"""Jobs on the sandbox's Slurm, and what they leave behind."""

import shutil
from dataclasses import dataclass

from stoker.record import Record, load_record
from tests.support import need, sandbox

NO_EPILOG = '\n: >"$STOKER_SANDBOX/epilog.sh"\n'  # for `before`, so that only the job itself cleans up

_SCRIPT = r"""
sbatch --wait --parsable --output=job.log {sbatch} "$JOBS/{template}.sbatch" --out=out "${{flags[@]}}" >job.id &
until [ -s job.id ] || ! kill -0 $!; do sleep 0.05; done
job=$(cat job.id)
logged() {{ until grep -q "$1" job.log 2>/dev/null; do squeue -h | grep -q . || return 0; sleep 0.05; done; }}
driver() {{ pgrep -o -f '^[^ ]*python[^ ]* [^ ]*/stoker (run|validate)'; }}
agent_on() {{
    for pid in $(pgrep -f '^[^ ]*python[^ ]* -P -c from stoker.cluster.agent'); do
        if grep -qsz "^SLURMD_NODENAME=$1" "/proc/$pid/environ"; then echo "$pid"; fi
    done
}}
{meanwhile}
while squeue -h | grep -q .; do sleep 0.1; done
kill $! 2>/dev/null || true
scontrol show job "$job" | grep -o 'JobState=[A-Z_]*\| ExitCode=[0-9:]*' | xargs >job.state
cp "$STOKER_SANDBOX/beeond.log" . 2>/dev/null || touch beeond.log
cd "$STOKER_SANDBOX"
{{
    find local-n1 local-n2 shared -mindepth 1 -not -path '*/theirs*'
    compgen -G 'beeond-st*' || true
    find var/log -type f 2>/dev/null || true
    for node in n1 n2; do grep "stoker-$job-" "/proc/$(cat slurmd-$node.pid)/mounts" || true; done
    pgrep -a 'python|srun|mpirun|orted' || true
}} >"$OLDPWD/left"
"""


@dataclass
class Job:
    state: str  # as in "JobState=FAILED ExitCode=1:0"
    log: str
    record: Record | None
    beeond: list[str]  # the stand-in's command lines
    left: list[str]  # files, mounts and processes


def job(
    folder,
    *flags,
    template="resnet50_beeond",
    sbatch="--ntasks-per-node=1",
    before="",
    meanwhile="",
    **options,
):
    """`meanwhile` is bash that runs beside the job. It has $job.

    `logged PATTERN` waits for a line, and `driver` and `agent_on NODE` print a process.
    """
    need(shutil.which("pgrep"), "procps")
    options["env"] = {**options.get("env", {}), "FLAGS": "\n".join(map(str, flags))}
    script = _SCRIPT.format(sbatch=sbatch, template=template, meanwhile=meanwhile)
    sandbox(f'mapfile -t flags <<<"$FLAGS"\n{before}\n{script}', folder, **options)
    record = load_record(folder / "out") if (folder / "out/record.json").exists() else None
    state, log, beeond, left = (
        (folder / name).read_text() for name in ("job.state", "job.log", "beeond.log", "left")
    )
    assert "Traceback" not in log, log
    return Job(state.strip(), log, record, beeond.splitlines(), left.splitlines())
