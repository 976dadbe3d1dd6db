"""Which of the files in a folder make up the dataset. It is the format that holds the most bytes, strays aside."""

import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from stoker.data import manifest
from stoker.data.catalog import PART_FILES, Catalog, Part, read_part, write_part
from stoker.data.formats import NAMES, format_named
from stoker.data.formats.base import FileFormat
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


def _head(source: Source, name: str, size: int) -> memoryview:
    with closing(source.open(name)) as file:
        return file.read(0, min(size, HEAD_BYTES), memoryview(bytearray(HEAD_BYTES)))


def _has_companion(source: Source, file_format: FileFormat, name: str) -> bool:
    with suppress(OSError):
        for companion in file_format.companions(name)[:1]:
            return file_format.companion_starts_like(_head(source, companion, HEAD_BYTES))
    return False


def _by_name_or_content(source: Source, name: str, size: int) -> Format | None:
    formats = {each: format_named(each) for each in NAMES}
    found = next((each for each in NAMES if formats[each].is_named_like(name)), None)
    found = found or next((each for each in NAMES if _has_companion(source, formats[each], name)), None)
    if not found:
        head = _head(source, name, size)
        found = next((each for each in NAMES if formats[each].starts_like(head)), None)
    return found


def format_of(source: Source, name: str, size: int) -> Format | None:
    extension = name.rpartition(".")[2].lower()
    known = next((each for each in NAMES if extension in format_named(each).extensions), None)
    return known or _by_name_or_content(source, name, size)


class Selection(Frozen):
    """Says which of a folder's files the user has chosen. The listing's tasks find it in the catalog's folder."""

    format: Format | None = None
    include: str | None = None  # globs, with commas between. One with no slash is for the files' own names

    @staticmethod
    def of(workload: Workload | None, file_format: Format | None, include: str | None) -> "Selection":
        """A workload's format is only a preference, but files that are raw can be found in no other way."""
        is_raw = workload and workload.format == "raw" and workload.include
        return Selection(
            format=file_format or ("raw" if is_raw else None),
            include=include or (workload and workload.include),
        )

    def save(self, folder: Path) -> None:
        (folder / "selection").write_text(json.dumps(self.model_dump()))

    @staticmethod
    def load(folder: Path) -> "Selection":
        return Selection(**json.loads((folder / "selection").read_text()))

    def includes(self) -> Callable[[str], object]:
        globs = [each.strip().removeprefix("./") for each in (self.include or "*").split(",")]
        patterns = [("" if "/" in glob else "(.*/)?(?!.*/)") + fnmatch.translate(glob) for glob in globs]
        return re.compile("|".join(patterns), re.DOTALL).match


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
        self._selection = Selection.load(folder)
        self._includes = self._selection.includes() if self._selection.include else None

    def add(self, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._seen += len(names) - names.count(manifest.FILE_NAME)
        joined = f"/{'/'.join(names)}/"
        some_hidden = any(sign in joined for sign in _SIGNS_OF_HIDDEN)  # far quicker than a search in each
        by_extension: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for file in zip(names, sizes, strict=True):
            if (
                file[1]
                and not (some_hidden and _HIDDEN.search(file[0]))
                and (not self._includes or self._includes(file[0]))
            ):
                by_extension[file[0].rpartition(".")[2]].append(file)
        for extension, files in by_extension.items():
            if self._selection.format == "raw" and (
                self._includes or extension.lower() not in _NEVER_DATA.split()
            ):
                self._keep("raw", files)
            elif extension.lower() not in self._by_extension:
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
        if not (found := self._patterns.get(pattern)):
            found = _by_name_or_content(self._source, name, size)
            self._tick(0)
        if found and len(self._patterns) < MAX_PATTERNS:
            self._patterns[pattern] = found
        return found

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

    selection, seen = Selection.load(folder), sum(result.seen for result in results)
    best = max((each for each in found if selection.format in (None, each.format)), key=weight)
    if not best.files and (selection.format or selection.include):
        kind = f"{best.file_format.title} " if selection.format else "data "
        matching = f" that match {selection.include}" if selection.include else ""
        raise SetupError(
            f"{where} holds no {kind}files{matching}, among its {seen:,} files: see --format and --include"
        )
    if not best.files:
        *others, last = (format_named(name).title for name in NAMES if name != "raw")
        raise SetupError(
            f"{where} holds no {', '.join(others)} or {last} samples among its {seen:,} files. "
            "If each file is one sample of another kind, give --format raw. `stoker data make` writes a dataset"
        )
    best.file_format.require_library()
    ignored = max(0, seen - best.files * (1 + len(best.file_format.companions(best[0].name))))
    return best.with_changes(ignored=ignored, sequence_length=(workload or best).sequence_length)
