"""The loss that a topology names, and the form in which it needs its targets."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from difffl.node.config.code import load_code, named_code
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake
from difffl.node.learning.loss_calls import LossCall, Measure, Scored, first_call
from difffl.node.learning.outputs import both_described, has_one_for_each, is_whole, prediction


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
