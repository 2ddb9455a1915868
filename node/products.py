"""The inner product of long vectors, on the calling thread alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROW = 4096
"""A BLAS shares a longer product among its threads. Their number changes the rounding, and MKL's then spin."""


def inner(one: NDArray[np.floating[Any]], other: NDArray[np.floating[Any]]) -> float:
    end = len(one) - len(one) % _ROW
    rows = np.vecdot(one[:end].reshape(-1, _ROW), other[:end].reshape(-1, _ROW))
    return float(np.add.reduce(rows) + one[end:] @ other[end:])
