"""MNIST, and the data sets that copy its four IDX files."""

import gzip
import zlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from difffl.node.data.pixels import standardised
from difffl.node.data.pool import Pool
from difffl.node.errors import Mistake

_NAMES = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def idx_files(folder: Path) -> list[Path] | None:
    """The four files, compressed or not, if the folder has them all."""
    found = [
        next((file for end in (".gz", "") if (file := folder / f"{name}{end}").is_file()), None) for name in _NAMES
    ]
    return [file for file in found if file] if all(found) else None


def idx_pool(files: list[Path]) -> Pool:
    images, labels, test_images, test_labels = map(_read, files)
    classes = labels.astype(np.int64)
    return Pool(classes, lambda at: _samples(images[at], labels[at]), _samples(test_images, test_labels))


def _samples(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> TensorDataset:
    return TensorDataset(standardised(images[..., None]), torch.tensor(labels, dtype=torch.int64))


def _read(file: Path) -> NDArray[np.uint8]:
    try:
        contents = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        rank = contents[3]
        shape = np.frombuffer(contents, ">u4", count=rank, offset=4)
        return np.frombuffer(contents, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise Mistake(f"{file}: not a whole IDX file: {error}") from None
