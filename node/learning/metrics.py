"""The scores that `training.metrics` adds to the accuracy and the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from difffl.node.config.code import named_code
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake
from difffl.node.learning.losses import Measure, class_axes, own_measure, side_by_side
from difffl.node.learning.outputs import Joiner, Unjoinable, has_one_for_each, is_whole, prediction, size_in_bytes

MAX_KEPT_BYTES = 2**30
_STREAM = "give a torchmetrics Metric in its place, which takes the test set part by part"


class Metric(Protocol):
    """A score of the whole test set, which it is given in parts."""

    def reset(self) -> None: ...
    def update(self, output: Any, target: Any, samples: int) -> None: ...
    def compute(self) -> Any: ...


@dataclass
class MeanError:
    """The `power`-th root of the mean of |output − target| to that power."""

    power: int
    _sum: float = 0.0
    _count: int = 0

    def reset(self) -> None:
        self._sum, self._count = 0.0, 0

    def update(self, output: Any, target: Any, samples: int) -> None:
        differences = torch.sub(*side_by_side(output, target)).cpu().double().abs()
        self._sum += float(differences.pow(self.power).sum())
        self._count += differences.numel()

    def compute(self) -> float:
        return math.pow(self._sum / self._count, 1 / self.power)


@dataclass
class OfTheWhole:
    """A user's function, called once on all outputs and targets."""

    measure: Measure
    join: Joiner
    _parts: list[tuple[Any, Any]] = field(default_factory=list)
    _counts: list[int] = field(default_factory=list)

    def reset(self) -> None:
        self._parts, self._counts = [], []

    def update(self, output: Any, target: Any, samples: int) -> None:
        self._parts.append((output, target))
        self._counts.append(samples)

    def compute(self) -> Any:
        try:
            whole = self.join(self._parts, self._counts)
        except Unjoinable as cause:
            raise Mistake(f"a metric is called once, on all outputs, but {cause}; {_STREAM}") from None
        return self.measure(*whole)


@dataclass(frozen=True)
class Streaming:
    """A torchmetrics Metric, or any object with its three methods."""

    metric: Any
    class_axis: int | None

    def reset(self) -> None:
        self.metric.reset()

    def update(self, output: Any, target: Any, samples: int) -> None:
        predicted = prediction(output)
        kinds = {each.__module__.rpartition(".")[0] for each in type(self.metric).__mro__}
        if not any(each.startswith("torchmetrics") for each in kinds - {"torchmetrics"}):
            self.metric.update(output, target)  # The user's own, which knows its model.
            return
        if has_one_for_each(predicted, target):
            predicted = predicted.reshape(target.shape)
        if "torchmetrics.classification" in kinds and isinstance(target, Tensor):
            if axes := class_axes(predicted, target):
                predicted = predicted.movedim(self.class_axis if self.class_axis in axes else axes[0], 1)
            target = target.long() if is_whole(target) else target
        self.metric.update(predicted, target)

    def compute(self) -> Any:
        return self.metric.compute()


_BUILT_IN: dict[str, Callable[[], Metric]] = {"mae": lambda: MeanError(1), "rmse": lambda: MeanError(2)}


def build_metrics(
    topology: Topology, device: torch.device, join: Joiner, class_axis: int | None, samples: int
) -> dict[str, Metric]:
    """`samples` is the size of the test set."""
    code = named_code(topology)
    found: dict[str, Metric] = {}
    for index, name in enumerate(topology.training.metrics):
        if (key := f"training.metrics[{index}]") not in code:
            found[name] = _BUILT_IN[name]()
            continue
        own, name = own_measure(topology, key, device), name if code[key].name in found else code[key].name
        if all(hasattr(own, method) for method in ("reset", "update", "compute")):
            found[name] = Streaming(own, class_axis)
        elif (size := (size_in_bytes(join.of_three) - size_in_bytes(join.of_two)) * samples) > MAX_KEPT_BYTES:
            problem = f"all outputs and targets at once are {size / 2**30:.1f} GiB, over the limit of 1 GiB"
            raise topology.mistake(key, f"a function gets the whole test set, and {problem}; {_STREAM}")
        else:
            found[name] = OfTheWhole(own, join)
    if topology.training.loss == "mse":
        found.setdefault("rmse", _BUILT_IN["rmse"]())
    return found
