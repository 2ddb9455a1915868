"""A model's state on disk: model.safetensors, and what a checkpoint needs of it."""

import base64
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from difffl.node.storage.tensors import pack, raw, read_tensors, unpack, write_tensors

_EXTRAS = "difffl.extras"
"""The entry of a file's metadata, and the start of its tensors' names, for what is not a plain tensor."""


def write_model(file: Path, model: nn.Module) -> None:
    state = {_uncompiled(name): each for name, each in model.state_dict().items()}
    tensors = {name: each for name, each in state.items() if _is_plain(each)}
    extras = {name: each for name, each in state.items() if name not in tensors}
    metadata = {_EXTRAS: base64.b64encode(pack(extras, tensors, f"{_EXTRAS}.")).decode()} if extras else None
    write_tensors(file, tensors, metadata)


def read_model(file: Path, model: nn.Module) -> None:
    """Either side may have been compiled, in whole or in part."""
    tensors, metadata = read_tensors(file)
    state = {name: each for name, each in tensors.items() if not name.startswith(f"{_EXTRAS}.")}
    if _EXTRAS in metadata:
        state |= unpack(base64.b64decode(metadata[_EXTRAS]), tensors)
    present = model.state_dict()
    names = {_uncompiled(name): name for name in present}
    # A file may hold the tensors alone.
    kept = {name: each for name, each in present.items() if not isinstance(each, Tensor)}
    _load(model, kept | {names.get(_uncompiled(name), name): each for name, each in state.items()}, is_strict=True)


class ChangingState:
    """A model's state without the frozen parameters that are still as the model's function makes them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        frozen = {name: each for name, each in self._parameters().items() if not each.requires_grad}
        self._as_made = {name: _checksum(each) for name, each in frozen.items() if _is_plain(each)}
        pack(self._changing(), {})  # What cannot be saved is refused before it is trained.

    def state_dict(self) -> dict[str, Any]:
        now = self._parameters()
        # By their contents, since a write through `.data` leaves no other trace.
        self._as_made = {
            name: then
            for name, then in self._as_made.items()
            if name in now and not now[name].requires_grad and _checksum(now[name]) == then
        }
        trainable = [name for name, each in now.items() if each.requires_grad]
        return {"model": self._changing(), "as_made": self._as_made, "trainable": trainable}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved, present = state["model"], self._model.state_dict().keys()
        if differing := (saved.keys() - present) | (present - saved.keys() - self._as_made.keys()):
            raise RuntimeError(f"only one of them has {min(differing)}")
        for name, then in state.get("as_made", {}).items():
            if self._as_made.get(name) != then:
                raise RuntimeError(f"the frozen parameter {name} was made with other values then")
        _load(self._model, saved, is_strict=False)
        self._as_made = {name: each for name, each in self._as_made.items() if name not in saved}
        if "trainable" in state:
            trainable = set(state["trainable"])
            for name, each in self._parameters().items():
                each.requires_grad_(name in trainable)

    def _parameters(self) -> dict[str, nn.Parameter]:
        state = self._model.state_dict(keep_vars=True)
        return {name: each for name, each in state.items() if isinstance(each, nn.Parameter)}

    def _changing(self) -> dict[str, Any]:
        return {name: each for name, each in self._model.state_dict().items() if name not in self._as_made}


def _load(model: nn.Module, state: Mapping[str, Any], is_strict: bool) -> None:
    state = dict(state)
    for name, present in model.state_dict(keep_vars=True).items():
        if isinstance(present, Tensor) and not _is_plain(present) and isinstance(saved := state.get(name), Tensor):
            # Copying needs the same layout and, for the compressed ones, room for the same count of entries.
            blocks = present.values().shape[1:3] if present.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
            state[name] = saved = saved.to_sparse(layout=present.layout, blocksize=blocks).to(present.device)
            if not present.is_sparse and saved.shape == present.shape:
                present.resize_as_sparse_(saved)
    model.load_state_dict(state, strict=is_strict)


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw(tensor))
