"""Softmax regression on fixed numbers, which test_reference.py can follow by hand."""

import numpy as np
import torch
from torch import nn

SAMPLES = {"a": 7, "b": 30, "c": 12, "d": 55, "e": 21, "f": 40}


def arrays(node):
    rng = np.random.RandomState(ord(node))
    inputs = (rng.randn(SAMPLES[node], 5) + rng.randn(5)).astype(np.float32)
    return inputs, (inputs @ np.random.RandomState(0).randn(5, 3)).argmax(1)


def first_weights():
    return (np.random.RandomState(1).randn(3, 5) / 3).astype(np.float32)


def model():
    layer = nn.Linear(5, 3, bias=False)
    layer.load_state_dict({"weight": torch.from_numpy(first_weights())})
    return layer


def data(node):
    samples = list(zip(*arrays(node), strict=True))
    return samples, samples
