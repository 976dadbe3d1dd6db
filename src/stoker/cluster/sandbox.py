"""Runs a throw-away Slurm cluster on this machine, in private namespaces."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stoker.cluster import commands, signals
from stoker.errors import SetupError, StokerError

HERE = Path(__file__).parent
MAX_NODES = 64  # each is a slurmd, and a job adds an agent and ranks, all on this one machine
PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd libpmix-dev",
    "sbatch": "slurm-client",
    "ip": "iproute2",
    "unshare": "util-linux",
}


def _unshare_command(path: str) -> list[str]:
    if missing := [names for program, names in PACKAGES.items() if not shutil.which(program, path=path)]:
        raise SetupError(f"the sandbox needs these packages (Debian's names): {' '.join(missing)}")
    user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
    unshare = [
        "unshare",
        *user,
        "--net",
        "--mount",
        "--ipc",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    try:
        commands.run([*unshare, "true"])
    except StokerError as error:
        raise SetupError(
            "the sandbox needs namespaces, which this machine refuses. Run it as root or, on Ubuntu, after "
            f"`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`.\n{error}"
        ) from None
    return ["setpriv", "--pdeathsig", "KILL", *unshare]


def run_in_sandbox(argv: Sequence[str], nodes: int = 2) -> int:
    """Runs the command beside the nodes n1, n2 and so on, and returns its exit status. Nothing outlives it."""
    if not 1 <= nodes <= MAX_NODES:
        raise SetupError(f"--nodes: the sandbox can have 1 to {MAX_NODES} nodes, not {nodes:,}")
    path = os.pathsep.join([str(HERE / "stand_ins"), os.environ["PATH"], "/usr/sbin"])
    command = [*_unshare_command(path), "bash", str(HERE / "sandbox.sh"), str(nodes), *argv]
    outside = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    # $TMPDIR may not do: Slurm's sockets need a short path, and its config needs one with no spaces.
    with signals.caught(), tempfile.TemporaryDirectory(prefix="stoker-sandbox-", dir="/tmp") as folder:
        environment = {**outside, "PATH": path, "STOKER_SANDBOX": folder}
        with subprocess.Popen(command, env=environment) as process:
            try:
                while True:
                    signals.raise_if_cancelled()
                    try:
                        return process.wait(signals.POLL_S)
                    except subprocess.TimeoutExpired:
                        continue
            finally:
                process.kill()
