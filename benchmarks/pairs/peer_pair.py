"""Two peers exchange a model, as from a user's own loop.

python peer_pair.py TOPOLOGY.json MEGABYTES
"""

import sys
from functools import partial
from pathlib import Path

import torch
from pairing import Meter, run_pair
from torch import nn

from difffl import Peer


def exchange(topology: Path, megabytes: int, side: int, meter: Meter) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(500, 500, bias=False) for _ in range(megabytes)))
    meter.take_baseline()
    with Peer(topology, side, model, samples=600, key=topology.parent / "keys" / f"{side}.key") as peer:
        while peer.round <= peer.rounds:
            for parameter in model.parameters():
                parameter.detach().mul_(0.99).add_(0.001 * side)  # Stands for training.
            with meter.round():
                peer.exchange()
            assert len(peer.weights) == 2, "the neighbour was left out"


if __name__ == "__main__":
    run_pair(partial(exchange, Path(sys.argv[1]), int(sys.argv[2])))
