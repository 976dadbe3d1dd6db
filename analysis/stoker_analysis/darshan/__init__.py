"""Reads Darshan logs, from Stoker or from any other job."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence

from stoker.errors import StokerError
from stoker_analysis.darshan.summary import Summary, SummaryRequest


def summarize(requests: Sequence[SummaryRequest]) -> list[Summary]:
    """Returns a summary for each request.

    A child process reads the logs, since a bad one can abort Darshan's library.
    """
    summaries: list[Summary] = []
    crashed: list[str] = []
    while pending := requests[len(summaries) :]:
        with tempfile.TemporaryDirectory(prefix="stoker-darshan-") as scratch:
            child = subprocess.run(
                [sys.executable, "-P", "-m", "stoker_analysis.darshan.child", scratch],
                input=json.dumps([{**request.model_dump(), "crashed": crashed} for request in pending]),
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
                capture_output=True,
                text=True,
                errors="replace",
            )
        reading = None
        for message in map(json.loads, child.stdout.splitlines()):
            reading = message.get("reading")
            if "summary" in message:
                summaries.append(Summary.model_validate(message["summary"]))
        if reading:
            crashed.append(reading)
        elif child.returncode:
            last = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
            raise StokerError(f"the reader of Darshan logs failed: {last}")
    return summaries
