"""Keeping part of a model as it is, and putting the rest into training mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_MARK = "_is_frozen_by_difffl"


def freeze(module: nn.Module) -> None:
    """Freezes a module's parameters and its statistics, so that none of it trains or travels.

    `requires_grad_(False)` alone leaves BatchNorm's statistics changing, and so on the wire. Here they become frozen
    parameters under the same names, and the layers that hold them go into eval mode, where they must stay.
    """
    module.requires_grad_(False)
    setattr(module, _MARK, True)
    for layer in module.modules():
        stored = layer.state_dict().keys()
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.is_floating_point() and name in stored:
                setattr(layer, name, nn.Parameter(buffer, requires_grad=False))
                layer.training = False


def enter_training_mode(model: nn.Module) -> None:
    """All of it, as `model.train()` does, except what `freeze` froze and nothing has made trainable since."""
    model.train()
    for layer in model.modules():
        is_frozen = getattr(layer, _MARK, False) and not any(each.requires_grad for each in layer.parameters())
        if is_frozen or isinstance(getattr(layer, "running_mean", None), nn.Parameter):
            layer.eval()


@contextmanager
def testing_mode(model: nn.Module) -> Iterator[None]:
    model.eval()
    try:
        yield
    finally:
        enter_training_mode(model)
