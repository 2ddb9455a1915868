"""Putting a node's task together, and finding out before the first round whether its parts fit each other."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from difffl.node.config.sections import MAX_LABELS
from difffl.node.config.topology import Topology
from difffl.node.data.batches import Batch, Batches, map_tensors
from difffl.node.data.pixels import has_channels_last
from difffl.node.data.sources import Source
from difffl.node.errors import Mistake
from difffl.node.learning.devices import claim_device, move_model, on_device
from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.freezing import testing_mode
from difffl.node.learning.losses import (
    Measure,
    Scored,
    class_axes,
    cross_entropy,
    first_call,
    mse,
    own_loss,
    takes_classes,
    target_form,
)
from difffl.node.learning.metrics import build_metrics
from difffl.node.learning.models import build_model, is_sized_from_data, refuse_too_large, seed_for_model
from difffl.node.learning.optimizers import schedule
from difffl.node.learning.outputs import Joiner, both_described, described, prediction, tensors_in
from difffl.node.learning.summaries import Sizing
from difffl.node.learning.survey import Survey, class_names, survey
from difffl.node.learning.task import Predictor, Task, is_finite, refuse_not_finite


def build_task(topology: Topology, id: str, source: Source) -> Task:
    device, data = claim_device(topology.device(id)), source.load(id)
    train, test = Batches(data.train, topology.data.workers), Batches(data.test, topology.data.workers)
    if not train.count:
        raise Mistake("the training data is empty")
    parts = {"training": train} | ({"test": test} if test.count else {})
    firsts = {part: batches.picked([0, 1]) for part, batches in parts.items()}
    surveys = {part: survey(batches) for part, batches in parts.items()}
    batch, loss, is_regression = firsts["training"], own_loss(topology, device), topology.training.loss == "mse"
    sizing = None
    if is_sized_from_data(topology):
        sizing = _sizing(topology, on_device(batch, device), loss, data.classes, list(surveys.values()))
    model = build_model(topology, id, sizing)
    refuse_too_large(model)
    move_model(model, device)
    predict = Predictor(caller(model, batch[0]), device)
    seed_for_model(topology, id)  # A lazy module draws its weights at its first input.
    with torch.no_grad(), testing_mode(model):
        with sample_sizes(batch[0], samples=2) as sizes:
            output, target = {part: _tried(predict, part, first) for part, first in firsts.items()}["training"]
        form = None if is_regression else target_form(loss, output, target)
        predict = replace(predict, output_rank=output.dim() if isinstance(output, Tensor) else 0, convert_target=form)
        class_axis = None if is_regression else find_class_axis(predict, batch, *predict(batch))
        join = Joiner(*(predict(parts.get("test", train).picked([0] * count)) for count in (2, 3)))
        task = Task(
            *(model, train, test, predict),
            loss=loss or (mse if is_regression else partial(cross_entropy, class_axis=class_axis)),
            metrics=build_metrics(topology, device, join, class_axis, test.count),
            schedule=schedule(topology),
            join=join,
            class_axis=class_axis,
            sizing=sizing,
            sample_numbers=max(sizes),
            classes=class_names(data.train, data.test),
            scale=None if topology.data.is_partitioned or not topology.data.check_scales else surveys["training"].scale,
        )
        for part, batches in parts.items():
            _check_values(task, part, batches, surveys[part].suspects)
            _check_loss(task, topology, part, firsts[part], surveys[part])
    for name in task.metrics:
        with torch.no_grad(), testing_mode(model):
            _check_metric(task, topology, name, firsts.get("test", batch))
    return task


def _sizing(
    topology: Topology, batch: Batch, loss: Measure | None, classes: int | None, surveys: list[Survey]
) -> Sizing:
    inputs, target = batch
    if not isinstance(inputs, Tensor) or not isinstance(target, Tensor) or inputs.dim() < 2:
        given = f"batches of {described(inputs)} and {described(target)}"
        raise topology.mistake("model", f"a built-in model takes a tensor and predicts one, but the data has {given}")
    if topology.model != "mlp" and has_channels_last(inputs.shape):
        problem = f"takes images as (channels, height, width), not {tuple(inputs.shape[1:])}; use permute(2, 0, 1)"
        raise topology.mistake("model", f'"{topology.model}" {problem}')
    wants_classes = takes_classes(loss, target) if loss else topology.training.loss != "mse" and target[0].numel() == 1
    if not wants_classes or not surveys[0].labels:
        classes = target[0].numel()
    elif classes is None:
        classes = max(label for each in surveys for label in each.labels or ()) + 1
        if not all(each.is_complete for each in surveys) or not 1 < classes <= MAX_LABELS:
            raise topology.mistake("data.labels", "missing; give the classes' names or count, to size the model")
    return Sizing(input=tuple(inputs.shape[1:]), outputs=classes)


def _tried(predict: Predictor, part: str, batch: Batch) -> tuple[Any, Any]:
    with explained(f"the model cannot take the {part} data, of which a batch is {described(batch[0])}"):
        return predict(batch)


def _check_values(task: Task, part: str, batches: Batches, suspects: list[int]) -> None:
    """NaN is refused where the model and the loss do not take it for a missing value."""
    sound = next((at for at in range(batches.count) if at not in suspects), 0)
    for at in suspects:
        batch = batches.picked([at, sound])
        try:
            with torch.set_grad_enabled(part == "training"):
                output, target = task.predict(batch)
                loss = task.loss(output, target)
                trainable = [each for each in task.model.parameters() if each.requires_grad]
                gradients = torch.autograd.grad(loss, trainable, allow_unused=True) if loss.requires_grad else ()
            is_handled = is_finite((loss, gradients))
        except (Mistake, RuntimeError, IndexError):
            is_handled = False
        if not is_handled:
            refuse_not_finite(part, batch, f", first in sample {at}")


def _check_loss(task: Task, topology: Topology, part: str, batch: Batch, found: Survey) -> None:
    output, target = task.predict(batch)
    call = first_call(task.loss, output, target)
    if call and call.kind is Scored.CLASSES and call.scores.dim() > 1:
        if (classes := call.scores.shape[1]) == 1:
            binary = 'for yes or no, set training.loss to "torch.nn:BCEWithLogitsLoss", and for regression to "mse"'
            raise Mistake(f"with one output, {described(prediction(output))}, cross-entropy is always 0; {binary}")
        outside = sorted(label for label in found.labels or () if not 0 <= label < classes)
        for label in {*outside[:50], *outside[-50:]} if call.has_labels else ():
            # The loss may ignore such a label, or change it.
            tried = first_call(task.loss, output, torch.full_like(target, label))
            if tried and (tried.is_unknown_label & ~tried.is_ignored_label).any():
                known = f"the model's {classes} classes are 0 to {classes - 1}"
                raise Mistake(f"the {part} data has the label {label}, but {known}")
    with measuring("the loss", output, target):
        loss = task.loss(output, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise topology.mistake("training.loss", f"must give a tensor of one number for a batch, not {described(loss)}")


def _check_metric(task: Task, topology: Topology, name: str, batch: Batch) -> None:
    metric = task.metrics[name]
    output, target = task.predict(batch)
    try:
        with measuring(f"the metric {name}", output, target), warnings.catch_warnings(action="ignore"):
            metric.update(output, target, 2)
            float(metric.compute())
        return
    except Broadcast:
        raise
    except Exception:
        pass  # Two samples are too few for many a metric.
    finally:
        metric.reset()
    with explained(f"the metric {name} cannot take the test set, of which two samples give {described(output)}"):
        Evaluator(replace(task, metrics={name: metric}), topology.training, topology.seed).test(lambda: None)


_ELEMENTWISE_LOSSES = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)
_LIBRARIES = {"torch", "torchvision", "torchmetrics"}


def caller(model: nn.Module, inputs: Any) -> Callable[[Any], Any]:
    """A dict or a tuple is spread over the parameters of `forward` where it fits them, and else passed whole."""
    with suppress(TypeError, ValueError):
        if isinstance(inputs, Mapping):
            inspect.signature(model.forward).bind(**inputs)
            return lambda inputs: model(**inputs)
        if isinstance(inputs, tuple | list) and not isinstance(inputs[0], str):
            inspect.signature(model.forward).bind(*inputs)
            return lambda inputs: model(*inputs)
    return model


def find_class_axis(predict: Predictor, batch: Batch, output: Any, target: Any) -> int | None:
    """Where there are as many classes as positions, their axis is the one that a shorter input leaves as it is."""
    logits = prediction(output)
    if len(axes := class_axes(logits, target)) < 2:
        return None
    side = logits.shape[1]
    for cut in range(1, max((each.dim() for each in tensors_in(batch[0])), default=0)):

        def shortened(tensor: Tensor, cut: int = cut) -> Tensor:
            return tensor.narrow(cut, 0, side // 2) if tensor.shape[cut : cut + 1] == (side,) else tensor

        with suppress(Exception):  # Many a model takes one length only.
            shape = prediction(predict((map_tensors(shortened, batch[0]), batch[1]))[0]).shape
            if len(kept := [axis for axis in axes if shape[axis] == side]) == 1 and len(shape) == 3:
                return kept[0]
    return 1 if logits.dim() > 3 else None  # Images have their channels first.


@contextmanager
def measuring(name: str, output: Any, target: Any) -> Iterator[None]:
    """For trying a loss or a metric."""
    problem = f"{name} cannot take {both_described(output, target)}"
    shapes = {each.shape for each in (prediction(output), target) if isinstance(each, Tensor)}
    check: AbstractContextManager[object] = _NoBroadcast(problem) if _is_column_and_row(shapes) else nullcontext()
    with explained(problem), check:
        yield


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """torch refusing an input is a mistake. An error in the user's own code keeps its traceback."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        if files and _LIBRARIES & set(Path(files[-1]).parts):
            raise Mistake(f"{problem}: {error}") from None
        raise


@contextmanager
def sample_sizes(inputs: Any, samples: int) -> Iterator[list[int]]:
    """How many numbers one sample has in `inputs`, and in the output of each layer that runs meanwhile."""

    def size(value: Any) -> int:
        return sum(each.numel() for each in tensors_in(value)) // samples

    def note(layer: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        # A weight that is computed from others, as by weight_norm, does not grow with the batch.
        if not (isinstance(layer, ParametrizationList) or (given and isinstance(given[0], nn.Parameter))):
            sizes.append(size(output))

    sizes = [size(inputs)]
    with warnings.catch_warnings(), register_module_forward_hook(note):
        warnings.filterwarnings("ignore", message=".* when there are global hooks")  # From a compiled model.
        yield sizes


class Broadcast(Mistake):
    """Shapes (n, 1) and (n,) broadcast to n² errors without a word, and the model then learns the mean."""


class _NoBroadcast(TorchFunctionMode):
    """Refuses an operation that pairs a column with a row."""

    def __init__(self, problem: str) -> None:
        super().__init__()
        self._problem = problem

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        shapes = {each.shape for each in args[:2] if isinstance(each, Tensor)}
        is_suspect = _is_column_and_row(shapes)
        if not (is_suspect and function in _ELEMENTWISE_LOSSES):
            result = function(*args, **(kwargs or {}))
            if not (is_suspect and getattr(result, "shape", None) == 2 * min(shapes)):
                return result
        raise Broadcast(f"{self._problem}: it pairs every output with every target; use target.view_as(output)")


def _is_column_and_row(shapes: set[Any]) -> bool:
    return len(shapes) == 2 and any(len(each) == 1 and each[0] > 1 and (*each, 1) in shapes for each in shapes)
