"""Weight rules: how much each node of a neighbourhood counts. Equation numbers are those of arXiv 2203.12281."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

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
