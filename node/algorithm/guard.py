"""The guard: a neighbour is measured against the median neighbour, which is honest while most of them are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high, median_low

from torch import Tensor

from difffl.node.algorithm.vectors import dot
from difffl.node.algorithm.weights import Contribution

_ROUNDING = 1e-5
"""Models that differ by this share of their length are the same model."""


@dataclass(frozen=True)
class Guard:
    factor: float
    trainable: int
    """Where ψ's buffers begin. They are measured apart, or a large variance would hide any change of the weights."""

    def screen(self, own: Contribution, heard: Sequence[Contribution]) -> list[Contribution]:
        """`heard` without those that are too far from `own`, and with the claims of the rest bounded."""
        kept = [each for each in heard if each is not own]
        for part in (slice(self.trainable), slice(self.trainable, None)):
            kept = self._near(own, kept, part)
        most_samples = median_low(each.samples for each in (own, *kept))
        slopes = {each.node: _length(each.delta) / each.step_size for each in (own, *kept) if each.step_size}
        steepest = self.factor * median_low([slope for slope in slopes.values() if slope] or [math.inf])
        bounded = {each.node: _bounded(each, most_samples, steepest) for each in kept} | {own.node: own}
        return [bounded[each.node] for each in heard if each.node in bounded]

    def _near(self, own: Contribution, others: list[Contribution], part: slice) -> list[Contribution]:
        """The median one is always among them."""
        distances = [_length(each.psi[part] - own.psi[part]) for each in others]
        # The upper median, so that a node between two equal groups hears both. Of only two, the nearer.
        median = min(distances) if len(distances) == 2 else median_high(distances)
        usual = max(median, _ROUNDING * _length(own.psi[part]))
        return [each for each, distance in zip(others, distances, strict=True) if distance <= self.factor * usual]


def _bounded(each: Contribution, most_samples: int, steepest: float) -> Contribution:
    """A node steers (6) by D·δ/μ, so a tiny μ or a huge δ would buy as much as a huge D."""
    step_size = each.step_size and max(each.step_size, _length(each.delta) / steepest)
    return replace(each, samples=min(each.samples, most_samples), step_size=step_size)


def _length(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))
