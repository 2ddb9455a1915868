"""The weights over time: how a few nodes shared theirs out, and in a large run the spread over all links."""

import math
from functools import partial

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from difffl.launcher.report.figures import COLOURS, PALE, WIDTH, Band, Curve, Scale, draw_curves, new_figure
from difffl.launcher.report.nodes import node_labels
from difffl.launcher.report.page import Chart, Part, Section, Sheet
from difffl.launcher.report.runs import RunHistory
from difffl.launcher.run.results import NodeHistory

_MOST_PANELS = 20
_MOST_POINTS = 250
_TINTS = [tuple(0.3 + 0.7 * channel for channel in to_rgb(colour)) for colour in COLOURS[:7]]
_TITLE, _EPOCHS, _LETTER = 0.3, 0.2, 0.075
"""The room above a panel, below it, and for a letter beside it."""


def weights_section(run: RunHistory, prefix: str) -> Section:
    title = "Weights over time"
    nodes = [each for id, each in run.nodes.items() if run.topology.neighbours(id) and each.lines]
    if not any(line.weights for node in nodes for line in node.lines):
        return Section(title, [])
    parts: list[Part] = []
    caption = "How each node shared out its weight, from 0 to 1, in the last round of each epoch tested."
    if run.topology.algorithm.strategy == "consensus":
        caption += " Under consensus a node weighs its neighbours alone."
    else:
        caption += " Grey is what it gave itself."
    caption += " The other bands are its neighbours, named where there is room."
    shown = nodes
    if len(nodes) > _MOST_PANELS:
        spread = "Every weight that a node gave a neighbour, against what equal shares would give it."
        parts.append(Chart(f"{prefix}weights-spread", spread, partial(_draw_spread, run)))
        shown = sorted(nodes, key=_unevenness, reverse=True)[:_MOST_PANELS]
        caption += f" Of {len(nodes):,} nodes, these {len(shown)} ended with the most uneven weights."
    parts.append(Chart(f"{prefix}weights", caption, partial(_draw_panels, run, shown)))
    rows = (
        (node.id, line.epoch, other, weight)
        for node in nodes
        for line in node.lines
        for other, weight in line.weights.items()
    )
    return Section(title, [*parts, Sheet(f"{prefix}weights", ["node", "epoch", "given_to", "weight"], rows)])


def _unevenness(node: NodeHistory) -> float:
    weights = node.lines[-1].weights.values()
    return sum(abs(weight - 1 / len(weights)) for weight in weights)


def _draw_spread(run: RunHistory) -> Figure:
    ratios: dict[int, list[float]] = {}
    has_own = run.topology.algorithm.strategy != "consensus"
    for id, node in run.nodes.items():
        others = run.topology.neighbours(id)
        for line in node.lines:
            shares = len(others) + has_own
            ratios.setdefault(line.epoch, []).extend(line.weights.get(other, 0) * shares for other in others)
    epochs = sorted(ratios)
    low, lower, median, upper, high = np.array([np.percentile(ratios[e], [5, 25, 50, 75, 95]) for e in epochs]).T
    bands = [Band(low, high, "9 weights in 10"), Band(lower, upper, "middle half")]
    scale = Scale("weight ÷ equal share", lambda ratio: f"{ratio:.4g}×")
    return draw_curves([Curve("median", epochs, median, bands)], Scale("epoch"), scale)


def _draw_panels(run: RunHistory, nodes: list[NodeHistory]) -> Figure:
    """All panels lie in one pair of axes, measured in inches: a pair for each would take ten times as long."""
    place = {id: at for at, id in enumerate(run.nodes)}
    labels = dict(zip(run.nodes, node_labels(run), strict=True))
    longest = max(map(len, labels.values()))
    columns = len(nodes) if len(nodes) <= 3 else 2 if len(nodes) == 4 else 3 if len(nodes) <= 9 or longest > 6 else 4
    tall = 1.5 if len(nodes) <= 9 else 1.0
    across, down = (WIDTH - 0.2) / columns, tall + _TITLE + _EPOCHS
    wide = across - 0.3 - _LETTER * max(longest, 3)
    height = down * math.ceil(len(nodes) / columns)
    figure, axes = new_figure(height, left=0.1, right=0.1, top=0, bottom=0.1)
    axes.set(xlim=(0, WIDTH - 0.2), ylim=(-height, 0))
    axes.set_axis_off()
    areas, colours = [], []
    for at, node in enumerate(nodes):
        left, bottom = at % columns * across, -(at // columns + 1) * down + _EPOCHS
        lines = [*node.lines[: -1 : math.ceil(len(node.lines) / _MOST_POINTS)], node.lines[-1]]
        first, last = lines[0].epoch, lines[-1].epoch
        lines *= 2 if first == last else 1
        epochs = [line.epoch for line in lines]
        x = np.interp(epochs, (first, last), (left, left + wide)) if last > first else np.array([left, left + wide])
        floor, free_from = np.full(len(lines), bottom), -math.inf
        for order, id in enumerate([node.id, *run.topology.neighbours(node.id)]):
            weights = np.array([line.weights.get(id, 0) for line in lines]).clip(0, 1)
            ceiling = np.minimum(floor + tall * weights, bottom + tall)
            areas.append(np.column_stack([np.append(x, x[::-1]), np.append(floor, ceiling[::-1])]))
            # Where there are tints enough, a node keeps its own in every panel.
            tint = place[id] if len(place) <= len(_TINTS) else (order - 1) % len(_TINTS)
            colours.append(_TINTS[tint] if order else to_rgb(PALE))
            if weights[-1] >= 0.05 and (middle := (floor[-1] + ceiling[-1]) / 2) >= free_from:
                axes.text(left + wide + 0.04, middle, labels[id] if order else "self", size=8, va="center")
                free_from = middle + 0.11
            floor = ceiling
        axes.text(left, bottom + tall + 0.05, f"node {labels[node.id]}", weight="bold", size=9)
        axes.text(left, bottom - 0.14, f"epoch {first}", size=7.5, color="#525d6b")
        if last > first:
            axes.text(left + wide, bottom - 0.14, str(last), size=7.5, color="#525d6b", ha="right")
    axes.add_collection(PolyCollection(areas, facecolors=colours, edgecolors="face", linewidths=0.2), autolim=False)
    return figure
