import pytest
import torch
from torch import nn

from difffl.node.learning.kernels import fast_dense_layers

CPU = torch.device("cpu")


def with_input_gradient(layer, inputs):
    with torch.enable_grad():
        inputs = inputs.clone().requires_grad_()
        return torch.autograd.grad(layer(inputs).sum(), inputs)[0]


def with_autocast(layer, inputs):
    with torch.autocast("cpu"):
        return layer(inputs)


USES = {
    "plain": lambda layer, inputs: layer(inputs),
    "sequences": lambda layer, inputs: layer(inputs.view(5, 2, 10, 300)),
    "transposed": lambda layer, inputs: layer(inputs.t().contiguous().t()),
    "no bias": lambda layer, inputs: nn.functional.linear(inputs, layer.weight, None),
    "one bias for all": lambda layer, inputs: nn.functional.linear(inputs, layer.weight, layer.bias[:1]),
    "float64": lambda layer, inputs: layer.double()(inputs.double()),
    "a gradient": with_input_gradient,
    "autocast": with_autocast,
    "vmap": lambda layer, inputs: torch.vmap(layer)(inputs.expand(2, -1, -1)),
}


FAST = {"plain", "sequences", "no bias"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("name", USES)
def test_the_fast_kernel_takes_only_plain_layers_and_gives_what_torch_gives(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")  # It runs on any CPU.
    torch.manual_seed(0)
    layer, inputs = nn.Linear(300, 200), torch.randn(100, 300)
    with torch.no_grad():
        expected = USES[name](layer, inputs)
        with torch.autograd.profiler.profile() as profile, fast_dense_layers(CPU):
            found = USES[name](layer, inputs)
    torch.testing.assert_close(found, expected)
    assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.function_events) == (name in FAST)
