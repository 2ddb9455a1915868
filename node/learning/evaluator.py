"""Evaluating a model on a whole test set."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from difffl.node.common.seeds import seed_everything
from difffl.node.config.sections import Training
from difffl.node.errors import Mistake
from difffl.node.learning.accuracy import verdict
from difffl.node.learning.freezing import testing_mode
from difffl.node.learning.kernels import fast_dense_layers
from difffl.node.learning.outputs import Unjoinable, described, prediction, size_in_bytes, tensors_in
from difffl.node.learning.summaries import Scores
from difffl.node.learning.task import Task, refuse_not_finite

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
    """No layer's output outgrows the cache, unless the weights do, which every batch must read again."""
    weights = sum(each.numel() for each in task.model.parameters())
    room = max(_NUMBERS_IN_CACHE if task.device.type == "cpu" else _NUMBERS_ON_A_GPU, weights // 2)
    return min(room // max(task.sample_numbers, 1), _LARGEST_BATCH)


def _number(name: str, value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise Mistake(f"the metric {name} must give one number, not {described(value)}") from None
    return number if math.isfinite(number) else None
