"""An experiment's summary on the terminal, and as a page with its figures."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from difffl.launcher.experiment.plan import Experiment
from difffl.launcher.experiment.summary import Point, Summary
from difffl.launcher.experiment.tables import changes, errors, notes, sheets, table
from difffl.launcher.report.background import PAGE
from difffl.launcher.report.curves import Band, Curve, Scale, draw_curves
from difffl.launcher.report.figures import GREY, size
from difffl.launcher.report.page import Chart, Part, Section
from difffl.launcher.report.publishing import publish
from difffl.launcher.report.scores import score_scale
from difffl.launcher.run.display import new_table, plain_console

Span = tuple[float, float]

_CLOSE = 0.06
"""How far below the leading variants' final accuracies the close-up reaches."""
_METHOD = (
    "A run's score is the mean over its honest nodes. Each figure is the mean over the runs that reached their last "
    "round, ± its 95% confidence interval. Variants are compared with the first seed by seed. A target is reached at "
    "the first test at which the mean curve has reached it."
)


def show_table(experiment: Experiment, summary: Summary) -> None:
    shown = table(summary)
    printed = new_table(*shown.columns[:2], numeric=shown.columns[2:])
    for row in shown.rows:
        printed.add_row(*row)
    for each in (printed, *notes(experiment, summary)):
        plain_console().print(each)


def write_page(experiment: Experiment, summary: Summary) -> Path:
    parts: list[Part] = [table(summary), *notes(experiment, summary), _METHOD, *_charts(summary)]
    parts += [Section("Errors", errors(summary)), Section("Variants", [changes(experiment)])]
    parts.append(Section("The numbers", sheets(summary)))
    publish(Section(experiment.file.stem, parts), file := experiment.folder / PAGE)
    return file


def _charts(summary: Summary) -> Iterator[Chart]:
    curves = [variant.curve for variant in summary.variants]
    if not any(curves):
        return
    caption = "The mean over seeds, in its 95% confidence band."
    caption += "" if summary.target is None else " The dotted line is the target."
    by_epoch = partial(_draw, summary, curves, Scale("epoch"), lambda point: point.epoch)
    yield Chart("by-epoch", caption, by_epoch)
    if summary.score == "accuracy" and (span := _close_up(curves)):
        yield Chart("close-up", "The same, enlarged where the highest variants end.", partial(by_epoch, span))
    sending = [curve if curve and curve[-1].bytes_per_node else [] for curve in curves]
    if any(sending):
        x = Scale("bytes sent per node", size, may_be_logarithmic=True)
        by_bytes = partial(_draw, summary, sending, x, lambda point: point.bytes_per_node)
        yield Chart("by-bytes", "Against the bytes that a node had sent over all its links, on average.", by_bytes)


def _draw(
    summary: Summary, curves: list[list[Point]], scale: Scale, x: Callable[[Point], float], span: Span | None = None
) -> Figure:
    drawn = [_curve(variant.name, points, x) for variant, points in zip(summary.variants, curves, strict=True)]
    figure = draw_curves(drawn, scale, score_scale(summary.score))
    axes = figure.axes[0]
    if summary.target is not None:
        axes.axhline(summary.target, color=GREY, linestyle=":", linewidth=1)
    axes.set_ylim(span or _around_the_means(summary, curves, axes.get_ylim()))
    return figure


def _curve(name: str, points: list[Point], x: Callable[[Point], float]) -> Curve:
    means, margins = [each.score.mean for each in points], [each.score.margin or 0 for each in points]
    low, high = ([mean + sign * margin for mean, margin in zip(means, margins, strict=True)] for sign in (-1, 1))
    return Curve(name, [x(each) for each in points], means, [Band(low, high)] if any(margins) else [])


def _around_the_means(summary: Summary, curves: list[list[Point]], whole: Span) -> Span:
    """With few seeds the bands are wide enough to flatten the curves, and reach scores that cannot be."""
    shown = [point.score.mean for curve in curves for point in curve]
    shown += [] if summary.target is None else [summary.target]
    room = (max(shown) - min(shown)) / 4 or math.inf
    bottom, top = max(whole[0], min(shown) - room), min(whole[1], max(shown) + room)
    bottom = max(bottom, min(shown) / 2) if min(shown) > 0 else bottom
    return bottom, min(top, 1.005) if summary.score == "accuracy" else top


def _close_up(curves: list[list[Point]]) -> Span | None:
    """None where it would show little more than the whole figure does, or one variant of several."""
    means = [point.score.mean for curve in curves for point in curve]
    finals = [curve[-1].score.mean for curve in curves if curve]
    leading = [final for final in finals if final > max(finals) - 2 * _CLOSE]
    bottom, top = min(leading) - _CLOSE, max(means) + _CLOSE / 10
    is_telling = top - min(means) > 2 * (top - bottom) and len(leading) >= min(2, len(finals))
    return (bottom, top) if is_telling else None
