"""result.json, gathered from the nodes' folders."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, Field

from difffl.node.common.files import read_json, replace_text
from difffl.node.errors import Mistake
from difffl.node.learning.summaries import Scores
from difffl.node.storage.folder import RESULT, NodeFolder
from difffl.node.storage.metrics import Line, Place, read_lines
from difffl.node.storage.record import BEST_TO_WORST, Record, Status

FORMAT = 1


class Epoch(Scores, Place):
    """The means over the nodes that tested in this epoch."""

    nodes: int
    bytes_per_node: float = Field(0, exclude=True)
    """Not in result.json, whose epochs are the same on every run: signs of life count too."""


class _Standing(BaseModel):
    """A base of its own, so that it comes before the scores in the file."""

    status: Status


class NodeResult(Scores, _Standing):
    """How one node fared."""

    rounds: int = 0
    bytes_sent: int = 0
    restarts: int = 0
    missed_rounds: int = 0
    missing: list[str] = []
    reason: str | None = None
    """Why it is `degraded`."""
    new_data_rounds: list[int] = []
    error: str | None = None


class _Heading(BaseModel):
    """What comes before the scores in the file."""

    format: int = FORMAT
    status: Status
    """The worst of the nodes': `finished`, `degraded`, `interrupted` or `failed`."""


class Result(Scores, _Heading):
    """How a run went. Its scores are the plain means over the nodes that got furthest."""

    epochs: list[Epoch]
    """The mean scores after each epoch that was tested."""
    nodes: dict[str, NodeResult]
    """How each node fared, by its id."""
    folder: Path = Field(exclude=True)
    """The run folder."""

    @property
    def is_complete(self) -> bool:
        """Whether every node reached the last round."""
        return self.status in ("finished", "degraded")

    def with_settled_epochs(self) -> Self:
        """Takes from the earlier result.json the epochs whose lines are lost, and in no checkpoint."""
        epochs = {each.epoch: each for each in self.epochs}
        with suppress(Mistake, ValueError, TypeError, IndexError):
            earlier = self.model_validate(read_json(self.folder / RESULT) | {"folder": self.folder})
            # The nodes' last line, which a checkpoint can give again, shows that it is the same training.
            if (end := epochs.get(earlier.epochs[-1].epoch)) and end.named() == earlier.epochs[-1].named():
                known = {number: each.nodes for number, each in epochs.items()}
                epochs |= {each.epoch: each for each in earlier.epochs if known.get(each.epoch, 0) < each.nodes}
        return self.model_copy(update={"epochs": [each for _, each in sorted(epochs.items())]})

    def write(self) -> None:
        replace_text(self.folder / RESULT, json.dumps(self.model_dump(), indent=2, ensure_ascii=False) + "\n")


@dataclass
class NodeHistory:
    """What a node's folder says of it."""

    id: str
    record: Record | None = None
    lines: list[Line] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    """Its last lines."""
    damage: list[str] = field(default_factory=list)
    """What could not be read."""

    @property
    def last(self) -> Line | None:
        return self.lines[-1] if self.lines else None

    def status(self, epochs: int) -> Status:
        return self.record.status if self.record and self.record.epochs >= epochs else "interrupted"

    # A node that was killed has written its metrics since it last wrote its record.

    @property
    def rounds(self) -> int:
        return max(self.record.rounds if self.record else 0, self.last.round if self.last else 0)

    @property
    def bytes_sent(self) -> int:
        return max((each.bytes_sent for each in (self.record, self.last) if each), default=0)

    @property
    def missed_rounds(self) -> int:
        return max((each.missed_rounds for each in (self.record, self.last) if each), default=0)


def gather(run: Path, ids: Sequence[str], epochs: int) -> Result:
    folders = (NodeFolder(run, id) for id in ids)
    histories = [NodeHistory(each.id, each.recover_record(), read_lines(each.metrics)) for each in folders]
    nodes = {each.id: _node_result(each, epochs) for each in histories}
    means = [mean_of(lines) for lines in lines_by_epoch(histories).values()]
    status = max((each.status for each in nodes.values()), key=BEST_TO_WORST.index)
    return Result(status=status, **_scores(means[-1] if means else None), epochs=means, nodes=nodes, folder=run)


def mean_of(lines: Sequence[Line]) -> Epoch:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    return Epoch(
        epoch=lines[0].epoch,
        round=lines[0].round,
        accuracy=mean([line.accuracy for line in lines]),
        loss=mean([line.loss for line in lines]),
        metrics={name: mean([line.metrics.get(name) for line in lines]) for name in lines[0].metrics},
        nodes=len(lines),
        bytes_per_node=fmean(line.bytes_sent for line in lines),
    )


def lines_by_epoch(nodes: Iterable[NodeHistory]) -> dict[int, list[Line]]:
    by_epoch: dict[int, list[Line]] = {}
    for line in (line for node in nodes for line in node.lines):
        by_epoch.setdefault(line.epoch, []).append(line)
    return dict(sorted(by_epoch.items()))


def _node_result(node: NodeHistory, epochs: int) -> NodeResult:
    if (record := node.record) is None:
        return NodeResult(status="interrupted")
    return NodeResult(
        status=node.status(epochs),
        reason=record.shortfall if node.status(epochs) == "degraded" else None,
        **_scores(node.last),
        rounds=node.rounds,
        bytes_sent=node.bytes_sent,
        restarts=record.restarts,
        missed_rounds=node.missed_rounds,
        missing=list(record.missing),
        new_data_rounds=record.new_data_rounds,
        error=record.error,
    )


def _scores(scores: Scores | None) -> dict[str, Any]:
    return scores.model_dump(include=set(Scores.model_fields)) if scores else {}
