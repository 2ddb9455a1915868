"""Putting a node's task together, and finding out before the first round whether its parts fit each other."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from difffl.node.config.sections import MAX_LABELS
from difffl.node.config.topology import Topology
from difffl.node.data.batches import Batch, Batches
from difffl.node.data.pixels import has_channels_last
from difffl.node.data.sources import Source
from difffl.node.errors import Mistake
from difffl.node.learning.devices import claim_device, move_model, on_device
from difffl.node.learning.evaluator import Evaluator
from difffl.node.learning.freezing import testing_mode
from difffl.node.learning.loss_calls import Measure, Scored, first_call
from difffl.node.learning.losses import cross_entropy, mse, own_loss, takes_classes, target_form
from difffl.node.learning.metrics import build_metrics
from difffl.node.learning.models import build_model, is_sized_from_data, refuse_too_large, seed_for_model
from difffl.node.learning.optimizers import schedule
from difffl.node.learning.outputs import Joiner, described, prediction
from difffl.node.learning.probes import Broadcast, caller, explained, find_class_axis, measuring, sample_sizes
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
