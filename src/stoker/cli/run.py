from typing import Annotated

import typer

from stoker.cli import flags
from stoker.cli.flags import Text, flag

app = typer.Typer()


@app.command()
def run(
    context: typer.Context,
    site: flags.Site = None,
    storage: flags.Storage = None,
    workload: flags.Workload = None,
    data: flags.Data = None,
    mode: Annotated[
        Text, flag("emulate|train", "Wait in place of each step (default), or really train.")
    ] = None,
    device: Annotated[
        Text, flag("auto|gpu|cpu", "What --mode train runs on. Default: the GPUs that Slurm granted, if any.")
    ] = None,
    ranks: Annotated[Text, flag("N", "Ranks, one for each GPU. Default: Slurm's tasks, or 1.")] = None,
    epochs: Annotated[Text, flag("N", "Default: 1.")] = None,
    duration: Annotated[Text, flag("TIME", "End cleanly after this much measured time.")] = None,
    batch_size: flags.BatchSize = None,
    gpu: flags.Gpu = None,
    step_time: flags.StepTime = None,
    step_time_from: flags.StepTimeFrom = None,
    allreduce: Annotated[
        bool, typer.Option("--allreduce", help="Emulate the gradients' allreduce too.")
    ] = False,
    decode: flags.Decode = False,
    image_size: Annotated[Text, flag("N", "The edge of the image or cube that the model sees.")] = None,
    shuffle: flags.Shuffle = None,
    shuffle_buffer: Annotated[Text, flag("N", "Samples in the shuffle buffer.")] = None,
    read_size: flags.ReadSize = None,
    read_threads: flags.ReadThreads = None,
    prefetch: Annotated[Text, flag("N", "Batches read ahead.")] = None,
    direct: flags.Direct = False,
    cache: Annotated[
        Text, flag("cold|warm", "Empty the caches before each epoch (default), or leave them.")
    ] = None,
    seed: Annotated[Text, flag("N", "Of the shuffling. Default: 0.")] = None,
    read_timeout: Annotated[Text, flag("TIME", "Fail if one read hangs this long. Default: 300.")] = None,
    experiments: flags.Experiments = True,
    ingest: Annotated[
        Text, flag("RATE", "Write a next dataset meanwhile, and compare with a quiet run.")
    ] = None,
    checkpoint_size: Annotated[Text, flag("SIZE", "Write checkpoints, and compare with a quiet run.")] = None,
    checkpoint_every: Annotated[Text, flag("STEPS", "Default: 100.")] = None,
    memory_cap: Annotated[
        Text, flag("SIZE", "Cap the ranks' memory on each node, page cache included.")
    ] = None,
    read_cap: Annotated[Text, flag("RATE", "Cap the rate of reading from each node's disk.")] = None,
    out: flags.Out = None,
    dry_run: flags.DryRun = False,
) -> None:
    """Take one measurement, in a Slurm allocation or on this machine."""
    from stoker.job.options import Options
    from stoker.workflows import run as workflow

    workflow.run(flags.parsed(Options, context), out, dry_run)
