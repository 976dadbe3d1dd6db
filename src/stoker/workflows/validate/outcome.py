"""What the trials prove, and which of MLPerf Storage's rules they met."""

from stoker.data.cache import MEMORY_MULTIPLE
from stoker.measurement import MIN_STEPS
from stoker.record import Record, Rule, Settings, Trial, Validation, Verdict
from stoker.units import format_seconds, format_size
from stoker.workflows.validate.search import MAX_SPREAD, Search
from stoker_analysis.words import CAUSES, count, sentence

CLIENT_SIDE = ("client", "decode", "network")
MLPERF_STEPS, MLPERF_RUNS = 500, 5


def flaw(trial: Trial, settings: Settings, waived: bool) -> str | None:
    """Returns why a trial proves nothing either way, if it does not. One with few steps because it starved is sound."""
    if trial.cache == "warm":
        return f"the cache was warm ({trial.cache_evidence}). Use data on the storage itself, and more of it"
    if trial.cache == "unknown" and not waived:
        return f"the cache state is unknown: {trial.cache_evidence}. --allow-unknown-cache waives the proof"
    needed_s = MIN_STEPS * (settings.step_s or 0) / settings.busy_threshold
    if trial.steps < MIN_STEPS and (trial.seconds < needed_s or trial.seconds < (settings.duration_s or 0)):
        remedy = (
            "Use more data, in more files, or a smaller --batch-size"
            if trial.seconds < (settings.duration_s or 0)
            else f"Give a --duration of {format_seconds(2 * needed_s)} or more"
        )
        return (
            f"a trial of {count(trial.gpus, 'GPU')} was too short, at {count(trial.steps, 'step')}. {remedy}"
        )
    return None


def _rules(record: Record, search: Search) -> list[Rule]:
    assert record.settings and record.dataset
    trials, settings = search.at(search.held or search.trials[-1].gpus), record.settings
    memory_bytes = sum(node.memory_bytes for node in record.nodes)
    steps, spread = min(trial.steps for trial in trials), search.spread(trials[0].gpus)
    rules = [
        (
            f"GPUs are busy {settings.busy_threshold:.0%} of the time or more",
            all(trial.fed for trial in trials),
            f"{min(trial.gpu_busy or 0 for trial in trials):.1%} in the worst run",
        ),
        (
            "MLPerf Storage's step time and batch size",
            settings.step_source == "MLPerf Storage 2.0",
            f"step time from {settings.step_source}",
        ),
        (
            f"The data is {MEMORY_MULTIPLE} times the clients' memory or more",
            record.dataset.bytes >= MEMORY_MULTIPLE * memory_bytes,
            f"{format_size(record.dataset.bytes)} against {format_size(memory_bytes)}",
        ),
        (f"{MLPERF_STEPS} steps or more", steps >= MLPERF_STEPS, f"{steps:,} in the shortest run"),
        (
            "Whole epochs",
            all(trial.seconds < (settings.duration_s or 0) for trial in trials)
            and record.measurement.bytes_read >= record.dataset.bytes,
            f"timed trials of {format_seconds(settings.duration_s or 0)} at most",
        ),
        (
            f"{MLPERF_RUNS} runs within {MAX_SPREAD:.0%}",
            len(trials) >= MLPERF_RUNS and spread <= MAX_SPREAD,
            f"{count(len(trials), 'run')} within {spread:.1%}",
        ),
    ]
    return [Rule(text=text, met=met, found=found) for text, met, found in rules]


def _found(search: Search, verdict: Verdict, out_of: str) -> tuple[str, bool]:
    """Returns the finding in words, and whether the storage may feed more."""
    held, failed = search.held, search.failed
    if not failed:
        return f"the storage feeds at least {count(held, 'GPU')}; {out_of}", True
    if verdict.limit in CLIENT_SIDE:
        ran_out = f"at {failed:,} the limit is {CAUSES[verdict.limit]}, not the storage"
        return f"the storage feeds at least {count(held, 'GPU')}; add clients ({ran_out})", True
    if all(trial.fed for trial in search.at(failed)):
        beyond = f"at {failed:,} the repeats differ by {search.spread(failed):.0%}, which is too noisy"
    elif verdict.limit == "unknown":
        beyond = f"at {failed:,} they starve, for an unknown cause"
    else:
        beyond = f"at {failed:,} the limit is {CAUSES[verdict.limit]}"
    return f"the storage feeds {count(held, 'GPU')}; {beyond}", False


def conclude(
    record: Record, search: Search, asked: int | None, waived: bool, verdict: Verdict, out_of: str
) -> Validation:
    """Returns what the trials prove. `out_of` says what would let the search go further, had all been fed."""
    assert record.settings
    waived = waived and any(trial.cache == "unknown" for trial in search.trials)
    if problem := flaw(search.trials[-1], record.settings, waived):
        held, lower_bound, objections = 0, True, [sentence(problem)]
        found = "nothing is proved, because " + problem.partition(". ")[0]
    else:
        held = search.held
        found, lower_bound = _found(search, verdict, out_of)
        objections = (
            [] if held >= (asked or 1) else [f"{count(asked or 1, 'GPU')} could not be shown to be fed."]
        )
        if objections and search.failed and search.spread(search.failed) > MAX_SPREAD:
            objections.append(
                f"Repeats differ by over {MAX_SPREAD:.0%}: use a longer --duration, or a quieter time."
            )
    result = ("Not passed" if objections else "Passed") + (f" for {count(asked, 'GPU')}" if asked else "")
    return Validation(
        asked_gpus=asked,
        max_gpus=held,
        lower_bound=lower_bound,
        passed=not objections,
        answer=f"{result}{', with the proof of a cold cache waived' if waived else ''}: {found}.",
        objections=objections,
        cache_waived=waived,
        verdict=verdict,
        trials=list(search.trials),
        rules=_rules(record, search),
    )
