"""What the probes share: a folder for each node, and one clock over all the nodes."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from stoker.cluster import agent, host
from stoker.cluster.nodes import Nodes
from stoker.data.cache import Caches
from stoker.errors import SetupError
from stoker.schema import Frozen


class Transfer(Frozen):
    """What one node moved. Times count from the request, which reaches all nodes at once."""

    bytes: int
    start_s: float
    end_s: float


def elapsed_s(spans: Collection[Transfer]) -> float:
    """From the first start to the last end: a sum of the nodes' own rates would hide that they took turns."""
    return max(max(span.end_s for span in spans) - min(span.start_s for span in spans), 1e-3)


@dataclass(frozen=True)
class ProbeContext:
    nodes: Nodes
    folders: list[str]  # by node
    shared: bool  # each node sees the others' folders
    file_system: str
    caches: Caches
    client_memory: int


def inside(folder: str, argv: Sequence[str]) -> list[str]:
    """The tools give colons, commas and brackets in a path meanings of their own, so they never see one."""
    return ["sh", "-c", 'cd "$0" && exec "$@"', folder, *argv]


@contextmanager
def own_part(folders: list[str], name: str = "") -> Iterator[None]:
    """This node's folder, or a new one inside it."""
    with host.own_folder(os.path.join(folders[agent.index()], name).rstrip("/")):
        yield


def check_space(folders: list[str], bytes_a_node: int) -> int:
    """Returns how many nodes write to the file system that this one sees."""
    writers = sum(map(os.path.isdir, folders))
    try:
        host.require_space(os.path.dirname(folders[agent.index()]), writers * bytes_a_node)
    except SetupError as error:
        raise SetupError(f"{error}: give a smaller --size") from None
    return writers
