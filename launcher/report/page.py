"""A page of sections, as plain values, and as one HTML file that needs no other."""

from base64 import b64encode
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, StrictUndefined

from difffl.launcher.report.sheets import Sheet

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
