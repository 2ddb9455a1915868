"""A whole data set, before it is partitioned or used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from difffl.node.common.seeds import generator
from difffl.node.errors import Mistake

Indices = NDArray[np.int64]
Samples = Any
"""Pairs of (input, target), in any form that a DataLoader takes."""


@dataclass(frozen=True)
class Needs:
    """The settings that decide how a file is read."""

    labels: tuple[str, ...] | None
    image_size: int | None
    model: str
    loss: str


@dataclass(frozen=True)
class Pool:
    """Samples that can be picked by their index, and the test set if they came with one."""

    labels: Indices
    """Each sample's class; all zero where the targets are not classes."""
    take: Callable[[Indices], Samples]
    test: Samples | None = None

    def whole(self) -> Samples:
        return self.take(np.arange(len(self.labels)))

    def holding_out(self, share: float, *purpose: object) -> Self:
        """The same samples, a seeded share of which is now the test set."""
        count = len(self.labels)
        held_count = min(max(1, round(share * count)), count - 1)
        held, kept = map(np.sort, np.split(generator("held out", *purpose).permutation(count), [held_count]))
        return type(self)(self.labels[kept], lambda indices: self.take(kept[indices]), self.take(held))


MAX_CACHED_BYTES = 256 * 2**20
_MOST_NAMED = 100


@dataclass(frozen=True)
class LazySamples:
    """Decoded when they are asked for."""

    decode: Callable[[int], Tensor]
    indices: Indices
    targets: Tensor

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: int) -> tuple[Tensor, Tensor]:
        return self.decode(int(self.indices[at])), self.targets[at]


def decoded(decode: Callable[[int], Tensor], labels: Indices, indices: Indices) -> Samples:
    """Decoded once where that fits in memory, and otherwise each time they are used."""
    lazy = LazySamples(decode, indices, torch.from_numpy(labels[indices]))
    if not len(lazy) or (first := lazy[0][0]).nbytes * len(lazy) > MAX_CACHED_BYTES:
        return lazy
    inputs = first.new_empty((len(lazy), *first.shape))
    unreadable = []
    for at in range(len(lazy)):
        try:
            inputs[at] = lazy[at][0]
        except Mistake as mistake:
            unreadable.append(f"\n  {mistake}")
    if unreadable:
        raise Mistake(f"mend or remove these files:{''.join(unreadable[:_MOST_NAMED])}")
    return TensorDataset(inputs, lazy.targets)
