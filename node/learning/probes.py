"""Finding out about a model or a loss by running it on a few samples."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from difffl.node.data.batches import Batch, map_tensors
from difffl.node.errors import Mistake
from difffl.node.learning.losses import class_axes
from difffl.node.learning.outputs import both_described, prediction, tensors_in
from difffl.node.learning.task import Predictor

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
        if _LIBRARIES & set(Path(files[-1]).parts):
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
