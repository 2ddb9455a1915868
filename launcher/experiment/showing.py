"""An experiment's summary on the terminal, and as a page with its figures and numbers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure

from difffl.launcher.experiment.plan import Experiment
from difffl.launcher.experiment.summary import Estimate, Point, Summary, Variant
from difffl.launcher.report.background import PAGE
from difffl.launcher.report.figures import GREY, Band, Curve, Scale, draw_curves, size
from difffl.launcher.report.page import Cell, Chart, Part, Section, Sheet, Table
from difffl.launcher.report.publishing import publish
from difffl.launcher.report.scores import score_scale
from difffl.launcher.run.display import new_table, plain_console
from difffl.node.config.values import shown
from difffl.node.learning.summaries import score_text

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


def table(summary: Summary) -> Table:
    columns = ["variant", "runs", f"final {summary.score}", "against the first", "bytes a node"]
    if summary.target is not None:
        target = score_text(summary.score, summary.target)
        columns += [f"rounds to {target}", f"bytes to {target}"]
    rows = [_row(summary, variant)[: len(columns)] for variant in summary.variants]
    return Table(columns, rows, numeric=range(2, len(columns)))


def notes(experiment: Experiment, summary: Summary) -> Iterator[str]:
    """Why a column is empty."""
    first, *others = summary.variants
    if others and not first.finals:
        yield f'No variant is compared with "{first.name}", the first, since none of its runs reached the last round.'
    if experiment.target is not None and not summary.direction:
        remedy = 'Set "better" to "higher" or "lower" in the experiment\'s file'
        yield f"There is no target, since it is not known which way {summary.score} improves. {remedy}."
    elif experiment.target is not None and summary.target is None:
        yield f'There is no target, since no run of "{experiment.target}" reached the last round.'


def errors(summary: Summary) -> list[Table]:
    runs = ((variant.name, run) for variant in summary.variants for run in variant.attempts)
    rows = [(name, str(run.seed), run.error) for name, run in runs if run.error]
    return [Table(["variant", "seed", "error"], rows)] if rows else []


def changes(experiment: Experiment) -> Table:
    rows = [
        (name, "\n".join(f"{key} = {shown(value)}" for key, value in settings.items()) or "none")
        for name, settings in experiment.changes.items()
    ]
    return Table(["variant", "changes to the base"], rows)


def sheets(summary: Summary) -> list[Sheet]:
    reached = ["rounds_to_target", "bytes_to_target"]
    final = ["variant", "runs", "score", "final", "margin", "difference", "difference_margin", "target"]
    point = ["epoch", "round", "bytes_per_node"]
    return [
        Sheet("summary", [*final, *reached], _finals(summary)),
        Sheet("curves", ["variant", *point, "mean", "margin"], _curves(summary)),
        Sheet("runs", ["variant", "seed", "status", "missed_rounds", "final", *reached], _runs(summary)),
        Sheet("run-epochs", ["variant", "seed", *point, summary.score], _run_epochs(summary)),
    ]


def _row(summary: Summary, variant: Variant) -> list[str]:
    statuses = Counter(each.status for each in variant.attempts)
    runs = ", ".join(f"{count} {status}" for status, count in statuses.items())
    if not (curve := variant.curve):
        return [variant.name, runs, *["-"] * 5]
    first, reached = summary.variants[0], summary.first_at_target(curve)
    lead = variant.lead_over(first) if variant is not first else None
    return [
        variant.name,
        runs,
        _worded(summary.score, curve[-1].score),
        _worded(summary.score, lead, is_difference=True) if lead else "-",
        size(curve[-1].bytes_per_node),
        *((str(reached.round), size(reached.bytes_per_node)) if reached else ("not reached", "-")),
    ]


def _worded(score: str, value: Estimate, is_difference: bool = False) -> str:
    factor, form, unit = (100, ".2f", "%") if score == "accuracy" else (1, ".4g", "")
    mean = f"{factor * value.mean:+{form}}" if is_difference else f"{factor * value.mean:{form}}{unit}"
    return mean if value.margin is None else f"{mean} ± {factor * value.margin:{form}}"


def _reaching(summary: Summary, curve: list[Point]) -> tuple[Cell, Cell]:
    point = summary.first_at_target(curve)
    return (point.round, point.bytes_per_node) if point else (None, None)


def _finals(summary: Summary) -> Iterator[list[Cell]]:
    for each in summary.variants:
        curve, unknown = each.curve, (None, None)
        final, lead = curve[-1].score if curve else unknown, each.lead_over(summary.variants[0]) or unknown
        yield [each.name, len(each.finals), summary.score, *final, *lead, summary.target, *_reaching(summary, curve)]


def _curves(summary: Summary) -> Iterator[list[Cell]]:
    for each in summary.variants:
        for point in each.curve:
            yield [each.name, point.epoch, point.round, point.bytes_per_node, point.score.mean, point.score.margin]


def _runs(summary: Summary) -> Iterator[list[Cell]]:
    for variant in summary.variants:
        finals = variant.finals
        for run in variant.attempts:
            reaching = _reaching(summary, run.curve)
            yield [variant.name, run.seed, run.status, run.missed_rounds, finals.get(run.seed), *reaching]


def _run_epochs(summary: Summary) -> Iterator[list[Cell]]:
    for variant in summary.variants:
        for run in variant.attempts:
            for point in run.curve:
                yield [variant.name, run.seed, point.epoch, point.round, point.bytes_per_node, point.score.mean]
