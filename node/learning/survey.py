"""One look through a data set before the first round: its classes, its scale, and values that are not finite."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from difffl.node.config.sections import MAX_LABELS, label_key
from difffl.node.data.batches import Batch, Batches
from difffl.node.data.pool import LazySamples, Samples
from difffl.node.errors import Mistake, listing
from difffl.node.learning.losses import IGNORED_LABEL
from difffl.node.learning.outputs import is_whole, tensors_in
from difffl.node.learning.task import is_finite

_SECONDS = 10
_SAMPLES_AT_ONCE = 64
_MOST_SUSPECTS = 20


@dataclass
class Survey:
    """Data that is slow to read is seen only in part."""

    is_complete: bool = True
    labels: set[int] | None = field(default_factory=set)
    """None where the targets are not whole numbers."""
    suspects: list[int] = field(default_factory=list)
    """The first samples that hold NaN or infinity."""
    _squares: float = 0.0
    _numbers: int = 0

    @property
    def scale(self) -> float | None:
        """Of the inputs, without those that are indices."""
        return math.sqrt(self._squares / self._numbers) if self._squares else None

    def note(self, first: int, inputs: object, targets: object) -> None:
        for tensor in tensors_in(inputs):
            if tensor.layout is torch.strided and (tensor.is_floating_point() or tensor.dtype is torch.uint8):
                self._note_scale(first, tensor)
        if not is_finite(targets):
            for tensor in tensors_in(targets):
                self._note_suspects(first, tensor)
        if not isinstance(targets, Tensor) or not is_whole(targets := targets[targets.isfinite()]):
            self.labels = None
        elif self.labels is not None and len(self.labels) <= MAX_LABELS:
            self.labels |= set(targets.long().unique().tolist()) - {IGNORED_LABEL}

    def _note_scale(self, first: int, tensor: Tensor) -> None:
        if not math.isfinite(length := float(torch.linalg.vector_norm(tensor.float()))):
            self._note_suspects(first, tensor)
            length = float(torch.linalg.vector_norm(tensor.cpu().double().nan_to_num(0, 0, 0)))
        self._squares, self._numbers = self._squares + length * length, self._numbers + tensor.numel()

    def _note_suspects(self, first: int, tensor: Tensor) -> None:
        rows = (~tensor.isfinite()).reshape(len(tensor), -1).any(1).nonzero()[:_MOST_SUSPECTS, 0]
        self.suspects = sorted({*self.suspects, *(rows + first).tolist()})[:_MOST_SUSPECTS]


def survey(batches: Batches) -> Survey:
    found, seen, give_up_at = Survey(), 0, time.monotonic() + _SECONDS
    for count, batch in _stretches(batches):
        found.note(seen, *batch)
        if (seen := seen + count) < batches.count and time.monotonic() > give_up_at:
            found.is_complete = False
            break
    return found


def _stretches(batches: Batches) -> Iterator[tuple[int, Batch]]:
    samples = batches.samples
    if isinstance(samples, LazySamples):
        yield batches.count, (None, samples.targets)  # Decoded images are finite, and standardised.
    elif type(samples) is TensorDataset:
        rows = max(1, 2**22 * batches.count // max(1, *(each.numel() for each in samples.tensors)))
        for inputs, targets in zip(*(each.split(rows) for each in samples.tensors), strict=True):
            yield len(inputs), (inputs, targets)
    else:
        yield from batches.once(_SAMPLES_AT_ONCE)


def class_names(*data_sets: Samples) -> tuple[str, ...] | None:
    """Refuses data sets in which one label means different classes."""
    lists = sorted((names for each in data_sets for names in _lists(each)), key=len, reverse=True)
    for names in lists:
        if names != lists[0][: len(names)]:
            both = f"[{listing(lists[0])}] and [{listing(names)}]"
            raise Mistake(f"the data sets list different classes, {both}, so one label means two things")
    return lists[0] if lists else None


def _lists(samples: Samples) -> list[tuple[str, ...]]:
    if isinstance(samples, Subset):
        return _lists(samples.dataset)
    if isinstance(samples, ConcatDataset):
        return [names for each in samples.datasets for names in _lists(each)]
    names = getattr(samples, "classes", None)
    if not isinstance(names, list | tuple) or not names or not all(isinstance(each, str) for each in names):
        return []
    if (relabel := getattr(samples, "target_transform", None)) and any(
        isinstance(label := relabel(at), int) and label != at for at in range(len(names))
    ):
        return []  # The user has put the labels in an order of their own.
    return [tuple(map(label_key, names))]
