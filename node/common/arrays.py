"""Arrays as long as a model: their memory and their inner product."""

import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

LARGE_BYTES = 32 * 2**20
"""malloc itself keeps what is smaller."""
_SLACK = 1.125

_spare: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
"""By size. It has no lock, since a block comes back on whichever thread lets go of it, at any point."""


def empty_array(count: int, dtype: DTypeLike) -> np.ndarray:
    """Not initialised. Its memory becomes spare once no array, tensor or socket refers to any part of it.

    The kernel is slow to zero fresh pages: with those, exchanging a model of 100 MB takes 9% longer.
    """
    size = count * np.dtype(dtype).itemsize
    if size < LARGE_BYTES:
        return np.empty(count, dtype)
    block = _block(size)
    # Through a memoryview, or numpy would let views refer straight to `block`, and outlive `lent`.
    lent = np.frombuffer(block.data, dtype, count)
    weakref.finalize(lent, _spare[len(block)].append, block)
    return lent


def release_spare() -> None:
    """What is still in use goes back to the system when it is let go."""
    _spare.clear()


def _block(size: int) -> NDArray[np.uint8]:
    for length, blocks in sorted(_spare.copy().items()):
        if size <= length <= size * _SLACK:
            with suppress(IndexError):
                return blocks.pop()
    return np.empty(size, np.uint8)  # numpy asks Linux for huge pages, and torch does not.


_ROW = 4096
"""A BLAS shares a longer product among its threads. Their number changes the rounding, and MKL's then spin."""


def inner(one: NDArray[np.floating[Any]], other: NDArray[np.floating[Any]]) -> float:
    end = len(one) - len(one) % _ROW
    rows = np.vecdot(one[:end].reshape(-1, _ROW), other[:end].reshape(-1, _ROW))
    return float(np.add.reduce(rows) + one[end:] @ other[end:])
