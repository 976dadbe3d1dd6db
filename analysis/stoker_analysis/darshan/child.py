"""Reads logs in a child process. It prints a line of JSON before each log and after each request."""

import hashlib
import json
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from stoker.errors import SetupError
from stoker_analysis.darshan.header import DAMAGED, checked_log
from stoker_analysis.darshan.reader import Log, read_log
from stoker_analysis.darshan.summary import Summary, SummaryRequest
from stoker_analysis.darshan.totals import add_up
from stoker_analysis.words import printable

_MAX_SECONDS_PER_LOG = 900


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _announce(path: str | None) -> None:
    """Tells the parent which log is being read, so that it knows the cause if this process dies or hangs."""
    _say(reading=path)
    signal.alarm(_MAX_SECONDS_PER_LOG if path else 0)


def summary_of(
    request: SummaryRequest, scratch: Path, about_to_read: Callable[[str | None], None] = lambda _: None
) -> Summary:
    logs: dict[bytes, Log] = {}  # by content, so that a log beside its own .gz counts once
    unreadable = []
    for path in request.logs:
        about_to_read(path)
        try:
            if path in request.crashed:
                raise SetupError(DAMAGED)
            plain = checked_log(Path(path), scratch)
            with plain.open("rb") as file:
                logs[hashlib.file_digest(file, "sha256").digest()] = read_log(
                    plain, printable(Path(path).name)
                )
        except SetupError as error:
            unreadable.append(printable(f"{path}: {error}"))
    about_to_read(None)
    return add_up(list(logs.values()), request, unreadable)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for each in json.load(sys.stdin):
        _say(
            summary=summary_of(
                SummaryRequest.model_construct(**each), Path(sys.argv[1]), _announce
            ).model_dump()
        )
