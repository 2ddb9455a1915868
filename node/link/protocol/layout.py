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

    @property
    def count(self) -> int:
        return self.trainable + self.buffers + self.delta

    @property
    def size(self) -> int:
        """Of a whole snapshot, in bytes."""
        return self.count * self.dtype.itemsize

    @property
    def change_size(self) -> int:
        assert self.codec
        return self.codec.size(self.trainable) + self.buffers * self.dtype.itemsize + _FOR_DELTA.size(self.delta)

    def change(self, base: Numbers, wanted: Numbers) -> Bytes:
        """What takes `base` near to `wanted`. Buffers go as they are, since a rounded variance could be negative."""
        assert self.codec
        parameters, buffers, delta = self._parts(wanted)
        with np.errstate(all="ignore"):
            difference = (parameters - base[: self.trainable]).astype(np.float32, copy=False)
            packed = (self.codec.pack(difference), buffers.view(np.uint8), _FOR_DELTA.pack(delta.astype(np.float32)))
        return np.concatenate(packed)

    def changed(self, base: Numbers, change: Bytes) -> Numbers:
        """The sender and every receiver get the same bits."""
        assert self.codec
        numbers = empty_array(self.count, self.dtype)
        parameters, buffers, delta = self._parts(numbers)
        first = self.codec.size(self.trainable)
        second = first + buffers.nbytes
        with np.errstate(all="ignore"):
            np.add(base[: self.trainable], self.codec.unpack(change[:first], self.trainable), out=parameters)
            buffers.view(np.uint8)[:] = change[first:second]
            delta[:] = _FOR_DELTA.unpack(change[second:], self.delta)
        return numbers

    def _parts(self, numbers: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        end = self.trainable + self.buffers
        return numbers[: self.trainable], numbers[self.trainable : end], numbers[end:]
