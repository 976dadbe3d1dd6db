"""Which of the files in a folder make up the dataset. It is the format that holds the most bytes, strays aside."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from stoker.data import manifest
from stoker.data.catalog import PART_FILES, Catalog, Part, read_part, write_part
from stoker.data.formats import NAMES, format_named
from stoker.data.source import Source
from stoker.errors import SetupError
from stoker.schema import Frozen
from stoker.workload import Format, Workload

HEAD_BYTES = 4096
STRAY_FACTOR = 20  # by which archives and tables count less, or more if the workload is of their format
MAX_PATTERNS = 100  # that one task of the listing passes on
_NEVER_DATA = "idx index tfindex crc md5 sha256 txt md json yaml yml csv xml log py sh tmp bak part partial"
_HIDDEN = re.compile(r"(^|/)(\.|_[A-Za-z_]*$|_temporary/|__MACOSX/|stoker-\d+-[0-9a-f]{8}[^/]*/)|~$")
_SIGNS_OF_HIDDEN = ("/.", "/_", "/stoker-", "~/")
_UNKNOWN = "unknown"


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _at_the_top(name: Format) -> str:
    return f"{name} at the top"


class Sorted(Frozen):
    """The files that one task of the listing found."""

    seen: int
    groups: dict[str, list[Part]]  # by format; `_at_the_top` and `_UNKNOWN` name the other groups
    patterns: dict[str, Format]  # of the names of files that were known by more than their extension


class Sorter:
    """Sorts files into a group for each format, and writes each group as parts of a catalog."""

    def __init__(self, source: Source, folder: Path, name: str, tick: Callable[[int], None]) -> None:
        self._source, self._folder, self._name, self._tick = source, folder, name, tick
        self._formats = {name: format_named(name) for name in NAMES}
        self._by_extension: dict[str, Format | None] = dict.fromkeys(_NEVER_DATA.split())
        self._by_extension |= {each: name for name in NAMES for each in self._formats[name].extensions}
        self._waiting: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._parts: dict[str, list[Part]] = defaultdict(list)
        self._patterns: dict[str, Format] = {}
        self._seen = 0

    def add(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._seen += len(names) - names.count(manifest.FILE_NAME)
        joined = f"/{'/'.join(names)}/"
        some_hidden = any(sign in joined for sign in _SIGNS_OF_HIDDEN)  # far quicker than a search in each
        by_extension: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for file in zip(names, sizes, strict=True):
            if file[1] and not (some_hidden and _HIDDEN.search(file[0])):
                by_extension[file[0].rpartition(".")[2]].append(file)
        for extension, files in by_extension.items():
            if extension.lower() not in self._by_extension:
                for file in files:
                    self._keep(self._recognise(*file) or _UNKNOWN, [file])
            elif name := self._by_extension[extension.lower()]:
                self._keep_known(name, files)

    def _keep_known(self, name: Format, files: list[tuple[str, int]]) -> None:
        if self._formats[name].labelled_by_folder:
            self._keep(_at_the_top(name), [file for file in files if "/" not in file[0]])
            files = [file for file in files if "/" in file[0]]
        self._keep(name, files)

    def _recognise(self, name: str, size: int) -> Format | None:
        pattern = _pattern(name)
        found = self._patterns.get(pattern)
        found = found or next((each for each in NAMES if self._formats[each].is_named_like(name)), None)
        found = found or next((each for each in NAMES if self._has_companion(each, name)), None)
        if not found:
            head = self._head(name, size)
            found = next((each for each in NAMES if self._formats[each].starts_like(head)), None)
        if found and len(self._patterns) < MAX_PATTERNS:
            self._patterns[pattern] = found
        return found

    def _head(self, name: str, size: int) -> memoryview:
        with closing(self._source.open(name)) as file:
            head = file.read(0, min(size, HEAD_BYTES), memoryview(bytearray(HEAD_BYTES)))
        self._tick(0)
        return head

    def _has_companion(self, of_format: Format, name: str) -> bool:
        file_format = self._formats[of_format]
        with suppress(OSError):
            for companion in file_format.companions(name)[:1]:
                return file_format.companion_starts_like(self._head(companion, HEAD_BYTES))
        return False

    def _keep(self, group: str, files: Sequence[tuple[str, int]]) -> None:
        self._waiting[group] += files
        if len(self._waiting[group]) >= PART_FILES:
            self._write(group)

    def _write(self, group: str) -> None:
        if files := sorted(self._waiting.pop(group)):
            path = self._folder / f"{self._name}.{group}.{len(self._parts[group])}"
            self._parts[group].append(write_part(path, files))

    def finish(self) -> Sorted:
        for group in list(self._waiting):
            self._write(group)
        return Sorted(seen=self._seen, groups=self._parts, patterns=self._patterns)


def _named_like_the_others(results: Sequence[Sorted], folder: Path) -> Iterator[tuple[Format, Part]]:
    """Finds the files whose first bytes are wrong, among shards that are named alike. They must fail, not vanish."""
    patterns = {pattern: name for result in results for pattern, name in result.patterns.items()}
    for part in (part for result in results for part in result.groups.get(_UNKNOWN, []) if patterns):
        unknown = read_part(folder, part, 0, part.files)
        for name in dict.fromkeys(patterns.values()):
            if files := [file for file in unknown if patterns.get(_pattern(file.name)) == name]:
                yield name, write_part(folder / f"{part.name}.{name}", files)


def choose_dataset(results: Sequence[Sorted], folder: Path, where: str, workload: Workload | None) -> Catalog:
    groups: dict[str, list[Part]] = defaultdict(list)
    for result in results:
        for group, parts in result.groups.items():
            groups[group] += parts
    for name, part in _named_like_the_others(results, folder):
        groups[name].append(part)
    # Beside class folders, a picture at the top is a stray.
    found = [
        Catalog(folder=folder, format=name, parts=groups[name] or groups[_at_the_top(name)]) for name in NAMES
    ]

    def weight(catalog: Catalog) -> float:
        if not catalog.file_format.often_a_stray:
            return catalog.bytes
        return catalog.bytes * (
            STRAY_FACTOR if workload and workload.format == catalog.format else 1 / STRAY_FACTOR
        )

    best, seen = max(found, key=weight), sum(result.seen for result in results)
    if not best.files:
        *others, last = (format_named(name).title for name in NAMES)
        raise SetupError(
            f"{where} holds no {', '.join(others)} or {last} samples among its {seen:,} files. "
            "`stoker data make` writes a dataset"
        )
    best.file_format.require_library()
    ignored = max(0, seen - best.files * (1 + len(best.file_format.companions(best[0].name))))
    return best.with_changes(ignored=ignored, sequence_length=(workload or best).sequence_length)
