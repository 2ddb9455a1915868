"""result.json, gathered from the nodes' folders."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel, Field

from difffl.node.common.files import read_json, replace_text
from difffl.node.errors import Mistake
from difffl.node.learning.summaries import Scores
from difffl.node.storage.folder import RESULT, NodeFolder
from difffl.node.storage.metrics import Line, Place, parse_lines
from difffl.node.storage.record import BEST_TO_WORST, Status

FORMAT = 1


class Epoch(Scores, Place):
    """The means over the nodes that tested in this epoch."""

    nodes: int
    bytes_per_node: float = Field(0, exclude=True)
    """Not in result.json, whose epochs are the same on every run: signs of life count too."""


class _Standing(BaseModel):
    status: Status


class NodeResult(Scores, _Standing):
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
    format: int = FORMAT
    status: Status


class Result(Scores, _Heading):
    """How a run went. Its scores are the plain means over the nodes that got furthest."""

    epochs: list[Epoch]
    nodes: dict[str, NodeResult]
    folder: Path = Field(exclude=True)

    @property
    def is_complete(self) -> bool:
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


def gather(run: Path, ids: Sequence[str], epochs: int) -> Result:
    by_epoch: dict[int, list[Line]] = {}
    nodes = {}
    for id in ids:
        folder = NodeFolder(run, id)
        lines = list(parse_lines(folder.metrics.read_bytes())) if folder.metrics.exists() else []
        for line in lines:
            by_epoch.setdefault(line.epoch, []).append(line)
        nodes[id] = _node_result(folder, lines[-1] if lines else None, epochs)
    means = [mean_of(lines) for _, lines in sorted(by_epoch.items())]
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


def _node_result(folder: NodeFolder, last: Line | None, epochs: int) -> NodeResult:
    if (record := folder.recover_record()) is None:
        return NodeResult(status="interrupted")
    # A node that was killed has written its metrics since it last wrote its record.
    status = record.status if record.epochs >= epochs else "interrupted"
    return NodeResult(
        status=status,
        reason=record.shortfall if status == "degraded" else None,
        **_scores(last),
        rounds=max(record.rounds, last.round if last else 0),
        bytes_sent=max(record.bytes_sent, last.bytes_sent if last else 0),
        restarts=record.restarts,
        missed_rounds=max(record.missed_rounds, last.missed_rounds if last else 0),
        missing=list(record.missing),
        new_data_rounds=record.new_data_rounds,
        error=record.error,
    )


def _scores(scores: Scores | None) -> dict[str, Any]:
    return scores.model_dump(include=set(Scores.model_fields)) if scores else {}
