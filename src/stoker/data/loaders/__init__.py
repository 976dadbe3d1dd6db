"""The loaders. A new one is one module here that defines LOADER, and its name in `stoker.workload.LoaderName`."""

import importlib

from stoker.data.loaders.base import Loader
from stoker.record import Settings
from stoker.workload import LoaderName


def loader_named(name: LoaderName) -> type[Loader]:
    loader: type[Loader] = importlib.import_module(f"{__name__}.{name}").LOADER
    return loader


def usual_warm_up_steps(settings: Settings) -> int:
    """Returns the steps at the start of an epoch that will not count, as far as that is known beforehand."""
    return settings.read_threads if loader_named(settings.loader).builds_whole_batches else 1
