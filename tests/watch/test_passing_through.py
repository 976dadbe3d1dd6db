"""The user's job comes first. These commands use no framework."""

import json
import os
import pty
import signal
import subprocess
import sys
import venv

import pytest

from stoker.record import load_record
from stoker.watch.redaction import redacted
from tests.storage.rig import wait_for
from tests.support import report, stoker

# It counts its signals for a second after the first.
COUNTER = """
import signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(1)
print("got", *got)
sys.exit(7)
"""


def watch(tmp_path, *command):
    return ["stoker", "watch", "--out", tmp_path / "out", "--", *command]


def test_input_output_other_descriptors_and_the_exit_status_pass_through(tmp_path):
    read_end, write_end = os.pipe()
    script = f'cat; echo "$1" >&2; echo third >&{write_end}; yes | head -c1; exit 42'
    content = bytes(range(256)) * 1000
    done = subprocess.run(
        watch(tmp_path, "bash", "-c", script, "-", "--help"),
        input=content,
        capture_output=True,
        pass_fds=[write_end],
    )
    assert (done.returncode, done.stdout, os.read(read_end, 9)) == (42, content + b"y", b"third\n")
    assert done.stderr.startswith(b"--help\nNo data loader was seen")
    found = report(tmp_path / "out")
    assert (found["status"], found["watch"]["exit_status"], found["verdict"]["limit"]) == (
        "failed",
        42,
        "unknown",
    )
    assert set(os.listdir(tmp_path / "out")) - {"darshan.json"} == {"record.json", "report.html"}


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGUSR1), (os.killpg, signal.SIGTERM)])
def test_a_signal_reaches_the_command_once_whether_it_went_to_stoker_or_to_all(tmp_path, send, number):
    words = watch(tmp_path, sys.executable, "-c", COUNTER)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as job:
        assert job.stdout.readline() == b"ready\n"
        send(job.pid, number)
        assert job.stdout.read() == b"got %d\n" % number
    assert job.returncode == 7 and load_record(tmp_path / "out").status == "cancelled"


def test_ctrl_c_in_a_terminal_reaches_the_command_once(tmp_path):
    terminal, inside = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *watch(tmp_path, sys.executable, "-c", COUNTER)]
    with subprocess.Popen(words, stdin=inside, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        assert job.stdout.readline() == b"ready\n"
        os.write(terminal, b"\x03")
        assert job.stdout.read() == b"got 2\n"
    assert job.returncode == 7


@pytest.mark.parametrize("name", ["SEGV", "KILL"])
def test_a_command_that_a_signal_kills_is_seen_to_have_been(tmp_path, name):
    stoker(
        *watch(tmp_path, "sh", "-c", f"kill -{name} $$")[1:],
        status=-signal.Signals[f"SIG{name}"],
        cwd=tmp_path,
    )
    assert f"the command was ended by SIG{name}" in report(tmp_path / "out")["headline"]


def test_a_command_that_is_not_there_gets_the_shells_status_and_leaves_nothing(tmp_path):
    assert "command not found" in stoker(*watch(tmp_path, "no-such-program")[1:], status=127).stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("flag", ["--out=/proc/no/such", "--site=no-such-site"])
def test_the_command_runs_even_if_it_cannot_be_watched(tmp_path, flag):
    done = stoker("watch", flag, "--", "sh", "-c", "echo ran; exit 5", status=5, cwd=tmp_path)
    assert done.stdout == "ran\n" and "the command runs unwatched" in done.stderr


def test_the_command_goes_on_when_its_results_folder_is_taken_away(tmp_path):
    script = 'rm -r "$0"; touch "$0"; sleep 1.5; echo done'
    done = stoker(*watch(tmp_path, "sh", "-c", script, tmp_path / "out")[1:], env={"HOME": tmp_path})
    assert done.stdout == "done\n"


@pytest.mark.parametrize(
    "own", ["import sys; 'tmp' in sys.prefix and print('own')", "import no_such_module", None]
)
def test_in_a_python_without_stoker_the_users_own_sitecustomize_runs_as_it_would(tmp_path, own):
    venv.create(tmp_path / "env")
    if own:
        (tmp_path / "sitecustomize.py").write_text(own)
    script = (
        "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', '').count('tmp'))"
    )
    python, options = (
        [tmp_path / "env/bin/python", "-c", script],
        {"env": os.environ | {"PYTHONPATH": str(tmp_path)}},
    )
    alone, watched = (
        subprocess.run(words, capture_output=True, text=True, **options)
        for words in (python, watch(tmp_path, *python))
    )
    assert watched.stdout == alone.stdout and watched.stderr.startswith(alone.stderr)
    assert ("no_such_module" in alone.stderr) == (own == "import no_such_module")


def test_libraries_on_the_jobs_pythonpath_do_not_replace_stokers_own(tmp_path):
    (libraries := tmp_path / "libraries").mkdir()
    for name in ("numpy", "typer", "json"):
        (libraries / f"{name}.py").write_text("raise ImportError('built for another Python')")
    done = stoker(*watch(tmp_path, "printenv", "PYTHONPATH")[1:], env={"PYTHONPATH": f"{libraries}/"})
    assert done.stdout.endswith(f":{libraries}/\n") and done.stdout.count(":") == 1
    assert load_record(tmp_path / "out").status == "ok" and (tmp_path / "out/report.html").exists()


def test_no_secret_of_the_command_or_of_the_environment_is_kept(tmp_path):
    (script := tmp_path / "train.py").write_text("import time; time.sleep(1.2)")
    secrets = [
        "--key=hunter2",
        "--password",
        "hunter2",
        "-phunter2",
        "s3://me:hunter2@bucket",
        "--hunter2",
        "hunter2",
    ]
    stoker(
        *watch(tmp_path, "env", "TOKEN=hunter2", sys.executable, script, *secrets)[1:],
        env={"API_KEY": "hunter2"},
    )
    assert [path.name for path in (tmp_path / "out").rglob("*") if b"hunter2" in path.read_bytes()] == []
    assert load_record(tmp_path / "out").command[3:9] == [
        "env",
        "...",
        sys.executable,
        str(script),
        "--key=...",
        "--password",
    ]


def test_a_value_that_happens_to_name_a_program_is_hidden_too():
    assert redacted(["sh", "--password", "true", "--lr=0.1"]) == ["sh", "--password", "...", "--lr=..."]


def test_the_kernel_counts_the_whole_tree_and_any_programs_files_become_a_workload(disk, tmp_path):
    (data := disk.path / tmp_path.name).mkdir()
    for number in range(12):
        (data / f"{number}.wav").write_bytes(os.urandom(1_000_000))
    disk.limit(read_bps=4e6)
    script = 'for file in "$0"/*; do dd if="$file" of=/dev/null bs=4k iflag=direct status=none; done'
    os.sync()
    stoker(*watch(tmp_path, "sh", "-c", script, data)[1:], preexec_fn=disk.inside)
    found = report(tmp_path / "out")
    [node] = found["watch"]["nodes"]
    assert (
        12e6 <= node["device_bytes"] < 14e6 and 12e6 <= node["bytes"] < 13e6 and node["reads"] > 12e6 / 4096
    )
    assert (
        node["processes"] == 2
        and node["io_wait_s"] > 1
        and "No step was seen" in found["watch"]["guesses"][0]
    )
    disk.limit()
    flags = [
        "--workload",
        tmp_path / "out/workload.yaml",
        "--data",
        data,
        "--step-time=0",
        "--out",
        tmp_path / "again",
    ]
    stoker("run", *flags)
    assert load_record(tmp_path / "again").measurement.samples == 12


NVIDIA_SMI = """#!/bin/sh
[ "$2" = --format=csv,noheader,nounits ] || exit 2
case "$1" in
--query-compute-apps=pid,gpu_uuid) echo "1, GPU-theirs"; echo "$(cat "$0.pid"), GPU-ours" ;;
--query-gpu=uuid,utilization.gpu,name) echo "GPU-theirs, 100, A"; echo "GPU-ours, 37, B" ;;
*) exit 2 ;;
esac
"""


def test_only_the_gpus_that_the_job_uses_count(tmp_path):
    (program := tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    program.chmod(0o755)
    words = watch(tmp_path, "sh", "-c", 'echo $$ >"$0.pid"; sleep 2', program)
    stoker(*words[1:], env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    [node] = load_record(tmp_path / "out").watch.nodes
    assert (node.gpus, node.gpu_use) == (["B"], 0.37)


def test_the_record_is_current_when_everything_is_killed(tmp_path):
    with subprocess.Popen(watch(tmp_path, "sh", "-c", "while :; do :; done"), start_new_session=True) as job:
        record = tmp_path / "out/record.json"
        wait_for(lambda: record.exists() and json.loads(record.read_text())["watch"]["nodes"], "a record")
        os.killpg(job.pid, signal.SIGKILL)
    found = report(tmp_path / "out")
    assert found["watch"]["nodes"][0]["cpu_s"] > 0 and "still running, or was killed" in found["headline"]
