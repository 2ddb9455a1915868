"""Strategies: who is weighed, and how the weights make the next model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from difffl.node.algorithm.vectors import weighted_sum
from difffl.node.algorithm.weights import Contribution, RuleState, WeightRule
from difffl.node.config.sections import Algorithm
from difffl.node.errors import Mistake


@dataclass(frozen=True)
class Combined:
    w: Tensor
    weights: dict[str, float]
    state: RuleState


class Strategy(Protocol):
    def __call__(self, own: str, heard: Sequence[Contribution], rule: WeightRule, state: RuleState) -> Combined:
        """`heard` is in the order of the file's nodes, with the node's own contribution and at least one other."""
        ...


def diffusion(own: str, heard: Sequence[Contribution], rule: WeightRule, state: RuleState) -> Combined:
    """w = Σ a_l ψ_l over the whole neighbourhood."""
    weights, state = _weigh(heard, rule, state)
    return Combined(weighted_sum(list(weights.values()), [each.psi for each in heard]), weights, state)


@dataclass(frozen=True)
class Consensus:
    """w = (1 − ε) ψ_k + ε Σ a_l ψ_l over the neighbours alone: Savazzi, Nicoli and Rampa's CFA."""

    epsilon: float

    def __call__(self, own: str, heard: Sequence[Contribution], rule: WeightRule, state: RuleState) -> Combined:
        weights, state = _weigh([each for each in heard if each.node != own], rule, state)
        shares = [1 - self.epsilon if each.node == own else self.epsilon * weights[each.node] for each in heard]
        return Combined(weighted_sum(shares, [each.psi for each in heard]), weights, state)


def _weigh(heard: Sequence[Contribution], rule: WeightRule, state: RuleState) -> tuple[dict[str, float], RuleState]:
    answer = rule(heard, state)
    if not isinstance(answer, tuple) or len(answer) != 2 or not isinstance(answer[1], dict):
        raise Mistake("algorithm.weights: the rule must return (weights, state), where the state is a dict")
    given, state = answer
    weights = [float(weight) for weight in given]
    if len(weights) != len(heard) or not math.isclose(sum(weights), 1, abs_tol=1e-4):
        raise Mistake(f"algorithm.weights: the rule must give {len(heard)} weights that sum to 1, not {weights}")
    return {each.node: weight for each, weight in zip(heard, weights, strict=True)}, state


def strategy(settings: Algorithm) -> Strategy:
    """`individual` and `centralized` are diffusion with no neighbours. `corrected` differs in its local steps."""
    return Consensus(settings.epsilon) if settings.strategy == "consensus" else diffusion
