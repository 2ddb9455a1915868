"""The built-in MLP, with the same first weights, on pixels that are scaled only by 1/255."""

from torch import Tensor, nn

from difffl.node.learning.models import mlp
from difffl.node.learning.summaries import Sizing


class Unstandardise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images * 0.3081 + 0.1307


def model() -> nn.Module:
    return nn.Sequential(Unstandardise(), mlp(Sizing(input=(1, 28, 28), outputs=10)))
