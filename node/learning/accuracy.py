"""Which targets a loss counts, and how many of those a model gets right."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from difffl.node.learning.loss_calls import LossCall, Measure, Scored, Watching, unmasked
from difffl.node.learning.losses import class_axes
from difffl.node.learning.outputs import is_whole, prediction


@dataclass(frozen=True)
class Verdict:
    """On a part of the test set."""

    loss: float
    weight: float
    """What the loss is the mean over."""
    right: int | None = None
    """None where the targets are no classes."""
    judged: int = 0


def verdict(loss: Measure, output: Any, target: Any, samples: int, class_axis: int | None) -> Verdict:
    with Watching() as watching:
        value = float(loss(output, target))
    calls = watching.calls
    # Further calls on the same targets are for auxiliary outputs.
    if len({(each.targets.data_ptr(), each.targets.numel()) for each in calls}) == 1:
        mask = unmasked(loss, output, target) if calls[0].is_unreduced else None
        return _judged(value, calls[0], mask, are_targets_whole=isinstance(target, Tensor) and is_whole(target))
    logits = prediction(output)
    axes = class_axes(logits, target)
    axis = axes[0] if len(axes) == 1 else class_axis
    if axis not in axes or logits.shape[axis] < 2 or target.is_floating_point():
        return Verdict(value, samples)
    options: dict[str, Any] = next((each.options for each in calls if each.has_labels), {})
    return _judged(value, LossCall(Scored.CLASSES, logits.movedim(axis, 1), target, options), None, True)


def _judged(loss: float, call: LossCall, mask: Tensor | None, are_targets_whole: bool) -> Verdict:
    scores, targets, is_right = call.scores, call.targets, None
    counted = torch.ones_like(targets, dtype=torch.bool)
    if call.has_labels:
        counted = ~(call.is_ignored_label | call.is_unknown_label)
        is_right = scores.argmax(call.class_axis) == targets
    elif call.kind is Scored.CLASSES:
        is_right = scores.argmax(call.class_axis) == targets.argmax(call.class_axis)
        counted = torch.ones_like(is_right)
    elif call.kind is not Scored.QUANTITIES and (are_targets_whole or is_whole(targets)):
        is_right = (scores > (0 if call.kind is Scored.BINARY_LOGITS else 0.5)) == (targets > 0.5)
    if mask is not None and mask.shape == counted.shape:
        counted &= mask
    weight = judged = int(counted.sum())
    if call.has_labels and call.options.get("weight") is not None and not call.is_unreduced:
        weight = call.options["weight"][targets[counted].long()].sum().item()
    return Verdict(loss, weight, None if is_right is None else int((is_right & counted).sum()), judged)
