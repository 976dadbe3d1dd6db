"""Files on any mounted file system."""

import ctypes
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from stoker.data.source import ListedFile, Place
from stoker.errors import SetupError

ALIGNMENT = 4096  # of O_DIRECT's offsets, sizes and buffers


class PosixFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, offset: int, size: int, scratch: memoryview) -> memoryview:
        return scratch[: os.preadv(self._descriptor, [scratch[:size]], offset)]

    def close(self) -> None:
        os.close(self._descriptor)


class DirectFile(PosixFile):
    """Needs a scratch buffer that is aligned, and two blocks larger than the read."""

    def read(self, offset: int, size: int, scratch: memoryview) -> memoryview:
        skip = offset % ALIGNMENT
        whole_blocks = -(-(skip + size) // ALIGNMENT) * ALIGNMENT
        return super().read(offset - skip, whole_blocks, scratch)[skip : skip + size]


class PosixSource:
    retries = 0
    reads_ahead = 0

    def __init__(self, root: str, direct: bool, writer: str = "") -> None:
        self._root = root.rstrip("/") + "/"
        self._direct = direct
        self._writer = writer  # keeps apart the unfinished files of two jobs in one folder

    def list(self) -> Iterator[ListedFile]:
        if not os.path.isdir(self._root):
            raise SetupError(f"{self._root.rstrip('/')} is not a folder")
        return self._walk("", {os.path.realpath(self._root)})

    def _walk(self, folder: str, linked: set[str]) -> Iterator[ListedFile]:
        """Follows links, as subsets of ImageNet are often made of them, but never into a circle."""
        with os.scandir(self._root + folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield ListedFile(folder + entry.name, entry.stat().st_size if entry.is_file() else 0)
                elif entry.name.startswith(".") or entry.name == "lost+found":
                    continue
                elif not entry.is_symlink():
                    yield from self._walk(f"{folder}{entry.name}/", linked)
                elif not any(_nested(os.path.realpath(entry), other) for other in linked):
                    yield from self._walk(f"{folder}{entry.name}/", linked | {os.path.realpath(entry)})

    def open(self, name: str, random: bool = False) -> PosixFile:
        if self._direct:
            try:
                return DirectFile(os.open(self._root + name, os.O_RDONLY | os.O_DIRECT))
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                raise SetupError(f"{self._root} does not support O_DIRECT: leave out --direct") from None
        descriptor = os.open(self._root + name, os.O_RDONLY)
        if random:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return PosixFile(descriptor)

    def write(self, name: str, chunks: Iterable[memoryview], durable: bool = False) -> None:
        folder, base = os.path.split(self._root + name)
        os.stat(self._root)  # never make the root again once a clean-up has removed it
        os.makedirs(folder, exist_ok=True)
        partial = f"{folder}/.{base[-200:]}{self._writer}.partial"
        try:
            with open(partial, "wb") as file:
                file.writelines(chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial, self._root + name)
        except Exception:
            with suppress(OSError):
                os.unlink(partial)
            raise


def _nested(one: str, other: str) -> bool:
    return os.path.commonpath([one, other]) in (one, other)


def connect(place: Place, direct: bool) -> PosixSource:
    return PosixSource(place.url, direct, place.options.get("writer", ""))


def flush(folder: str) -> None:
    """Writes out the dirty pages of the folder's file system. Dirty pages cannot be evicted."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(descriptor)
