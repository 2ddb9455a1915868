"""A user's own loop gives the strategy its steps, by hand or through an attached optimizer."""

import copy

import pytest
import torch
from support import tiny, together
from torch import nn

from difffl import Mistake, Peer

MU = 2.0
FEDPROX = {"strategy": "fedprox", "strategy_arguments": {"mu": MU}}


class Model(nn.Module):
    """It has a sparse gradient, and a parameter that only some steps use."""

    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(6, 3, sparse=True), nn.Parameter(torch.ones(3))
        self.table.weight.data = torch.arange(18.0).view(6, 3).cos()

    def loss(self, step, shift=0):
        rows = self.table(torch.tensor([step % 6, 2]))
        return ((rows * self.scale if step % 2 else rows) - shift).square().mean()


def plainly(model, optimizer, step):
    optimizer.zero_grad()
    model.loss(step).backward()
    optimizer.step()


def with_a_closure(model, optimizer, step):
    optimizer.step(lambda: (optimizer.zero_grad(), model.loss(step).backward()))


def with_a_named_closure(model, optimizer, step):
    optimizer.step(closure=lambda: (optimizer.zero_grad(), model.loss(step).backward()))


def with_a_scaler(model, optimizer, step):
    optimizer.zero_grad()
    (scaler := torch.amp.GradScaler("cpu")).scale(model.loss(step)).backward()
    scaler.step(optimizer)


@pytest.mark.parametrize(
    ("take_step", "is_fused"),
    [
        (plainly, False),
        (with_a_closure, False),
        (with_a_named_closure, False),
        (with_a_scaler, False),
        (with_a_scaler, True),
    ],
)
def test_fedprox_through_an_attached_optimizer_is_the_proximal_term_in_the_loss(site, take_step, is_fused):
    model, plain = Model(), Model()
    model.table.sparse, plain.table.sparse = not is_fused, False
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5, fused=is_fused)
    with Peer(site.write(tiny(1, algorithm=FEDPROX, epochs=2)), 1, model, samples=1) as peer:
        peer.attach(optimizer)
        while peer.round <= peer.rounds:
            for step in range(4):
                take_step(model, optimizer, step)
            peer.exchange()
    take_step(model, optimizer, 1)  # The run is over, so nothing pulls any more.

    optimizer = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.5)
    for _ in range(4):
        start = copy.deepcopy(plain).requires_grad_(False)
        for step in range(4):
            optimizer.zero_grad()
            distance = sum((a - b).square().sum() for a, b in zip(plain.parameters(), start.parameters(), strict=True))
            (plain.loss(step) + MU / 2 * distance).backward()
            optimizer.step()
    plainly(plain, optimizer, 1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_an_attached_optimizer_gives_the_bytes_of_after_step(peer_of):
    make = peer_of(tiny(2, algorithm={"strategy": "corrected"}))

    def train(id, is_attached, calls_too=False):
        optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
        with make(id, model) as peer:
            for _ in range(2 * is_attached):
                peer.attach(optimizer)
            while peer.round <= peer.rounds:
                for step in range(3):
                    optimizer.zero_grad()
                    model.loss(step, shift=id).backward()
                    optimizer.step()
                    if calls_too or not is_attached:
                        peer.after_step(3)
                peer.exchange()
        return model.state_dict()

    by_hand = together(train, (1, 2), (False, False))
    torch.testing.assert_close(together(train, (1, 2), (True, True), (False, True)), by_hand, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 1, 3, 7])
def test_a_round_of_another_length_still_gets_the_whole_correction(site, steps):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
    nn.init.zeros_(model.bias)
    with Peer(site.write(tiny(1, algorithm={"strategy": "corrected"})), 1, model, samples=1) as peer:
        peer.attach(optimizer)
        model.bias.data += 1
        for count in (3, steps):
            for _ in range(count):
                optimizer.step()
            peer.exchange()
    assert model.bias.item() == pytest.approx(1 + 0.85 * 0.15)


def test_a_node_that_catches_up_forgets_its_momentum(peer_of):
    make = peer_of(tiny(2, epochs=4))

    def train(id):
        optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1, momentum=0.9)
        had_momentum = {}
        for until in [8] if id == 1 else [6, 8]:
            (peer := make(id, model)).attach(optimizer)
            with peer:
                while peer.round <= until:
                    had_momentum[peer.round] = bool(optimizer.state)
                    plainly(model, optimizer, 0)
                    peer.exchange()
        return had_momentum

    steady, restarted = together(train, (1, 2))
    assert (steady[8], restarted[6], restarted[8]) == (True, True, False)


def test_a_loop_that_gives_fedprox_no_gradients_is_told(site):
    with Peer(site.write(tiny(1, algorithm=FEDPROX)), 1, Model(), samples=1) as peer:
        with pytest.raises(Mistake, match=r"takes a torch.optim.Optimizer, not a Model"):
            peer.attach(Model())
        peer.after_step(1)
        with pytest.raises(Mistake, match=r"FedProx needs peer.attach\(optimizer\), or peer.before_step\(\)"):
            peer.exchange()
