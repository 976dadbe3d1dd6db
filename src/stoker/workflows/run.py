"""`stoker run`."""

from pathlib import Path

from stoker.job import sequence
from stoker.job.journal import run_folder
from stoker.job.options import Options
from stoker.job.request import check_request
from stoker.workflows.reporting import reported


def run(options: Options, out: Path | None, dry_run: bool) -> None:
    request = check_request(options)
    folder = run_folder(request.site, out, request.label)
    with reported(folder):
        sequence.run(request, folder, dry_run)
