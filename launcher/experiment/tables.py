"""An experiment's summary as a table to read, and as sheets of numbers."""

from collections import Counter
from collections.abc import Iterator

from difffl.launcher.experiment.plan import Experiment
from difffl.launcher.experiment.summary import Estimate, Point, Summary, Variant
from difffl.launcher.report.figures import size
from difffl.launcher.report.page import Cell, Sheet, Table
from difffl.node.config.values import shown
from difffl.node.learning.summaries import score_text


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
