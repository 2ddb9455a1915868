"""Samples in batches: one endless stream for training, and single passes for testing."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, islice
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from difffl.node.common.seeds import derive, generator
from difffl.node.data.pool import Samples
from difffl.node.errors import Mistake

Batch = tuple[Any, Any]

MAX_COUNTED, MAX_COUNTING_SECONDS = 10**6, 30
"""For an iterable data set that does not give its length."""


@dataclass(frozen=True)
class Batches:
    """A data set, and the ways to go through it."""

    samples: Samples
    workers: int = 0

    @cached_property
    def count(self) -> int:
        return len(self.samples) if hasattr(self.samples, "__len__") else _counted(self.samples)

    def picked(self, indices: list[int]) -> Batch:
        """A few samples, read in this process. Past the last one they start again."""
        indices = [each % self.count for each in indices]
        if isinstance(self.samples, IterableDataset):
            found = {at: each for at, each in enumerate(islice(self._lap(), max(indices) + 1)) if at in indices}
            return _collated([found[each] for each in indices])
        return self[indices]

    def once(self, size: int) -> Iterator[tuple[int, Batch]]:
        """Every sample in order, with each batch's length."""
        if isinstance(self.samples, IterableDataset):
            return ((len(chunk), _collated(chunk)) for chunk in _chunks(islice(self._lap(), self.count), size))
        spans = [range(start, min(start + size, self.count)) for start in range(0, self.count, size)]
        return zip(map(len, spans), self._load(spans, seed=0), strict=True)

    def endless(self, size: int, skipped: int, *purpose: object) -> Iterator[Batch]:
        """Full batches, shuffled again each time the data runs out, after the first `skipped` of them."""
        size = min(size, self.count)
        laps, into_lap = divmod(skipped * size, self.count)
        if isinstance(self.samples, IterableDataset):
            stream = chain.from_iterable(self._lap() for _ in count())
            return map(_collated, _chunks(islice(stream, into_lap, None), size))
        order = chain.from_iterable(generator(*purpose, lap).permutation(self.count).tolist() for lap in count(laps))
        return self._load(_chunks(islice(order, into_lap, None), size), derive(*purpose, skipped))

    def __getitem__(self, indices: range | list[int]) -> Batch:
        if type(self.samples) is TensorDataset and len(self.samples.tensors) == 2:
            return _rows(*self.samples.tensors, indices=indices)
        if read_many := getattr(self.samples, "__getitems__", None):
            return _collated(read_many(list(indices)))
        return _collated([self.samples[index] for index in indices])

    def _load(self, batches: Iterable[range | list[int]], seed: int) -> Iterator[Batch]:
        if not self.workers or type(self.samples) is TensorDataset:
            return map(self.__getitem__, batches)
        return read_by_workers(self, batches, self.workers, seed)

    def __reduce__(self) -> tuple[Callable[[bytes], "Batches"], tuple[bytes]]:
        """For spawned workers, since pickle takes no lambda and no class that was defined in a function."""
        return _sent_to_worker, (cloudpickle.dumps(self.samples),)

    def _lap(self) -> Iterator[Any]:
        samples = iter(self.samples)
        try:
            yield next(samples)
        except StopIteration:
            raise Mistake("an iterable data set can be read only once; its __iter__ must start afresh") from None
        yield from samples


def _counted(samples: Iterable[Any]) -> int:
    seen, give_up_at = 0, time.monotonic() + MAX_COUNTING_SECONDS
    for seen, _ in enumerate(samples, 1):
        if seen > MAX_COUNTED or time.monotonic() > give_up_at:
            remedy = "give it a __len__: the samples in one epoch, or in one test"
            raise Mistake(f"the iterable data set {type(samples).__name__} has no end after {seen:,} samples; {remedy}")
    return seen


def _sent_to_worker(samples: bytes) -> Batches:
    return Batches(cloudpickle.loads(samples))


def _rows(inputs: Tensor, targets: Tensor, *, indices: range | list[int]) -> Batch:
    if isinstance(indices, range):
        span = slice(indices.start, indices.stop)
        return inputs[span].clone(), targets[span].clone()  # A model may write to its input.
    rows = torch.from_numpy(np.array(indices)).to(inputs.device)
    return inputs.index_select(0, rows), targets.index_select(0, rows.to(targets.device))


def _chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def _collated(samples: list[Any]) -> Batch:
    if not isinstance(samples[0], tuple | list) or len(samples[0]) != 2:
        length = f" of {len(samples[0])}" if isinstance(samples[0], tuple | list) else ""
        raise Mistake(f"each sample must be a pair, (input, target), not a {type(samples[0]).__name__}{length}")
    try:
        inputs, targets = default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise Mistake(f"the samples cannot be stacked into a batch: {error}") from None
    return inputs, targets


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(change, each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([map_tensors(change, each) for each in value])
    return value


def read_by_workers(source: Any, keys: Iterable[Any], workers: int, seed: int) -> Iterator[Any]:
    """`source[key]` for each key, in order, from processes that end with their node at once."""
    dismissal, dismiss = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        worker_init_fn=partial(_start_worker, dismissal),
        generator=torch.Generator().manual_seed(seed),
        # A spawned node would spawn its workers too, and each would import torch anew for every test.
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    with dismissal, dismiss:
        batches = iter(loader)
        try:
            yield from batches
        finally:
            dismiss.send_bytes(b"")  # Left to itself, torch waits up to five seconds for each.


def _start_worker(dismissal: Connection, _number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The node needs them until it has finished its step and saved.
    node = multiprocessing.parent_process()
    assert node

    def watch() -> None:
        wait([dismissal, node.sentinel])
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
