"""What the guard measures: how far each neighbour's model is, how fast it moves, and whether it got there by steps."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Any

from torch import Tensor

from difffl.node.algorithm.vectors import dot, folded, length
from difffl.node.algorithm.weights import Contribution

_ROUNDING = 1e-5
"""Models that differ by this share of their length are the same model."""
_ALONG = 0.95
"""The least cosine that counts as lying on the same line."""
_STUCK = 0.01
"""A model that moves at less than this share of the others' pace has stopped."""


@dataclass(frozen=True)
class Sighting:
    """One neighbour's model in one round, as the node sees it."""

    distance: float
    usual: float
    """The distance to expect: the median neighbour's, or the node's own step if that is longer."""
    own_length: float
    pace: float | None
    """How far it moved since the last round, in units of the usual pace. None if it was not heard then."""
    is_stuck: bool
    agreement: float
    """The cosine between the node's own step and the way to it. Above 0, going there lowers the node's loss."""
    is_rescaled: bool
    """Whether it is the node's own model, but shrunk, blown up or negated. Learning does not lead there in a leap."""

    @property
    def far(self) -> float:
        return self.distance / self.usual

    @property
    def is_similar(self) -> bool:
        return self.distance < self.own_length / 2


class Tracker:
    """Follows one part of ψ from round to round."""

    def __init__(self, factor: float, part: slice, neighbours: Sequence[str]) -> None:
        self._factor, self.part = factor, part
        self._reach = dict.fromkeys(neighbours, 0.0)
        """How far from the node each neighbour may have come by honest steps."""
        self._last: dict[str, Tensor] | None = None
        """The last round's models, folded, so that this does not grow with the model. None before the first round."""

    def look(self, w: Tensor, own: Contribution, others: Sequence[Contribution]) -> dict[str, Sighting]:
        """`w` is the node's model as the round began."""
        w, psi, models = w[self.part], own.psi[self.part], {each.node: each.psi[self.part] for each in others}
        now = {node: folded(each) for node, each in (models | {own.node: psi}).items()}
        # Before a node has moved at all, its model stands for everyone's.
        last = self._last or dict.fromkeys(now if self._last is None else [own.node], folded(w))
        self._last, paces = now, {node: length(each - last[node]) for node, each in now.items() if node in last}
        own_pace = paces.pop(own.node)
        self._move(own_pace, heard=models)

        delta, own_length = psi - w, length(psi)
        step, rounding = length(delta), _rounding(own_length)
        distances = {node: length(each - psi) for node, each in models.items()}
        usual, typical_pace = max(_typical(distances.values()), step, rounding), _typical(paces.values())
        usual_pace, least_pace = max(typical_pace, own_pace, rounding), min(typical_pace or own_pace, own_pace)
        return {
            node: Sighting(
                distances[node],
                usual,
                own_length,
                pace=paces[node] / usual_pace if node in paces else None,
                is_stuck=least_pace > rounding and paces.get(node, math.inf) < _STUCK * least_pace,
                agreement=_cosine(each - w, delta, step),
                is_rescaled=abs(_cosine(each - psi, psi, own_length)) > _ALONG,
            )
            for node, each in models.items()
        }

    def follow(self, node: str, seen: Sighting, is_ahead: bool) -> float:
        """The share of the way to a neighbour that counts. A leap is followed by degrees, and a wild one not at all."""
        allowed = seen.distance if is_ahead else min(seen.distance, self._reach[node] + self._factor * seen.usual)
        # Two models of one length are at most twice that length apart.
        if seen.distance == math.inf or seen.distance > max(allowed, 0 if seen.is_rescaled else 2 * seen.own_length):
            return 0
        self._reach[node] = allowed
        return allowed / seen.distance if seen.distance else 1

    def leap(self, stale: Tensor, heard: Sequence[Contribution]) -> list[Contribution]:
        """The node gives up its stale model. Returns those who are about as near to it as the median one."""
        distances = [length(each.psi[self.part] - stale[self.part]) for each in heard]
        usual = max(median_low(distances), _rounding(length(stale[self.part])))
        self.lose_sight()
        self._move(usual, heard=())
        return [each for each, distance in zip(heard, distances, strict=True) if distance <= self._factor * usual]

    def lose_sight(self) -> None:
        """The next round measures no pace, since there is nothing to compare its models with."""
        self._last = {}

    def state_dict(self) -> dict[str, Any]:
        return {"reach": dict(self._reach), "last": self._last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reach, self._last = self._reach | state["reach"], state["last"]

    def _move(self, distance: float, heard: Collection[str]) -> None:
        """Those whom the node does not hear may be going another way, and faster."""
        for node in self._reach.keys() - heard:
            self._reach[node] += self._factor**2 * distance


def _typical(values: Collection[float]) -> float:
    """The lower median, which an honest majority sets. One value alone is no measure for itself."""
    return median_low(values) if len(values) > 1 else 0


def _rounding(own_length: float) -> float:
    return _ROUNDING * own_length or math.ulp(0)


def _cosine(way: Tensor, other: Tensor, others_length: float) -> float:
    lengths = length(way) * others_length
    return dot(way, other) / lengths if 0 < lengths < math.inf else 0
