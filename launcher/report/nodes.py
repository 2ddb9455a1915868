"""The nodes side by side: their classes, their time, and a table of them."""

import math
from collections import Counter
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from difffl.launcher.report.figures import COLOURS, PALE, add_colour_bar, add_legend, legible, new_figure, plain, size
from difffl.launcher.report.page import Cell, Chart, Part, Section, Sheet, Table
from difffl.launcher.report.runs import RunHistory, score_of
from difffl.node.learning.summaries import score_text

_ACTIVITIES = {"training": "training", "exchanging": "waiting", "testing": "testing", "saving": "saving"}
_MOST_TICKS = 40
_MOST_CELLS_WRITTEN_IN = 80
_LETTER = 0.075


def node_labels(run: RunHistory) -> list[str]:
    """What figures call the nodes: a number stands for an id that cannot be drawn, or told apart when cut short."""
    short = [legible(id, "", most=14) for id in run.nodes]
    uses = Counter(short)
    return [label if label and uses[label] == 1 else f"#{at}" for at, label in enumerate(short, 1)]


def classes_section(run: RunHistory, prefix: str) -> Section:
    shards = {id: node.record.classes for id, node in run.nodes.items() if node.record and node.record.classes}
    if not shards:
        return Section("Classes", [])
    caption = "How many training samples of each class a node was given. White is none."
    caption += " Grey nodes left no record of theirs." if len(shards) < len(run.nodes) else ""
    rows = [(id, _class_name(run, label), count) for id, each in shards.items() for label, count in each.items()]
    chart = Chart(f"{prefix}classes", caption, partial(_draw_classes, run, shards))
    return Section("Classes", [chart, Sheet(f"{prefix}classes", ["node", "class", "samples"], rows)])


def time_section(run: RunHistory, prefix: str) -> Section:
    seconds = {id: _seconds(node.last.seconds) for id, node in run.nodes.items() if node.last}
    totals = np.sum(list(seconds.values()), axis=0)
    if not totals.sum() > 0:
        return Section("Time", [])
    names = list(_ACTIVITIES.values())
    shares = ", ".join(f"{total / totals.sum():.0%} {name}" for name, total in zip(names, totals, strict=True))
    caption = f"Wall time up to each node's last test: {shares}. Waiting includes sending and combining."
    caption += " The nodes that wait least are those that the others wait for." if run.exchanges else ""
    rows: list[list[Cell]] = [[id, *each] for id, each in seconds.items()]
    sheet = Sheet(f"{prefix}time", ["node", *(f"seconds_{name}" for name in names)], rows)
    return Section("Time", [Chart(f"{prefix}time", caption, partial(_draw_time, run, seconds)), sheet])


def nodes_section(run: RunHistory, prefix: str) -> Section:
    shown, numbers = [], []
    for (id, node), label in zip(run.nodes.items(), node_labels(run), strict=True):
        status, scores = run.status_of(node), [score_of(node.last, name) for name in run.scores]
        epoch, samples = node.last.epoch if node.last else None, node.record.samples if node.record else None
        counts = [epoch, node.rounds, samples, len(run.topology.neighbours(id))]
        numbers.append([id, status, *scores, *counts, node.bytes_sent])
        name = f"{id} ({label} in the figures)" if label.startswith("#") and label != id else id
        texts = [*map(score_text, run.scores, scores), *("-" if each is None else f"{each:,}" for each in counts)]
        shown.append([name, status, *texts, size(node.bytes_sent)])
    columns = ["node", "status", *run.scores, "epoch", "rounds", "samples", "neighbours"]
    history = (
        (id, line.epoch, line.round, *(score_of(line, name) for name in run.scores), line.bytes_sent)
        for id, node in run.nodes.items()
        for line in node.lines
    )
    parts: list[Part] = [
        Table([*columns, "sent"], shown, numeric=range(2, len(columns) + 1)),
        Sheet(f"{prefix}nodes", [*columns, "bytes_sent"], numbers),
        Sheet(f"{prefix}node-epochs", ["node", "epoch", "round", *run.scores, "bytes_sent"], history),
    ]
    return Section("Nodes", parts)


def _seconds(totals: dict[str, float]) -> list[float]:
    return [totals.get(activity, 0) for activity in _ACTIVITIES]


def _class_name(run: RunHistory, label: int) -> str:
    names = run.topology.data.labels or ()
    return names[label] if 0 <= label < len(names) else str(label)


def _figure_of_nodes(run: RunHistory, height: float, left: float, top: float) -> tuple[Figure, Axes]:
    """Node i lies between i and i + 1 along the bottom."""
    labels = node_labels(run)
    step = 1 if len(labels) <= _MOST_TICKS else math.ceil(len(labels) / 20)
    ticks = range(step - 1, len(labels), step)
    longest = _LETTER * max(len(labels[at]) for at in ticks)
    is_upright = len(ticks) * (longest + 0.08) > 8.4 - left
    figure, axes = new_figure(height, left, right=1.2, top=top, bottom=0.4 + (longest if is_upright else 0.15))
    axes.set_xticks([at + 0.5 for at in ticks], [labels[at] for at in ticks], rotation=90 * is_upright, size=9)
    axes.set(xlim=(0, len(labels)), xlabel="node" if step == 1 else f"node (one in {step} is named)")
    return figure, axes


def _draw_classes(run: RunHistory, shards: dict[str, dict[int, int]]) -> Figure:
    labels = sorted({label for each in shards.values() for label in each})
    row = {label: at for at, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(run.nodes)))
    ticks = range(0, len(labels), math.ceil(len(labels) / 20))
    names = [legible(_class_name(run, labels[at]), str(labels[at])) for at in ticks]
    height, left = min(max(0.24 * len(labels), 1.4), 4.5), max(0.85, 0.5 + _LETTER * max(map(len, names)))
    figure, axes = _figure_of_nodes(run, height, left, top=0.15)
    for at, id in enumerate(run.nodes):
        for label, count in shards.get(id, {}).items():
            counts[row[label], at] = count
    if unknown := [(at, 1) for at, id in enumerate(run.nodes) if id not in shards]:
        axes.broken_barh(unknown, (0, len(labels)), color=PALE, linewidth=0)
    # One sample is already tinted, so that it differs from none.
    shades = LinearSegmentedColormap.from_list("counts", ["#dcebf7", "#4a98c9", "#08306b"], N=64)
    cells = axes.pcolormesh(np.ma.masked_equal(counts, 0), cmap=shades, vmin=0, rasterized=counts.size > 5000)
    if counts.size <= _MOST_CELLS_WRITTEN_IN:
        for y, x in np.argwhere(counts):
            ink = "white" if counts[y, x] > counts.max() / 2 else "black"
            axes.text(x + 0.5, y + 0.5, f"{counts[y, x]:,.0f}", ha="center", va="center", size=8, color=ink)
    axes.set_yticks([at + 0.5 for at in ticks], names, size=9)
    axes.set(ylim=(len(labels), 0), ylabel="class")
    add_colour_bar(figure, axes, cells, "samples", plain)
    return figure


def _draw_time(run: RunHistory, seconds: dict[str, list[float]]) -> Figure:
    figure, axes = _figure_of_nodes(run, 2.4, left=0.85, top=0.4)
    spent = np.array([seconds.get(id, _seconds({})) for id in run.nodes])
    longest = spent.sum(axis=1).max()
    unit, length = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 600 else ("seconds", 1)
    gap = 0.12 if len(spent) <= 100 else 0
    x = np.arange(len(spent))[:, None] + [gap, 1 - gap, 1 - gap, gap]
    floor = np.zeros(len(spent))
    legend: list[tuple[Artist, str]] = []
    # Waiting goes on top, where it does not hide how much work each node did.
    for at, colour in ((0, COLOURS[0]), (2, COLOURS[1]), (3, COLOURS[2]), (1, "#c5ccd4")):
        ceiling = floor + spent[:, at] / length
        corners = np.stack([x, np.column_stack([floor, floor, ceiling, ceiling])], axis=2)
        bars = PolyCollection(list(corners), facecolors=colour, linewidths=0, antialiaseds=bool(gap))
        legend.append((axes.add_collection(bars, autolim=False), [*_ACTIVITIES.values()][at]))
        floor = ceiling
    axes.set(ylim=(0, 1.03 * longest / length), ylabel=unit)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")
    add_legend(axes, legend)
    return figure
