"""Evaluating a model on a whole test set."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from difffl.node.common.seeds import seed_everything
from difffl.node.config.sections import Training
from difffl.node.errors import Mistake
from difffl.node.learning.freezing import testing_mode
from difffl.node.learning.kernels import fast_dense_layers
from difffl.node.learning.losses import LossCall, Measure, Scored, Watching, class_axes, unmasked
from difffl.node.learning.outputs import Unjoinable, described, is_whole, prediction, size_in_bytes, tensors_in
from difffl.node.learning.summaries import Scores
from difffl.node.learning.task import Task, refuse_not_finite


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


_NUMBERS_IN_CACHE, _NUMBERS_ON_A_GPU = 800_000, 2**25
_LARGEST_BATCH = 500
PART_SAMPLES, PART_BYTES = 2**14, 2**27
"""How much the loss is given at once. A contrastive loss needs memory for the square of the samples."""

Part = tuple[Any, Any, int]
"""Outputs, targets, and the number of samples."""


class Evaluator:
    """Gives scores that depend neither on the test set's order nor on the batch size."""

    def __init__(self, task: Task, training: Training, seed: int) -> None:
        self._task, self._seed = task, seed
        # A batch of the training size must fit in memory anyway.
        self._batch_size = training.test_batch_size or max(training.batch_size, _fastest_batch_size(task))

    def test(self, pause: Callable[[], None]) -> Scores:
        """`pause` is called between batches."""
        task, verdicts = self._task, []
        if not task.test.count:
            return Scores(metrics=dict.fromkeys(task.metrics))
        seed_everything("test", self._seed, device=task.device)
        # Not inference_mode: a tensor that a module caches in it could never be trained through.
        with torch.no_grad(), testing_mode(task.model):
            try:
                for output, target, samples in self._parts(pause):
                    verdicts.append(verdict(task.loss, output, target, samples, task.class_axis))
                    if verdicts[-1].weight and not math.isfinite(verdicts[-1].loss):
                        refuse_not_finite("test", target)
                    for metric in task.metrics.values():
                        metric.update(output, target, samples)
                further = {name: _number(name, metric.compute()) for name, metric in task.metrics.items()}
            finally:
                for metric in task.metrics.values():
                    metric.reset()
        # A part of nothing but padding has a loss of NaN.
        verdicts = [each for each in verdicts if each.weight]
        weight, judged = sum(each.weight for each in verdicts), sum(each.judged for each in verdicts)
        has_accuracy = judged and all(each.right is not None for each in verdicts)
        return Scores(
            accuracy=sum(each.right or 0 for each in verdicts) / judged if has_accuracy else None,
            loss=_number("loss", sum(each.loss * (each.weight / weight) for each in verdicts)) if verdicts else None,
            metrics=further,
        )

    def _parts(self, pause: Callable[[], None]) -> Iterator[Part]:
        batches: list[Part] = []
        samples, size = 0, 0
        for count, batch in self._task.test.once(self._batch_size):
            with fast_dense_layers(self._task.device):
                output, target = self._task.predict(batch)
            if any(each.isnan().any() for each in tensors_in(prediction(output))):
                refuse_not_finite("test", batch[0])
            batches.append((output, target, count))
            samples, size = samples + count, size + size_in_bytes((output, target))
            if samples >= PART_SAMPLES or size >= PART_BYTES:
                yield from self._joined(batches)
                batches, samples, size = [], 0, 0
            pause()
        if batches:
            yield from self._joined(batches)

    def _joined(self, batches: list[Part]) -> list[Part]:
        counts = [count for *_, count in batches]
        try:
            output, target = self._task.join([each[:2] for each in batches], counts)
        except Unjoinable:
            return batches
        return [(output, target, sum(counts))]


def _fastest_batch_size(task: Task) -> int:
    """No layer's output outgrows the cache, unless the weights do, which every batch must read again.

    With batches of 500, four nodes with `cnn` need 14% more memory.
    """
    weights = sum(each.numel() for each in task.model.parameters())
    room = max(_NUMBERS_IN_CACHE if task.device.type == "cpu" else _NUMBERS_ON_A_GPU, weights // 2)
    return min(room // max(task.sample_numbers, 1), _LARGEST_BATCH)


def _number(name: str, value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise Mistake(f"the metric {name} must give one number, not {described(value)}") from None
    return number if math.isfinite(number) else None
