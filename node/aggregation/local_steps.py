"""A strategy's part in a round's local steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from difffl.node.algorithm.strategies.base import Strategy, overrides
from difffl.node.errors import Mistake


class LocalSteps:
    """Calls a strategy around each step, and notices a training loop that leaves those calls out."""

    def __init__(self, strategy: Strategy, start_round: Callable[[], None]) -> None:
        self._strategy, self._start_round = strategy, start_round
        self._is_needed = overrides(strategy, "start_round", "before_step", "after_step")
        self.reset()

    def reset(self, before: int = 0, after: int = 0, share: float = 0.0) -> None:
        """The calls of each kind that this round has had, and the share of it that they stand for."""
        self._before, self.taken, self._share, self._is_started = before, after, share, False

    @property
    def count(self) -> int:
        return self.taken or self._before

    def before_step(self) -> None:
        self._before += 1
        self._call(self._strategy.before_step)

    def after_step(self, share: float, steps: int = 1) -> None:
        self.taken, self._share = self.taken + steps, self._share + share
        self._call(lambda: self._strategy.after_step(share))

    def require_complete(self) -> None:
        need = f"the strategy {type(self._strategy).__name__} needs peer.attach(optimizer), or"
        if overrides(self._strategy, "before_step") and not self._before and (self.taken or not self._share):
            raise Mistake(f"{need} peer.before_step() before each step, but it was not called in this round")
        if overrides(self._strategy, "after_step") and not math.isclose(self._share, 1, rel_tol=1e-6):
            problem = f"the calls added up to {self._share:.4g} rounds" if self._share else "it was not called"
            raise Mistake(f"{need} peer.after_step(K) after each of a round's K steps, but {problem}")

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before, "after": self.taken, "share": self._share}

    def _call(self, hook: Callable[[], None]) -> None:
        if self._is_needed:
            with torch.no_grad():
                if not self._is_started:
                    self._start_round()
                    self._is_started = True
                hook()


class OptimizerHooks:
    """Makes those calls for a user's loop, from its optimizer. It expects as many steps as in the round before."""

    def __init__(self, steps: LocalSteps, expected: int, is_training: Callable[[], bool]) -> None:
        self._steps, self.expected, self._is_training = steps, expected, is_training
        self.optimizer: Optimizer | None = None
        self._handles: list[RemovableHandle] = []

    def attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise Mistake(f"peer.attach takes a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        for handle in self._handles:
            handle.remove()
        self.optimizer = optimizer
        self._handles = [optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after)]

    def finish_round(self) -> None:
        """A round may be shorter than expected, as when a GradScaler skips steps."""
        if self.optimizer:
            if (taken := self._steps.taken) < self.expected:
                self._steps.after_step(1 - taken / self.expected, steps=0)
            self.expected = taken or self.expected

    def _before(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_training():
            return None
        if closure := args[1] if len(args) > 1 else kwargs.get("closure"):

            def with_strategy() -> Any:
                loss = closure()  # The gradients exist only after it.
                self._steps.before_step()
                return loss

            return args[:1], kwargs | {"closure": with_strategy}
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:  # A GradScaler leaves it to a fused step.
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if parameter.grad is not None:
                    parameter.grad /= scale.to(parameter.device)
            optimizer.grad_scale = None
        return self._steps.before_step()

    def _after(self, *_: object) -> None:
        if self._is_training():
            self._steps.after_step((self._steps.taken < self.expected) / self.expected)
