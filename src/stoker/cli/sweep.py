from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli import flags
from stoker.errors import SetupError

app = typer.Typer()


def _switch(name: str, text: str) -> Any:
    return typer.Option(f"--{name}", help=text, hidden=not text)


@app.command()
def sweep(
    target: Annotated[
        str, typer.Argument(metavar="PLAN|DIR", help="File or name of a plan, or the folder of a sweep.")
    ],
    site: flags.Site = None,
    out: Annotated[
        Path | None, flags.flag("DIR", "Folder for this sweep. Default: a new one in the site's results.")
    ] = None,
    dry_run: Annotated[bool, _switch("dry-run", "List the jobs and their node-hours.")] = False,
    wait: Annotated[
        bool, _switch("wait", "Wait until the sweep ends. Exits 1 if one of its jobs failed.")
    ] = False,
    nightly: Annotated[
        bool,
        _switch(
            "nightly",
            "Check the results against their history at the end, and do not start while the last sweep is queued.",
        ),
    ] = False,
    status: Annotated[bool, _switch("status", "Show the progress of the sweep in DIR.")] = False,
    cancel: Annotated[
        bool, _switch("cancel", "Cancel the jobs of the sweep in DIR. Its report is still written.")
    ] = False,
    resume: Annotated[
        bool, _switch("resume", "Submit again the jobs of the sweep in DIR that failed or never ran.")
    ] = False,
    finish: Annotated[bool, _switch("finish", "")] = False,
) -> None:
    """Run a matrix of measurements as Slurm jobs, and report them together."""
    from stoker.workflows import sweep as workflow
    from stoker.workflows.sweep.jobs import STATE_FILE

    folder = Path(target).absolute()
    actions = status + cancel + resume + finish
    if actions > 1 or (actions and (site or out or nightly)) or (dry_run and actions > resume):
        raise SetupError("--status, --cancel and --resume each take a sweep's folder, and no flag for a plan")
    if finish:
        raise typer.Exit(workflow.finish(folder))
    if cancel:
        workflow.cancel(folder)
    elif resume:
        workflow.resume(folder, dry_run)
    elif not status and not (folder / STATE_FILE).exists():
        folder = workflow.start(target, site, out, nightly, dry_run)
    elif not wait:
        workflow.status(folder)
    if wait and not dry_run and not workflow.wait(folder):
        raise typer.Exit(1)
