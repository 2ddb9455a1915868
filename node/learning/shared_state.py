"""The part of a model that nodes average, as one flat vector. The model's own tensors are never rebound."""

from collections.abc import Iterator
from math import prod

import torch
from torch import Tensor, nn

from difffl.node.algorithm.vectors import empty
from difffl.node.errors import Mistake
from difffl.node.link.messages import is_sound
from difffl.node.topology.identity import digest

MAX_NUMBERS = 2 * 10**9


class SharedState:
    """The trainable parameters, then the floating-point buffers that `state_dict` holds."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if not any(each.numel() for each in trainable.values()):
            raise Mistake("the model has no trainable parameters")
        refuse_too_large(model)
        stored = model.state_dict().keys()
        buffers = {name: each for name, each in model.named_buffers() if name in stored and _is_statistic(each)}
        shared = {name: _real(each) for name, each in (trainable | buffers).items()}
        self._shapes = {name: each.shape for name, each in shared.items()}
        # Where each is, not the tensor itself, since a module may replace a buffer as it trains.
        self._places = [(model.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in shared)]
        self._sizes = [prod(shape) for shape in self._shapes.values()]
        self._trainable_tensors = len(trainable)
        self.trainable_count = sum(self._sizes[: len(trainable)])
        self.count = sum(self._sizes)
        dtypes = {each.dtype for each in shared.values()}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.is_exact = dtypes == {self.dtype}
        """Whether `read` returns just what `write` was given."""

    def read(self, into: Tensor | None = None) -> Tensor:
        flat = empty(self.count, self.dtype) if into is None else into
        for tensor, part in self._pairs(flat):
            part.copy_(tensor)
        return flat

    def write(self, flat: Tensor) -> None:
        for tensor, part in self._pairs(flat):
            tensor.copy_(part)

    def spread(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each trainable parameter with its part of `flat`, which has a number for each, on the parameter's device."""
        return [(tensor, part.to(tensor.device)) for tensor, part in self._pairs(flat, self._trainable_tensors)]

    def layout(self) -> dict[str, str]:
        """What two models must have in common to be averaged: torch's layers, the shapes, and the frozen values."""
        described = {}
        for name, tensor in (*self._model.named_parameters(), *self._model.named_buffers()):
            form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            if name in self._shapes:
                described[f"tensor {name}"] = form
            elif isinstance(tensor, nn.Parameter):
                values = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                described[f"tensor {name}"] = f"frozen {form} {digest(values.data)}"
        for name, layer in self._model.named_modules():
            # Other libraries rename their classes between versions.
            if type(layer).__module__.startswith("torch.nn.modules."):
                described[f"layer {name or '(the model)'}"] = type(layer).__name__
        return described | {"the order of the tensors": digest("\0".join(self._shapes).encode())}

    def _pairs(self, flat: Tensor, tensors: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        parts = flat.split_with_sizes(self._sizes[:tensors])
        for place, shape, part in zip(self._places, self._shapes.values(), parts, strict=False):
            yield _real(getattr(*place)), part.view(shape)


def refuse_too_large(model: nn.Module) -> None:
    count = sum(each.numel() for each in model.parameters() if each.requires_grad and not nn.parameter.is_lazy(each))
    if count > MAX_NUMBERS:
        raise Mistake(f"the model has {count:,} trainable numbers, over the limit of {MAX_NUMBERS:,}")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _is_statistic(buffer: Tensor) -> bool:
    """An attention mask of −∞ is a constant, which averaging would turn into NaN."""
    return buffer.is_floating_point() and is_sound(buffer.detach().to("cpu", torch.float32).flatten().numpy())
