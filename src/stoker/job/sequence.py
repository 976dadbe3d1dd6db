"""A measurement's steps, in order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from stoker.cluster import caps, host, signals
from stoker.cluster.allocation import Allocation
from stoker.cluster.nodes import Nodes, connect
from stoker.data import listing, staging
from stoker.data.cache import Caches
from stoker.data.source import Place
from stoker.data.sources import retry
from stoker.data.survey import survey
from stoker.errors import Cancelled, SetupError, StokerError
from stoker.job.journal import Journal, open_journal
from stoker.job.prepared_run import PreparedRun
from stoker.job.request import RunRequest
from stoker.measurement import Measurement
from stoker.ranks.plan import INGEST_BYTES_A_NODE
from stoker.record import Dataset, Settings
from stoker.site import Site
from stoker.storage.base import Storage
from stoker.storage.counting import EpochCounters

MAX_BUFFERED_SHARE = 0.02  # of a rank's samples: a full shuffle buffer is prefetch that the clock never saw


def run(request: RunRequest, folder: Path, dry_run: bool = False) -> None:
    facts = {"settings": request.settings, "ranks": request.allocation.ranks}
    with (
        open_journal(folder, request.site, request.allocation, dry_run, **facts) as journal,
        prepared(request, journal, dry_run) as prepared_run,
    ):
        if prepared_run.writes:
            with journal.stage("measuring with no writes"):
                quiet = {"ingest_bytes_per_s": None, "checkpoint_bytes": None}
                undisturbed = replace(
                    prepared_run, settings=prepared_run.settings.with_changes(**quiet), writes=None
                )
                journal.update(quiet=undisturbed.measure(), measurement=Measurement())
            prepared_run = _read_before(prepared_run)
        with journal.stage("measuring"):
            measured = prepared_run.measure_under_darshan()
        signals.raise_if_cancelled()
        if request.options.experiments and starved(journal.record.quiet or measured, prepared_run.settings):
            with journal.stage("follow-up experiments"):
                journal.update(experiments=_read_before(prepared_run).experiments(measured))


def _read_before(prepared_run: PreparedRun) -> PreparedRun:
    """A cache on the nodes now holds the data."""
    return replace(
        prepared_run,
        caches=prepared_run.caches.with_changes(preloaded=prepared_run.caches.on_nodes),
    )


def starved(measured: Measurement, settings: Settings) -> bool:
    return not measured.too_short and (measured.gpu_busy or 0) < settings.busy_threshold


@contextmanager
def on_nodes(
    journal: Journal, site: Site, allocation: Allocation, dry_run: bool = False
) -> Iterator[tuple[Nodes, ExitStack]]:
    """The nodes, and a stack whose contents come down however the job ends.

    Before anything comes down, the record holds the error and what is up, in case the job is killed meanwhile.
    """
    if allocation.other_components:
        journal.note("this is a heterogeneous job, and Stoker uses only the nodes of its first component")
    with connect(allocation, dry_run, site.timeouts) as nodes, ExitStack() as last, ExitStack() as stack:

        def note_leftovers() -> None:
            journal.update(left=nodes.leftovers())

        def begin_taking_down() -> None:
            last.enter_context(journal.stage("taking down"))
            note_leftovers()

        last.callback(note_leftovers)
        nodes.on_failure.append(lambda error: journal.fail(error, left=nodes.leftovers()))
        with nodes.undoing(begin_taking_down):
            journal.update(nodes=list(nodes.call(host.describe, journal.work).values()))
            yield nodes, stack
    if left := journal.record.left:  # a node's own clean-up, after a signal, raises no error here
        raise StokerError("\n".join(each.describe() for each in left))


def bring_up(journal: Journal, nodes: Nodes, stack: ExitStack, storage: Storage, name: str | None) -> Place:
    stated = {"name": name, "kind": storage.kind, "stand_in": storage.stand_in}
    journal.update(storage=journal.record.storage.with_changes(**stated))
    with journal.stage("bringing up the storage"):
        root = stack.enter_context(storage.up(nodes))

    def name_the_fault(error: BaseException) -> None:
        if isinstance(error, StokerError) and not isinstance(error, Cancelled | SetupError):
            with suppress(StokerError):
                if fault := storage.fault(nodes, root, str(error)):
                    error.args = (f"{fault}\n{error}",)
                    journal.fail(error)

    nodes.on_failure.append(name_the_fault)
    stack.callback(nodes.on_failure.remove, name_the_fault)
    stack.enter_context(nodes.undoing(lambda: None))  # for an error in the clean-up of what is on the storage
    return root


def describe(
    journal: Journal, nodes: Nodes, storage: Storage, place: Place, counted: EpochCounters | None = None
) -> None:
    facts = storage.describe(nodes, place)
    counters = facts.counters | {
        name: f"{total:,}" for name, total in (counted.totals if counted else {}).items()
    }
    facts = facts.with_changes(name=journal.record.storage.name, counters=counters)
    of_staging = journal.record.staging.retries if journal.record.staging else 0
    journal.update(storage=facts, other_retries=sum(nodes.call(retry.all_retries).values()) - of_staging)


def caches_of(storage: Storage, nodes: Nodes, site: Site) -> Caches:
    caches = storage.caches(nodes)
    commands = [*caches.node_commands, *filter(None, [site.drop_caches])]
    return caches.with_changes(node_commands=commands, why_warm=storage.why_warm(site))


@contextmanager
def prepared(request: RunRequest, journal: Journal, dry_run: bool = False) -> Iterator[PreparedRun]:
    """List the data, bring up the storage, and stage the data onto it unless it is there."""
    storage, listing_file = request.storage, journal.work / "files.json"
    with on_nodes(journal, request.site, request.allocation, dry_run) as (nodes, stack):
        name, timeout_s = request.options.storage, request.settings.read_timeout_s
        root = bring_up(journal, nodes, stack, storage, name) if storage.hides(request.data) else None
        with journal.stage("listing the dataset"):
            listed = (root and storage.holding(root, request.data)) or request.data
            dataset = survey(nodes, listed, listing_file, timeout_s)
            dataset = dataset.with_changes(source=request.data.url)
            journal.update(dataset=dataset)
        if not dry_run:
            listing.require_files(dataset.files, request.allocation.ranks)
        root = root or bring_up(journal, nodes, stack, storage, name)
        source = staging.StagingSource(
            origin=listed, listing_file=listing_file, bytes=dataset.bytes, timeout_s=timeout_s
        )
        data = storage.holding(root, request.data)
        caps.check(nodes, request.site, request.settings, (data or root).url)
        if not data:
            with journal.stage("staging"):
                data, staged = stack.enter_context(storage.staged(nodes, root, source))
                journal.update(staging=staged)
            if staged.kept_files:
                journal.note(
                    f"{staged.kept_files:,} files were staged by an earlier job, and not copied again"
                )
            if staged.retries_hidden:
                journal.note("large uploads were refused so often that staging's retries are a lower bound")
        settings = _fitted(request, data, dataset)
        journal.update(settings=settings)
        describe(journal, nodes, storage, data)
        caches = caches_of(storage, nodes, request.site)
        for remark in storage.remarks(nodes, journal.record.storage, settings):
            journal.note(remark)
        read_counters = partial(storage.counters, nodes, data)
        counted = EpochCounters(read_counters) if read_counters() else None
        if caches.preloaded:
            with journal.stage("preloading"):
                staging.preload(nodes, source, data)
        if settings.cache == "cold":
            for command in filter(None, [*caches.node_commands, caches.server_command]):
                nodes.show(command)
        yield PreparedRun(
            site=request.site,
            workload=request.workload,
            settings=settings,
            journal=journal,
            nodes=nodes,
            allocation=request.allocation,
            data=data,
            dataset=dataset,
            listing_file=listing_file,
            caches=caches,
            writes=_place_for_writes(nodes, stack, storage, root, settings),
            device=request.device,
            counters=counted,
        )
        describe(journal, nodes, storage, data, counted)


def _fitted(request: RunRequest, data: Place, dataset: Dataset) -> Settings:
    settings = request.settings_at(data)
    if request.options.shuffle_buffer is not None:
        return settings
    samples_a_rank = dataset.bytes / request.workload.sample_bytes / request.allocation.ranks
    needed = settings.shuffle == "files" and dataset.format == "tfrecord"
    buffer = min(settings.shuffle_buffer, int(samples_a_rank * MAX_BUFFERED_SHARE)) if needed else 0
    return settings.with_changes(shuffle_buffer=buffer)


def _place_for_writes(
    nodes: Nodes, stack: ExitStack, storage: Storage, root: Place, settings: Settings
) -> Place | None:
    if not (settings.ingest_bytes_per_s or settings.checkpoint_bytes):
        return None
    place = stack.enter_context(storage.scratch(nodes, root, f"{nodes.tag}-writes"))
    # A checkpoint is written beside the one before it.
    ingest_bytes = INGEST_BYTES_A_NODE * len(nodes.allocation.hosts) if settings.ingest_bytes_per_s else 0
    if not place.scheme:
        nodes.call(host.require_space, place.url, 2 * (settings.checkpoint_bytes or 0) + ingest_bytes)
    return place
