"""A page of sections as plain values, as one HTML file that needs no other, and its numbers as CSV files."""

import csv
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, StrictUndefined

Cell = str | float | None

_STARTS_A_FORMULA = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Sheet:
    """Numbers to be saved as a CSV file."""

    name: str
    """The stem of its file."""
    columns: Sequence[str]
    rows: Iterable[Sequence[Cell]]
    """Read once."""


def write_csv(file: Path, sheet: Sheet) -> None:
    """Text is quoted and numbers are not. Excel takes a file for UTF-8 only if it has a byte-order mark."""
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as opened:
        writer = csv.writer(opened, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, sheet.columns))
        writer.writerows(map(_inert, row) for row in sheet.rows)


def _inert(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_STARTS_A_FORMULA) else cell


if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIGNATURE = '<!doctype html>\n<meta name="generator" content="difffl">\n'
"""How a page of ours begins."""


@dataclass(frozen=True)
class Chart:
    """A figure with its caption."""

    name: str
    """The stem of its PNG and its PDF."""
    caption: str
    draw: Callable[[], "Figure"]
    """Called once, perhaps in another process."""


@dataclass(frozen=True)
class Table:
    """Rows of text under headings."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[int] = ()
    """The columns to align on the right."""


@dataclass(frozen=True)
class Facts:
    """A few headline values, each under its name."""

    values: dict[str, str]


@dataclass(frozen=True)
class Section:
    """Text among its parts is a paragraph. A section with no parts is left out."""

    title: str
    parts: Sequence["Part"]
    is_folded: bool = False

    def walk(self) -> Iterator["Part"]:
        for part in self.parts:
            yield from part.walk() if isinstance(part, Section) else [part]


Part = str | Facts | Chart | Table | Sheet | Section


def page_html(page: Section, folder: Path) -> str:
    """`folder` holds the charts, already drawn."""

    def embedded(chart: Chart) -> str:
        return b64encode((folder / f"{chart.name}.png").read_bytes()).decode()

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"embedded": embedded, "kind": lambda part: type(part).__name__}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return SIGNATURE + template.render(page=page, folder=folder.name)
