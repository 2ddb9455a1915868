"""The task of the folders beside it. Their identity holds this file's digest, so it must not change."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def model():
    layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    layers[0].bias.requires_grad_(False)
    return layers


def data(id):
    inputs = torch.randn(120, 4)
    targets = inputs[:, :3].argmax(1)
    return TensorDataset(inputs[:60], targets[:60]), TensorDataset(inputs[60:], targets[60:])
