"""A faster kernel for the dense layers of any model under test. The model itself is not touched."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_LEAST_PRODUCTS = 2**18
"""Below this many multiplications, calling oneDNN costs more than it saves."""


def fast_dense_layers(device: torch.device) -> AbstractContextManager[object]:
    """Chosen by the kind of CPU and never by timing, so that every run rounds alike.

    On AMD's Zen 5 it halves the time of dense layers in testing, which even so is 31% of the main job.
    """
    # torch's default, MKL, leaves AVX-512 unused on AMD's CPUs. Without AVX-512 oneDNN is no faster.
    is_faster = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnn() if is_faster and device.type == "cpu" else nullcontext()


class _OneDnn(TorchFunctionMode):
    """Sends dense layers through oneDNN."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) == 3 and _suits(*args):
            return torch.ops.mkldnn._linear_pointwise.default(*args, "none", [], "")
        return function(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """The kernel has no derivative and does not autocast, and a model may ask for either inside `forward`."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active():
        return False
    if not (_is_plain(inputs) and _is_plain(weight) and (bias is None or _is_plain(bias))):
        return False
    is_layer = weight.dim() == 2 <= inputs.dim() and inputs.shape[-1] == weight.shape[1]
    is_layer &= bias is None or bias.shape == weight.shape[:1]
    return is_layer and inputs.numel() * len(weight) >= _LEAST_PRODUCTS


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous()
