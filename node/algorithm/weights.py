"""Weight rules: how much each node of a neighbourhood counts. Equation numbers are those of arXiv 2203.12281."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from difffl.node.algorithm.vectors import cosines_to_sum
from difffl.node.errors import Mistake

RuleState = dict[str, Any]
"""What a rule remembers between rounds: numbers, text, tensors, and lists and dicts of them. Empty at first."""


@dataclass(frozen=True)
class Contribution:
    """What one node published in a round. The tensors are flat, and must not be written to."""

    node: str
    """Its id."""
    samples: int
    """D, the size of its training data."""
    step_size: float
    """μ, its step size in this round."""
    psi: Tensor
    """Its model after the local steps: the trainable parameters, then the shared buffers."""
    delta: Tensor
    """What the steps added to the parameters, if it is needed. With a codec, a sample: the same one at every node."""
    vectors: Mapping[str, Tensor] = field(default_factory=dict)
    """The further vectors that the strategy publishes, by name."""


class WeightRule(Protocol):
    """Says how much each node of a neighbourhood counts."""

    needs_delta: ClassVar[bool]

    def __call__(self, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
        """A weight for each contribution, summing to 1, and the state for the next round."""
        ...


def apply_rule(rule: WeightRule, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
    answer = rule(heard, state)
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], dict):
        raise Mistake("algorithm.weights: the rule must return (weights, state), where the state is a dict")
    weights = [float(weight) for weight in answer[0]]
    if len(weights) != len(heard) or not math.isclose(sum(weights), 1, abs_tol=1e-4):
        raise Mistake(f"algorithm.weights: the rule must give {len(heard)} weights that sum to 1, not {weights}")
    return weights, answer[1]


class Constant:
    """(5) c_l = D_l / Σ D_j."""

    needs_delta: ClassVar[bool] = False

    def __call__(self, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
        return by_samples(heard), state


@dataclass(frozen=True)
class Adaptive:
    """(6) to (9): a node counts for less the further its updates have pointed from its neighbourhood's."""

    gompertz: float
    needs_delta: ClassVar[bool] = True

    def __call__(self, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
        state, scores = dict(state), []
        for each, angle in zip(heard, angles(heard), strict=True):
            mean, rounds = state.get(each.node, (0.0, 0))
            mean += (angle - mean) / (rounds + 1)  # (8)
            state[each.node] = (mean, rounds + 1)
            scores.append(math.log(each.samples) + self._gompertz(mean))
        highest = max(scores)
        return normalised([math.exp(score - highest) for score in scores]), state  # (9)

    def _gompertz(self, angle: float) -> float:
        # The curve is flat long before the inner exponential would overflow.
        return self.gompertz * -math.expm1(-math.exp(min(-self.gompertz * (angle - 1), 50)))


def angles(heard: Sequence[Contribution]) -> list[float]:
    """(7) The angle between each update and the neighbourhood's direction of descent."""
    return [math.acos(cosine) for cosine in cosines_to_sum(descent(heard), [each.delta for each in heard])]


def descent(heard: Sequence[Contribution]) -> list[float]:
    """(6) Each δ_l's share in −g = Σ c_l δ_l / μ_l, scaled so that the sum is finite however small a step size is."""
    if not (smallest := min((each.step_size for each in heard if each.step_size), default=0)):
        return [0] * len(heard)
    return normalised([each.samples * (smallest / each.step_size) if each.step_size else 0 for each in heard])


def by_samples(heard: Sequence[Contribution]) -> list[float]:
    return normalised([each.samples for each in heard])


def normalised(values: Sequence[float]) -> list[float]:
    total = math.fsum(values)
    return [value / total for value in values]


Adjacency = Mapping[str, Sequence[str]]

_ITERATIONS = 200


@dataclass(frozen=True)
class Metropolis:
    """a_l = 1 / (1 + the larger degree of k and l). The node keeps the rest, and the share of any that is missing.

    Both ends give a link the same weight, so that averaging keeps the network's mean.
    """

    adjacency: Adjacency
    own: str
    scale: float = 1.0
    needs_delta: ClassVar[bool] = False

    def __call__(self, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
        others = [each.node for each in heard if each.node != self.own]
        shares = {node: self.scale * _share(self.adjacency, self.own, node) for node in others}
        if len(others) == len(heard):  # Consensus weighs the neighbours alone.
            return normalised(list(shares.values())), state
        rest = 1 - math.fsum(shares.values())
        return [shares.get(each.node, rest) for each in heard], state


def scale_for(adjacency: Adjacency, lowest_eigenvalue: float) -> float:
    """The largest factor on the links' weights, up to 1, that leaves the matrix no eigenvalue below the one given.

    A link that fails can only raise the eigenvalues, so the factor holds through any fault.
    """
    place = {node: at for at, node in enumerate(adjacency)}
    links = [(one, other) for one, around in adjacency.items() for other in around]
    if not links:
        return 1.0
    starts, ends = np.array([(place[one], place[other]) for one, other in links]).T.copy()
    shares = np.array([_share(adjacency, *link) for link in links])
    # Power iteration on I − W, whose largest eigenvalue is 1 less the lowest of W.
    vector, spread = np.random.RandomState(0).standard_normal(len(place)), 1.0
    for _ in range(_ITERATIONS):
        vector = np.bincount(starts, shares * (vector[starts] - vector[ends]), len(place)) / spread
        spread = math.sqrt(np.square(vector).sum())
    return min(1.0, math.floor(100 * (1 - lowest_eigenvalue) / spread) / 100)  # Rounded, so that all nodes agree.


def _share(adjacency: Adjacency, one: str, other: str) -> float:
    return 1 / (1 + max(len(adjacency[one]), len(adjacency[other])))
