"""Which files make up a dataset, and which rank reads each."""

import heapq
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.data import manifest
from stoker.data.formats import tfrecord
from stoker.data.source import ListedFile, Source
from stoker.errors import SetupError
from stoker.workload import Format

_FORMAT_OF: dict[str, Format | None] = {
    **dict.fromkeys(["jpg", "jpeg", "jpe", "png"], "jpeg"),
    "npz": "npz",
    **dict.fromkeys(
        ["idx", "index", "tfindex", "crc", "md5", "sha256", "txt", "md", "json", "yaml", "yml", "csv", "xml"],
        None,
    ),
    **dict.fromkeys(["log", "py", "sh", "tmp", "bak", "part", "partial"], None),
}
_HIDDEN = re.compile(r"(^|/)(\.|_[A-Za-z_]*$|_temporary/|__MACOSX/|stoker-\d+-[0-9a-f]{8}[^/]*/)|~$")
_SHARD = re.compile(r"(\.tfrec(ords?)?|\d-of-\d+)(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    format: Format
    files: list[ListedFile]  # sorted by name
    ignored: int = 0

    @property
    def bytes(self) -> int:
        return sum(entry.size for entry in self.files)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps([self.format, self.files, self.ignored]))

    @staticmethod
    def load(path: Path) -> "Listing":
        file_format, files, ignored = json.loads(path.read_text())
        for index, pair in enumerate(files):  # in place, to spare a second copy of millions of files
            files[index] = ListedFile(*pair)
        return Listing(file_format, files, ignored)


def _unnamed_shards(
    source: Source, unsure: list[ListedFile], named: list[ListedFile], tick: Callable[[], None]
) -> list[ListedFile]:
    """Those that start with a record, and those named like them: a damaged shard must fail, not vanish."""
    scratch = memoryview(bytearray(4096))
    patterns = {re.sub(r"\d+", "0", entry.name) for entry in named}
    for entry in unsure:
        tick()
        if (pattern := re.sub(r"\d+", "0", entry.name)) not in patterns:
            file = source.open(entry.name)
            try:
                if tfrecord.looks_like_tfrecord(file.read(0, min(entry.size, len(scratch)), scratch)):
                    patterns.add(pattern)
            finally:
                file.close()
    return [entry for entry in unsure if re.sub(r"\d+", "0", entry.name) in patterns]


def list_dataset(source: Source, where: str, tick: Callable[[], None] = lambda: None) -> Listing:
    """The dataset is the format that holds the most bytes. Other files are strays."""
    found: dict[Format, list[ListedFile]] = {"tfrecord": [], "jpeg": [], "npz": []}
    unsure: list[ListedFile] = []
    seen = 0
    for entry in source.list():
        seen += entry.name != manifest.FILE_NAME
        tick()
        extension = entry.name.rpartition(".")[2].lower()
        if not entry.size or _HIDDEN.search(entry.name):
            continue
        if extension not in _FORMAT_OF:
            (found["tfrecord"] if _SHARD.search(entry.name) else unsure).append(entry)
        elif file_format := _FORMAT_OF[extension]:
            found[file_format].append(entry)
    found["tfrecord"] += _unnamed_shards(source, unsure, found["tfrecord"], tick)
    # Beside class folders, a picture at the top is a stray.
    found["jpeg"] = [entry for entry in found["jpeg"] if "/" in entry.name] or found["jpeg"]
    best = max(found, key=lambda name: sum(entry.size for entry in found[name]))
    if not found[best]:
        raise SetupError(
            f"{where} holds no TFRecord, JPEG or npz samples among its {seen:,} files. "
            "`stoker data make` writes a dataset"
        )
    return Listing(best, sorted(found[best]), seen - len(found[best]))


def class_of(name: str) -> str:
    return name.rpartition("/")[0].rpartition("/")[2]


def classes(files: Iterable[ListedFile]) -> list[str]:
    """A JPEG's class is the folder that it lies in, and its label is that name's place in this list."""
    return sorted({class_of(entry.name) for entry in files})


def require_files(files: int, ranks: int) -> None:
    if files < ranks:
        raise SetupError(
            f"the dataset has fewer files ({files}) than there are ranks ({ranks}), and each rank reads "
            "files of its own. Use fewer ranks, or more files: `stoker data make --replicate`"
        )


def shard(listing: Listing, ranks: int) -> list[Sequence[ListedFile]]:
    """Evens out the samples: by bytes where a file holds many, and by count where it holds one."""
    largest_first = sorted(listing.files, key=lambda entry: -entry.size)
    if listing.format != "tfrecord":
        return [largest_first[rank::ranks] for rank in range(ranks)]
    shards: list[list[ListedFile]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for entry in largest_first:
        load, rank = loads[0]
        shards[rank].append(entry)
        heapq.heapreplace(loads, (load + entry.size, rank))
    return list(shards)
