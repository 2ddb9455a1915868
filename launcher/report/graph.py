"""The graph, with each node's last score and each link's last weights."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from difffl.launcher.report.figures import ALARM, GREY, INK, PALE, WIDTH, add_colour_bar, add_legend, new_figure
from difffl.launcher.report.nodes import node_labels
from difffl.launcher.report.page import Chart, Section
from difffl.launcher.report.runs import RunHistory, score_of
from difffl.launcher.report.scores import score_scale

Points = NDArray[np.complex128]
"""x + iy for each node."""
_MOST_LABELLED = 40
_NAMED_AMONG_MANY = 5
_LINK = "#66727f"
_PLATE = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1}


def graph_section(run: RunHistory, prefix: str) -> Section:
    if run.topology.is_pooled:
        return Section("The graph", [])
    caption = f"Colour is a node's {run.score} at its last test."
    if any(score_of(node.last, run.score) is None for node in run.nodes.values()):
        caption += " A white node has none."
    if len(run.nodes) > _MOST_LABELLED and run.scores:
        caption += " The nodes furthest from the median are named."
    if any(node.last and node.last.weights for node in run.nodes.values()) and run.exchanges:
        caption += " A link has two weights: the half that touches a node is as thick as the weight that this node"
        caption += " last gave to the one at the far end."
    elif not run.exchanges:
        caption += " Nothing crosses the links in this run."
    return Section("The graph", [Chart(f"{prefix}graph", caption, partial(_draw, run))])


def _draw(run: RunHistory) -> Figure:
    count, place = len(run.nodes), {id: at for at, id in enumerate(run.nodes)}
    is_labelled = count <= _MOST_LABELLED
    neighbours = [[place[other] for other in run.topology.adjacency[id]] for id in run.nodes]
    labels = node_labels(run)
    is_inside = max(map(len, labels)) <= 4
    width, room = WIDTH - 1.3, 2.2 if count <= 6 else 4.2 if count <= 24 and is_inside else 6.4
    points = positions(neighbours, width - 1.2, room, gap=0.78 if is_labelled else 0.17 if count <= 250 else 0)
    height = max(float(np.ptp(points.imag)) + 1.0, 2.0)
    figure, axes = new_figure(height, left=0.1, right=1.2, bottom=0.05)
    axes.set(xlim=(-width / 2, width / 2), ylim=(-height / 2, height / 2))
    axes.set_axis_off()
    legend = _draw_links(axes, run, points, place)

    scores = np.array([score_of(node.last, run.score) for node in run.nodes.values()], dtype=float)
    known, colours = np.isfinite(scores), np.ones((count, 4))
    if known.any():
        low, high = scores[known].min(), scores[known].max()
        # A hair's difference between nodes must not look like a gulf.
        margin = max(0, (0.01 if run.score == "accuracy" else abs(high) / 100 or 1) - (high - low))
        low, high = (low - margin, high) if low - margin >= 0 else (low, high + margin)
        shades, scale = ScalarMappable(Normalize(low, high), "viridis"), score_scale(run.score)
        colours[known] = shades.to_rgba(scores[known])
        add_colour_bar(figure, axes, shades, scale.label, scale.wording)
    diameter = 34 if is_labelled else max(3.0, 135 / count**0.5)
    has_failed = [run.status_of(node) == "failed" for node in run.nodes.values()]
    rims = [ALARM if failed else GREY for failed in has_failed]
    rim_widths = [2.5 if failed else 0.6 if count <= 250 else 0.2 for failed in has_failed]
    axes.scatter(points.real, points.imag, diameter**2, colours, edgecolors=rims, linewidths=rim_widths, zorder=3)
    if any(has_failed):
        legend.append((Line2D([], [], linestyle="", marker="o", color=ALARM, fillstyle="none", mew=2), "failed"))
    if legend:
        add_legend(axes, legend)

    if is_labelled:
        for label, point, score, colour in zip(labels, points, scores, colours, strict=True):
            ink = "white" if colour[:3] @ (0.3, 0.6, 0.1) < 0.52 else INK
            value = "" if np.isnan(score) else f"{score:.1%}" if run.score == "accuracy" else f"{score:.3g}"
            write = partial(axes.text, point.real, ha="center", va="center")
            write(point.imag - 0.07 * is_inside, value, color=ink, size=7.5 if len(value) <= 6 else 6)
            if is_inside:
                write(point.imag + 0.08 * bool(value), label, color=ink, size=9, weight="bold")
            else:
                write(point.imag + math.copysign(0.34, point.imag), label, size=9 if count <= 12 else 7.5, bbox=_PLATE)
    elif known.any():
        for at in np.argsort(-abs(scores - np.median(scores[known])))[: min(_NAMED_AMONG_MANY, known.sum())]:
            spot = (points[at].real, points[at].imag)
            arrow = {"arrowstyle": "-", "color": INK, "linewidth": 0.7, "shrinkA": 0}
            axes.annotate(labels[at], spot, (spot[0], spot[1] + 0.2), ha="center", bbox=_PLATE, arrowprops=arrow)
    return figure


def _draw_links(axes: Axes, run: RunHistory, points: Points, place: dict[str, int]) -> list[tuple[Artist, str]]:
    """Returns their entries for the legend."""
    halves, given = [], []
    for id, node in run.nodes.items():
        last = node.last.weights or None if node.last and run.topology.neighbours(id) else None
        for other in run.topology.adjacency[id]:
            start, middle = points[place[id]], (points[place[id]] + points[place[other]]) / 2
            halves.append(((start.real, start.imag), (middle.real, middle.imag)))
            given.append(np.nan if last is None else abs(last.get(other, 0)))
    lines, weights = np.array(halves).reshape(-1, 2, 2), np.array(given)
    is_used, is_few = weights > 0, len(run.nodes) <= _MOST_LABELLED and len(lines) <= 400
    axes.add_collection(LineCollection(list(lines[np.isnan(weights)]), colors=PALE, linewidths=1), autolim=False)
    legend: list[tuple[Artist, str]] = []
    if is_used.any():
        heaviest, thickest = weights[is_used].max(), 8 if is_few else 3.5 if len(lines) <= 3000 else 1.2
        alpha = 0.85 if is_few else min(0.6, max(0.08, 5000 / len(lines)))
        widths = thickest * (0.04 + weights[is_used] / heaviest)
        used = LineCollection(list(lines[is_used]), colors=_LINK, linewidths=widths, alpha=alpha, capstyle="butt")
        axes.add_collection(used, autolim=False)
        for weight in (float(f"{heaviest * share:.1g}") for share in (0.1, 0.4, 1)):
            sample = Line2D([], [], color=_LINK, linewidth=thickest * (0.04 + weight / heaviest), solid_capstyle="butt")
            legend.append((sample, f"weight {weight:g}"))
    if (weights == 0).any():
        unused = LineCollection(list(lines[weights == 0]), colors=ALARM, linewidths=1.2, linestyles=":")
        axes.add_collection(unused, autolim=False)
        legend.append((Line2D([], [], color=ALARM, linestyle=":"), "given no weight"))
    return legend


_ALL_ARE_PIVOTS_UP_TO, _PIVOTS = 250, 60
_STEPS = 80
_COMPRESSION = 0.8
"""Hops count to this power, which leaves more room inside clusters and bends a long line."""


def positions(neighbours: Sequence[Sequence[int]], width: float, height: float, gap: float = 0) -> Points:
    """Within a box of that size about the origin, and where there is room at least `gap` apart.

    Nodes lie as far apart as their hops, by stress majorization from a pivot MDS start, at a cost that is linear in the
    graph's size. networkx's Kamada-Kawai draws as well, but takes 10 s for a grid of 900 nodes, and this 0.1 s.
    """
    count = len(neighbours)
    if count <= 2:
        return (np.arange(count) - (count - 1) / 2) * complex(width / 2)
    pivots, hops = _hops_to_pivots(neighbours, count if count <= _ALL_ARE_PIVOTS_UP_TO else _PIVOTS)
    points = _relaxed(_first_guess(hops**_COMPRESSION), neighbours, pivots, hops**_COMPRESSION)
    points -= points.mean()
    points *= np.exp(-0.5j * np.angle((points**2).sum()))  # Its longest side across.
    points -= complex(points.real.max() + points.real.min(), points.imag.max() + points.imag.min()) / 2
    across, up = width / np.ptp(points.real), height / max(np.ptp(points.imag), 1e-9)
    points.real *= min(across, 1.6 * up)
    points.imag *= min(up, 1.6 * across)
    for _ in range(_STEPS if gap else 0):
        apart = points[:, None] - points
        points = points + (apart * (gap / np.maximum(abs(apart), 1e-9) - 1).clip(0)).sum(axis=1) / 3
        points = points.real.clip(-width / 2, width / 2) + 1j * points.imag.clip(-height / 2, height / 2)
    return points


def _hops_to_pivots(neighbours: Sequence[Sequence[int]], count: int) -> tuple[list[int], NDArray[np.float64]]:
    """Each pivot is the node furthest from those before it."""
    pivots, columns, nearest = [], [], np.full(len(neighbours), np.inf)
    for _ in range(count):
        pivots.append(int(nearest.argmax()))
        hops, queue = {pivots[-1]: 0}, [pivots[-1]]
        for node in queue:
            for other in neighbours[node]:
                if other not in hops:
                    hops[other] = hops[node] + 1
                    queue.append(other)
        columns.append([hops[node] for node in range(len(neighbours))])
        nearest = np.minimum(nearest, columns[-1])
    return pivots, np.array(columns, dtype=float).T


def _first_guess(distances: NDArray[np.float64]) -> Points:
    squares = distances[:, :_PIVOTS] ** 2
    centred = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    x, y = (centred @ np.linalg.eigh(centred.T @ centred)[1][:, [-1, -2]]).T
    # Nodes with the same neighbours would otherwise never part. The angle is the golden one.
    nudges = 0.2 * np.exp(2.39996j * np.arange(len(x)))
    return np.asarray((x + 1j * y) * distances.max() / (2 * abs(x).max()) + nudges)


def _relaxed(
    points: Points, neighbours: Sequence[Sequence[int]], pivots: list[int], distances: NDArray[np.float64]
) -> Points:
    nodes, columns = np.nonzero(distances)
    others, wanted = np.array(pivots)[columns], distances[nodes, columns]
    weights = wanted**-2 * len(points) / len(pivots)  # A pivot stands for the nodes around it.
    if len(pivots) < len(points):
        edges = np.array([(node, other) for node, each in enumerate(neighbours) for other in each])
        nodes, others = np.append(nodes, edges[:, 0]), np.append(others, edges[:, 1])
        wanted, weights = np.append(wanted, np.ones(len(edges))), np.append(weights.clip(max=1), np.ones(len(edges)))
    totals = np.bincount(nodes, weights)
    for _ in range(_STEPS):
        apart = points[nodes] - points[others]
        pulls = apart * (weights * (wanted / np.maximum(abs(apart), 1e-9) - 1))
        points = points + 0.9 * (np.bincount(nodes, pulls.real) + 1j * np.bincount(nodes, pulls.imag)) / totals
    return points
