"""How a loss reads a model's output, learnt by watching which of torch's losses it calls, and with what."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Measure = Callable[[Any, Any], Any]
"""A loss or a metric, from outputs and targets."""

IGNORED_LABEL = -100
"""torch's mark for a target that does not count, such as padding."""


class Scored(Enum):
    """What a loss takes the model's numbers for."""

    CLASSES = auto()
    BINARY_LOGITS = auto()
    BINARY_PROBABILITIES = auto()
    QUANTITIES = auto()


_LOSSES: dict[Callable[..., Any], Scored] = {
    functional.cross_entropy: Scored.CLASSES,
    functional.nll_loss: Scored.CLASSES,
    functional.multi_margin_loss: Scored.CLASSES,
    functional.binary_cross_entropy_with_logits: Scored.BINARY_LOGITS,
    functional.multilabel_soft_margin_loss: Scored.BINARY_LOGITS,
    functional.binary_cross_entropy: Scored.BINARY_PROBABILITIES,
    functional.mse_loss: Scored.QUANTITIES,
    functional.l1_loss: Scored.QUANTITIES,
    functional.smooth_l1_loss: Scored.QUANTITIES,
    functional.huber_loss: Scored.QUANTITIES,
    functional.poisson_nll_loss: Scored.QUANTITIES,
}


@dataclass(frozen=True)
class LossCall:
    """One call of a loss of torch's."""

    kind: Scored
    scores: Tensor
    targets: Tensor
    options: dict[str, Any]

    @property
    def has_labels(self) -> bool:
        """Whether each target is the number of a class, as opposed to a probability or a quantity."""
        return self.kind is Scored.CLASSES and self.targets.dim() < self.scores.dim()

    @property
    def class_axis(self) -> int:
        return min(1, self.scores.dim() - 1)

    @property
    def is_unknown_label(self) -> Tensor:
        return (self.targets < 0) | (self.targets >= self.scores.shape[self.class_axis])

    @property
    def is_ignored_label(self) -> Tensor:
        return self.targets == int(self.options.get("ignore_index", IGNORED_LABEL))

    @property
    def is_unreduced(self) -> bool:
        return self.options.get("reduction") == "none"


class Watching(TorchFunctionMode):
    """Notes the calls made within it. `around` is given each, and the function that carries it out."""

    def __init__(self, around: Callable[[Callable[[], Tensor]], Tensor] = lambda run: run()) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self._around = around

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(function, *args, **(kwargs or {}))
        if function not in _LOSSES:
            return run()
        self.calls.append(LossCall(_LOSSES[function], args[0], args[1], kwargs or {}))
        return self._around(run)


def first_call(loss: Measure, output: Any, target: Any) -> LossCall | None:
    """It is not carried out, so it may be one that torch would refuse."""

    def stop(_: object) -> Tensor:
        raise StopIteration

    with Watching(stop) as watching, suppress(Exception):
        loss(output, target)
    return next(iter(watching.calls), None)


def unmasked(loss: Measure, output: Any, target: Any) -> Tensor | None:
    """For a loss that takes torch's unreduced: which of those terms it uses. None where that depends on their size."""
    rising, falling = (_terms_used(loss, output, target, *ends) for ends in ((1.0, 2.0), (2.0, 1.0)))
    return rising if rising is not None and falling is not None and torch.equal(rising, falling) else None


def _terms_used(loss: Measure, output: Any, target: Any, first: float, last: float) -> Tensor | None:
    terms: list[Tensor] = []

    def stand_in(run: Callable[[], Tensor]) -> Tensor:
        result = run()
        if terms:
            return result
        terms.append(torch.linspace(first, last, result.numel()).to(result).view(result.shape).requires_grad_())
        return terms[0].clone()  # The loss may mask them in place.

    with torch.enable_grad(), Watching(stand_in):
        value = loss(output, target)
    if not value.requires_grad:
        return None
    [slopes] = torch.autograd.grad(value, terms, materialize_grads=True)
    return slopes.nan_to_num() != 0
