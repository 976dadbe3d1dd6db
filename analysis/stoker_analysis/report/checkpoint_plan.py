"""Presents a plan for checkpoints, as a page and as figures."""

from typing import Any

from stoker.units import format_seconds, format_size
from stoker_analysis.capacity.checkpoint_interval import CheckpointPlan, time_lost
from stoker_analysis.report import plots
from stoker_analysis.report.blocks import Facts, Page, Plot, Section, Table, Text
from stoker_analysis.words import count


def _share(lost: float) -> str:
    return f"{lost:.1%}" if lost >= 0.001 else f"{lost:.3%}"


def _curve(plan: CheckpointPlan) -> Plot:
    best = plan.blocking
    intervals = [best.stall_s + (best.interval_s - best.stall_s) * 2 ** (step / 4) for step in range(-10, 9)]
    lost = [100 * time_lost(each, best.stall_s, plan.restart_s, plan.job_mtbf_s) for each in intervals]
    series = [plots.PlotSeries("", [each / 60 for each in intervals], lost)]
    return plots.lines(
        "GPU time lost with blocking saves", "minutes between saves", "% lost", series, wide=True
    )


def checkpoint_plan_page(plan: CheckpointPlan) -> Page:
    ways, price = {"blocking": plan.blocking, "asynchronous": plan.asynchronous}, plan.gpu_price_per_hour
    table = Table.of_columns(
        {
            "Saving": list(ways),
            "Stall": [format_seconds(way.stall_s) for way in ways.values()],
            "Best interval": [format_seconds(way.interval_s) for way in ways.values()],
            "GPU time lost": [_share(way.gpu_time_lost) for way in ways.values()],
            "Lost a day": [
                f"${way.gpu_time_lost * plan.gpus * 24 * price:,.0f}" if price else "-"
                for way in ways.values()
            ],
        }
    )
    lost = Text("The time lost goes to stalls, to restarts, and to work that is done again after a failure.")
    facts = Facts(
        {
            "save": f"{format_seconds(plan.save_s)} ({plan.source})",
            "restart": f"{format_seconds(plan.restart_s)}, of which the restore takes {format_seconds(plan.restore_s)}",
            "one GPU fails every": format_seconds(plan.job_mtbf_s * plan.gpus),
            "the job fails every": format_seconds(plan.job_mtbf_s),
        }
    )
    answer = (
        f"Save a checkpoint every {format_seconds(plan.blocking.interval_s)}. Saving and failures then cost "
        f"{_share(plan.blocking.gpu_time_lost)} of the GPU time. With asynchronous saves every "
        f"{format_seconds(plan.asynchronous.interval_s)}, they cost {_share(plan.asynchronous.gpu_time_lost)}."
    )
    size = ", ".join(filter(None, [plan.model, format_size(plan.bytes)]))
    title = f"plan for checkpoints of {size}, on {count(plan.gpus, 'GPU')}"
    sections = [
        Section("Intervals", [table, lost, _curve(plan)], [table, lost]),
        Section("From", [facts], [facts]),
    ]
    return Page(title, answer, sections, plan.caveats)


def checkpoint_plan_figures(plan: CheckpointPlan) -> dict[str, Any]:
    """Returns the plan as JSON data, with the figures of blocking saves at the top level."""
    return {
        **plan.model_dump(),
        **plan.blocking.model_dump(),
        "headline": checkpoint_plan_page(plan).headline,
    }
