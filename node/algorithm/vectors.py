"""Vector arithmetic that gives the same bits wherever in memory a received frame happens to lie."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from difffl.node.common.arrays import empty_array, inner

_STRETCH = 2**18
"""Long vectors are worked through so many numbers at a time, which stay in the cache."""
_FOLD = 1021
"""A prime, so that the rows of a layer do not fall on each other."""
_ALIGNMENT = 64
"""That of every tensor that torch allocates."""
_HAS_OPENBLAS = "openblas" in np.show_config(mode="dicts")["Build Dependencies"]["blas"]["name"]


def empty(count: int, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(empty_array(count, np.float64 if dtype is torch.float64 else np.float32))


def dot(one: Tensor, other: Tensor) -> float:
    return inner(_aligned(one).numpy(), _aligned(other).numpy())


def length(vector: Tensor) -> float:
    return math.sqrt(dot(vector, vector))


def folded(vector: Tensor) -> Tensor:
    """A short sum of the vector's stretches. Two vectors are about as far apart as their folded forms."""
    numbers = vector.numpy()
    end = len(numbers) - len(numbers) % _FOLD
    total = np.add.reduce(numbers[:end].reshape(-1, _FOLD), axis=0, dtype=np.float64)
    total[: len(numbers) - end] += numbers[end:]
    return torch.from_numpy(total[: len(numbers)])


def weighted_sum(weights: Sequence[float], vectors: Sequence[Tensor]) -> Tensor:
    """Summed in the order given."""
    total = empty(len(vectors[0]), vectors[0].dtype)
    for part, first, *others in _stretches(total, *vectors):
        torch.mul(first, weights[0], out=part)
        for weight, other in zip(weights[1:], others, strict=True):
            part.add_(other, alpha=weight)
    return total


def cosines_to_sum(weights: Sequence[float], vectors: Sequence[Tensor]) -> list[float]:
    """Between each vector and their weighted sum, or 0 where either has no length. Each is read from memory once."""
    total_square, squares, products = 0.0, [0.0] * len(vectors), [0.0] * len(vectors)
    for parts in _stretches(*vectors):
        total = weighted_sum(weights, parts)
        total_square += dot(total, total)
        for at, part in enumerate(map(_aligned, parts)):  # Once, not for each product.
            squares[at] += dot(part, part)
            products[at] += dot(part, total)
    lengths = [math.sqrt(total_square) * math.sqrt(square) for square in squares]
    return [max(-1, min(1, each / length)) if length else 0 for each, length in zip(products, lengths, strict=True)]


def _aligned(vector: Tensor) -> Tensor:
    """OpenBLAS rounds alike at every alignment. MKL, which conda's numpy may use, does not.

    Copying for both would make the main job 3% slower.
    """
    return vector.clone() if not _HAS_OPENBLAS and vector.data_ptr() % _ALIGNMENT else vector


def _stretches(*vectors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    if len(vectors[0]) <= _STRETCH:
        return [vectors]
    return zip(*(each.split(_STRETCH) for each in vectors), strict=True)
