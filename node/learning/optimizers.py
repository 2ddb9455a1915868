"""The local optimizer, and its step size in each round."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from difffl.node.config.code import load_code, named_code
from difffl.node.config.sections import Training
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake, suggestion

Schedule = Callable[[int, int], float]
"""From the round, counted from 1, and the number of rounds to a factor on the step size."""

_SCHEDULES: dict[str, Schedule] = {
    "constant": lambda round, rounds: 1.0,
    "cosine": lambda round, rounds: (1 + math.cos(math.pi * (round - 1) / rounds)) / 2,
    "linear": lambda round, rounds: 1 - (round - 1) / rounds,
}


class Optimizer(Protocol):
    """What the learner needs of torch's optimizers."""

    param_groups: list[dict[str, Any]]

    def step(self) -> object: ...
    def add_param_group(self, param_group: dict[str, Any]) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class PlainSGD:
    """torch.optim.SGD with its defaults, to the bit, without the seconds of imports that its first use costs.

    With torch's, one epoch of line4.json takes 36% longer.
    """

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = list(parameters)
        self.param_groups: list[dict[str, Any]] = [{"lr": 0.0}]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._parameters += param_group["params"]

    def step(self) -> None:
        with torch.no_grad():
            for parameter in self._parameters:
                if (gradient := parameter.grad) is not None:
                    parameter.add_(gradient, alpha=-self.param_groups[0]["lr"])

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It has no state."""


def build_optimizer(training: Training, parameters: list[nn.Parameter]) -> Optimizer:
    name, given = training.optimizer, training.optimizer_arguments or {}
    if name == "sgd" and not (given or _global_optimizer_pre_hooks or _global_optimizer_post_hooks):
        return PlainSGD(parameters)
    kinds = {key: kind for key, kind in vars(torch.optim).items() if isinstance(kind, type) and key != "Optimizer"}
    if not (kind := next((kind for key, kind in kinds.items() if key.lower() == name), None)):
        raise Mistake(f'training.optimizer: torch.optim has no "{name}"{suggestion(name, kinds)}')
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in given.items()}
    try:
        optimizer: Optimizer = kind(parameters, **arguments)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Mistake(f"training.optimizer_arguments: {kind.__name__}: {error}") from None
    return optimizer


def schedule(topology: Topology) -> Schedule:
    if "training.schedule" in named_code(topology):
        return load_code(topology, "training.schedule")
    return _SCHEDULES[topology.training.schedule]
