"""Empties a folder quickly: with several threads and, where nodes share the folder, a part on each node."""

import itertools
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stoker.cluster import cleanup

THREADS = 8


@contextmanager
def _opened(name: str, parent: int | None) -> Iterator[int]:
    """Works through descriptors, so that a link that replaces a folder meanwhile is never followed."""
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


class _Remover:
    """Of `parts` removers on different nodes, each takes the names whose hash falls to it. Errors are passed over."""

    def __init__(self, part: int, parts: int) -> None:
        self._part, self._parts = part, parts
        self.removed = 0

    def empty(self, name: str, parent: int | None) -> None:
        """Goes down until a folder has enough in it to share out."""
        with suppress(OSError), _opened(name, parent) as folder, os.scandir(folder) as entries:
            taking, first = threading.Lock(), list(itertools.islice(entries, THREADS * self._parts))
            if len(first) < THREADS * self._parts:
                for entry in [entry for entry in first if entry.is_dir(follow_symlinks=False)]:
                    first.remove(entry)
                    self.empty(entry.name, folder)
                    with suppress(OSError):  # the node that finishes it last succeeds
                        os.rmdir(entry.name, dir_fd=folder)
            mine = (
                entry
                for entry in itertools.chain(first, entries)
                if zlib.crc32(os.fsencode(entry.name)) % self._parts == self._part
            )

            def take() -> os.DirEntry[str] | None:
                with taking, suppress(OSError):
                    return next(mine, None)
                return None

            def work() -> None:
                for entry in iter(take, None):
                    self._remove(entry, folder)

            self._run(work, min(THREADS, len(first)))

    def _run(self, work: Callable[[], None], count: int) -> None:
        """Its threads cannot keep the process from exiting, as a pool's would on a storage that hangs."""
        threads = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                before = self.removed
                thread.join(0.2)
                if self.removed != before:
                    cleanup.still_working()

    def _remove(self, entry: os.DirEntry[str], parent: int) -> None:
        try:
            if entry.is_dir(follow_symlinks=False):
                with _opened(entry.name, parent) as folder, os.scandir(folder) as entries:
                    for each in entries:
                        self._remove(each, folder)
                os.rmdir(entry.name, dir_fd=parent)
            else:
                os.unlink(entry.name, dir_fd=parent)
            self.removed += 1
        except OSError:
            pass


def empty(path: str, part: int = 0, parts: int = 1) -> None:
    """Removes what it can of this part of a folder's contents. It shows a step of clean-up that it makes progress."""
    _Remover(part, parts).empty(path, None)
