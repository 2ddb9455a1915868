"""An experiment's summary on the terminal, and as a page with its figures."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from difffl.launcher.display import new_table, plain_console
from difffl.launcher.experiment.plan import Experiment
from difffl.launcher.experiment.summary import Point, Summary, Variant
from difffl.launcher.experiment.tables import sheets, table
from difffl.launcher.report.background import PAGE
from difffl.launcher.report.curves import Band, Curve, Scale, draw_curves
from difffl.launcher.report.figures import size
from difffl.launcher.report.page import Chart, Part, Section
from difffl.launcher.report.publishing import publish
from difffl.launcher.report.scores import score_scale

_CLOSE = 0.06
"""How far below the leading variants' final accuracies the close-up reaches."""
_METHOD = (
    "A run's score is the mean over its honest nodes. Each figure is the mean over the runs that reached their last "
    "round, ± its 95% confidence interval. Variants are compared with the first seed by seed. A target is reached at "
    "the first test at which the mean curve has reached it."
)


def show_table(summary: Summary) -> None:
    shown = table(summary)
    printed = new_table(*shown.columns[:2], numeric=shown.columns[2:])
    for row in shown.rows:
        printed.add_row(*row)
    plain_console().print(printed)


def write_page(experiment: Experiment, summary: Summary) -> Path:
    parts: list[Part] = [table(summary), _METHOD, *_charts(summary), *sheets(summary)]
    publish(Section(experiment.file.stem, parts), file := experiment.folder / PAGE)
    return file


def _charts(summary: Summary) -> Iterator[Chart]:
    y, curves = score_scale(summary.score), [variant.curve for variant in summary.variants]
    if not any(curves):
        return
    by_epoch = [_curve(*each, lambda point: point.epoch) for each in zip(summary.variants, curves, strict=True)]
    draw = partial(draw_curves, by_epoch, Scale("epoch"), y)
    yield Chart("by-epoch", "The mean over seeds, in its 95% confidence band.", draw)
    if summary.score == "accuracy" and (span := _close_up(curves)):
        yield Chart("close-up", "The same, close to the variants that end highest.", partial(_within, draw, *span))
    sending = [curve if curve and curve[-1].bytes_per_node else [] for curve in curves]
    if any(sending):
        by_bytes = [_curve(*each, lambda p: p.bytes_per_node) for each in zip(summary.variants, sending, strict=True)]
        draw = partial(draw_curves, by_bytes, Scale("bytes sent per node", size, may_be_logarithmic=True), y)
        yield Chart("by-bytes", "Against the bytes that a node had sent over all its links, on average.", draw)


def _curve(variant: Variant, points: list[Point], x: Callable[[Point], float]) -> Curve:
    means, margins = [each.score.mean for each in points], [each.score.margin or 0 for each in points]
    low, high = ([mean + sign * margin for mean, margin in zip(means, margins, strict=True)] for sign in (-1, 1))
    return Curve(variant.name, [x(each) for each in points], means, [Band(low, high)] if any(margins) else [])


def _close_up(curves: list[list[Point]]) -> tuple[float, float] | None:
    """None where it would show little more than the whole figure does."""
    means = [point.score.mean for curve in curves for point in curve]
    finals = [curve[-1].score.mean for curve in curves if curve]
    bottom = min(final for final in finals if final > max(finals) - 2 * _CLOSE) - _CLOSE
    top = max(means) + _CLOSE / 10
    return (bottom, top) if top - min(means) > 2 * (top - bottom) and max(map(len, curves)) > 1 else None


def _within(draw: Callable[[], Figure], bottom: float, top: float) -> Figure:
    figure = draw()
    figure.axes[0].set_ylim(bottom, top)
    return figure
