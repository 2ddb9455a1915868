"""The device that a node computes on, and what each kind needs."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from difffl.node.data.batches import map_tensors
from difffl.node.errors import Mistake


def claim_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type != "cpu" and (device.index or 0) >= (count := getattr(torch, device.type).device_count()):
        raise Mistake(f'the device "{device}" is not available: torch finds {count} of that kind here')
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it once, at its first use.
        # A layer that has no deterministic kernel still runs, and torch names it in a warning.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.cuda.set_device(device.index or 0)  # Or `.cuda()` in the user's code would mean the first one.
    return device


def move_model(model: nn.Module, device: torch.device) -> None:
    wide = (name for name, each in (*model.named_parameters(), *model.named_buffers()) if each.dtype is torch.float64)
    if device.type == "mps" and (name := next(wide, None)):
        raise Mistake(f'the device "mps" has no float64, which the model uses for {name}; call .float() on it')
    model.to(device)


def on_device(value: Any, device: torch.device) -> Any:
    def moved(tensor: Tensor) -> Tensor:
        return (tensor.float() if device.type == "mps" and tensor.dtype is torch.float64 else tensor).to(device)

    return value if device.type == "cpu" else map_tensors(moved, value)


class PortablePool(nn.AdaptiveAvgPool2d):
    """Off the CPU it pools by two products: MPS refuses uneven sizes, and CUDA's gradient does not repeat."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.is_cpu else self.by_products(input)

    def by_products(self, images: Tensor) -> Tensor:
        assert isinstance(self.output_size, tuple)
        rows, columns = (
            nn.functional.adaptive_avg_pool1d(torch.eye(side), pooled).to(images)  # type: ignore[arg-type]
            for side, pooled in zip(images.shape[-2:], self.output_size, strict=True)
        )
        return rows.T @ images @ columns
