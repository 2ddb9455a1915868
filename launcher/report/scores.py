"""The score by epoch and against bytes sent, of one run or of several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import numpy as np

from difffl.launcher.report.figures import Band, Curve, Scale, draw_curves, legible, percent, plain, size
from difffl.launcher.report.page import Cell, Chart, Part, Section, Sheet
from difffl.launcher.report.runs import RunHistory, score_of
from difffl.node.errors import listing

_FEWEST_FOR_QUARTILES = 8


@dataclass(frozen=True)
class Spread:
    """One score in one epoch, over the nodes that have it."""

    epoch: int
    nodes: int
    bytes_per_node: float
    mean: float
    lowest: float
    lower_quartile: float
    upper_quartile: float
    highest: float


def spreads(run: RunHistory, score: str) -> list[Spread]:
    found = []
    for epoch, lines in run.by_epoch.items():
        if values := [value for line in lines if (value := score_of(line, score)) is not None]:
            quantiles = np.quantile(values, [0, 0.25, 0.75, 1]).tolist()
            sent = fmean(line.bytes_sent for line in lines)
            found.append(Spread(epoch, len(values), sent, fmean(values), *quantiles))
    return found


def score_scale(score: str) -> Scale:
    return Scale(score, percent) if score == "accuracy" else Scale(legible(score, "score", 30), plain, True)


def score_sections(runs: Sequence[RunHistory], score: str) -> list[Section]:
    title = score.capitalize() if score in ("accuracy", "loss") else score
    points = [spreads(run, score) for run in runs]
    if not any(points):
        is_tested = any(run.by_epoch for run in runs)
        return [Section(title, ["No test gave a finite score." if is_tested else "No node has tested its model yet."])]

    def chart(name: str, caption: str, x: Scale, curves: list[Curve]) -> Chart:
        return Chart(name, caption, partial(draw_curves, curves, x, score_scale(score)))

    labels = [run.name for run in runs] if len(runs) > 1 else [""]
    caption = f"Each node's {score} on its test set, after combining."
    if len(runs) > 1:
        caption += " A line is the mean over a run's nodes, and its band runs from the lowest to the highest."
    if any(len({point.nodes for point in each}) > 1 for each in points):
        caption += " Some epochs were tested by fewer nodes than others, which can make the mean jump."
    curves = [_curve(label, [p.epoch for p in each], each) for label, each in zip(labels, points, strict=True)]
    columns = ["run", "score", *Spread.__annotations__]
    by_epoch: list[Part] = [chart("by-epoch", caption, Scale("epoch"), curves), Sheet("epochs", columns, _rows(runs))]

    sending = [each if any(point.bytes_per_node for point in each) else [] for each in points]
    by_bytes: list[Part] = []
    if any(sending):
        caption = "The same against the bytes that a node had sent over all its links, on average."
        if silent := [run.name for run, each in zip(runs, sending, strict=True) if not each]:
            caption += f" Not shown, with no bytes on record: {listing(silent)}."
        curves = [_curve(at, [p.bytes_per_node for p in each], each) for at, each in zip(labels, sending, strict=True)]
        by_bytes = [chart("by-bytes", caption, Scale("bytes sent per node", size, len(runs) > 1), curves)]
    return [Section(f"{title} by epoch", by_epoch), Section(f"{title} against bytes sent", by_bytes)]


def _curve(label: str, x: Sequence[float], points: Sequence[Spread]) -> Curve:
    """A run that is shown alone has no label, and room in the legend for its bands."""
    nodes, bands = max((point.nodes for point in points), default=0), []
    if nodes > 1:
        name = "" if label else "lowest to highest node"
        bands.append(Band([p.lowest for p in points], [p.highest for p in points], name))
    if nodes >= _FEWEST_FOR_QUARTILES and not label:
        bands.append(Band([p.lower_quartile for p in points], [p.upper_quartile for p in points], "middle half"))
    label = label or (f"mean of {nodes:,} nodes" if nodes > 1 else "one node")
    return Curve(label, x, [point.mean for point in points], bands)


def _rows(runs: Sequence[RunHistory]) -> Iterator[list[Cell]]:
    for run in runs:
        for score in run.scores:
            yield from ([run.name, score, *vars(point).values()] for point in spreads(run, score))
