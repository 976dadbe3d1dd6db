"""Finds Darshan's runtime library, and sizes its memory to the dataset."""

import ctypes
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stoker.cluster import cleanup, mpi
from stoker.errors import SetupError
from stoker.site import Site, expand

FOLDER = "darshan"
MAX_FILES_PER_RANK = 500_000  # about 0.5 GB a rank; past it the log is marked partial
POSIX_RECORD_BYTES = 800
PATHS = ("LD_PRELOAD", "DARSHAN_MMAP_LOGPATH")  # the variables whose paths a container must see


def find_library(site: Site) -> str | None:
    if not site.darshan.enabled:
        return None
    if site.darshan.library:
        library = expand(site.darshan.library)
        if not os.path.isfile(library):
            raise SetupError(
                f"darshan.library: there is no {library}"
                ": fix the path in the site config, or leave the key out"
            )
        return library
    program = shutil.which("darshan-config")
    found = Path(program).resolve().parents[1].glob("lib*/libdarshan.so") if program else []
    return next(map(str, found), None)


def mismatch(library: str, site: Site) -> str | None:
    """Says why a library cannot trace these ranks. Built for another MPI, it would crash them as they start."""
    symbols = Path(library).read_bytes()
    if b"PMPI_Init" not in symbols:
        return f"at {library} is built without MPI"
    ranks_use = "Open MPI" if site.container else mpi.library_version()
    if (b"ompi_mpi_" in symbols) == ranks_use.startswith("Open MPI"):
        return None
    built_for = "Open MPI" if b"ompi_mpi_" in symbols else "MPICH or one of its relatives"
    return f"at {library} is built for {built_for}, and the ranks use {ranks_use} (set darshan.library to another)"


def config(data_path: str, files_per_rank: int, dxt: bool) -> str:
    """Returns Darshan's config file. Only the dataset is traced, since Python's imports would use up the records."""
    records = min(files_per_rank, MAX_FILES_PER_RANK) + 1024
    modules = "POSIX,STDIO,LUSTRE" + (",DXT_POSIX" if dxt else "")
    # Darshan splits the line at spaces and commas, and knows no quoting.
    pattern = re.sub(r"[^A-Za-z0-9/_-]+", ".+", data_path.rstrip("/"))
    lines = [
        *(["MOD_ENABLE DXT_POSIX"] if dxt else []),
        f"MAX_RECORDS {records} {modules.replace('STDIO,', '')}",
        f"MODMEM {16 + (records * POSIX_RECORD_BYTES * (3 if dxt else 2) >> 20) + (64 if dxt else 0)}",
        f"NAMEMEM {4 + (records * (len(data_path) + 128) >> 20)}",
        f"NAME_EXCLUDE .* {modules}",
        f"NAME_INCLUDE ^{pattern}/ {modules}",
    ]
    return "\n".join(lines) + "\n"


def environment(library: str, log_folder: Path, live_folder: str) -> dict[str, str]:
    return {
        "LD_PRELOAD": library,
        "DARSHAN_CONFIG_PATH": str(log_folder / "darshan.conf"),
        "DARSHAN_LOGFILE": str(log_folder / "run.darshan"),
        "DARSHAN_MMAP_LOGPATH": live_folder,
        "DARSHAN_DISABLE_SHARED_REDUCTION": "1",
    }


def trace_this_process(name: str) -> Callable[[], object]:
    """Starts a preloaded Darshan in a process with no MPI, and returns what writes that process's own log.

    DARSHAN_ENABLE_NONMPI would trace every helper process too, and writes no log for one that ends by _exit.
    """
    runtime = ctypes.CDLL(None)
    if not (log := os.environ.get("DARSHAN_LOGFILE")) or not hasattr(runtime, "darshan_core_initialize"):
        return lambda: None
    os.environ["DARSHAN_LOGFILE"] = str(Path(log).with_name(f"{name}.darshan"))
    runtime.darshan_core_initialize(0, None)
    return lambda: runtime.darshan_core_shutdown(1)


def _keep_live_logs(live_folder: str, log_folder: Path) -> None:
    for leftover in Path(live_folder).glob("*.darshan"):
        cleanup.still_working()
        try:
            shutil.move(leftover, log_folder / leftover.name)
        except OSError:  # another node has taken it, or the results disk is full
            leftover.unlink(missing_ok=True)
    with suppress(OSError):
        os.rmdir(live_folder)


@contextmanager
def live_logs(live_folder: str, log_folder: Path) -> Iterator[None]:
    """Makes a node-local folder for the logs of running ranks. What killed ranks leave there is kept with the run."""
    os.makedirs(live_folder, 0o700, exist_ok=True)  # nodes may share their temporary folder
    undo = cleanup.Call.of(_keep_live_logs, live_folder, log_folder)
    with cleanup.owned(live_folder, ["rm", "-r", live_folder], undo):
        yield
