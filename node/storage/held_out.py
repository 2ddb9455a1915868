"""Keeps a held-out test set to its rows when the data changes. Drawn anew, it would hold rows that were trained on."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch.utils.data import TensorDataset

from difffl.node.common.files import replacing
from difffl.node.config.topology import Topology
from difffl.node.data.pool import Pool, Samples
from difffl.node.data.sources import Source
from difffl.node.storage.folder import NodeFolder
from difffl.node.storage.tensors import Damaged, read_tree, write_tree

log = logging.getLogger(__name__)

FORMAT = 1
_KEY_BYTES = 8


def may_hold_out(topology: Topology) -> bool:
    return topology.data.is_files and not topology.data.test


def remember_test_rows(folder: NodeFolder, test: Samples) -> None:
    with replacing(folder.held_out) as draft:
        write_tree(draft, b"".join(_keys(test)), FORMAT, {})


class SourceOfChangedFiles(Source):
    """Tests on the rows that the node has remembered, and trains on all others."""

    def __init__(self, topology: Topology, folder: NodeFolder) -> None:
        super().__init__(topology)
        try:
            keys = read_tree(folder.held_out, FORMAT)
        except Damaged:
            keys = b""
        self._held = Counter(keys[at : at + _KEY_BYTES] for at in range(0, len(keys), _KEY_BYTES))
        self._share = topology.data.test_share

    def _read(self, path: Path) -> Pool:
        if (pool := super()._read(path)).test is not None:
            return pool
        # Counted, since equal rows may be on both sides.
        left, is_held = self._held.copy(), np.zeros(len(pool.labels), bool)
        for at, key in enumerate(_keys(pool.whole())):
            if left[key]:
                left[key], is_held[at] = left[key] - 1, True
        held, kept = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        # A node that pools several files has remembered the rows of them all.
        if not len(kept) or len(held) < min(self._held.total() or np.inf, self._share * len(is_held)) / 2:
            log.warning("the test set of %s is drawn anew, and may hold rows that were trained on", path.name)
            return pool
        return Pool(pool.labels[kept], lambda indices: pool.take(kept[indices]), pool.take(held))


def _keys(samples: Samples) -> Iterator[bytes]:
    if isinstance(samples, TensorDataset):
        samples = zip(*(each.numpy() for each in samples.tensors), strict=True)
    for row in samples:
        contents = b"".join(np.asarray(part).tobytes() for part in row)
        yield hashlib.blake2b(contents, digest_size=_KEY_BYTES).digest()
