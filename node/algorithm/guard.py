"""The guard: a neighbour is judged by how its model moves, against the node itself and its median neighbour.

Distance alone says little, since honest nodes with different data can be far apart. But they get there step by step,
and at about the pace of the others unless they have more work to do. docs/explanation/guard.md states the rule.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median_low
from typing import Any

import torch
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


_PACE_ROUNDS, _AGREEMENT_ROUNDS = 5, 10
"""About how many rounds the running means look back."""
_AGREEING = 0.1
"""The least cosine that counts as a way with or against the node's own. Noise has about 0."""
_CLEARLY_MORE = 2
_ABSURD = 10_000
"""So many times the samples that a neighbour's movement bears out is no honest claim."""


@dataclass
class Record:
    """How a neighbour has behaved so far."""

    rounds: int = 0
    pace: float = 1.0
    """The running geometric mean of its pace, in units of the usual one."""
    agreement: float = 0.0
    was_trusted: bool = False

    def note(self, seen: Sighting, factor: float) -> None:
        if seen.pace is None:
            return
        pace = min(max(seen.pace, 1 / factor), factor**2)  # One leap, as after a cut, does not make it restless.
        if not self.was_trusted and 1 < seen.far < factor * self.pace and self.pace > factor:
            pace = max(pace, self.pace)  # It leapt away at the start and has stayed there. With full batches, calmly.
        self.rounds += 1
        self.pace *= (pace / self.pace) ** (1 / min(self.rounds, _PACE_ROUNDS))
        self.agreement += (seen.agreement - self.agreement) / min(self.rounds, _AGREEMENT_ROUNDS)

    def is_ahead(self, seen: Sighting, work: float, factor: float, numbers: int) -> bool:
        """Whether it learns faster than the node: it has more work to do, or is carried off by one that has."""
        works_more = work >= max(_CLEARLY_MORE, self.pace / factor)
        paces = self.pace, seen.pace or 1
        is_carried_off = min(paces) > _CLEARLY_MORE and seen.far > factor * max(paces) and not seen.is_rescaled
        # A site with other classes lies against the node's way. So does noise now and then, in a model of few numbers.
        is_opposed = self.agreement < -max(_AGREEING, 0 if works_more else factor / math.sqrt(numbers))
        return (works_more or is_carried_off) and (self.agreement > _AGREEING or is_opposed or seen.is_similar)


class Guard:
    """Screens what one node hears. It needs no data and no loss, and assumes that most neighbours are honest."""

    def __init__(self, factor: float, trainable: int, neighbours: Sequence[str]) -> None:
        self._factor, self._trainable = factor, trainable
        # Measured apart, or a large variance among the buffers would hide any change of the weights.
        self._weights = Tracker(factor, slice(trainable), neighbours)
        self._buffers = Tracker(factor, slice(trainable, None), neighbours)
        self._records = {node: Record() for node in neighbours}

    def screen(self, w: Tensor, own: Contribution, heard: Sequence[Contribution]) -> list[Contribution]:
        """`heard`, which includes `own`, without the untrusted and with the rest bounded. Call it in every round."""
        others = [each for each in heard if each is not own]
        weights, buffers = self._weights.look(w, own, others), self._buffers.look(w, own, others)
        samples = median_low(each.samples for each in heard)
        work = median_low(each.samples * each.step_size for each in heard)
        kept = {own.node: own}
        for each in others:
            seen, record = weights[each.node], self._records[each.node]
            record.note(seen, self._factor)
            its_work = each.samples * each.step_size / work if work else 1
            is_ahead = record.is_ahead(seen, its_work, self._factor, self._trainable)
            is_restless = record.pace > self._factor and seen.far > 1 and not is_ahead
            if seen.is_stuck or is_restless or not (share := self._weights.follow(each.node, seen, is_ahead)):
                continue
            # A large site shows its size by how far it moves. One that sends back what it got moves less than any.
            believed = samples * max(1, self._factor * record.pace**2, min(share * seen.far, _ABSURD) ** 2)
            if each.samples > _ABSURD * believed:
                continue
            record.was_trusted = True
            psi = self._towards(own.psi, each.psi, share, self._buffers.follow(each.node, buffers[each.node], is_ahead))
            kept[each.node] = replace(each, psi=psi, samples=min(each.samples, max(own.samples, round(believed))))
        trusted = self._with_bounded_slopes(own, [kept[each.node] for each in heard if each.node in kept], samples)
        return self._with_bounded_vectors(own, trusted)

    def screen_for_catching_up(self, stale: Tensor, heard: Sequence[Contribution]) -> list[Contribution]:
        """At least one of `heard`. A stale node has seen none of them move, so it goes by distance alone."""
        near = self._buffers.leap(stale, self._weights.leap(stale, heard))
        samples = median_low(each.samples for each in near)
        return [replace(each, samples=min(each.samples, samples)) for each in near]

    def state_dict(self) -> dict[str, Any]:
        records = {node: asdict(record) for node, record in self._records.items()}
        trackers = {"weights": self._weights.state_dict(), "buffers": self._buffers.state_dict()}
        return {"trainable": self._trainable, "records": records} | trackers

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """A checkpoint of release 1 has no state for the guard, which then meets its neighbours in mid-run."""
        if state:
            self._records |= {node: Record(**record) for node, record in state["records"].items()}
            self._weights.load_state_dict(state["weights"])
            self._buffers.load_state_dict(state["buffers"])
        # Once more layers are shared, the last round's models cannot be compared with this round's.
        if not state or state["trainable"] != self._trainable:
            self._weights.lose_sight()
            self._buffers.lose_sight()

    def _towards(self, own: Tensor, other: Tensor, weights: float, buffers: float) -> Tensor:
        """The point at those shares of the way from `own` to `other`."""
        if weights == buffers == 1:
            return other
        parts = (self._weights.part, weights), (self._buffers.part, buffers)
        return torch.cat([own[part].lerp(other[part], share) if share else own[part] for part, share in parts])

    def _with_bounded_slopes(self, own: Contribution, kept: list[Contribution], samples: int) -> list[Contribution]:
        """A node steers (6) by D·δ/μ, so a tiny μ or a huge δ would buy as much as a huge D."""
        slopes = {each.node: length(each.delta) / each.step_size for each in kept if each.step_size}
        steepest = self._factor * median_low([slope for slope in slopes.values() if slope] or [math.inf])

        def bounded(each: Contribution) -> Contribution:
            allowed = steepest * max(1, each.samples / samples)
            if each is own or slopes.get(each.node, 0) <= allowed:
                return each
            return replace(each, step_size=length(each.delta) / allowed)

        return [bounded(each) for each in kept]

    def _with_bounded_vectors(self, own: Contribution, kept: list[Contribution]) -> list[Contribution]:
        """A strategy's own vectors could carry a lie that ψ does not show. Whoever sends a wild one is left out."""
        for name, vector in own.vectors.items():
            lengths = [length(each.vectors[name]) for each in kept]
            most = self._factor * max(median_low(lengths), length(vector))
            kept = [
                replace(each, vectors={**each.vectors, name: each.vectors[name] * (most / its)}) if its > most else each
                for each, its in zip(kept, lengths, strict=True)
                if its <= self._factor * most
            ]
        return kept
