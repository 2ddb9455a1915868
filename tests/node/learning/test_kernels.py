import pytest
import torch
from torch import nn

from difffl.node.learning.kernels import fast_dense_layers
from difffl.node.learning.loss_calls import IGNORED_LABEL
from difffl.node.learning.losses import cross_entropy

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


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_model_gives_what_it_gives_without_the_fast_kernel(use):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(300, 200), torch.randn(100, 300)
    with torch.no_grad():
        expected = use(layer, inputs)
        with fast_dense_layers(CPU):
            found = use(layer, inputs)
    torch.testing.assert_close(found, expected)


def test_the_loss_of_many_rows_of_few_classes_is_torchs():
    torch.manual_seed(0)
    logits, target = torch.randn(500, 10, requires_grad=True), torch.randint(10, (500,))
    target[::7] = IGNORED_LABEL
    found, expected = (loss(logits, target) for loss in (cross_entropy, nn.functional.cross_entropy))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))
