"""The part of a model that nodes average, as one flat vector. The model's own tensors are never rebound."""

from collections.abc import Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from difffl.node.algorithm.vectors import empty
from difffl.node.config.code import digest
from difffl.node.errors import Mistake
from difffl.node.learning.models import within_limit
from difffl.node.link.protocol.messages import is_sound

TRAINABLE, FROZEN, UNFROZEN = "t", "f", "u"
"""A parameter's role: trainable from the start, frozen so far, or frozen at the start and trainable since."""
_SAMPLED_NUMBERS = 1024


class _Slot(NamedTuple):
    """Where a tensor is, and not the tensor itself, since a module may replace a buffer as it trains."""

    module: nn.Module
    key: str
    shape: torch.Size
    dtype: torch.dtype

    @property
    def tensor(self) -> Tensor:
        return _real(getattr(self.module, self.key))


class SharedState:
    """The parameters that are or once were trainable, then the dense floating-point buffers of `state_dict`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        parameters, stored = dict(model.named_parameters()), model.state_dict().keys()
        if not any(each.numel() for each in parameters.values() if each.requires_grad):
            raise Mistake("the model has no trainable parameters")
        buffers = {name: each for name, each in model.named_buffers() if name in stored and _is_statistic(each)}
        self._parameters, self._buffers = _slots(model, parameters), _slots(model, buffers)
        self._first_seen: dict[str, tuple[str, str]] = {}
        """For each frozen parameter, how the first handshake described it, and a digest of some of its numbers."""
        self._share("".join(_role(name, each, TRAINABLE) for name, each in parameters.items()))

    def read(self, into: Tensor | None = None) -> Tensor:
        flat = empty(self.count, self.dtype) if into is None else into
        for tensor, part in self._pairs(flat):
            part.copy_(tensor)
        return flat

    def write(self, flat: Tensor) -> None:
        for tensor, part in self._pairs(flat):
            tensor.copy_(part)

    def split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each trainable parameter with its part of `flat`, which has a number for each, on the parameter's device."""
        if flat.shape != (self.trainable_count,):
            raise Mistake(f"algorithm.strategy: split takes {self.trainable_count:,} numbers, not {list(flat.shape)}")
        pairs = []
        for slot, part in zip(self._shared.values(), flat.split(self._sizes[: self._trainable_tensors]), strict=False):
            parameter = getattr(slot.module, slot.key)
            part = part.view(slot.shape).to(parameter.device)
            pairs.append((parameter, torch.view_as_complex(part.clone()) if parameter.is_complex() else part))
        return pairs

    def layout(self) -> dict[str, str]:
        """What two models must have had in common at the start: torch's layers, the shapes, and the frozen values."""
        described, roles = {}, dict(zip(self._parameters, self.roles, strict=True))
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            if roles.get(name, TRAINABLE) != TRAINABLE:
                if name not in self._first_seen:
                    self._first_seen[name] = f"frozen {form} {_digest(tensor)}", _digest(tensor, _SAMPLED_NUMBERS)
                described[f"tensor {name}"] = self._first_seen[name][0]
            elif name in self._shared:
                described[f"tensor {name}"] = form
        for name, layer in self._model.named_modules():
            # Other libraries rename their classes between versions.
            if type(layer).__module__.startswith("torch.nn.modules."):
                described[f"layer {name or '(the model)'}"] = type(layer).__name__
        return described | {"the order of the tensors": digest("\0".join([*roles, *self._buffers]).encode())}

    # Parameters that are unfrozen during the run.

    def present_roles(self) -> str:
        """`roles`, with the parameters that have been unfrozen since. One that is frozen again stays shared."""
        roles = dict(zip(self._parameters, self.roles, strict=True))
        for name, each in self._model.named_parameters():
            if each.requires_grad and (name not in roles or _real(each).shape != self._parameters[name].shape):
                remedy = "build the whole model first, and freeze what is to train later"
                raise Mistake(
                    f"the parameter {name} was added or resized during the run, so it is not averaged; {remedy}"
                )
            if roles.get(name) == FROZEN:
                roles[name] = _role(name, each, UNFROZEN)
        return "".join(roles.values())

    def with_roles(self, roles: str) -> Self:
        """It does not touch the model, so any thread may call it."""
        if len(roles) != len(self.roles) or not set(roles) <= {TRAINABLE, FROZEN, UNFROZEN}:
            raise Mistake("the peer's state is of another model")
        changed = copy(self)
        changed._share(roles)
        return changed

    def unfrozen(self, roles: str) -> list[str]:
        return [name for name, role in zip(self._parameters, roles, strict=False) if role == UNFROZEN]

    def widened(self, flat: Tensor, narrower: "SharedState", filling: Tensor) -> Tensor:
        """A vector of `narrower`, with or without its buffers, in this layout. `filling` gives the new numbers."""
        has_buffers = len(flat) > narrower.trainable_count
        sizes = narrower._sizes if has_buffers else narrower._sizes[: narrower._trainable_tensors]
        parts = dict(zip(self._shared, filling.split_with_sizes(self._sizes), strict=True))
        parts |= zip(narrower._shared, flat.split_with_sizes(sizes), strict=False)
        return torch.cat(list(parts.values())[: None if has_buffers else self._trainable_tensors])

    def state_dict(self) -> dict[str, Any]:
        """A frozen parameter that has changed, such as a running average, must not fail the next handshake."""
        changed = {
            name: description
            for name, (description, sample) in self._first_seen.items()
            if name in self._shared or _digest(self._parameters[name].tensor, _SAMPLED_NUMBERS) != sample
        }
        return {"roles": self.roles, "changed": changed}

    def restored(self, state: dict[str, Any]) -> Self:
        self._first_seen |= {name: (each, "") for name, each in state["changed"].items() if name in self._parameters}
        return self if state["roles"] == self.roles else self.with_roles(state["roles"])

    def _share(self, roles: str) -> None:
        self.roles = roles
        """A letter for each of the model's parameters."""
        named = list(zip(self._parameters.items(), roles, strict=True))
        trainable = {name: slot for (name, slot), role in named if role != FROZEN}
        self._shared = trainable | self._buffers
        self._sizes = [slot.shape.numel() for slot in self._shared.values()]
        self._trainable_tensors = len(trainable)
        self.trainable_count = within_limit(sum(self._sizes[: len(trainable)]))
        self.count = sum(self._sizes)
        dtypes = {slot.dtype for slot in self._shared.values()}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.is_exact = dtypes == {self.dtype}
        """Whether `read` returns just what `write` was given."""

    def _pairs(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for slot, part in zip(self._shared.values(), flat.split_with_sizes(self._sizes), strict=True):
            yield slot.tensor, part.view(slot.shape)


def _role(name: str, parameter: Tensor, if_trainable: str) -> str:
    if parameter.requires_grad and parameter.layout != torch.strided:
        raise Mistake(
            f"the parameter {name} is sparse, and only dense ones can be averaged; make it dense or freeze it"
        )
    return if_trainable if parameter.requires_grad else FROZEN


def _slots(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, _Slot]:
    slots = {}
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        slots[name] = _Slot(model.get_submodule(path), key, _real(tensor).shape, _real(tensor).dtype)
    return slots


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _digest(tensor: Tensor, most: int | None = None) -> str:
    """Of all its numbers, or of about `most` that are spread over it."""
    tensor = _real(tensor)
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return digest((_digest(entries.indices(), most) + _digest(entries.values(), most)).encode())
    numbers = tensor.flatten()[:: 1 + tensor.numel() // most if most else 1]
    dense = torch.empty(len(numbers), dtype=numbers.dtype).copy_(numbers) if most else numbers.cpu().contiguous()
    return digest(dense.view(torch.uint8).numpy().data)


def _is_statistic(buffer: Tensor) -> bool:
    """An attention mask of −∞ is a constant, which averaging would turn into NaN. A sparse one is a site's graph."""
    if buffer.layout != torch.strided or not buffer.is_floating_point():
        return False
    return is_sound(buffer.detach().to("cpu", torch.float32).flatten().numpy())
