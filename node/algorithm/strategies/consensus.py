"""Consensus-based federated averaging (Savazzi, Nicoli and Rampa), the rival in the paper."""

from collections.abc import Sequence

from torch import Tensor

from difffl.node.algorithm.strategies.base import Strategy, Weigh
from difffl.node.algorithm.vectors import weighted_sum
from difffl.node.algorithm.weights import Contribution


class Consensus(Strategy):
    """w = (1 − ε) ψ_k + ε Σ a_l ψ_l, where the weights are over the neighbours alone."""

    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def combine(self, own: Contribution, heard: Sequence[Contribution], weigh: Weigh) -> Tensor:
        weights = iter(weigh([each for each in heard if each is not own]))
        shares = [1 - self.epsilon if each is own else self.epsilon * next(weights) for each in heard]
        return weighted_sum(shares, [each.psi for each in heard])
