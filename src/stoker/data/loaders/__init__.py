"""The loaders. A new one is one module here that defines LOADER, and its name in `stoker.workload.LoaderName`."""

import importlib

from stoker.data.loaders.base import Loader
from stoker.workload import LoaderName


def loader_named(name: LoaderName) -> type[Loader]:
    loader: type[Loader] = importlib.import_module(f"{__name__}.{name}").LOADER
    return loader
