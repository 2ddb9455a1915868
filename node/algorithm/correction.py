"""Drift correction: what the strategy `corrected` adds to a node's local steps."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_MARGIN = 0.8


class Drift(NamedTuple):
    """What a node remembers between rounds. Both are zero at first."""

    c: Tensor
    """How its neighbours keep moving it: a leaky form of exact diffusion (Yuan, Ying, Zhao and Sayed)."""
    m: Tensor
    """Where the network is heading: quasi-global momentum (Lin, Karimireddy, Stich and Jaggi)."""


@dataclass(frozen=True)
class Correction:
    beta: float
    rho: float
    gamma: float

    def after_round(self, drift: Drift, w: Tensor, psi: Tensor, combined: Tensor) -> Drift:
        """c ← ρc + γ(w' − ψ) and m ← βm + (1 − β)(w' − w), where w' is `combined`."""
        c = torch.sub(combined, psi).mul_(self.gamma).add_(drift.c, alpha=self.rho)
        m = torch.sub(combined, w).mul_(1 - self.beta).add_(drift.m, alpha=self.beta)
        return Drift(c, m)

    def push(self, drift: Drift) -> Tensor:
        """c + βm, which a round's steps share equally."""
        return torch.add(drift.c, drift.m, alpha=self.beta)

    @property
    def lowest_eigenvalue(self) -> float:
        """That the matrix of weights may have. Beyond it, neighbours overshoot each other further in every round."""
        # From the recursion above with no gradient, for a difference that changes its sign each round.
        from_c, from_m = self.gamma / (1 + self.rho), 2 * self.beta * (1 - self.beta) / (1 + self.beta)
        return -_MARGIN * (1 - from_c) / (1 + from_c + from_m)
