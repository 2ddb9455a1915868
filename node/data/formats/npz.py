"""An .npz file of inputs `x` and targets `y`."""

import logging
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from difffl.node.config.sections import label_key
from difffl.node.config.values import code_name
from difffl.node.data.pixels import has_channels_last, on_white, standardised
from difffl.node.data.pool import Needs, Pool
from difffl.node.errors import Mistake, listing, suggestion

log = logging.getLogger(__name__)

Array = NDArray[Any]

_TRAINING_NAMES = [("x", "y"), ("x_train", "y_train"), ("arr_0", "arr_1")]
_TEST_NAMES = ("x_test", "y_test")


def read(file: Path, needs: Needs) -> Pool:
    arrays = _arrays(file)
    names = next((pair for pair in _TRAINING_NAMES if set(pair) <= set(arrays)), None)
    if names is None:
        raise Mistake(f"{file}: expected the arrays x and y, but it has {listing(arrays) or 'none'}")
    has_test = set(_TEST_NAMES) <= set(arrays)
    if unused := arrays.keys() - {*names, *(_TEST_NAMES if has_test else ())}:
        log.warning("%s: not used: %s; a test set is named x_test and y_test", file, listing(sorted(unused)))
    try:
        inputs, targets = _pair(arrays, names, needs)
        test = TensorDataset(*_pair(arrays, _TEST_NAMES, needs)) if has_test else None
    except ValueError as error:
        raise Mistake(f"{file}: {error}") from None
    are_classes = targets.dim() == 1 and not targets.is_floating_point()
    labels = targets.numpy() if are_classes else np.zeros(len(targets), np.int64)
    return Pool(labels, lambda at: TensorDataset(inputs[at], targets[at]), test)


def _arrays(file: Path) -> dict[str, Array]:
    try:
        with np.lib.npyio.NpzFile(file.open("rb"), own_fid=True, allow_pickle=False) as archive:
            return {name.lower(): np.asarray(archive[name]) for name in archive.files}
    except ValueError:
        raise Mistake(f"{file}: an array holds Python objects; save it with .astype(float) or .astype(str)") from None
    except (OSError, EOFError, BadZipFile, zlib.error) as error:
        raise Mistake(f"{file}: cannot be read as an .npz file: {error}") from None


def _pair(arrays: dict[str, Array], names: tuple[str, str], needs: Needs) -> tuple[Tensor, Tensor]:
    x, y = (np.atleast_1d(arrays[name]) for name in names)
    if len(x) != len(y):
        raise ValueError(f"{names[0]} has {len(x)} rows and {names[1]} has {len(y)}")
    if not len(x):
        raise ValueError(f"{names[0]} is empty")
    return _inputs(x, names[0], needs), _targets(y, names[1], needs)


def _inputs(x: Array, name: str, needs: Needs) -> Tensor:
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        if x.ndim == 3 or x.shape[-1] in (1, 3):
            return standardised(x.reshape(*x.shape[:3], -1))
        if x.shape[1] in (1, 3):
            return standardised(np.moveaxis(x, 1, -1))
    if needs.model != "mlp" and not code_name(needs.model):
        if x.dtype == np.uint8 and has_channels_last(x.shape) and x.shape[-1] == 4:
            return standardised(on_white(x))
        x = x[:, None] if x.ndim == 3 else np.moveaxis(x, -1, 1) if has_channels_last(x.shape) else x
    # A model of the user's own may need whole numbers, for an embedding.
    keeps_integers = x.dtype.kind in "iu" and code_name(needs.model)
    return _tensor(x[:, None] if x.ndim == 1 else x, name, np.int64 if keeps_integers else np.float32)


def _targets(y: Array, name: str, needs: Needs) -> Tensor:
    if y.dtype.kind in "US":
        return _numbered(y.astype(str).reshape(len(y)), name, needs)
    if needs.loss != "cross_entropy":
        is_whole = y.dtype.kind in "iu" and needs.loss != "mse"
        return _tensor(y, name, np.int64 if is_whole else np.float32)
    values = _tensor(y[:, 0] if y.shape[1:] == (1,) else y, name, np.float64)
    if values.dim() == 2 and (values >= 0).all() and ((values.sum(1) - 1).abs() < 1e-3).all():
        return values.float()  # One-hot rows, or probabilities.
    if (values != values.round()).any():
        raise ValueError(f'{name} holds fractions, which are no classes; for regression, set training.loss to "mse"')
    return values.long()


def _numbered(names: Array, name: str, needs: Needs) -> Tensor:
    found, at = np.unique(names, return_inverse=True)
    if (labels := needs.labels) is None:
        raise ValueError(f"{name} holds names ({listing(found)}); list those of the whole network as data.labels")
    numbers = {label_key(label): number for number, label in enumerate(labels)}
    for each in found:
        if label_key(each) not in numbers:
            raise ValueError(f'{name} holds "{each}", which is not in data.labels{suggestion(each, labels)}')
    return torch.tensor([numbers[label_key(each)] for each in found])[at]


def _tensor(array: Array, name: str, dtype: type[np.number[Any]]) -> Tensor:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype}, not numbers")
    numbers = np.ascontiguousarray(array, dtype)
    if not (finite := np.isfinite(numbers).reshape(len(numbers), -1).all(1)).all():
        raise ValueError(f"row {finite.argmin()} of {name} holds NaN or infinity")
    return torch.from_numpy(numbers)
