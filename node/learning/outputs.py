"""What a model returns: finding the prediction in it, and joining the outputs of several batches."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, is_dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


class Unjoinable(Exception):
    """Batches hold something that cannot be put end to end."""


def prediction(output: Any) -> Any:
    """transformers calls it `logits` and torchvision `out`. Of a tuple, it is the first part that is no scalar."""
    if isinstance(output, Tensor):
        return output
    named = output if isinstance(output, Mapping) else {"logits": getattr(output, "logits", None)}
    if (found := named.get("logits", named.get("out"))) is not None:
        return found
    parts = output if isinstance(output, tuple | list) else named.values() if len(named) == 1 else ()
    return next((each for each in parts if isinstance(each, Tensor) and each.dim()), output)


@dataclass(frozen=True)
class Joiner:
    """Makes one value of those of several batches. Comparing batches of two and three samples shows where to join."""

    of_two: Any
    of_three: Any

    def __call__(self, parts: Sequence[Any], counts: Sequence[int]) -> Any:
        return parts[0] if len(parts) == 1 else _joined(parts, counts, self.of_two, self.of_three)


def _joined(parts: Sequence[Any], counts: Sequence[int], two: Any, three: Any) -> Any:
    if isinstance(two, Tensor):
        return _joined_tensors(parts, counts, two.shape, three.shape)
    if isinstance(two, tuple | list):
        if len(two) != len(three):
            return type(two)(chain.from_iterable(parts))
        columns = zip(zip(*parts, strict=True), two, three, strict=True)
        return getattr(two, "_make", type(two))(_joined(column, counts, *probes) for column, *probes in columns)
    if not (fields := _fields(two)):
        if two is None:
            return None
        raise Unjoinable(f"they hold a {type(two).__name__}")
    whole = copy(parts[0])
    for key, value in fields.items():
        if "logits" not in fields or isinstance(value, Tensor | tuple | list):  # A language model's cache is left.
            _fields(whole)[key] = _joined([_fields(each)[key] for each in parts], counts, value, _fields(three)[key])
    return whole


def _joined_tensors(parts: Sequence[Tensor], counts: Sequence[int], two: torch.Size, three: torch.Size) -> Tensor:
    axis = next((axis for axis, sides in enumerate(zip(two, three, strict=True)) if sides[0] != sides[1]), None)
    try:
        if axis is not None:
            return torch.cat([each if each.dim() == len(two) else each.unsqueeze(axis) for each in parts], axis)
        if not parts[0].is_floating_point():
            return parts[0]
        # The same shape for any batch, as an auxiliary loss has.
        return torch.stack([each * count for each, count in zip(parts, counts, strict=True)]).sum(0) / sum(counts)
    except RuntimeError:
        raise Unjoinable("their shapes differ in more than the number of samples") from None


def _fields(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    is_record = is_dataclass(value) or isinstance(value, SimpleNamespace) or hasattr(value, "logits")
    return getattr(value, "__dict__", {}) if is_record else {}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = value if isinstance(value, tuple | list) else _fields(value).values()
    return [tensor for part in parts for tensor in tensors_in(part)]


def size_in_bytes(value: Any) -> int:
    return sum(each.numel() * each.element_size() for each in tensors_in(value))


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {described(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(described, value[:8]))})"
    return type(value).__name__


def both_described(output: Any, target: Any) -> str:
    return f"an output of {described(output)} and a target of {described(target)}"


def has_one_for_each(predicted: Any, target: Any) -> bool:
    """Then the target needs the output's shape: broadcast, (n, 1) and (n,) give n² errors and train to the mean."""
    return (
        isinstance(predicted, Tensor)
        and isinstance(target, Tensor)
        and predicted.squeeze().shape == target.squeeze().shape
    )


def is_whole(numbers: Tensor) -> bool:
    return not numbers.is_floating_point() or bool((numbers == numbers.round()).all())
