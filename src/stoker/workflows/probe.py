"""`stoker probe`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.cluster import allocation, commands, host
from stoker.cluster.nodes import Nodes
from stoker.data import cache
from stoker.data.source import place_of
from stoker.errors import SetupError
from stoker.job import sequence, setup
from stoker.job.journal import Journal, open_journal, run_folder
from stoker.job.options import Options
from stoker.job.request import check_request
from stoker.job.settings import DEFAULT_GPU
from stoker.log import say
from stoker.probe_result import GdsPoint, ProbeName, ProbeResult
from stoker.probes import decode, files, gds, write
from stoker.probes.context import ProbeContext, check_space, own_part
from stoker.probes.options import DecodeOptions, FilesOptions, GdsOptions, Target, WriteOptions
from stoker.site import Site
from stoker.storage import load_checked_site, storage_named
from stoker.storage.base import Storage
from stoker.storage.in_place import InPlace
from stoker.units import format_block, format_number, format_rate
from stoker.workflows.reporting import reported

DECODE_S = 30


def _keep(journal: Journal, **found: Any) -> None:
    assert journal.record.probe
    journal.update(probe=journal.record.probe.with_changes(**found))


@dataclass(frozen=True)
class _Probe:
    site: Site
    storage: Storage
    journal: Journal
    nodes: Nodes
    stack: ExitStack
    storage_name: str | None

    def set_up(self, bytes_a_node: int) -> ProbeContext:
        """Brings the storage up, and makes a folder for each node."""
        journal, nodes, storage = self.journal, self.nodes, self.storage
        place = setup.bring_up(journal, nodes, self.stack, storage, self.storage_name)
        if place.scheme:
            raise SetupError(f"this probe needs a mounted file system, and {place.url} is read by URL")
        if self.storage_name:
            place = self.stack.enter_context(storage.scratch(nodes, place, f"{nodes.tag}-probe"))
        # One for each node, so that it does not matter whether they share the place.
        folders = [(place / f"{nodes.tag}-node{number}").url for number in nodes.chosen]
        self.stack.enter_context(nodes.hold(own_part, folders))
        writers = nodes.call(check_space, folders, bytes_a_node)
        setup.describe(journal, nodes, storage, place)
        [mount] = nodes.first.call(host.mount_of, place.url).values()
        return ProbeContext(
            nodes=nodes,
            folders=folders,
            shared=set(writers.values()) == {len(folders)},
            file_system=mount.type,
            caches=setup.caches_of(storage, nodes, self.site),
            client_memory=sum(node.memory_bytes for node in journal.record.nodes),
        )


def _site(target: Target) -> Site:
    site = load_checked_site(target.site)
    os.environ.update(site.environment)  # its PATH may hold the tool
    return site


@contextmanager
def _probing(name: ProbeName, tool: str, site: Site, target: Target, out: Path | None) -> Iterator[_Probe]:
    if bool(target.folder) == bool(target.storage):
        raise SetupError("give a folder to work in, or --storage NAME, and not both")
    granted, place = allocation.current(), place_of(target.folder or ".")
    storage = storage_named(site, target.storage) if target.storage else InPlace(kind="folder", place=place)
    storage.check_before_job()
    if target.folder and not granted.job_id and not os.path.isdir(place.url):
        raise SetupError(f"{place.url} is not a folder: this probe works inside one that exists")
    folder = run_folder(site, out, "-".join(filter(None, ["probe", name, target.storage])))
    result = ProbeResult(name=name, tool=tool, folder=target.folder and place.url)
    with (
        reported(folder),
        open_journal(folder, site, granted, kind="probe", probe=result) as journal,
        setup.on_nodes(journal, site, granted) as (nodes, stack),
    ):
        yield _Probe(site, storage, journal, nodes, stack, target.storage)


def _note_version(probe: _Probe, tool: str) -> None:
    [printed] = probe.nodes.first.run([tool, "--version"]).values()
    number = next((word.removeprefix("fio-") for word in printed.split() if "." in word), "unknown")
    probe.journal.update(versions={**probe.journal.record.versions, tool: number})


def probe_files(options: FilesOptions, out: Path | None) -> None:
    site = _site(options)
    tool, grid = files.find_tool(options.tool), files.grid_for(options)
    with _probing("files", tool, site, options, out) as probe:
        journal, gpu = probe.journal, (site.gpus.model or DEFAULT_GPU).lower()
        _note_version(probe, tool)
        _keep(journal, needs=files.needs(gpu, site.gpus.per_node, len(probe.nodes.chosen)))
        context, points = probe.set_up(grid.most_bytes), []
        with journal.stage("measuring"):
            for written, read in files.measure(context, tool, grid, journal.note):
                points += [written, read]
                _keep(journal, files=points)
                say(
                    f"{format_block(read.file_bytes)} by {read.threads}: wrote {format_rate(written.bytes_per_s)}, "
                    f"read {format_rate(read.bytes_per_s)}"
                )


def probe_write(options: WriteOptions, out: Path | None) -> None:
    site, load = _site(options), write.load_for(options)
    commands.require("fio", "install it (Spack, conda-forge and every distribution have it)")
    if options.compare and not site.set_sysctl:
        raise SetupError(
            "--compare changes kernel settings, which Stoker does only through the site config's set_sysctl. "
            "Or probe before and after changing them yourself, and give both runs to `stoker report`"
        )
    changes = {str(name): value for name, value in options.compare.items()}
    with _probing("write", "fio", site, options, out) as probe:
        _note_version(probe, "fio")
        context, passes = probe.set_up(load.bytes), []
        # Twice each: the first download of all can be several times slower, whatever the settings.
        for change in [{}, changes] * 2 if changes else [{}]:
            with probe.journal.stage("writing with the other settings" if change else "writing"):
                passes.append(write.measure(context, load, site.set_sysctl or [], change))
                _keep(probe.journal, write=passes)


def probe_gds(options: GdsOptions, out: Path | None) -> None:
    site = _site(options)
    if not allocation.current().job_id:  # else this may be a login node
        gds.first_task(options, *gds.find_tool(options.tool, options.gpus))
    with _probing("gds", options.tool or "gdsio", site, options, out) as probe:
        journal = probe.journal
        tool, gpus = min(probe.nodes.call(gds.find_tool, options.tool, options.gpus).values())
        writing = gds.first_task(options, tool, gpus)
        context = probe.set_up(gpus * writing.workers * writing.file_bytes)
        # Both paths bypass the page cache, but not a server's.
        state = {**dict.fromkeys(cache.ON_DEVICE, "cold"), **dict.fromkeys(cache.IN_MEMORY, "warm")}
        _keep(journal, tool=os.path.basename(tool), gds_cache=state.get(context.file_system, "unknown"))
        points: list[GdsPoint] = []
        with journal.stage("measuring"):
            for found in gds.measure(context, options, writing):
                if isinstance(found, str):
                    points = [point for point in points if point.path != "direct"]
                    _keep(journal, gds=points, gds_fallback=found)
                else:
                    points.append(found)
                    _keep(journal, gds=points)
                    size, rate = format_block(found.transfer_bytes), format_rate(found.bytes_per_s)
                    say(f"{found.path}, {size} by {found.workers}: {rate}")


def probe_decode(options: DecodeOptions, reading: Options, out: Path | None) -> None:
    if options.folder and reading.data:
        raise SetupError("give the dataset once: as DIR or as --data")
    site = _site(options)
    data, duration_s = options.folder or reading.data, reading.duration or DECODE_S
    request = check_request(reading.with_changes(data=data, duration=duration_s, step_time=0))
    pipelines = decode.choose(options.pipelines, request.workload, bool(site.container))
    folder = run_folder(site, out, f"probe-decode-{request.label}")
    result = ProbeResult(name="decode", tool=", ".join(pipelines))
    granted, points = request.allocation, []
    with (
        reported(folder),
        open_journal(folder, site, granted, kind="probe", probe=result, ranks=granted.ranks) as journal,
        sequence.prepared(request, journal) as prepared_run,
    ):
        journal.update(settings=None)  # they are those of an emulated run, which this is not
        for pipeline in pipelines:
            with journal.stage(f"decoding through {pipeline}"):
                points.append(decode.measure(prepared_run, pipeline))
                _keep(journal, decode=points)
                say(f"{pipeline}: {format_number(points[-1].samples_per_s)} samples/s")
