"""The two forms in which a snapshot travels: whole, or as the change since the snapshot of the round before."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from difffl.node.common.arrays import empty_array
from difffl.node.link.protocol.codecs import Bfloat16, Codec
from difffl.node.link.protocol.messages import Bytes, Numbers

_FOR_DELTA = Bfloat16()


@dataclass(frozen=True)
class Layout:
    """How many numbers each part of a snapshot has."""

    dtype: np.dtype[Any]
    trainable: int
    buffers: int = 0
    delta: int = 0
    codec: Codec | None = None
    vectors: tuple[str, ...] = ()
    """The strategy's own, which lie between ψ and δ. Each is as long as the trainable numbers."""

    @property
    def delta_start(self) -> int:
        return self.trainable * (1 + len(self.vectors)) + self.buffers

    @property
    def count(self) -> int:
        return self.delta_start + self.delta

    @property
    def size(self) -> int:
        """Of a whole snapshot, in bytes."""
        return self.count * self.dtype.itemsize

    @property
    def change_size(self) -> int:
        assert self.codec
        rounded = self.codec.size(self.trainable) * (1 + len(self.vectors))
        return rounded + self.buffers * self.dtype.itemsize + _FOR_DELTA.size(self.delta)

    def change(self, base: Numbers, wanted: Numbers) -> Bytes:
        """What takes `base` near to `wanted`. Buffers go as they are, since a rounded variance could be negative."""
        assert self.codec
        *vectors, buffers, delta = self._parts(wanted)
        with np.errstate(all="ignore"):
            differences = (new - old for new, old in zip(vectors, self._parts(base), strict=False))
            packed = [self.codec.pack(each.astype(np.float32, copy=False)) for each in differences]
            return np.concatenate([*packed, buffers.view(np.uint8), _FOR_DELTA.pack(delta.astype(np.float32))])

    def changed(self, base: Numbers, change: Bytes) -> Numbers:
        """The sender and every receiver get the same bits."""
        assert self.codec
        numbers, size = empty_array(self.count, self.dtype), self.codec.size(self.trainable)
        *vectors, buffers, delta = self._parts(numbers)
        with np.errstate(all="ignore"):
            for new, old in zip(vectors, self._parts(base), strict=False):
                np.add(old, self.codec.unpack(change[:size], self.trainable), out=new)
                change = change[size:]
            buffers.view(np.uint8)[:] = change[: buffers.nbytes]
            delta[:] = _FOR_DELTA.unpack(change[buffers.nbytes :], self.delta)
        return numbers

    def _parts(self, numbers: Numbers) -> list[Numbers]:
        """In the order of a change: the parameters, the strategy's vectors, the buffers and δ."""
        ends = np.cumsum([self.trainable, self.buffers, *[self.trainable] * len(self.vectors)])
        parameters, buffers, *vectors, delta = np.split(numbers, ends)
        return [parameters, *vectors, buffers, delta]
