"""The loss that a topology names, and how it reads a model's output, learnt by watching its calls to torch."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from difffl.node.config.code import load_code, named_code
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake
from difffl.node.learning.outputs import both_described, has_one_for_each, is_whole, prediction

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


def class_axes(logits: Any, labels: Any) -> list[int]:
    """Where the classes can be, going by the shapes: on axis 1 as torch has them, or last as in a sequence model."""
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor) or logits.dim() < 2:
        return []
    shape = logits.shape
    return [axis for axis in sorted({1, len(shape) - 1}) if shape[:axis] + shape[axis + 1 :] == labels.shape]


def cross_entropy(output: Any, target: Any, class_axis: int | None = None) -> Tensor:
    """`class_axis` settles it where the shapes allow two."""
    logits = prediction(output)
    if axes := class_axes(logits, target):
        if (axis := axes[0] if len(axes) == 1 else class_axis) is None:
            raise Mistake(
                f"{both_described(logits, target)} leave open which axis holds the classes; have the model put them "
                'on axis 1, and set training.loss to "torch.nn:CrossEntropyLoss"'
            )
        return functional.cross_entropy(logits if axis == 1 else logits.movedim(axis, 1), _labels(target))
    are_tensors = isinstance(logits, Tensor) and isinstance(target, Tensor)
    if are_tensors and logits.shape == target.shape and logits.dim() > 1 and logits.shape[1] > 1:
        if (target.sum(1) > 1.01).any():
            problem = "a sample's targets add up to more than 1"
            raise Mistake(f'{problem}; for several labels a sample, set training.loss to "torch.nn:BCEWithLogitsLoss"')
        return functional.cross_entropy(logits, target.to(logits.dtype))
    if not are_tensors:
        hint = 'return the logits as a tensor, first in a tuple or as "logits", or give a training.loss of your own'
    elif not is_whole(target):
        hint = 'for regression, set training.loss to "mse"'
    else:
        hint = 'for one output that says yes or no, set training.loss to "torch.nn:BCEWithLogitsLoss"'
    raise Mistake(f"cross-entropy needs logits and whole-number labels, not {both_described(logits, target)}; {hint}")


def mse(output: Any, target: Any) -> Tensor:
    return functional.mse_loss(*side_by_side(output, target))


def side_by_side(output: Any, target: Any) -> tuple[Tensor, Tensor]:
    predicted = prediction(output)
    if not has_one_for_each(predicted, target):
        raise Mistake(f"regression needs an output for each target, not {both_described(predicted, target)}")
    return predicted, target.reshape(predicted.shape).to(predicted.dtype)


def _labels(target: Tensor) -> Tensor:
    if not is_whole(target):
        raise Mistake('the targets hold fractions, which are no classes; for regression, set training.loss to "mse"')
    return target.long()


def own_measure(topology: Topology, key: str, device: torch.device) -> Any:
    """What a setting names: a function, an object, or a class such as `torch.nn:L1Loss`."""
    named = load_code(topology, key)
    measure = named() if isinstance(named, type) else named
    if isinstance(measure, nn.Module):
        measure.to(device)
    if not getattr(measure, "__module__", "").startswith("torch.nn"):
        return measure

    def aligned(output: Any, target: Any) -> Any:
        predicted = prediction(output)
        if has_one_for_each(predicted, target) and not isinstance(measure, nn.MultiLabelMarginLoss):
            return measure(*side_by_side(predicted, target))
        return measure(predicted, target)

    return aligned


def own_loss(topology: Topology, device: torch.device) -> Measure | None:
    return own_measure(topology, "training.loss", device) if "training.loss" in named_code(topology) else None


def takes_classes(loss: Measure, target: Tensor) -> bool:
    """Whether a built-in model needs an output for each class, as opposed to one for each number of the target."""
    for width in (target[0].numel() + 1, target[0].numel()):
        call = first_call(loss, torch.zeros(len(target), width, device=target.device), torch.zeros_like(target))
        if call and call.targets.numel() == target.numel():
            return call.kind is Scored.CLASSES and target[0].numel() == 1
        if call:
            break
    return not target.is_floating_point()


def target_form(loss: Measure | None, output: Any, target: Any) -> Callable[[Tensor], Tensor] | None:
    """The conversion without which torch would refuse these targets. `loss` is None for our cross-entropy."""
    call = first_call(loss, output, target) if loss else LossCall(Scored.CLASSES, prediction(output), target, {})
    if not (call and isinstance(call.scores, Tensor) and isinstance(target, Tensor)):
        return None
    scores, given = call.scores, call.targets
    if call.kind is Scored.CLASSES:
        if given.shape == target.shape == (*scores.shape[:1], 1, *scores.shape[2:]) != scores.shape:
            return lambda column: _labels(column.squeeze(1))
        return _labels if class_axes(scores, given) and given.dtype is not torch.int64 else None
    if loss and not given.is_floating_point():
        with suppress(RuntimeError, IndexError):  # The loss may also use them as indices.
            loss(output, target.to(dtype := scores.dtype))
            return lambda whole: whole.to(dtype)
    return None
