"""A task that trains in milliseconds, and that a test can hold at any node and round."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

HERE = Path(__file__).parent
node = None
last_round = None


def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))


def wide():
    """Its snapshots are sent without a copy, and in several chunks over TCP."""
    return nn.Sequential(nn.Linear(8, 2000), nn.Tanh(), nn.Linear(2000, 3))


def samples(count):
    inputs = torch.randn(count, 8)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def data(id):
    global node
    node = id
    return samples(50 + ord(id[-1]) % 10 * 7), samples(200)


def script(round, rounds):
    """A constant schedule that notes each round begun, and stays in it while a hold file exists."""
    global last_round
    if round != last_round:
        last_round = round
        with (HERE / f"rounds-{node}").open("a") as file:
            file.write(f"{round}\n")
        deadline = time.monotonic() + 200
        while (HERE / f"hold-{node}-{round}").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    return 1.0
