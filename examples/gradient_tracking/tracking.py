"""Gradient tracking with local steps, after the K-GT of Liu, Lin, Koloskova and Stich."""

from collections.abc import Sequence

import torch
from torch import Tensor

from difffl import Contribution, Split, Strategy, Update, Weigh


class GradientTracking(Strategy):
    """Each node adds a correction c to its gradients, so that they follow the network's mean gradient.

    It publishes y, the mean of its round's corrected gradients, and sets c ← ρc + Σ a_l y_l − y.
    The corrections cancel out over the network until a round is missed. A ρ below 1 lets that error fade.
    """

    vectors = ("y",)
    needs_weights = "metropolis"  # Both ends of a link must give it the same weight.

    def __init__(self, rho: float = 0.99) -> None:
        self.rho = rho

    def initial_state(self, w: Tensor) -> dict:
        return {"c": torch.zeros_like(w), "sum": torch.zeros_like(w)}

    def start_round(self, w: Tensor, split: Split) -> None:
        self.corrections = split(self.state["c"])

    def before_step(self) -> None:
        for parameter, correction in self.corrections:
            self.add_to_gradient(parameter, correction)
        gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each, _ in self.corrections)
        self.state["sum"] += torch.cat([each.flatten() for each in gradients]).cpu()

    def publish(self, update: Update) -> dict[str, Tensor]:
        return {"y": self.state["sum"] / max(update.steps, 1)}

    def combine(self, own: Contribution, heard: Sequence[Contribution], weigh: Weigh) -> Tensor:
        weighed = list(zip(weigh(heard), heard, strict=True))
        mean = sum(weight * each.vectors["y"] for weight, each in weighed)
        self.state["c"] = self.rho * self.state["c"] + mean - own.vectors["y"]
        return sum(weight * each.psi for weight, each in weighed)

    def end_round(self, update: Update, combined: Tensor) -> None:
        self.state["sum"].zero_()
