"""Tensors on disk, as safetensors. Nothing is pickled."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from difffl.node.errors import Mistake

_TENSOR, _ARRAY, _SPARSE, _TUPLE, _SET, _LARGE = range(6)
"""The msgpack extensions. The first two hold a tensor's name in the file."""


class Damaged(Exception):
    """A file is cut or changed."""


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    seen, separate = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in seen else tensor  # safetensors refuses tied weights.
        seen.add(storage)
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(separate, file, metadata)
    except SafetensorError as error:
        raise OSError(str(error).rpartition("I/O error: ")[2]) from None
    file.chmod(mode)  # It makes the file private, whatever the umask.


def read_tensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(file, "pt") as opened:
            # Cloned, since what it returns is mapped from a file that will be replaced.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
            return tensors, opened.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise Damaged(error) from None


def pack(tree: Any, tensors: dict[str, Tensor], prefix: str = "") -> bytes:
    """Nested plain values. The tensors among them are added to `tensors`."""

    def packed(value: object) -> bytes:
        return bytes(msgpack.packb(value, default=plain, strict_types=True))

    def reference(kind: int, tensor: Tensor) -> object:
        tensors[name := f"{prefix}{len(tensors)}"] = tensor
        return msgpack.ExtType(kind, name.encode())

    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return reference(_ARRAY, torch.tensor(value.copy()))
        if isinstance(value, Tensor) and value.layout != torch.strided:
            sparse = value.detach().to_sparse_coo().coalesce()
            return msgpack.ExtType(_SPARSE, packed([sparse.indices(), sparse.values(), list(sparse.shape)]))
        if isinstance(value, Tensor):
            return reference(_TENSOR, value)
        if isinstance(value, tuple):
            return msgpack.ExtType(_TUPLE, packed(list(value)))
        if isinstance(value, set | frozenset):
            return msgpack.ExtType(_SET, packed(sorted(value, key=repr)))  # For the same bytes in every process.
        if isinstance(value, int):
            return int(value) if abs(value) < 2**63 else msgpack.ExtType(_LARGE, hex(value).encode())
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, dict):
            return dict(value)
        if isinstance(value, list | float):
            return list(value) if isinstance(value, list) else float(value)
        allowed = "numbers, text, tensors, arrays, lists, tuples, sets and dicts"
        raise Mistake(f"cannot save a {type(value).__name__}; the state of a weight rule or a model may hold {allowed}")

    return packed(tree)


def unpack(packed: bytes, tensors: Mapping[str, Tensor]) -> Any:
    def extended(kind: int, contents: bytes) -> object:
        if kind in (_TENSOR, _ARRAY):
            return tensors[contents.decode()].numpy() if kind == _ARRAY else tensors[contents.decode()]
        if kind == _LARGE:
            return int(contents, 16)
        parts = unpack(contents, tensors)
        if kind == _SPARSE:
            return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
        return tuple(parts) if kind == _TUPLE else set(parts)

    return msgpack.unpackb(packed, strict_map_key=False, ext_hook=extended)


def write_tree(file: Path, tree: Any, format: int, metadata: dict[str, str]) -> None:
    """Nested plain values and tensors, with a checksum."""
    tensors: dict[str, Tensor] = {}
    tensors["tree"] = torch.frombuffer(bytearray(pack(tree, tensors)), dtype=torch.uint8)
    write_tensors(file, tensors, metadata | {"format": str(format), "crc32": _checksum(tensors)})


def read_tree(file: Path, format: int) -> Any:
    """Reads `format` and those before it."""
    tensors, metadata = read_tensors(file)
    if "tree" not in tensors or metadata.get("crc32") != _checksum(tensors):
        raise Damaged("its checksum does not match")
    if metadata.get("format") not in [str(each + 1) for each in range(format)]:
        raise Mistake(f"{file}: format {metadata.get('format')}, but this difffl reads {format}; upgrade difffl")
    return unpack(tensors["tree"].numpy().tobytes(), tensors)


def raw(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(raw(tensor), crc)
    return f"{crc:08x}"
