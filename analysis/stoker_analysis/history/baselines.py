"""Stores accepted changes in one small file for each series, so that no two writers share a file."""

from pathlib import Path

from pydantic import AwareDatetime, ValidationError

from stoker.schema import Frozen
from stoker_analysis.output import write_output

FOLDER = "baselines"


class Acceptance(Frozen):
    series: str  # for people who open the file
    since: AwareDatetime | None  # earlier runs no longer count
    until: AwareDatetime  # failures up to this time are accepted
    retired: bool = False  # no more runs are expected, but a new one revives the series


def read_acceptances(results: Path, unreadable: list[str]) -> dict[str, Acceptance]:
    found = {}
    for path in sorted((results / FOLDER).glob("*.json")):
        try:
            found[path.stem] = Acceptance.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            unreadable.append(f"{path}: not an accepted baseline. Delete it, and accept the change again")
    return found


def write_acceptance(results: Path, series_id: str, acceptance: Acceptance) -> None:
    write_output(results / FOLDER / f"{series_id}.json", acceptance.model_dump_json(indent=2) + "\n", ".json")
