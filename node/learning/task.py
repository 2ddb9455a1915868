"""One node's model, data, loss and metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from difffl.node.data.batches import Batch, Batches
from difffl.node.errors import Mistake
from difffl.node.learning.devices import on_device
from difffl.node.learning.losses import Measure
from difffl.node.learning.metrics import Metric
from difffl.node.learning.optimizers import Schedule
from difffl.node.learning.outputs import Joiner, tensors_in
from difffl.node.learning.summaries import Sizing


@dataclass(frozen=True)
class Predictor:
    """From a batch to the model's output, and to the target as the loss needs it."""

    call: Callable[[Any], Any]
    device: torch.device
    output_rank: int = 0
    convert_target: Callable[[Any], Any] | None = None

    def __call__(self, batch: Batch) -> tuple[Any, Any]:
        inputs, target = on_device(batch, self.device)
        output = self.call(inputs)
        if isinstance(output, Tensor) and output.dim() < self.output_rank:
            output = output[None]  # A model that ends in squeeze() takes away a batch of one.
        return output, self.convert_target(target) if self.convert_target else target


@dataclass(frozen=True)
class Task:
    """Parts that a dry run has found to fit each other, and what it learnt about them."""

    model: nn.Module
    train: Batches
    test: Batches
    predict: Predictor
    loss: Measure
    metrics: dict[str, Metric]
    schedule: Schedule
    join: Joiner
    """For pairs of output and target."""
    class_axis: int | None
    """Where the output has its classes, if the shapes allow two axes and it could be found out."""
    sizing: Sizing | None
    """What a built-in model was made for."""
    sample_numbers: int
    """The most numbers that one sample becomes: as input, or as any layer's output."""
    classes: tuple[str, ...] | None
    """The names that the node's own data set gives its labels."""
    scale: float | None
    """The root mean square of the node's own inputs."""

    @property
    def device(self) -> torch.device:
        return self.predict.device


def is_finite(value: Any) -> bool:
    return all(each.isfinite().all() for each in tensors_in(value) if each.layout is torch.strided)


def refuse_not_finite(part: str, data: Any, where: str = "") -> None:
    """For when a result is not finite. Until then such data may be meant, as a mark for what is missing."""
    if not is_finite(data):
        raise Mistake(f"the {part} data holds NaN or infinity{where}; fill in or leave out those values")
