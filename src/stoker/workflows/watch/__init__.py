"""`stoker watch`: runs the user's own command, and says why its GPUs waited. Nothing here may fail that command."""

import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from stoker import watch as watch_package
from stoker.cluster import allocation, darshan
from stoker.errors import Cancelled, SetupError, StokerError
from stoker.job.journal import Journal, open_journal, run_folder
from stoker.log import say, write_line
from stoker.record import DarshanFacts, write_atomically
from stoker.site import Site, expand
from stoker.storage import load_checked_site
from stoker.watch import tracing
from stoker.watch.child import Child, Ending, become, exit_like
from stoker.watch.kernel import FOLDER_VARIABLE
from stoker.watch.redaction import redacted
from stoker.watch_result import Watch
from stoker.workflows.reporting import reported
from stoker.workflows.watch.experiments import explain
from stoker.workflows.watch.observer import Folders, Observer
from stoker.workflows.watch.workload import WORKLOAD_FILE
from stoker.workflows.watch_options import WatchOptions
from stoker_analysis.darshan import summarize
from stoker_analysis.darshan.summary import SummaryRequest
from stoker_analysis.diagnosis.watched import needs_experiments

HOOK = Path(watch_package.__file__).with_name("hook")
SUMMARY_FILE = "darshan.json"


def _tasks_in_step() -> int:
    """Returns the number of copies of this command, if srun started it."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) if "SLURM_STEP_ID" in os.environ else 1


def _folder(site: Site, out: Path | None) -> Path:
    """Returns the run's folder, which all the tasks of one step must name alike."""
    if _tasks_in_step() == 1:
        return run_folder(site, out, "watch")
    step = "-".join(
        ["watch", *(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT"))]
    )
    return Path(out or Path(expand(site.results), step)).absolute()


def _with_hook(environment: dict[str, str], folders: Folders) -> dict[str, str]:
    paths = os.pathsep.join(filter(None, [str(HOOK), environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": paths, FOLDER_VARIABLE: str(folders.of_processes)}


def _darshan_environment(
    site: Site, options: WatchOptions, folders: Folders, inherited: dict[str, str]
) -> dict[str, str]:
    library = darshan.find_library(site) if options.darshan else None
    if not library or not tracing.can_preload(library):
        return {}
    return tracing.environment(library, folders.of_darshan, inherited)


def _keep_darshan_summary(journal: Journal, folders: Folders, left_out: bool) -> None:
    facts = DarshanFacts(
        note="Darshan is not installed, is turned off or cannot be preloaded, so there is no trace"
    )
    if folders.of_darshan.exists():
        logs, more = tracing.logs_in(folders.of_darshan)
        facts = DarshanFacts(note="Darshan wrote no log")
        if logs:
            [summary] = summarize([SummaryRequest(logs=list(map(str, logs)))])
            summary = summary.with_changes(command="", partial=summary.partial or more or left_out)
            write_atomically(journal.folder / SUMMARY_FILE, summary.model_dump_json())
            facts = DarshanFacts(summary=SUMMARY_FILE)
    journal.update(darshan=facts)


@contextmanager
def _noting_failure(journal: Journal, what: str) -> Iterator[None]:
    try:
        yield
    except (StokerError, OSError) as error:
        journal.note(f"{what}: {error}")


def _conclude(
    journal: Journal, observer: Observer, folders: Folders, options: WatchOptions, ending: Ending
) -> None:
    """Completes the record. It raises the error that says how the command ended, unless that was well."""
    observer.finish(ending.status, ending.counts)
    with _noting_failure(journal, "Darshan's logs could not be read"):
        _keep_darshan_summary(journal, folders, observer.logs_left_out)
    if options.experiments and needs_experiments(journal.record):
        if ending.status or ending.signalled:
            journal.note("no experiments were run, since the command failed or was signalled")
        elif _tasks_in_step() > 1:
            journal.note("no experiments were run inside srun: for those, write `stoker watch -- srun ...`")
        else:
            with _noting_failure(journal, "the experiments were not finished"):
                explain(journal, observer, options.site, options.experiment_time)
    if ending.status < 0:
        raise Cancelled(f"the command was ended by {signal.Signals(-ending.status).name}")
    if ending.status:
        raise (Cancelled if ending.signalled else StokerError)(
            f"the command exited with status {ending.status}"
        )


def _watch(
    command: Sequence[str],
    environment: dict[str, str],
    options: WatchOptions,
    out: Path | None,
    started: list[Child],
    ended: list[Ending],
) -> None:
    site = load_checked_site(options.site)
    folders = Folders((folder := _folder(site, out)) / ".watch")
    if (
        _tasks_in_step() > 1 and os.environ.get("SLURM_PROCID") != "0"
    ):  # the first task keeps the record for all
        become(command, _with_hook(environment, folders))
    run_folder(site, folder, "watch")
    if os.path.lexists(folder / WORKLOAD_FILE) or os.path.lexists(folder / SUMMARY_FILE):
        raise SetupError(
            f"{folder} already holds a {WORKLOAD_FILE} or a {SUMMARY_FILE}: give --out a new folder"
        )
    granted = allocation.current()
    shown = ["stoker", "watch", "--", *redacted(command)]
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.callback(say, f"the record and the report are in {folder}")
        stack.enter_context(reported(folder))
        journal = stack.enter_context(
            open_journal(folder, site, granted, kind="watch", command=shown, watch=Watch())
        )
        folders.top.mkdir(0o700)
        stack.callback(shutil.rmtree, folders.top, ignore_errors=True)
        folders.of_processes.mkdir()
        traced = _darshan_environment(site, options, folders, environment)
        observer = Observer(
            journal, site, granted if _tasks_in_step() == 1 else replace(granted, job_id=None), folders
        )
        started.append(Child(command, _with_hook(environment, folders) | traced))
        with suppress(RuntimeError):  # no thread could be started
            observer.start()
        ended.append(started[0].wait())
        _conclude(journal, observer, folders, options, ended[0])


def watch(command: Sequence[str], options: WatchOptions, out: Path | None) -> NoReturn:
    """Ends as the command does. If watching cannot begin, the command runs unwatched."""
    environment, started, ended = dict(os.environ), list[Child](), list[Ending]()
    if environment.get("PYTHONPATH"):  # Stoker's own helpers must find the libraries that this process found
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    if not shutil.which(command[0]):
        found = os.sep in command[0] and os.path.exists(command[0])
        write_line(
            f"stoker: {command[0]}: {'cannot be executed' if found else 'command not found'}", sys.stderr
        )
        exit_like(126 if found else 127)
    try:
        _watch(command, environment, options, out, started, ended)
    except Exception as error:
        if not started:
            say(f"the command runs unwatched, since watching could not begin: {error}")
            become(command, environment)
        if not (ended and ended[0].status and isinstance(error, StokerError)):
            say(f"the command's own results stand, but watching it failed: {error}")
    exit_like((ended or [started[0].wait()])[0].status)
