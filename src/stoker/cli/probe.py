from typing import Annotated

import typer

from stoker.cli import flags
from stoker.cli.flags import Text, flag

app = typer.Typer()
probe = typer.Typer(help="Raw measurements: files, write, decode and gds.", no_args_is_help=True)
app.add_typer(probe, name="probe")

Folder = Annotated[Text, typer.Argument(metavar="[DIR]", help="It makes a folder in here, and removes it.")]
Storage = Annotated[Text, flag("NAME", "A storage of the site, in place of DIR.")]


@probe.command()
def files(
    context: typer.Context,
    folder: Folder = None,
    site: flags.Site = None,
    storage: Storage = None,
    quick: Annotated[bool, typer.Option("--quick", help="A small grid, in under a minute.")] = False,
    tool: Annotated[Text, flag("elbencho|fio", "Default: elbencho if it is on the path.")] = None,
    file_sizes: Annotated[Text, flag("SIZE,...", "Default: 256KiB to 64MiB.")] = None,
    threads: Annotated[Text, flag("N,...", "On each node. Default: 1 to 128.")] = None,
    size: Annotated[Text, flag("SIZE", "The most space for each node. Default: 8GiB; quick, 1GiB.")] = None,
    duration: Annotated[Text, flag("TIME", "Of a cell's slower phase. Default: 8; quick, 2.")] = None,
    out: flags.Out = None,
) -> None:
    """Write and read throughput, over file size by threads."""
    from stoker.probes.options import FilesOptions
    from stoker.workflows import probe as workflow

    workflow.probe_files(flags.parsed(FilesOptions, context), out)


@probe.command()
def write(
    context: typer.Context,
    folder: Folder = None,
    site: flags.Site = None,
    storage: Storage = None,
    size: Annotated[Text, flag("SIZE", "On each node. Give your dataset's. Default: 8GiB.")] = None,
    file_size: Annotated[Text, flag("SIZE", "Default: 128MiB.")] = None,
    write_size: Annotated[Text, flag("SIZE", "Bytes a write. Default: 1MiB.")] = None,
    threads: Annotated[Text, flag("N", "On each node. Default: 4.")] = None,
    compare: Annotated[
        Text, flag("vm.dirty_X=N,...", "Alternate with these settings. Needs the site's set_sysctl.")
    ] = None,
    out: flags.Out = None,
) -> None:
    """The download before a job: latency, stalls, and the time until it is durable."""
    from stoker.probes.options import WriteOptions
    from stoker.workflows import probe as workflow

    workflow.probe_write(flags.parsed(WriteOptions, context), out)


@probe.command()
def decode(
    context: typer.Context,
    folder: Annotated[Text, typer.Argument(metavar="[DIR]", help="The dataset. It is only read.")] = None,
    site: flags.Site = None,
    storage: flags.Storage = None,
    workload: flags.Workload = None,
    data: flags.Data = None,
    pipelines: Annotated[Text, flag("tf.data,dali-cpu,dali-gpu", "Default: those that can run here.")] = None,
    ranks: Annotated[Text, flag("N", "As many as training has. Default: Slurm's tasks, or 1.")] = None,
    duration: Annotated[Text, flag("TIME", "For each pipeline. Default: 30.")] = None,
    batch_size: flags.BatchSize = None,
    image_size: Annotated[Text, flag("N", "The edge to resize to.")] = None,
    read_threads: flags.ReadThreads = None,
    cache: Annotated[Text, flag("cold|warm", "Warm takes the storage out of it. Default: cold.")] = None,
    out: flags.Out = None,
) -> None:
    """The ceiling of read, decode and resize, with no model."""
    from stoker.job.options import Options
    from stoker.probes.options import DecodeOptions
    from stoker.workflows import probe as workflow

    workflow.probe_decode(flags.parsed(DecodeOptions, context), flags.parsed(Options, context), out)


@probe.command()
def gds(
    context: typer.Context,
    folder: Folder = None,
    site: flags.Site = None,
    storage: Storage = None,
    tool: Annotated[Text, flag("gdsio|kvikio", "Default: gdsio if it is installed.")] = None,
    gpus: Annotated[Text, flag("N", "On each node. Default: all.")] = None,
    transfer_sizes: Annotated[Text, flag("SIZE,...", "Default: 4KiB to 4MiB.")] = None,
    workers: Annotated[Text, flag("N,...", "For each GPU. Default: 1,4,16,32.")] = None,
    size: Annotated[Text, flag("SIZE", "Of all the files of a node. Default: 32GiB.")] = None,
    duration: Annotated[Text, flag("TIME", "Of each point. Default: 5.")] = None,
    out: flags.Out = None,
) -> None:
    """Random reads into GPU memory: direct, against through a bounce buffer."""
    from stoker.probes.options import GdsOptions
    from stoker.workflows import probe as workflow

    workflow.probe_gds(flags.parsed(GdsOptions, context), out)
