"""Your own training loop, with one call a round. Neither node ever sees the other's two classes.

difffl keys pair.json
python train.py left & python train.py right
"""

import sys

import torch
from torch import nn

import difffl

node = sys.argv[1]
torch.manual_seed(0)  # Every node must start from the same model.
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 4))

points = torch.randn(2000, 2)
quadrants = 2 * (points[:, 0] > 0) + (points[:, 1] > 0)
own = (points[:, 0] > 0) == (node == "right")
inputs, targets = points[own], quadrants[own]

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with difffl.Peer("pair.json", node, model, samples=len(inputs)) as peer:
    peer.attach(optimizer)
    while peer.round <= peer.rounds:
        for batch in torch.randint(len(inputs), (5, 32)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        peer.exchange()

print(f"{node}: accuracy on all four classes {(model(points).argmax(1) == quadrants).float().mean():.3f}")
