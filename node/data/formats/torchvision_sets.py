"""`torchvision:NAME`, for its classification data sets."""

import inspect
import os
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from difffl.node.common.files import writing
from difffl.node.config.topology import Topology
from difffl.node.data.formats.idx import idx_files, idx_pool
from difffl.node.data.pixels import DEFAULT_IMAGE_SIZE, image_tensor
from difffl.node.data.pool import Pool, decoded
from difffl.node.errors import Failure, suggestion

DEFAULT_ROOT = "~/.cache/difffl"
_IDX_SETS = ("mnist", "fashionmnist", "kmnist")
_DOWNLOAD_SECONDS = 6 * 3600


def torchvision_pool(name: str, topology: Topology) -> Pool:
    root = topology.path(topology.data.root or DEFAULT_ROOT)
    # Debian and the authors ship the four files as they are, not in torchvision's layout.
    if name.lower() in _IDX_SETS and topology.data.root and not topology.data.image_size and (files := idx_files(root)):
        return idx_pool(files)
    train, test = (_pool(part, topology.data.image_size) for part in _open(name, root, topology))
    return Pool(train.labels, train.take, test.whole())


def _open(name: str, root: Path, topology: Topology) -> list[Any]:
    from torchvision import datasets

    kinds = {each.lower(): getattr(datasets, each) for each in datasets.__all__}
    if not callable(kind := kinds.get(name.lower())):
        raise topology.mistake("data.source", f'torchvision has no "{name}"{suggestion(name, datasets.__all__)}')
    signature = inspect.signature(kind)
    key, values = ("train", [True, False]) if "train" in signature.parameters else ("split", ["train", "test"])
    try:
        signature.bind(root, download=True, **{key: None})
    except TypeError:
        raise topology.mistake("data.source", f"{name} needs arguments; load it in a function of your own") from None
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    # The first node to get here downloads; the others then find the files.
    lock = FileLock(root / f".{kind.__name__}.lock", _DOWNLOAD_SECONDS) if os.access(root, os.W_OK) else nullcontext()
    try:
        with lock, redirect_stdout(sys.stderr):
            return [kind(str(root), download=True, **{key: value}) for value in values]
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise topology.mistake("data.source", f"torchvision reads {name} with {package}; install it") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise Failure(f"{name} is not in {root} (data.root), and could not be downloaded: {error}") from None


def _pool(dataset: Any, size: int | None) -> Pool:
    known = next((getattr(dataset, key) for key in ("targets", "labels", "_labels") if hasattr(dataset, key)), None)
    labels = np.asarray([target for _, target in dataset] if known is None else known).astype(np.int64)
    has_one_size = hasattr(dataset, "data")
    decode = partial(_image, dataset, size or (None if has_one_size else DEFAULT_IMAGE_SIZE), has_one_size)
    return Pool(labels, partial(decoded, decode, labels))


def _image(dataset: Any, size: int | None, keep_grey: bool, index: int) -> Tensor:
    return image_tensor(dataset[index][0], size, keep_grey)
