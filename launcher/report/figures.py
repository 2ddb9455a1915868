"""How every figure looks, and how it is saved. Margins are fixed, since a layout pass costs as much as drawing."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ticker import MaxNLocator, NullLocator

from difffl.node.errors import printable

Wording = Callable[[float], str]

WIDTH = 9.6
"""In inches, as all lengths here are."""
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6a51a3", "#333333")
"""Mostly Okabe and Ito's, which the colour-blind can tell apart."""
INK, GREY, PALE, ALARM = "#1c2430", "#8a94a0", "#dfe3e8", "#d62728"

_FONT = "DejaVu Sans"
_STYLE: dict[str, Any] = {
    "font.family": _FONT,
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "legend.frameon": False,
}


def render(draw: Callable[[], Figure]) -> dict[str, bytes]:
    """The figure as PNG and as PDF, by suffix, whatever the user's own matplotlib settings are."""
    png, pdf = BytesIO(), BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw()
        figure.savefig(png, format="png", dpi=150, pil_kwargs={"compress_level": 2})
        figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def new_figure(
    height: float, left: float = 0.85, right: float = 0.25, top: float = 0.4, bottom: float = 0.55
) -> tuple[Figure, Axes]:
    """`height` is that of the axes, inside the margins."""
    total = height + top + bottom
    figure = Figure(figsize=(WIDTH, total))
    return figure, figure.add_axes((left / WIDTH, bottom / total, 1 - (left + right) / WIDTH, height / total))


def add_legend(axes: Axes, entries: Sequence[tuple[Artist, str]], columns: int = 6) -> None:
    """In the top margin, where it hides nothing."""
    handles, labels = zip(*entries, strict=True)
    axes.legend(handles, labels, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.1)


def add_colour_bar(figure: Figure, axes: Axes, colours: ScalarMappable, label: str, wording: Wording) -> None:
    """In a right margin of 1.2 inches."""
    box = axes.get_position()
    height = min(box.height, 2.6 / figure.get_figheight())
    place = figure.add_axes((box.x1 + 0.12 / WIDTH, box.y0 + (box.height - height) / 2, 0.13 / WIDTH, height))
    bar = figure.colorbar(colours, cax=place, label=label)
    place.locator_params(nbins=4)
    word_ticks(place.yaxis, wording)
    if bar.solids:
        bar.solids.set_rasterized(False)  # Or the PDF would be drawn as pixels too.
        bar.solids.set_edgecolor("face")


def word_ticks(axis: Axis, wording: Wording) -> None:
    axis.set_major_formatter(lambda value, _: wording(value))


def legible(text: str, stand_in: str, most: int = 16) -> str:
    """Text for a figure: cut short in the middle, or replaced where the font lacks one of its letters."""
    text = printable(text)
    if not (text.isascii() or all(ord(each) in _letters() for each in text)):
        return stand_in
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


@cache
def _letters() -> frozenset[int]:
    return frozenset(get_font(findfont(_FONT)).get_charmap())


def plain(value: float) -> str:
    return f"{value:.6g}"


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def size(count: float) -> str:
    """Of bytes."""
    power = sum(abs(count) >= 999.5 * 1000**each for each in range(5))
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


_DASHES = ("-", "--", ":", "-.")
_MARKERS = "so^Dv<>p"
"""Hollow and unlike, so that a curve still shows under one that follows it exactly."""
_MOST_MARKERS = 30
_LETTERS_IN_A_ROW = 96


@dataclass(frozen=True)
class Band:
    """A shaded range around a curve."""

    low: Sequence[float]
    high: Sequence[float]
    label: str = ""
    """Its entry in the legend, if it is to have one."""


@dataclass(frozen=True)
class Curve:
    """A labelled line."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    bands: Sequence[Band] = ()
    """The widest first."""


@dataclass(frozen=True)
class Scale:
    """An axis's label, and how its numbers are written."""

    label: str
    wording: Wording = plain
    may_be_logarithmic: bool = False
    """It then is, where the values span more than a factor of 100."""


def draw_curves(curves: Sequence[Curve], x: Scale, y: Scale) -> Figure:
    """A curve's colour goes by its place in `curves`, so pass an empty one to keep two figures' colours alike."""
    labels = [legible(curve.label, f"#{at + 1}", most=44) for at, curve in enumerate(curves)]
    drawn = [(at, curve) for at, curve in enumerate(curves) if len(curve.x)]
    texts = [text for at, curve in drawn for text in (labels[at], *(band.label for band in curve.bands)) if text]
    columns = max(1, _LETTERS_IN_A_ROW // (max(map(len, texts), default=0) + 7))
    figure, axes = new_figure(3.0, left=0.95, top=0.2 + 0.22 * math.ceil(len(texts) / columns))
    entries: list[tuple[Artist, str]] = []
    for at, curve in drawn:
        colour, dashes = COLOURS[at % len(COLOURS)], _DASHES[at // len(COLOURS) % len(_DASHES)]
        [line] = axes.plot(curve.x, curve.y, color=colour, linestyle=dashes)
        if len(drawn) > 1:
            every = math.ceil(len(curve.x) / _MOST_MARKERS)
            line.set(marker=_MARKERS[at % len(_MARKERS)], markersize=4.5, fillstyle="none", markevery=every)
        elif len(curve.x) <= _MOST_MARKERS:
            line.set(marker="o", markersize=3.5)
        entries.append((line, labels[at]))
        for depth, band in enumerate(curve.bands):
            alpha = (0.16 if len(drawn) <= 3 else 0.1) + 0.14 * depth
            width = 8 if len(curve.x) == 1 else 0  # One point has no area.
            area = axes.fill_between(curve.x, band.low, band.high, color=colour, alpha=alpha, linewidth=width)
            entries += [(area, band.label)] if band.label else []
    span = axes.dataLim
    if x.may_be_logarithmic and 0 < 100 * span.x0 < span.x1:
        axes.set_xscale("log")
    else:
        axes.set_xlim(0, (1.03 if span.x0 < span.x1 else 2) * span.x1 if span.x1 > 0 else 1)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    if y.may_be_logarithmic and 0 < 100 * span.y0 < span.y1:
        axes.set_yscale("log")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    for axis, scale in ((axes.xaxis, x), (axes.yaxis, y)):
        axis.set_label_text(scale.label + (" (log scale)" if axis.get_scale() == "log" else ""))
        word_ticks(axis, scale.wording)
        axis.set_minor_locator(NullLocator())
    axes.grid(axis="y")
    if entries:
        add_legend(axes, entries, columns)
    return figure
