"""The model that a topology names."""

from collections.abc import Callable
from math import ceil, prod

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from difffl.node.common.seeds import seed_everything
from difffl.node.config.code import load_code, named_code
from difffl.node.config.topology import Topology
from difffl.node.config.values import torchvision_name
from difffl.node.errors import Mistake, suggestion
from difffl.node.learning.devices import PortablePool
from difffl.node.learning.summaries import Sizing

MAX_NUMBERS = 2 * 10**9


def mlp(sizing: Sizing) -> nn.Module:
    """784-200-200-10 on MNIST."""
    hidden = [nn.Linear(prod(sizing.input), 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()]
    return _glorot(nn.Flatten(), *hidden, nn.Linear(200, sizing.outputs))


def cnn(sizing: Sizing) -> nn.Module:
    """Two convolutions and two dense layers, for images of any size."""
    channels, *sides = sizing.input
    height, width = (min(7, ceil(side / 4)) for side in sides)
    shrink = PortablePool((height, width)) if max(sides) > 28 else nn.Identity()
    model = _glorot(
        *(nn.Conv2d(channels, 16, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()),
        *(shrink, nn.Flatten()),
        *(nn.Linear(32 * height * width, 64), nn.ReLU(), nn.Linear(64, sizing.outputs)),
    )
    # Pooling on a CPU is several times faster in this layout.
    return model.to(memory_format=torch.channels_last)


def _glorot(*layers: nn.Module) -> nn.Module:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


def is_sized_from_data(topology: Topology) -> bool:
    return "model" not in named_code(topology)


def seed_for_model(topology: Topology, id: str) -> None:
    seed_everything("model", topology.seed, id if topology.training.init == "independent" else None)


def build_model(topology: Topology, id: str, sizing: Sizing | None) -> nn.Module:
    """`sizing` is for the built-in models."""
    make = _built_in(topology, sizing) if sizing else _own(topology)
    seed_for_model(topology, id)
    model = make()
    if not isinstance(model, nn.Module):
        raise topology.mistake("model", f"{topology.model} must return a torch.nn.Module, not {type(model).__name__}")
    return model


def refuse_too_large(model: nn.Module) -> None:
    within_limit(sum(each.numel() for each in model.parameters() if each.requires_grad and not is_lazy(each)))


def within_limit(count: int) -> int:
    if count > MAX_NUMBERS:
        raise Mistake(f"the model has {count:,} trainable numbers, over the limit of {MAX_NUMBERS:,}")
    return count


def _own(topology: Topology) -> Callable[[], object]:
    seed_everything("code", topology.seed)
    make = load_code(topology, "model")
    if isinstance(make, nn.Module):
        raise topology.mistake("model", f"{topology.model} is a model; name a function that returns one")
    return make


def _built_in(topology: Topology, sizing: Sizing) -> Callable[[], object]:
    if topology.model == "mlp":
        return lambda: mlp(sizing)
    if len(sizing.input) != 3:
        shape = f"inputs of shape (channels, height, width), not {sizing.input}"
        raise topology.mistake("model", f'"{topology.model}" takes {shape}')
    if not (name := torchvision_name(topology.model)):
        return lambda: cnn(sizing)
    from torchvision import models

    if name.lower() not in (known := models.list_models(models)):
        raise topology.mistake("model", f'torchvision has no classifier "{name}"{suggestion(name, known)}')

    def make() -> nn.Module:
        model: nn.Module = models.get_model(name, num_classes=sizing.outputs)
        model.register_forward_pre_hook(_grey_as_colour)
        return model

    return make


def _grey_as_colour(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1) if inputs[0].shape[1] == 1 else inputs[0]
