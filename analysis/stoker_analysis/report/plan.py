"""Presents a capacity plan, as a page and as figures."""

from typing import Any

from stoker.units import format_number, format_rate, format_seconds, format_size
from stoker_analysis.capacity.model import predict, shared_ceiling
from stoker_analysis.capacity.plan import CapacityPlan, Option
from stoker_analysis.report import plots
from stoker_analysis.report.blocks import Block, Bullets, Page, Plot, Section, Table, Text
from stoker_analysis.words import CAUSES, count, percent, shown

_SCOPES = {0: "", 1: ", each GPU"}


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def _least(option: Option) -> str:
    return "at least " if option.lower_bound else ""


def _only_a_lower_bound(option: Option) -> bool:
    """Tells whether the prediction is limited only by the highest rate measured so far, and not by a known ceiling."""
    shared = shared_ceiling(option.ceilings)
    return shared.lower_bound and option.samples_per_s == shared.samples_per_s


def _answer(plan: CapacityPlan) -> str:
    best = plan.options[0]
    gpus, rate = count(best.gpus, "GPU"), f"{format_number(best.samples_per_s)} samples/s"
    busy = percent(best.gpu_busy)
    if best.limit == "none":
        found = f"{gpus} would be fed, {busy} busy at {rate}"
    elif _only_a_lower_bound(best):
        found = f"{gpus} would get at least {rate} ({busy} busy), and whether they get more is not known"
    else:
        found = f"{gpus} would starve, {busy} busy at {rate}, limited by {CAUSES[best.limit]}"
    most = f"It feeds {_least(best) or 'up to '}{count(best.max_gpus, 'GPU')}"
    most += f" on {count(best.on_nodes, 'node')}." if best.on_nodes else "."
    answer = (
        f"On {best.storage}, {found}. {most if best.max_gpus else 'Not even one GPU is shown to be fed.'}"
    )
    if best.burst and best.burst.runs_out_s is not None and best.after_burst:
        answer += f" Its burst credits run out after {format_seconds(best.burst.runs_out_s)}, "
        answer += f"and then the GPUs are {percent(best.after_burst.gpu_busy)} busy."
    if plan.options[1:] and plan.cheapest:
        answer += " It is the cheapest storage that meets the target."
    elif plan.options[1:] and not best.meets_target:
        answer += " It is the fastest storage, and none is shown to meet the target."
    return answer


def _burst_text(option: Option) -> str | None:
    if not (burst := option.burst):
        return None
    text = f"{option.storage}: the credits never run out."
    if burst.runs_out_s is not None and option.after_burst:
        text = (
            f"{option.storage}: the credits run out after {format_seconds(burst.runs_out_s)}. Then it gives "
            f"{format_number(option.after_burst.samples_per_s)} samples/s, {percent(option.after_burst.gpu_busy)} busy."
        )
    if burst.earned_bytes and burst.earned_burst_with_accrual_s:
        text += (
            f" Each idle period earns {format_size(burst.earned_bytes)}, or "
            f"{format_seconds(burst.earned_burst_s)} of burst "
            f"({format_seconds(burst.earned_burst_with_accrual_s)} with what accrues meanwhile)."
        )
    return text


def _options(plan: CapacityPlan) -> Table:
    options = plan.options
    columns: dict[str, list[str]] = {
        "Storage": [each.storage for each in options],
        "Samples/s": [format_number(each.samples_per_s) for each in options],
        "Busy": [percent(each.gpu_busy) for each in options],
        "Sustained": [percent(each.after_burst.gpu_busy) if each.after_burst else "-" for each in options],
        "Limit": [each.limit for each in options],
        "Feeds": [f"{each.max_gpus:,}{'+' * each.lower_bound}" for each in options],
        "Target": [
            "met" if o.meets_target else "not shown" if _only_a_lower_bound(o) else "not met" for o in options
        ],
        "Price/h": [shown(each.storage_price_per_hour, _dollars) for each in options],
        "Samples/$": [shown(each.samples_per_dollar, format_number) for each in options],
        "Idle $/h": [shown(each.idle_gpu_cost_per_hour, _dollars) for each in options],
    }
    return Table.of_columns(columns)


def _curves(plan: CapacityPlan) -> Plot:
    best = plan.options[0]
    most = 2 * max(best.gpus, best.max_gpus)
    sizes = sorted({max(1, round(most * step / 60)) for step in range(61)})
    series = [
        plots.PlotSeries(
            each.storage
            + " (at least)" * each.lower_bound
            + (f" (on {count(each.on_nodes, 'node')})" if each.on_nodes else ""),
            sizes,
            [predict(plan.demand, each.ceilings, gpus).samples_per_s for gpus in sizes],
        )
        for each in plan.options[:12]
    ]
    levels = {"target": plan.target_samples_per_s}
    return plots.lines("Predicted throughput", "GPUs", "samples/s", series, levels=levels, wide=True)


def plan_page(plan: CapacityPlan) -> Page:
    best, demand = plan.options[0], plan.demand
    wanted = best.gpus * demand.gpu_samples_per_s
    target = Text(
        f"The target is {format_number(plan.target_samples_per_s)} samples/s. At full speed the GPUs take "
        f"{format_number(wanted)} ({format_rate(plan.needed_bytes_per_s)}); fed means "
        f"{percent(demand.busy_threshold)} of that."
    )
    ceilings = Table(
        ["Storage", "Limit", "Samples/s", "From"],
        [
            [
                option.storage,
                "not reached"
                if each.lower_bound
                else each.limit + _SCOPES.get(each.for_each_gpus, ", each node"),
                format_number(each.samples_per_s),
                each.source,
            ]
            for option in plan.options
            for each in option.ceilings
        ],
    )
    bursts = [text for option in plan.options if (text := _burst_text(option))]
    notes = [f"{option.storage}: {note}" for option in plan.options for note in option.notes] + plan.notes
    parts: dict[str, list[Block]] = {
        "Storages": [target, _options(plan), _curves(plan)],
        "Ceilings": [ceilings],
        "Burst credits": [Bullets(bursts)] if bursts else [],
        "Notes": [Bullets(notes)] if notes else [],
    }
    title = (
        f"plan for {count(best.gpus, 'GPU')} of {format_number(demand.gpu_samples_per_s)} samples/s, "
        f"at {format_size(demand.sample_bytes)} per sample"
    )
    ceiling_lines = Bullets(
        [f"{name}, {limit}: {rate} samples/s ({source})" for name, limit, rate, source in ceilings.rows]
    )
    sections = [
        Section(name, blocks, [ceiling_lines] if name == "Ceilings" else blocks)
        for name, blocks in parts.items()
    ]
    return Page(title, _answer(plan), sections, best.caveats, "good" if best.meets_target else "unsure")


def plan_figures(plan: CapacityPlan) -> dict[str, Any]:
    """Returns the plan as JSON data, with the best option's figures at the top level."""
    return {**plan.model_dump(), **plan.options[0].model_dump(), "headline": plan_page(plan).headline} | {
        "notes": plan.options[0].notes + plan.notes
    }
