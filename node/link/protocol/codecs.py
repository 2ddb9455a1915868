"""Codecs: numbers in fewer bytes. Unpacking is exact arithmetic, so every machine gets the same bits from it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from difffl.node.link.protocol.messages import Bytes

Floats = NDArray[np.float32]

BLOCK = 256


class Codec(Protocol):
    """Packs float32 numbers into bytes, and back."""

    def size(self, count: int) -> int:
        """The bytes that so many numbers take."""
        ...

    def pack(self, numbers: Floats) -> Bytes: ...
    def unpack(self, packed: Bytes, count: int) -> Floats: ...


class Bfloat16:
    """The upper half of each float32, rounded to the nearest. ml_dtypes takes over twice as long."""

    def size(self, count: int) -> int:
        return 2 * count

    def pack(self, numbers: Floats) -> Bytes:
        bits = numbers.view(np.uint32) + np.uint32(0x8000)
        bits >>= 16
        return bits.astype("<u2").view(np.uint8)

    def unpack(self, packed: Bytes, count: int) -> Floats:
        bits = packed.view("<u2").astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)


@dataclass(frozen=True)
class Blocks:
    """A float32 scale for each block of 256, then each number as a whole multiple of its block's scale."""

    bits: int
    """8, or 4: then the low halves of the bytes hold the first half of the numbers, and the high halves the second."""

    def size(self, count: int) -> int:
        return _blocks(count) * (4 + BLOCK * self.bits // 8)

    def pack(self, numbers: Floats) -> Bytes:
        blocks = np.zeros((_blocks(len(numbers)), BLOCK), np.float32)
        blocks.reshape(-1)[: len(numbers)] = numbers
        largest = 2 ** (self.bits - 1) - 1
        # A scale of zero, or one so small that it has lost its digits, could not be divided by.
        scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / np.float32(largest), np.finfo(np.float32).tiny)
        blocks /= scales
        steps = np.rint(blocks, out=blocks).astype(np.int8).reshape(-1).view(np.uint8)
        if self.bits == 4:
            low, high = np.split(steps, 2)
            steps = np.bitwise_or(low & 15, high * np.uint8(16))
        return np.concatenate([scales.astype("<f4").reshape(-1).view(np.uint8), steps])

    def unpack(self, packed: Bytes, count: int) -> Floats:
        blocks = _blocks(count)
        scales, steps = packed[: 4 * blocks].view("<f4"), packed[4 * blocks :].view(np.int8)
        if self.bits == 4:
            steps = np.concatenate([steps * np.int8(16), steps]) >> 4
        numbers = steps.astype(np.float32).reshape(blocks, BLOCK)
        numbers *= scales[:, None]
        return numbers.reshape(-1)[:count]


def _blocks(count: int) -> int:
    return -(-count // BLOCK)


CODECS: dict[str, Codec | None] = {"none": None, "bf16": Bfloat16(), "int8": Blocks(8), "int4": Blocks(4)}
