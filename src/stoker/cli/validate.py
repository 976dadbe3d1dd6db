import typer

from stoker.cli import flags
from stoker.errors import SHORT_OF_TARGET

app = typer.Typer()


@app.command(cls=flags.from_model("stoker.workflows.validate_options:ValidateOptions"))
def validate(context: typer.Context, out: flags.Out = None, dry_run: flags.DryRun = False) -> None:
    """Find the most GPUs that a storage feeds, with no GPU needed. Exits 3 if that fails --gpus, or is inconclusive."""
    from stoker.workflows import validate as workflow
    from stoker.workflows.validate_options import ValidateOptions

    if not workflow.validate(flags.parsed(ValidateOptions, context), out, dry_run):
        raise typer.Exit(SHORT_OF_TARGET)
