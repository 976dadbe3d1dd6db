"""A rank's part of the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.data.catalog import Catalog
from stoker.data.dealing import Deal
from stoker.data.formats.base import FileFormat
from stoker.data.source import Extent
from stoker.measurement import SMALL_FILE_BYTES
from stoker.ranks.plan import RankPlan
from stoker.ranks.world import World


@dataclass(frozen=True)
class Share:
    catalog: Catalog
    format: FileFormat
    extents: Sequence[Extent]
    cut_for_threads: bool = False  # with more threads there would be more extents

    @property
    def small_files(self) -> bool:
        """Tells whether each sample is a file so small that opening it is much of the work."""
        catalog = self.catalog
        return not self.format.holds_many_samples and catalog.bytes < SMALL_FILE_BYTES * catalog.files

    def classes(self, world: World) -> list[str]:
        """Returns the class folders of the whole dataset. Every rank must call it."""
        mine = self.catalog.classes() if self.format.labelled_by_folder and world.rank == 0 else []
        world.barrier()
        classes: list[str] = world.comm.bcast(mine)
        return classes


def my_share(world: World, plan: RankPlan) -> Share:
    deal = Deal.load(plan.deal_file)
    return Share(deal.catalog, deal.catalog.file_format, deal.share(world.rank), deal.indexed)


def share_afresh(world: World, plan: RankPlan, seed: Sequence[int]) -> list[Extent]:
    """Returns this rank's extents for a later epoch. A node that has only its own files deals those."""
    first = world.rank - world.local_rank
    among = range(world.size) if plan.nodes_see_all_files else range(first, first + world.local_size)
    return Deal.load(plan.deal_file).share_afresh(world.rank, among, seed)
