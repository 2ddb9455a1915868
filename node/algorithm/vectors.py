"""Vector arithmetic that gives the same bits wherever in memory a received frame happens to lie."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
"""That of every tensor that torch allocates."""
_HAS_OPENBLAS = "openblas" in np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]


def empty(count: int, dtype: torch.dtype) -> Tensor:
    """numpy asks Linux for huge pages, which makes the first write to a large vector several times faster."""
    return torch.from_numpy(np.empty(count, np.float64 if dtype is torch.float64 else np.float32))


def aligned(vector: Tensor) -> Tensor:
    """OpenBLAS rounds alike at every alignment. MKL, which conda's numpy may use, does not."""
    return vector.clone() if not _HAS_OPENBLAS and vector.data_ptr() % _ALIGNMENT else vector


def dot(one: Tensor, other: Tensor) -> float:
    return float(aligned(one).numpy() @ aligned(other).numpy())


def weighted_sum(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """Summed in the order given."""
    total = torch.mul(vectors[0], weights[0], out=empty(len(vectors[0]), vectors[0].dtype))
    for weight, vector in zip(weights[1:], vectors[1:], strict=True):
        total.add_(vector, alpha=weight)
    return total
