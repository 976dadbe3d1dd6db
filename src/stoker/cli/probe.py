import typer

from stoker.cli import flags

app = typer.Typer()
probe = typer.Typer(
    help="Measure files, writes, checkpoints or decoding alone.",
    no_args_is_help=True,
)
app.add_typer(probe, name="probe")


@probe.command(cls=flags.from_model("stoker.probes.options:FilesOptions"))
def files(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Measure write and read throughput for a grid of file sizes and thread counts."""
    from stoker.probes.options import FilesOptions
    from stoker.workflows import probe as workflow

    workflow.probe_files(flags.parsed(FilesOptions, context), out, dry_run)


@probe.command(cls=flags.from_model("stoker.probes.options:WriteOptions"))
def write(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Measure writing, as when a dataset is downloaded: latency, stalls, and the time until it is on disk."""
    from stoker.probes.options import WriteOptions
    from stoker.workflows import probe as workflow

    workflow.probe_write(flags.parsed(WriteOptions, context), out, dry_run)


@probe.command(cls=flags.from_model("stoker.probes.options:CheckpointOptions"))
def checkpoint(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Measure how long a large model's checkpoint takes to save, and to restore from a cold cache."""
    from stoker.probes.options import CheckpointOptions
    from stoker.workflows import probe as workflow

    workflow.probe_checkpoint(flags.parsed(CheckpointOptions, context), out, dry_run)


@probe.command(cls=flags.from_model("stoker.probes.options:DecodeOptions"))
def decode(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Measure how fast images can be read, decoded and resized, with no model."""
    from stoker.job.options import Options
    from stoker.probes.options import DecodeOptions
    from stoker.workflows import probe as workflow

    workflow.probe_decode(flags.parsed(DecodeOptions, context), flags.parsed(Options, context), out, dry_run)


@probe.command(cls=flags.from_model("stoker.probes.options:GdsOptions"))
def gds(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Compare random reads into GPU memory with GPUDirect Storage and through a bounce buffer."""
    from stoker.probes.options import GdsOptions
    from stoker.workflows import probe as workflow

    workflow.probe_gds(flags.parsed(GdsOptions, context), out, dry_run)
