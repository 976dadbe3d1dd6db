"""Renders a page as one screen of a terminal."""

import textwrap
from itertools import chain

from stoker_analysis.report.blocks import Block, Bullets, Code, Facts, Page, Table, Text
from stoker_analysis.words import printable, shorten

WIDTH = 100
HEIGHT = 36
_CUT = "Cut to fit: the HTML report and --json have the rest."


def _wrap(text: str, first: str = "  ", rest: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text), WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _table(table: Table) -> list[str]:
    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    words = [column for column, numeric in enumerate(table.numeric) if not numeric]  # figures are never cut
    while sum(widths) + 2 * len(widths) > WIDTH and max((widths[column] for column in words), default=0) > 10:
        widths[max(words, key=widths.__getitem__)] -= 1
    aligns = [str.rjust if numeric else str.ljust for numeric in table.numeric]
    return [
        "".join(
            "  " + align(shorten(cell, width), width)
            for cell, width, align in zip(row, widths, aligns, strict=True)
        ).rstrip()
        for row in rows
    ]


def _items(block: Block) -> list[list[str]]:
    """Returns a block's lines, in groups that are shown whole or not at all."""
    match block:
        case Text(text) | Code(text):
            return [_wrap(text)]
        case Bullets(items):
            return [_wrap(item, "  - ", "    ") for item in items]
        case Facts(pairs):
            return [_wrap(f"{name}: {value}", rest="    ") for name, value in pairs.items() if value]
        case Table(rows=rows) if rows:
            heading, first, *rest = _table(block)
            return [[heading, first], *([line] for line in rest)]
    return []


def render_text(page: Page, height: int | None = HEIGHT) -> str:
    """Renders a page. The longest sections are shortened, tables first, until it fits in `height` lines."""
    top = [*_wrap(page.headline, "", ""), "", *_wrap(page.title, "", "  ")]
    top += _wrap(" | ".join(f"{name} {value}" for name, value in page.figures.items()), "", "  ")
    whole = [(each, [item for block in each.screen for item in _items(block)]) for each in page.sections]
    whole = [(section, items) for section, items in whole if items]
    kept = [items[:height] for _, items in whole]
    weights = [2 if isinstance(section.screen[-1], Table) else 1 for section, _ in whole]

    def lines(gap: list[str]) -> list[str]:
        found = list(top)
        for (section, items), shown in zip(whole, kept, strict=True):
            part = f" ({len(shown)} of {len(items):,})" if len(shown) < len(items) else ""
            found += [*gap, printable(section.title) + part, *chain.from_iterable(shown)]
        return found

    if not height or len(lines([""])) <= height:
        return "\n".join(lines([""]))
    while len(lines([])) >= height and (long := [index for index, items in enumerate(kept) if items[1:]]):
        kept[max(long, key=lambda index: weights[index] * sum(map(len, kept[index])))].pop()
    cut = len(lines([])) > height or kept != [items for _, items in whole]
    return "\n".join([*lines([])[: height - 1], _CUT] if cut else lines([]))
