"""Builds the trend page of `stoker check`."""

from functools import partial

from stoker_analysis.history.check import Outcome, SeriesFinding
from stoker_analysis.history.exports import headline
from stoker_analysis.history.figures import in_short, with_unit
from stoker_analysis.report import plots
from stoker_analysis.report.blocks import Block, Bullets, Page, Plot, Section, Table
from stoker_analysis.words import percent, sentence, shown

_MOST_PLOTS = 8  # each takes a tenth of a second; every series gets a sparkline


def _plot(finding: SeriesFinding) -> Plot:
    runs, judgement = finding.series.runs, finding.judgement
    starts = [run.started for run in [*runs, *finding.series.failures]]
    last = max(starts)
    span_s = (last - min(starts)).total_seconds()
    step_s, step = (
        (86400, "days") if span_s > 2 * 86400 else (3600, "hours") if span_s > 7200 else (60, "minutes")
    )
    times = [(start - last).total_seconds() / step_s for start in starts]
    in_bytes = finding.series.unit == "bytes/s"
    scale, unit = plots.rate_unit(max(run.value for run in runs)) if in_bytes else (1, finding.series.unit)
    series = [plots.PlotSeries("", times[: len(runs)], [run.value / scale for run in runs])]
    if when := times[len(runs) :]:
        series.append(plots.PlotSeries("failed or unfinished", when, [0] * len(when), joined=False))
    levels = {}
    if judgement.baseline and judgement.allowed:
        baseline = judgement.baseline / scale
        levels = {"baseline": baseline, "alarm": baseline * (1 - judgement.allowed)}
    x_label = f"{step} from the latest run, {last:%Y-%m-%d %H:%M}"
    caption = sentence(finding.message)
    return plots.lines(finding.series.name, x_label, unit, series, levels=levels, caption=caption)


def trend_page(outcome: Outcome) -> Page:
    alarms = [
        f"{each.series.name}: {each.message}."
        + (f" Also changed: {'; '.join(each.changes)}." if each.changes else "")
        for each in outcome.alarms
    ]
    drawn: list[Block] = [_plot(each) for each in outcome.findings[:_MOST_PLOTS] if each.series.runs]
    table = Table(
        ["Series", "ID", "State", "Runs", "Latest", "Baseline", "Change", "Noise"],
        [
            [
                each.series.name,
                each.series.id,
                each.state,
                f"{len(each.runs):,}",
                shown(each.runs[-1].value if each.runs else None, partial(with_unit, unit=each.series.unit)),
                shown(each.judgement.baseline, partial(in_short, unit=each.series.unit)),
                shown(each.judgement.loss, lambda loss: f"{-loss:+.1%}"),
                percent(each.judgement.noise),
            ]
            for each in outcome.findings
        ],
        trends=[[run.value for run in each.series.runs[-90:]] for each in outcome.findings],
    )
    sections = [
        Section("Alarms", [Bullets(alarms)] if alarms else []),
        Section("Trends", drawn),
        Section("Every series", [table]),
        Section("Skipped", [Bullets(outcome.unreadable)] if outcome.unreadable else []),
    ]
    judged = any(each.state == "ok" for each in outcome.findings)
    title = f"history of {outcome.results}, {outcome.now:%Y-%m-%d %H:%M %Z}"
    return Page(title, headline(outcome), sections, tone="bad" if alarms else "good" if judged else "unsure")
