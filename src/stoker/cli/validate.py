from typing import Annotated

import typer

from stoker.cli import flags
from stoker.cli.flags import Text, flag
from stoker.errors import SHORT_OF_TARGET

app = typer.Typer()


@app.command()
def validate(
    context: typer.Context,
    site: flags.Site = None,
    storage: flags.Storage = None,
    workload: flags.Workload = None,
    data: flags.Data = None,
    gpus: Annotated[Text, flag("N", "Pass only if this many are fed. Default: any number passes.")] = None,
    max_gpus: Annotated[Text, flag("N", "Try no more. Default: what the clients and the data allow.")] = None,
    duration: Annotated[Text, flag("TIME", "Of each trial. Default: 60.")] = None,
    repeats: Annotated[Text, flag("N", "Trials that must agree at the edge. Default: 3.")] = None,
    allow_unknown_cache: Annotated[
        bool,
        typer.Option("--allow-unknown-cache", help="Waive the proof of a cold cache. The report says so."),
    ] = False,
    gpu: flags.Gpu = None,
    step_time: flags.StepTime = None,
    step_time_from: flags.StepTimeFrom = None,
    batch_size: flags.BatchSize = None,
    shuffle: flags.Shuffle = None,
    read_size: flags.ReadSize = None,
    read_threads: flags.ReadThreads = None,
    direct: flags.Direct = False,
    decode: flags.Decode = False,
    experiments: flags.Experiments = True,
    out: flags.Out = None,
    dry_run: flags.DryRun = False,
) -> None:
    """Find the most GPUs that a storage feeds, with no GPU needed. Exits 3 if it is short of --gpus."""
    from stoker.workflows import validate as workflow
    from stoker.workflows.validate_options import ValidateOptions

    if not workflow.validate(flags.parsed(ValidateOptions, context), out, dry_run):
        raise typer.Exit(SHORT_OF_TARGET)
