"""From `data.source` to one node's training and test samples."""

from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from difffl.node.common.seeds import seed_everything
from difffl.node.config.code import load_code
from difffl.node.config.topology import Topology
from difffl.node.config.values import torchvision_name
from difffl.node.data import mnist
from difffl.node.data.batches import Batches
from difffl.node.data.formats import read_pool
from difffl.node.data.formats.idx import idx_files, idx_pool
from difffl.node.data.formats.torchvision_sets import torchvision_pool
from difffl.node.data.partitions import partition
from difffl.node.data.pool import Indices, Needs, Pool, Samples


class NodeData(NamedTuple):
    """One node's samples."""

    train: Samples
    test: Samples
    classes: int | None = None
    """How many the whole network has, where that is known."""


class Source:
    """A run's data. What is partitioned is loaded once, so nodes forked afterwards share it."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    def preload(self) -> None:
        if self._topology.data.is_partitioned:
            _ = self._shards

    def load(self, id: str) -> NodeData:
        classes = len(self._topology.data.labels or ()) or None
        if self._topology.data.is_partitioned:
            train = self._pool.take(self._shard(id))
            return NodeData(train, self._pool.test, classes or int(self._pool.labels.max()) + 1)
        trains, tests = zip(*map(self._own, self._topology.owners[id]), strict=True)
        return NodeData(_joined(trains), _joined(tests), classes)

    def partition_classes(self, id: str) -> dict[int, int] | None:
        """A count for each class that the node has. A node's own data is nobody else's business."""
        if not self._topology.data.is_partitioned:
            return None
        labels, counts = np.unique(self._pool.labels[self._shard(id)], return_counts=True)
        return dict(zip(labels.tolist(), counts.tolist(), strict=True))

    def _shard(self, id: str) -> Indices:
        return np.concatenate([self._shards[each] for each in self._topology.owners[id]])

    @cached_property
    def _pool(self) -> Pool:
        topology = self._topology
        if name := torchvision_name(topology.data.source):
            return torchvision_pool(name, topology)
        if topology.data.is_files:
            return self._files(topology.data.source, "")
        files = idx_files(mnist.FOLDER)
        assert files
        return idx_pool(files)

    @cached_property
    def _shards(self) -> dict[str, Indices]:
        return partition(self._topology, self._pool.labels)

    def _own(self, id: str) -> tuple[Samples, Samples]:
        topology = self._topology
        if topology.data.is_files:
            pool = self._files(topology.data_path(id), id)
            return pool.whole(), pool.test
        seed_everything("code", topology.seed)
        function = load_code(topology, "data.source")
        seed_everything("data", topology.seed, id)
        pair = function(id)
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(_is_data_set, pair)):
            parts = ", ".join(type(each).__name__ for each in pair[:4]) if isinstance(pair, tuple | list) else ""
            problem = f"must return two data sets, (train, test), not {type(pair).__name__}({parts})"
            raise topology.mistake("data.source", f"{topology.data.source} {problem}")
        return pair[0], pair[1]

    def _files(self, template: str, id: str) -> Pool:
        topology = self._topology
        pool = self._read(topology.path(template, id))
        if topology.data.test:
            given = self._read(topology.path(topology.data.test, id))
            return Pool(pool.labels, pool.take, given.whole() if given.test is None else given.test)
        return pool.holding_out(topology.data.test_share, topology.seed, id) if pool.test is None else pool

    def _read(self, path: Path) -> Pool:
        topology, data = self._topology, self._topology.data
        return read_pool(path, Needs(data.labels, data.image_size, topology.model, topology.training.loss))


def _is_data_set(value: object) -> bool:
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return not isinstance(value, DataLoader | str) and (is_indexed or isinstance(value, IterableDataset))


def _joined(parts: tuple[Samples, ...]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    # Batches must mix the nodes' samples, so a stream is read into memory.
    listed: list[Samples] = [
        list(islice(each, Batches(each).count)) if isinstance(each, IterableDataset) else each for each in parts
    ]
    return ConcatDataset(listed)
