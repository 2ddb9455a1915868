"""Testing a model on a whole test set."""

import math
from collections.abc import Callable

import torch

from difffl.node.learning.kernels import fast_dense_layers
from difffl.node.learning.objective import Metric, hits, metrics
from difffl.node.learning.task import Task, testing_mode
from difffl.node.seeds import seed_everything
from difffl.node.storage.metrics import Scores
from difffl.node.topology.settings import Topology

_NUMBERS_IN_CACHE, _NUMBERS_ON_A_GPU = 800_000, 2**25
_LARGEST_BATCH = 500


class Tester:
    def __init__(self, topology: Topology, task: Task) -> None:
        training = topology.training
        self._task, self._training, self._seed = task, training, topology.seed
        self._metrics = metrics(topology, task.device)
        # A batch of the training size must fit in memory anyway.
        self._batch_size = training.test_batch_size or max(training.batch_size, _fastest_batch_size(task))

    def test(self, pause: Callable[[], None]) -> Scores:
        """`pause` is called between batches."""
        task, loss = self._task, self._training.loss
        measured = [Metric(task.loss), *self._metrics.values()]
        sums, seen, right, judged = [0.0] * len(measured), 0, 0, 0
        seed_everything("test", self._seed, device=task.device)
        # Not inference_mode: a tensor that a module caches in it could never be trained through.
        with torch.no_grad(), testing_mode(task.model):
            for count, batch in task.test.once(self._batch_size):
                with fast_dense_layers(task.device):
                    output, target = task.predict(batch)
                for at, metric in enumerate(measured):
                    sums[at] += float(metric.measure(output, target)) * count
                if loss != "mse":
                    newly_right, newly_judged = hits(output, target, has_soft_labels=loss == "cross_entropy")
                    right, judged = right + newly_right, judged + newly_judged
                seen += count
                pause()
        means = [
            _finite(each.finish(total / seen)) if seen else None for each, total in zip(measured, sums, strict=True)
        ]
        further = dict(zip(self._metrics, means[1:], strict=True))
        return Scores(accuracy=right / judged if judged else None, loss=means[0], metrics=further)


def _fastest_batch_size(task: Task) -> int:
    """No layer's output outgrows the cache, unless the weights do, which every batch must read again."""
    weights = sum(each.numel() for each in task.model.parameters())
    room = max(_NUMBERS_IN_CACHE if task.device.type == "cpu" else _NUMBERS_ON_A_GPU, weights // 2)
    return min(room // max(task.sample_numbers, 1), _LARGEST_BATCH)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
