"""`stoker run`."""

from pathlib import Path

from stoker import job
from stoker.journal import run_folder
from stoker.options import Options
from stoker.request import check_request
from stoker.workflows.reporting import reported


def run(options: Options, out: Path | None, dry_run: bool) -> None:
    request = check_request(options)
    folder = run_folder(request.site, out, request.label)
    with reported(folder):
        job.run(request, folder, dry_run)
