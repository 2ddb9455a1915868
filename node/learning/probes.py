"""Finding out before the first round whether a node's data, model and loss fit each other."""

import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from difffl.node.data.batches import Batches
from difffl.node.data.lazy import LazySamples
from difffl.node.errors import Mistake
from difffl.node.learning.objective import IGNORED_LABEL, Measure, described, logits_for, prediction

_SCAN_SECONDS = 10
_ELEMENTWISE_LOSSES = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)


@dataclass(frozen=True)
class LabelRange:
    lowest: int
    highest: int
    is_complete: bool


def label_range(batches: Batches) -> LabelRange | None:
    """None where the targets are not classes. Data that is slow to read is checked only in part."""
    samples, give_up_at = batches.samples, time.monotonic() + _SCAN_SECONDS
    if type(samples) is TensorDataset or isinstance(samples, LazySamples):
        parts = iter([samples.targets if isinstance(samples, LazySamples) else samples.tensors[-1]])
    else:
        parts = (target for _, (_, target) in batches.once(64))
    ends: list[int] = []
    for targets in parts:
        if not isinstance(targets, Tensor) or targets.is_floating_point():
            return None
        counted = targets.long()[targets.long() != IGNORED_LABEL]
        ends += map(int, counted.aminmax() if len(counted) else ())
        if ends and time.monotonic() > give_up_at:
            return LabelRange(min(ends), max(ends), is_complete=False)
    return LabelRange(min(ends), max(ends), is_complete=True) if ends else None


def check_labels(part: str, labels: LabelRange, output: Any, target: Any) -> None:
    if (logits := logits_for(output, target)) is None:
        return
    for label in (labels.lowest, labels.highest):
        if not 0 <= label < logits.shape[1]:
            classes = f"the model's {logits.shape[1]} classes are 0 to {logits.shape[1] - 1}"
            raise Mistake(f"the {part} data has the label {label}, but {classes}")


def try_measure(name: str, measure: Measure, output: Any, target: Any) -> Any:
    """What a loss or a metric gives for one batch."""
    problem = f"{name} cannot take an output of {described(output)} and a target of {described(target)}"
    shapes = {each.shape for each in (prediction(output), target) if isinstance(each, Tensor)}
    with explained(problem), _NoBroadcast(problem) if _is_column_and_row(shapes) else nullcontext():
        return measure(output, target)


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """torch refusing an input is a mistake. An error in the user's own code keeps its traceback."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        if {"torch", "torchvision"} & set(Path(files[-1]).parts):
            raise Mistake(f"{problem}: {error}") from None
        raise


@contextmanager
def sample_sizes(inputs: Any, samples: int) -> Iterator[list[int]]:
    """How many numbers one sample has in `inputs`, and in the output of each layer that runs meanwhile."""

    def note(layer: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        # A weight that is computed from others, as by weight_norm, does not grow with the batch.
        if not (isinstance(layer, ParametrizationList) or (given and isinstance(given[0], nn.Parameter))):
            sizes.append(_size(output) // samples)

    sizes = [_size(inputs) // samples]
    with warnings.catch_warnings(), register_module_forward_hook(note):
        warnings.filterwarnings("ignore", message=".* when there are global hooks")  # From a compiled model.
        yield sizes


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel()
    parts = value.values() if hasattr(value, "items") else value if isinstance(value, tuple | list) else ()
    return sum(map(_size, parts))


class _NoBroadcast(TorchFunctionMode):
    """Shapes (n, 1) and (n,) broadcast to n² errors without a word, and the model then learns the mean."""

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
        raise Mistake(f"{self._problem}: it pairs every output with every target; use target.view_as(output)")


def _is_column_and_row(shapes: set[Any]) -> bool:
    return len(shapes) == 2 and any(len(each) == 1 and each[0] > 1 and (*each, 1) in shapes for each in shapes)
