"""FedProx (Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith), with diffusion in place of the server."""

import math

from torch import Tensor

from difffl.node.algorithm.strategies.base import Split, Strategy


class FedProx(Strategy):
    """Local steps minimise the loss plus (mu / 2) ‖v − w‖², which keeps the model v near the round's start, w."""

    def __init__(self, mu: float = 0.01) -> None:
        if type(mu) not in (int, float) or not 0 <= mu < math.inf:
            raise ValueError(f"mu must be a number of at least 0, not {mu!r}")
        self.mu = mu

    def start_round(self, w: Tensor, split: Split) -> None:
        self._starts = split(w)

    def before_step(self) -> None:
        for parameter, start in self._starts:
            self.add_to_gradient(parameter, (parameter - start).mul_(self.mu))
