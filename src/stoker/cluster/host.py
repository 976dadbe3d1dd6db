"""Facts about, and folders on, the node that this runs on."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stoker.cluster import cleanup
from stoker.errors import SetupError, StokerError
from stoker.record import Mount, Node
from stoker.units import format_size

_SECRET = re.compile(r"((?:secret|password|passwd|token|key|sas)\w*=)[^,]*", re.IGNORECASE)


def describe(shared_folder: Path) -> Node:
    if not shared_folder.is_dir():
        raise SetupError(
            f"{shared_folder.parent} is not there: results must go to a folder that all nodes share"
        )
    return Node(
        name=os.environ.get("SLURMD_NODENAME") or os.uname().nodename,
        cpus=len(os.sched_getaffinity(0)),
        memory_bytes=psutil.virtual_memory().total,
    )


def mounts() -> list[Mount]:
    """In the order of mounting. Reading the table cannot hang on a dead mount, as stat can."""

    def unescape(text: str) -> str:
        return _SECRET.sub(r"\1***", re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text))

    lines = os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]
    rows = ([unescape(word) for word in line.split(" ")] for line in lines)
    return [Mount(source=row[0], path=row[1], type=row[2], options=row[3]) for row in rows]


def mount_of(path: str) -> Mount:
    real = Path(os.path.realpath(path))
    return [mount for mount in mounts() if real.is_relative_to(mount.path)][-1]


def is_mounted(path: str) -> bool:
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return any(mount.path == real for mount in mounts())


def require_mount(path: str) -> None:
    """A mount command can report success and leave nothing."""
    if not is_mounted(path):
        raise StokerError(f"nothing is mounted at {path}")


def require_folder(path: str) -> None:
    if not os.path.isdir(path):
        raise SetupError(f"{path} is not a folder here: check the site config, and that it is mounted")


def require_type(path: str, wanted: str) -> None:
    """Guards against filling the disk under a mount that is not there, and measuring that."""
    require_folder(path)
    found = mount_of(path)
    if found.type != wanted:
        raise StokerError(f"{path} is not {wanted}: the kernel says {found.type} from {found.source}")


def nearest_existing(path: Path) -> Path:
    """Where a folder that is yet to be made would lie."""
    return next(filter(Path.exists, [path, *path.parents]))


def require_space(path: str, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(path).free
    if needed_bytes > free_bytes:
        raise SetupError(
            f"{path} has {format_size(free_bytes)} free, and {format_size(needed_bytes)} is needed"
        )


def _is_there(path: Path) -> bool:
    """Unlike os.path.lexists, it does not take a storage's error for the path's absence."""
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    return True


def _empty(top: Path) -> None:
    """Removes what it can. Unlike shutil.rmtree, it shows that it is making progress."""
    for _, folders, files, parent in os.fwalk(top, topdown=False):
        for remove, names in ((os.unlink, files), (os.rmdir, folders)):
            for name in names:
                cleanup.still_working()
                with suppress(OSError):
                    remove(name, dir_fd=parent)


def remove_own(path: str) -> None:
    """Removes a folder that Stoker made. Links are not followed, and mounts inside it are not entered."""
    real = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    if inside := [mount.path for mount in mounts() if Path(mount.path).is_relative_to(real)]:
        raise StokerError(f"{inside[0]} is still mounted")
    if real.is_symlink():
        real.unlink()
    for _ in range(5):  # another node may be finishing its last write
        with suppress(OSError):
            _empty(real)
        shutil.rmtree(real, ignore_errors=True)
        if not _is_there(real):
            return
        time.sleep(0.3)
    shutil.rmtree(real)


def make_folder(path: str) -> None:
    """Makes a new folder that only this user can enter."""
    try:
        os.mkdir(path, 0o700)
    except OSError as error:
        raise SetupError(f"cannot make a folder in {os.path.dirname(path)}: {error.strerror}") from None


@contextmanager
def own_folder(path: str, what: str | None = None, command: str | None = None) -> Iterator[None]:
    """A new folder, removed afterwards.

    `what` and `command` are for the message if it is left, where its path and `rm` would not serve.
    """
    make_folder(path)
    removal = command or ["rm", "-rf", "--one-file-system", path]
    with cleanup.owned(what or path, removal, cleanup.Call.of(remove_own, path)):
        yield
