"""`stoker data make` and `stoker data check`."""

import io
import math
import os
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from stoker.cluster import allocation, host, signals
from stoker.cluster.launch import Launch, check_launcher
from stoker.cluster.nodes import connect as connect_nodes
from stoker.cluster.supervisor import Supervisor
from stoker.data import manifest
from stoker.data.decoding import decoder
from stoker.data.listing import Listing, list_dataset
from stoker.data.loaders.tensorflow import Reader, Sample
from stoker.data.making import MakePlan
from stoker.data.manifest import Manifest, Recipe
from stoker.data.source import FILE_READ_BYTES, URL_READ_BYTES, connect
from stoker.errors import SetupError, StokerError
from stoker.log import Every, say
from stoker.record import Settings
from stoker.site import Site
from stoker.storage import find_data, load_checked_site
from stoker.units import format_size
from stoker.workflows.make_options import MakeOptions
from stoker.workload import Format, Workload, load_workload

DEFAULT_BYTES = 1_000_000_000
MIN_DEFAULT_FILES = 8
MAX_FILES = 100_000_000
SILENCE_S = 1800  # the last flush of a large dataset is silent


def _generated(options: MakeOptions, workload: Workload, memory_bytes: int) -> Recipe:
    sample_bytes = options.sample_size or workload.sample_bytes
    per_file = options.samples_per_file or workload.samples_per_file
    if workload.format != "tfrecord" and (per_file > 1 or options.gzip):
        raise SetupError(f"a {workload.format} file holds one sample and is not gzipped")
    wanted_bytes = options.size or (options.memory_times or 0) * memory_bytes
    files = math.ceil((wanted_bytes or DEFAULT_BYTES) / sample_bytes / per_file)
    return Recipe(
        format=workload.format,
        files=options.files or (files if wanted_bytes else max(files, MIN_DEFAULT_FILES)),
        samples_per_file=per_file,
        content=workload.content,
        sample_bytes=sample_bytes,
        sample_bytes_stdev=workload.sample_bytes_stdev * sample_bytes // workload.sample_bytes,
        classes=workload.classes,
        gzip=options.gzip,
        seed=options.seed,
    )


def _derived(options: MakeOptions, workload: Workload, source: str, found: Listing) -> Recipe:
    count = len(found.files)
    if options.replicate:
        return Recipe(action="replicate", format=found.format, files=count * options.copies, source=source)
    if found.format != "jpeg":
        raise SetupError(f"--pack takes JPEG class folders, and {source} holds {found.format} files")
    per_file = options.samples_per_file or max(workload.samples_per_file, 1251 * (workload.format == "jpeg"))
    files = min(count, options.files or math.ceil(count / per_file))
    return Recipe(
        action="pack", format="tfrecord", files=files, gzip=options.gzip, seed=options.seed, source=source
    )


def _claim(folder: Path, recipe: Recipe, expected_bytes: int) -> None:
    """Stoker writes only into an empty folder, or one that it began with the same recipe."""
    if recipe.files > MAX_FILES:
        raise SetupError(f"{recipe.files:,} files are over the limit of {MAX_FILES:,}")
    if begun := manifest.load(folder):
        if begun.recipe != recipe:
            raise SetupError(
                f"{folder} holds a dataset made with other options: repeat those, or use a new folder"
            )
        return
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - {"lost+found"}):
        raise SetupError(f"{folder} is not an empty folder: give a new one")
    host.require_space(str(host.nearest_existing(folder)), expected_bytes)
    folder.mkdir(parents=True, exist_ok=True)
    manifest.save(folder, Manifest(recipe=recipe))


def _nodes_memory(site: Site, granted: allocation.Allocation) -> int:
    with connect_nodes(granted, timeouts=site.timeouts) as nodes:
        return sum(node.memory_bytes for node in nodes.call(host.describe, Path("/")).values())


def make(folder: Path, options: MakeOptions) -> Manifest:
    if sum(map(bool, [options.files, options.size, options.memory_times])) > 1 or (
        options.pack and options.replicate
    ):
        raise SetupError("give one of --files, --size and --memory-times, and one of --pack and --replicate")
    site, workload = load_checked_site(options.site), load_workload(options.workload)
    os.environ.update(site.environment)
    granted, folder = allocation.current(), folder.absolute()
    check_launcher(site, granted)
    origin = found = None
    if name := options.pack or options.replicate:
        origin = find_data(site, name)
        if folder.resolve().is_relative_to(Path(origin.url).resolve()):
            raise SetupError(f"{folder} is inside {origin.url}, and would become a part of it")
        found = list_dataset(connect(origin), origin.url)
        recipe = _derived(options, workload, origin.url, found)
        expected_bytes = found.bytes * (options.copies if options.replicate else 1)
    else:
        recipe = _generated(options, workload, _nodes_memory(site, granted) if options.memory_times else 0)
        expected_bytes = recipe.files * recipe.samples_per_file * recipe.sample_bytes
    _claim(folder, recipe, expected_bytes)
    granted = granted.with_ranks(min(options.ranks or sum(granted.cpus), recipe.files))
    say(f"writing {recipe.files:,} files, about {format_size(expected_bytes)}, on {granted.ranks} ranks")
    work = folder / ".stoker-work"  # a kill leaves it behind, and the next attempt removes it
    work.mkdir(exist_ok=True)
    plan = MakePlan(
        ranks=granted.ranks, folder=folder, recipe=recipe, origin=origin, listing_file=work / "files"
    )
    if found:
        found.save(work / "files")
    (work / "plan").write_text(plan.model_dump_json())
    visible = [str(folder), *([origin.url] if origin and not origin.scheme else [])]
    with signals.caught():
        launch = Launch(site, granted, "make", str(work / "plan"), folders=visible)
        Supervisor(launch, work / "ranks.log", SILENCE_S).run()
    shutil.rmtree(work)
    made = manifest.load(folder)
    assert made
    return made


@dataclass(frozen=True)
class Checked:
    format: Format
    files: int
    samples: int
    bytes: int
    ignored_files: int


def _check_npz(sample: Sample) -> Sample:
    try:
        if damaged := zipfile.ZipFile(io.BytesIO(sample[1])).testzip():
            raise StokerError(f"{sample[0]}: the checksum of {damaged} is wrong")
    except zipfile.BadZipFile as error:
        raise StokerError(f"{sample[0]}: {error}") from None
    return sample[0], b""


def check(name: str, site_name: str | None, decode: bool) -> Checked:
    """Reads every sample, and raises a StokerError at the first that is damaged."""
    site = load_checked_site(site_name)
    os.environ.update(site.environment)
    data = find_data(site, name)
    source = connect(data)
    found = list_dataset(source, data.url)
    verify = (
        _check_npz
        if found.format == "npz"
        else decoder(found.format, 1)
        if decode or found.format == "jpeg"
        else None
    )
    read_bytes = URL_READ_BYTES if data.scheme else FILE_READ_BYTES
    settings = Settings(workload="", batch_size=64, read_bytes=read_bytes, read_threads=8)
    reader, progress, samples = (
        Reader(source, found.files, found.format, settings, decode=verify),
        Every(5),
        0,
    )
    for batch in reader.batches([0]):
        samples += len(batch)
        if progress.due():
            say(f"checked {format_size(reader.bytes)} of {format_size(found.bytes)}")
    made = None if data.scheme else manifest.load(Path(data.url))
    if made and made.bytes is None:
        raise StokerError(f"{data.url} is unfinished: repeat the `stoker data make` that began it")
    if made and (made.recipe.files, made.bytes) != (len(found.files), found.bytes):
        raise StokerError(
            f"{data.url} was made with {made.recipe.files:,} files of {made.bytes:,} bytes in all, "
            f"and now has {len(found.files):,} of {found.bytes:,}"
        )
    return Checked(found.format, len(found.files), samples, found.bytes, found.ignored)
