"""What the folders of a run say. Nothing is read but JSON and text."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from difffl.launcher.run.results import NodeHistory, lines_by_epoch
from difffl.node.config.topology import Topology
from difffl.node.learning.summaries import Scores
from difffl.node.storage.metrics import Line
from difffl.node.storage.record import BEST_TO_WORST, Status


@dataclass
class RunHistory:
    """A run's settings, and what each of its nodes left."""

    name: str
    topology: Topology
    nodes: dict[str, NodeHistory]
    """Every node of the topology, in its order, whether or not it has a folder."""

    @cached_property
    def epochs(self) -> int:
        """How many it is to have."""
        return max(self.topology.training.epochs, *(n.record.epochs if n.record else 0 for n in self.nodes.values()))

    @cached_property
    def by_epoch(self) -> dict[int, list[Line]]:
        return lines_by_epoch(self.nodes.values())

    @cached_property
    def scores(self) -> list[str]:
        """The names of the scores that there are, the one to show first."""
        ends = [line for node in self.nodes.values() for line in (*node.lines[:1], *node.lines[-1:])]
        names = dict.fromkeys(name for line in ends for name in line.named())
        return sorted(names, key=lambda name: (name != "accuracy", name == "loss"))

    @property
    def score(self) -> str:
        return self.scores[0] if self.scores else "accuracy"

    @property
    def links(self) -> int:
        return sum(map(len, self.topology.adjacency.values())) // 2

    @property
    def exchanges(self) -> bool:
        return any(map(self.topology.neighbours, self.nodes))

    @property
    def status(self) -> str:
        """The worst of its nodes', unless the rest are done and some left no record."""
        known = [status for status in map(self.status_of, self.nodes.values()) if status != "unknown"]
        worst = max(known, key=BEST_TO_WORST.index, default="not started")
        return "incomplete" if worst in ("finished", "degraded") and len(known) < len(self.nodes) else worst

    def status_of(self, node: NodeHistory) -> Status | Literal["unknown"]:
        return node.status(self.epochs) if node.record else "unknown"


def score_of(scores: Scores | None, name: str) -> float | None:
    value = scores.named().get(name) if scores else None
    return value if value is not None and math.isfinite(value) else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
