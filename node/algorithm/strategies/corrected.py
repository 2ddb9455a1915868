"""Drift correction: diffusion whose local steps cancel the pull of the node's own data."""

from typing import Any

import torch
from torch import Tensor

from difffl.node.algorithm.strategies.base import Split, Strategy, Update

_MARGIN = 0.8


class Corrected(Strategy):
    """A round's steps add c + βm between them. Then c ← ρc + γ(w' − ψ) and m ← βm + (1 − β)(w' − w).

    c is how the neighbours keep moving the node: a leaky form of exact diffusion (Yuan, Ying, Zhao and Sayed).
    m is where the network is heading: quasi-global momentum (Lin, Karimireddy, Stich and Jaggi).
    """

    needs_weights = "metropolis"

    def __init__(self, beta: float, rho: float, gamma: float) -> None:
        self.beta, self.rho, self.gamma = beta, rho, gamma
        # Beyond this, neighbours overshoot each other further in every round. It follows from the recursion with no
        # gradient, for a difference that changes its sign each round.
        from_c, from_m = gamma / (1 + rho), 2 * beta * (1 - beta) / (1 + beta)
        self.lowest_eigenvalue = -_MARGIN * (1 - from_c) / (1 + from_c + from_m)

    def initial_state(self, w: Tensor) -> dict[str, Any]:
        return dict.fromkeys("cm", torch.zeros_like(w))

    def start_round(self, w: Tensor, split: Split) -> None:
        self._corrections = split(torch.add(self.state["c"], self.state["m"], alpha=self.beta))

    def after_step(self, share: float) -> None:
        for parameter, correction in self._corrections:
            parameter.add_(correction, alpha=share)

    def end_round(self, update: Update, combined: Tensor) -> None:
        c = torch.sub(combined, update.psi).mul_(self.gamma).add_(self.state["c"], alpha=self.rho)
        m = torch.sub(combined, update.w).mul_(1 - self.beta).add_(self.state["m"], alpha=self.beta)
        self.state = {"c": c, "m": m}
