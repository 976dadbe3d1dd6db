"""Renders the JSON's figures as CSV, with a row for each record and one for Darshan logs that belong to no run."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker_analysis.words import printable


def _cells(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _cells(each, f"{name}.{key}" if name else key)
    elif name == "epochs":
        yield from _cells(dict(enumerate(value, 1)), name)
    elif not isinstance(value, list):
        yield name, value
    elif value and all(isinstance(each, str) for each in value):
        yield name, " | ".join(value)


def _text(value: Any) -> Any:
    """Prepares a cell. Text that starts like a formula gets a leading quote, or a spreadsheet would run it."""
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def render_csv(figures: Sequence[Mapping[str, Any]]) -> str:
    """Returns CSV, with nested keys joined by dots. Series, such as the timeline and the ranks, are left out."""
    rows = [{_text(name): _text(value) for name, value in _cells(each)} for each in figures]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
