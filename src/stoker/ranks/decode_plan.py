"""What the driver tells the ranks of `stoker probe decode`. It needs no MPI to import."""

from stoker.probe_result import DecodePipeline
from stoker.ranks.plan import RankPlan


class DecodePlan(RankPlan):
    pipeline: DecodePipeline
