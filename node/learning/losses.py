"""The loss and the metrics: each takes a batch's output and target, and gives its mean over the batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from difffl.node.errors import Mistake
from difffl.node.topology.code import load_code, named_code
from difffl.node.topology.settings import Topology

Measure = Callable[[Any, Any], Any]

IGNORED_LABEL = -100
"""torch's mark for a target that does not count, such as padding."""
_FEW_CLASSES, _MANY_ROWS = 16, 256


@dataclass(frozen=True)
class Metric:
    measure: Measure
    finish: Callable[[float], float] = float
    """Applied to the mean over the whole test set."""


def prediction(output: Any) -> Any:
    """transformers and torchvision wrap theirs."""
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def logits_for(output: Any, target: Any) -> Tensor | None:
    """The logits with the classes on axis 1, if the target holds a class for each of them."""
    logits = prediction(output)
    if not isinstance(logits, Tensor) or not isinstance(target, Tensor) or target.is_floating_point():
        return None
    shape, labelled = logits.shape, target.shape
    if shape[:-1] == labelled and labelled:
        return logits if len(shape) == 2 else logits.movedim(-1, 1)  # A sequence model has them last.
    return logits if len(shape) > 2 and shape[:1] + shape[2:] == labelled else None


def cross_entropy(output: Any, target: Any) -> Tensor:
    if (logits := logits_for(output, target)) is not None:
        if logits.dim() == 2 and logits.shape[1] < _FEW_CLASSES and len(logits) >= _MANY_ROWS and logits.is_cpu:
            # torch vectorises along the last axis, and a few classes do not fill a register.
            logits, target = logits.T[None], target[None]
        return functional.cross_entropy(logits, target.long())
    logits = prediction(output)
    if not (_same_shape(logits, target) and logits.dim() > 1 and logits.shape[1] > 1):
        is_column = isinstance(target, Tensor) and not target.is_floating_point() and target.shape[1:] == (1,)
        hint = "drop the labels' last dimension" if is_column else 'for regression, set training.loss to "mse"'
        if isinstance(target, Tensor) and target.shape[1:].numel() > 1:
            hint = 'for several labels a sample, use floats and the loss "torch.nn:BCEWithLogitsLoss"'
        raise Mistake(f"cross-entropy needs logits and whole-number labels, not {_both(logits, target)}; {hint}")
    return functional.cross_entropy(logits, target.to(logits.dtype))


def hits(output: Any, target: Any, has_soft_labels: bool) -> tuple[int, int]:
    """How many predictions are right, out of how many. (0, 0) where they are not classes."""
    if has_soft_labels and _same_shape(prediction(output), target):
        return int((prediction(output).argmax(1) == target.argmax(1)).sum()), target[:, 0].numel()
    if (logits := logits_for(output, target)) is None or logits.shape[1] < 2:
        return 0, 0
    return int((logits.argmax(1) == target).sum()), int((target != IGNORED_LABEL).sum())


def errors(output: Any, target: Any) -> Tensor:
    predicted = prediction(output)
    if not _has_one_for_each(predicted, target):
        raise Mistake(f"regression needs an output for each target, not {_both(predicted, target)}")
    difference: Tensor = predicted - target.reshape(predicted.shape).to(predicted.dtype)
    return difference


def mse(output: Any, target: Any) -> Tensor:
    return errors(output, target).square().mean()


_METRICS = {"rmse": Metric(mse, math.sqrt), "mae": Metric(lambda output, target: errors(output, target).abs().mean())}


def loss_function(topology: Topology, device: torch.device) -> Measure:
    if "training.loss" in named_code(topology):
        return _own(topology, "training.loss", device)
    return mse if topology.training.loss == "mse" else cross_entropy


def metrics(topology: Topology, device: torch.device) -> dict[str, Metric]:
    code, found = named_code(topology), {}
    for index, name in enumerate(topology.training.metrics):
        if (key := f"training.metrics[{index}]") in code:
            found[name if code[key].name in found else code[key].name] = Metric(_own(topology, key, device))
        else:
            found[name] = _METRICS[name]
    if topology.training.loss == "mse":
        found.setdefault("rmse", _METRICS["rmse"])
    return found


def _own(topology: Topology, key: str, device: torch.device) -> Measure:
    """A function, or a class such as `torch.nn:L1Loss`."""
    named = load_code(topology, key)
    measure: Measure = named() if isinstance(named, type) else named
    if isinstance(measure, nn.Module):
        measure.to(device)
    if not getattr(measure, "__module__", "").startswith("torch.nn"):
        return measure

    def aligned(output: Any, target: Any) -> Any:
        predicted = prediction(output)
        if _has_one_for_each(predicted, target) and target.is_floating_point():
            target = target.reshape(predicted.shape).to(predicted.dtype)
        return measure(predicted, target)

    return aligned


def _has_one_for_each(predicted: Any, target: Any) -> bool:
    """Then the target needs the output's shape: broadcast, (n, 1) and (n,) give n² errors and train to the mean."""
    return (
        isinstance(predicted, Tensor)
        and isinstance(target, Tensor)
        and predicted.squeeze().shape == target.squeeze().shape
    )


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if hasattr(value, "items"):
        return "{" + ", ".join(f"{key}: {described(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(described, value[:8]))})"
    return type(value).__name__


def _same_shape(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape


def _both(output: Any, target: Any) -> str:
    return f"an output of {described(output)} and a target of {described(target)}"
