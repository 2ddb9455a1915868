"""One node's model, data and loss, put together and tried out before the first round."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from difffl.node.data.batches import Batch, Batches, on_device
from difffl.node.data.sources import Source
from difffl.node.errors import Mistake
from difffl.node.learning.freezing import wake
from difffl.node.learning.models import build_model, is_sized_from_data, seed_for_model
from difffl.node.learning.objective import Measure, described, loss_function, metrics
from difffl.node.learning.shared_state import refuse_too_large
from difffl.node.learning.trial import LabelRange, check_labels, explained, label_range, sample_sizes, try_measure
from difffl.node.storage.record import Sizing
from difffl.node.topology.sections import MAX_LABELS
from difffl.node.topology.settings import Topology

_TRIAL_SAMPLES = 2


@dataclass(frozen=True)
class Task:
    model: nn.Module
    train: Batches
    test: Batches
    loss: Measure
    device: torch.device
    sizing: Sizing | None
    """What a built-in model was made for."""
    call: Callable[[Any], Any]
    sample_numbers: int = 0
    """The most numbers that one sample becomes: as input, or as any layer's output."""

    def predict(self, batch: Batch) -> tuple[Any, Any]:
        """The model's output, and the target on the same device."""
        inputs, target = batch if self.device.type == "cpu" else on_device(batch, self.device)
        return self.call(inputs), target


def build_task(topology: Topology, id: str, source: Source) -> Task:
    device, data = _device(topology, id), source.load(id)
    train, test = Batches(data.train, topology.data.workers), Batches(data.test, topology.data.workers)
    if not train.count:
        raise Mistake("the training data is empty")
    samples = {"training": _first(train)} | ({"test": _first(test)} if test.count else {})
    is_classifying = topology.training.loss != "mse"
    labels = {"training": label_range(train), "test": label_range(test)} if is_classifying else {}
    inputs, target = samples["training"]
    sizing = _sizing(topology, inputs, target, data.classes, labels) if is_sized_from_data(topology) else None
    model, loss = build_model(topology, id, sizing), loss_function(topology, device)
    refuse_too_large(model)
    model.to(device)
    if not model.training:
        wake(model)
    task = Task(model, train, test, loss, device, sizing, _caller(model, inputs))
    seed_for_model(topology, id)  # A lazy module draws its weights at its first input.
    with sample_sizes(inputs, min(train.count, _TRIAL_SAMPLES)) as sizes:
        for part, batch in samples.items():
            _try_out(task, topology, part, batch, labels.get(part))
    return replace(task, sample_numbers=max(sizes))


def _device(topology: Topology, id: str) -> torch.device:
    device = torch.device(topology.node(id).device or topology.training.device)
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        if (device.index or 0) >= (count := backend.device_count()):
            raise Mistake(f'the device "{device}" is not available: torch finds {count} of that kind here')
    return device


def _first(batches: Batches) -> Batch:
    return next(Batches(batches.samples).once(_TRIAL_SAMPLES))[1]


def _sizing(
    topology: Topology, inputs: Any, target: Any, classes: int | None, labels: dict[str, LabelRange | None]
) -> Sizing:
    if not isinstance(inputs, Tensor) or not isinstance(target, Tensor) or inputs.dim() < 2:
        given = f"batches of {described(inputs)} and {described(target)}"
        raise topology.mistake("model", f"a built-in model takes a tensor and predicts one, but the data has {given}")
    found = [each for each in labels.values() if each]
    if target.is_floating_point() or not found:
        classes = target[0].numel()
    elif classes is None:
        classes = max(each.highest for each in found) + 1
        if not all(each.is_complete for each in found) or not 0 < classes <= MAX_LABELS:
            raise topology.mistake("data.labels", "missing; give the classes' names or count, to size the model")
    return Sizing(input=tuple(inputs.shape[1:]), outputs=classes)


def _caller(model: nn.Module, inputs: Any) -> Callable[[Any], Any]:
    """A dict or a tuple is spread over the parameters of `forward` where it fits them, and else passed whole."""
    try:
        if hasattr(inputs, "items"):
            inspect.signature(model.forward).bind(**inputs)
            return lambda inputs: model(**inputs)
        if isinstance(inputs, tuple | list) and not isinstance(inputs[0], str):
            inspect.signature(model.forward).bind(*inputs)
            return lambda inputs: model(*inputs)
    except (TypeError, ValueError):
        pass
    return model


def _try_out(task: Task, topology: Topology, part: str, batch: Batch, labels: LabelRange | None) -> None:
    """Refuses a model, data and a loss that do not fit each other."""
    with torch.no_grad(), testing_mode(task.model):
        with explained(f"the model cannot take the {part} data, of which a batch is {described(batch[0])}"):
            output, target = task.predict(batch)
        if labels and topology.training.loss == "cross_entropy":
            check_labels(part, labels, output, target)
        loss = try_measure("the loss", task.loss, output, target)
        for name, metric in metrics(topology, task.device).items():
            try_measure(f"the metric {name}", metric.measure, output, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise topology.mistake("training.loss", f"must give a tensor of one number for a batch, not {described(loss)}")


@contextmanager
def testing_mode(model: nn.Module) -> Iterator[None]:
    """`model.train()` afterwards would also wake the layers that their author keeps in eval mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
