"""One rank reads the listing, and hands each its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.data import listing
from stoker.data.source import ListedFile
from stoker.ranks.world import World
from stoker.workload import Format


@dataclass(frozen=True)
class Shard:
    format: Format
    classes: Sequence[str]
    files: Sequence[ListedFile]


def my_shard(world: World, listing_file: Path) -> Shard:
    shards = None
    if world.rank == 0:
        found = listing.Listing.load(listing_file)
        classes = listing.classes(found.files) if found.format == "jpeg" else []
        shards = [Shard(found.format, classes, files) for files in listing.shard(found, world.size)]
    world.barrier()
    mine: Shard = world.comm.scatter(shards)
    return mine
