"""Curves, each with bands around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from difffl.launcher.report.figures import COLOURS, Wording, add_legend, legible, new_figure, plain, word_ticks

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
