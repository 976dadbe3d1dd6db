from pathlib import Path
from typing import Annotated

import typer

from stoker.cli import flags
from stoker.cli.flags import Text, flag
from stoker.units import format_size

app = typer.Typer()
data = typer.Typer(help="Make and verify datasets.", no_args_is_help=True)
app.add_typer(data, name="data")


@data.command()
def make(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    workload: flags.Workload = None,
    files: Annotated[Text, flag("N", "Default: enough for 1 GB.")] = None,
    samples_per_file: Annotated[Text, flag("N", "Default: the workload's.")] = None,
    sample_size: Annotated[Text, flag("SIZE", "Default: the workload's.")] = None,
    size: Annotated[Text, flag("SIZE", "Of the whole dataset, in place of --files.")] = None,
    memory_times: Annotated[
        Text, flag("N", "Make it N times the nodes' memory; 5 outgrows their caches.")
    ] = None,
    pack: Annotated[Text, flag("PATH|URL", "Pack these JPEG class folders into TFRecord shards.")] = None,
    replicate: Annotated[Text, flag("PATH|URL", "Copy this dataset --copies times.")] = None,
    copies: Annotated[Text, flag("N", "Default: 5.")] = None,
    gzip: Annotated[bool, typer.Option("--gzip", help="Gzip the TFRecords.")] = False,
    seed: Annotated[Text, flag("N", "Default: 0.")] = None,
    ranks: Annotated[Text, flag("N", "Default: one for each core.")] = None,
    site: flags.Site = None,
) -> None:
    """Write a dataset, in parallel. Repeat the command to resume it."""
    from stoker.workflows import datasets
    from stoker.workflows.make_options import MakeOptions

    made = datasets.make(folder, flags.parsed(MakeOptions, context))
    print(f"{folder}: {made.recipe.files:,} {made.recipe.format} files, {format_size(made.bytes or 0)}")


@data.command()
def check(
    folder: Annotated[str, typer.Argument(metavar="DIR|URL")],
    decode: flags.Decode = False,
    site: flags.Site = None,
) -> None:
    """Read and verify every sample."""
    from stoker.workflows import datasets

    found = datasets.check(folder, site, decode)
    strays = f"; {found.ignored_files:,} other or empty files ignored" if found.ignored_files else ""
    print(
        f"{folder}: sound. {found.samples:,} samples in {found.files:,} {found.format} files, "
        f"{format_size(found.bytes)}{strays}"
    )
