"""A run, checked as far as it can be before anything starts."""

from dataclasses import dataclass

from stoker.cluster import allocation, darshan, slurm
from stoker.cluster.allocation import Allocation
from stoker.cluster.launch import check_launcher
from stoker.data.source import FILE_READ_BYTES, URL_READ_BYTES, Place
from stoker.errors import SetupError
from stoker.job.options import Options
from stoker.job.settings import settings_for
from stoker.ranks.plan import DeviceChoice
from stoker.record import Settings
from stoker.site import Site
from stoker.storage import find_data, load_checked_site, storage_named
from stoker.storage.base import Storage
from stoker.storage.in_place import InPlace
from stoker.workload import Workload, load_workload


@dataclass(frozen=True)
class RunRequest:
    options: Options
    site: Site
    workload: Workload
    settings: Settings
    allocation: Allocation
    storage: Storage
    data: Place
    device: DeviceChoice

    @property
    def label(self) -> str:
        return "-".join(filter(None, [self.workload.name, self.options.storage]))

    def settings_at(self, data: Place) -> Settings:
        """The default read size depends on where the data ends up."""
        return settings_for(
            self.options, self.site, self.workload, URL_READ_BYTES if data.scheme else FILE_READ_BYTES
        )


def check_request(options: Options) -> RunRequest:
    site = load_checked_site(options.site)
    workload = load_workload(options.workload)
    settings = settings_for(options, site, workload, FILE_READ_BYTES)
    storage = storage_named(site, options.storage) if options.storage else None
    if not options.data and workload.dataset not in site.datasets:
        raise SetupError(
            f"no data: give --data PATH, or name '{workload.dataset}' in the site config's datasets"
        )
    data = find_data(site, options.data or str(workload.dataset))
    granted = allocation.current(options.ranks)
    stated = "per_node" in site.gpus.model_fields_set
    if stated and options.mode == "train" and not options.ranks and max(granted.tasks) > site.gpus.per_node:
        # No variable can change a job template's tasks, as slurm.gres changes its GPUs.
        granted = granted.with_ranks(site.gpus.per_node * len(granted.hosts))
    check_launcher(site, granted)
    darshan.find_library(site)
    storage = storage or InPlace(kind=data.scheme or "folder", place=data)
    storage.check_before_job()
    if options.read_cap and storage.has_servers:
        raise SetupError(
            f"--read-cap limits the ranks' reads from a disk of their own node, and a storage of kind {storage.kind} "
            "is read through servers, which it cannot limit"
        )
    return RunRequest(
        options, site, workload, settings, granted, storage, data, _device(options, site, granted)
    )


def _device(options: Options, site: Site, granted: Allocation) -> DeviceChoice:
    device = "cpu" if site.gpus.pretend and not options.device else options.device or site.gpus.device
    if (
        device == "auto"
        and options.mode == "train"
        and granted.job_id
        and not slurm.asked_for_gpus(granted.job_id)
    ):
        return "gpu if usable"
    return device
