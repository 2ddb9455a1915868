"""Training alone, the baseline."""

from collections.abc import Sequence

from torch import Tensor

from difffl.node.algorithm.strategies.base import Strategy, Weigh
from difffl.node.algorithm.weights import Contribution


class Individual(Strategy):
    """w = ψ. Under its built-in name a node opens no links, since it would use nothing that it heard."""

    def combine(self, own: Contribution, heard: Sequence[Contribution], weigh: Weigh) -> Tensor:
        return own.psi
