"""Applies the drift correction to a model, a share of it after each local step."""

import math
from typing import Any

import torch
from torch import Tensor

from difffl.node.aggregation.shared_state import SharedState
from difffl.node.algorithm.correction import Correction, Drift
from difffl.node.errors import Mistake


class Steering:
    def __init__(self, correction: Correction, state: SharedState) -> None:
        self._correction, self._state = correction, state
        self._push: list[tuple[Tensor, Tensor]] = []
        """Each parameter with its part of this round's correction, from the round's first step on."""
        self.forget()

    def forget(self) -> None:
        zero = torch.zeros(self._state.trainable_count, dtype=self._state.dtype)
        self._enter_round(Drift(zero, zero))

    def after_step(self, steps: int) -> None:
        if steps < 1:
            raise Mistake(f"peer.after_step takes the number of steps in the whole round, not {steps}")
        self._push = self._push or self._state.spread(self._correction.push(self._drift))
        for parameter, part in self._push:
            parameter.add_(part, alpha=1 / steps)
        self._applied += 1 / steps

    def require_applied(self) -> None:
        if not math.isclose(self._applied, 1, rel_tol=1e-6):
            problem = f"the calls added up to {self._applied:.4g} rounds" if self._applied else "it was not called"
            need = 'the strategy "corrected" needs peer.after_step(K) after each of a round\'s K steps'
            raise Mistake(f"{need}, but {problem}")

    def after_round(self, w: Tensor, psi: Tensor, combined: Tensor) -> None:
        self._enter_round(self._correction.after_round(self._drift, w, psi[: len(w)], combined[: len(w)]))

    def state_dict(self) -> dict[str, Any]:
        return self._drift._asdict() | {"applied": self._applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._enter_round(Drift(state["c"], state["m"]))
        self._applied = state["applied"]

    def _enter_round(self, drift: Drift) -> None:
        self._drift, self._applied = drift, 0.0
        self._push = []
