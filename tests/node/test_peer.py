"""Peers in threads of one process, over real sockets."""

import io
import json
import math
import threading

import pytest
import torch
import zmq
from support import PATIENCE, REPOSITORY, TRACKING, tiny, together
from torch import nn

from difffl import Failure, Mistake
from difffl.node.link.protocol.frames import TOPIC_BYTES, new_topic
from difffl.node.link.zmq.keys import Key

TRIANGLE = [[1, 2], [2, 3], [1, 3]]
TRACKED = {"algorithm": TRACKING | {"strategy": f"{REPOSITORY}/examples/gradient_tracking/{TRACKING['strategy']}"}}


def test_an_exchange_after_a_failure_fails_at_once_and_entering_again_continues(peer_of):
    make = peer_of(tiny(2, epochs=1, link={"timeout": 1, "join_timeout": 1.5}))
    peers = [make(id, nn.Linear(1, 1)) for id in (1, 2)]

    def desert_or_fail(peer):
        with peer:
            if peer.id == "1":
                with pytest.raises(Failure, match="no neighbour to do round 1 with"):
                    peer.exchange()
                with pytest.raises(Failure, match=r"an earlier exchange failed \(no neighbour"):
                    peer.exchange()

    def finish(peer):
        with peer:
            return [peer.exchange(), peer.exchange()]

    together(desert_or_fail, peers)
    assert together(finish, peers) == [[2, 3], [2, 3]]


def test_watchers_are_shown_no_accuracy_for_a_number_that_is_not_finite(peer_of, tmp_path):
    make = peer_of(tiny(2, epochs=1) | {"watchers": ["laptop"]})

    def loop(peer):
        with peer:
            if peer.id == "1":
                node, key = peer.topology.node("1"), Key.read(tmp_path / "laptop.key")
                with zmq.Context() as context, context.socket(zmq.SUB) as watcher:
                    watcher.curve_serverkey, watcher.rcvtimeo = node.public_key.encode(), 20_000
                    watcher.curve_publickey, watcher.curve_secretkey = key.public.encode(), key.private.encode()
                    watcher.subscribe(new_topic("laptop"))
                    watcher.connect(f"tcp://127.0.0.1:{int(node.address.split(':')[1]) + 1000}")
                    for given, shown in [(torch.tensor(0.5, requires_grad=True), 0.5), (math.nan, None)]:
                        peer.show(given)
                        while json.loads(watcher.recv()[TOPIC_BYTES:])["accuracy"] != shown:
                            pass
                with pytest.raises(Failure, match="takes one number or None, not 'high'"):
                    peer.show("high")
            return [peer.exchange(), peer.exchange()]

    assert together(loop, [make(id, nn.Linear(1, 1)) for id in (1, 2)]) == [[2, 3], [2, 3]]


def test_a_node_whose_model_nobody_combines_is_degraded(peer_of, caplog):
    make = peer_of(tiny(4, [*TRIANGLE, [1, 4], [2, 4], [3, 4]], algorithm={"guard": 3}))
    models = [nn.Linear(4, 4, bias=False) for _ in range(4)]

    def loop(id, model):
        rng = torch.Generator().manual_seed(id)
        nn.init.zeros_(model.weight)
        with make(id, model) as peer:
            while peer.round <= peer.rounds:
                model.weight.data += torch.randn(4, 4, generator=rng) * (1e4 if id == 4 else 0.01)
                peer.exchange()
        return peer.attendance

    attendances = together(loop, (1, 2, 3, 4), models)
    assert [each.is_unlearned for each in attendances] == [False, False, False, True]
    assert "its data was not learned: no neighbour combined its model in 9 of 10 rounds" in caplog.text


def staged_model():
    """The first and last layers start frozen, so the trainable numbers move within the vector as they thaw."""
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    rng = torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data = torch.randn(each.shape, generator=rng) / 2
    model[0].requires_grad_(False)
    model[4].requires_grad_(False)
    return model


def staged_step(model, id, round, before_step=lambda: None):
    model[4].requires_grad_(round >= 3)
    model[0].requires_grad_(round >= 5)
    inputs = torch.randn(16, 3, generator=torch.Generator().manual_seed(100 * int(id) + round))
    model.zero_grad()
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    before_step()
    for each in model.parameters():
        if each.grad is not None:
            each.data -= 0.1 * each.grad


def train_staged(peer, model, until=None):
    with peer:
        while peer.round <= (until or peer.rounds):
            staged_step(model, peer.id, peer.round)
            peer.after_step(1)
            peer.exchange()
    return model.state_dict()


def test_layers_that_are_unfrozen_later_are_averaged_as_a_plain_loop_would(peer_of):
    make = peer_of(tiny(2, epochs=3, algorithm={"weights": "constant"}))
    models, plain = [staged_model(), staged_model()], [staged_model(), staged_model()]
    results = together(train_staged, [make(1, models[0]), make(2, models[1])], models)
    for round in range(1, 7):
        for id, model in enumerate(plain, 1):
            staged_step(model, id, round)
        for one, other in zip(*(model.state_dict().values() for model in plain), strict=True):
            if one.is_floating_point():
                other.copy_(one.add_(other).div_(2))
    for result in results:
        torch.testing.assert_close(result, plain[0].state_dict())
    assert not torch.equal(results[0]["0.weight"], staged_model()[0].weight)


@pytest.mark.parametrize(
    "method",
    [{}, {"algorithm": {"strategy": "corrected", "guard": 30}, "link": {"codec": "int8"}}, TRACKED],
    ids=["paper", "corrected", "tracking"],
)
def test_unfreezing_gives_the_same_bytes_across_a_stop(peer_of, method):
    make = peer_of(tiny(3, TRIANGLE, epochs=3, **method))

    def train(id, stops):
        model = staged_model()
        peer = make(id, model)
        for stop in stops:
            barrier.wait(PATIENCE)
            with peer:
                while peer.round <= stop:
                    staged_step(model, id, peer.round, peer.before_step)
                    peer.after_step(1)
                    peer.exchange()
                barrier.wait(PATIENCE)
            torch.save([model.state_dict(), peer.state_dict()], file := io.BytesIO())
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            (model := staged_model()).load_state_dict(weights)
            # One site unfreezes before it makes its peer, and the others afterwards.
            model[4].requires_grad_(id == 1 and stop >= 3)
            (peer := make(id, model)).load_state_dict(state)
        return model.state_dict()

    barrier = threading.Barrier(3)
    straight, stopped = (together(train, (1, 2, 3), [stops] * 3) for stops in ([6], [2, 4, 6]))
    torch.testing.assert_close(stopped, straight, rtol=0, atol=0)
    ours, theirs = (each["0.weight"] for each in straight[:2])
    assert (ours - theirs).norm() < 0.02 * (ours - staged_model()[0].weight).norm()


def test_a_node_that_missed_the_unfreezing_catches_up_with_every_layer(peer_of, caplog):
    make = peer_of(tiny(2, epochs=4, algorithm={"weights": "constant"}))

    def train(id):
        model = staged_model()
        if id == 1:
            return train_staged(make(id, model), model)
        train_staged(make(id, model), model, until=6)
        model = staged_model()
        return train_staged(make(id, model), model)

    steady, restarted = together(train, (1, 2))
    for name in ("0.weight", "4.weight"):
        assert torch.equal(steady[name], restarted[name])
    assert "caught up from round 1 to 7" in caplog.text
    assert "not learned" not in caplog.text


def test_sites_that_unfreeze_in_different_rounds_are_both_told(peer_of):
    make = peer_of(tiny(2))

    def train(id):
        model = staged_model()
        with pytest.raises(Mistake) as caught, make(id, model) as peer:  # noqa: PT012
            peer.exchange()
            model[0].requires_grad_(id == 1)
            peer.exchange()
        return str(caught.value)

    first, second = together(train, (1, 2))
    assert first.startswith("cannot train with 2: by round 2, the sites have unfrozen 0.weight, 0.bias only here;")
    assert second.startswith("cannot train with 1: by round 2, the sites have unfrozen 0.weight, 0.bias only there;")


def test_a_parameter_that_is_added_during_the_run_is_refused(peer_of):
    make = peer_of(tiny(2))

    def train(id):
        model = staged_model()
        with make(id, model) as peer:
            barrier.wait(PATIENCE)
            model.append(nn.Linear(1, 1))
            with pytest.raises(Mistake, match=r"the parameter 5\.weight was added or resized during the run"):
                peer.exchange()

    barrier = threading.Barrier(2)
    together(train, (1, 2))


def test_a_frozen_copy_that_each_site_changes_does_not_fail_the_handshake_after_a_stop(peer_of):
    make = peer_of(tiny(2, epochs=1))

    def train(id, is_swapped):
        model = staged_model()
        with make(id, model) as peer:
            model[4].weight.data += id
            peer.exchange()
            barrier.wait(PATIENCE)
        barrier.wait(PATIENCE)
        model[0].weight.data += is_swapped * id
        (resumed := make(id, model)).load_state_dict(state := states.setdefault(id, peer.state_dict()))
        with resumed:
            return resumed.exchange(), list(state["shared"]["changed"])

    barrier, states = threading.Barrier(2), {}
    assert together(train, (1, 2), [False] * 2) == [(3, ["4.weight"])] * 2
    with pytest.raises(Mistake, match=r"tensor 0\.weight is frozen"):
        together(train, (1, 2), [True] * 2)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_buffer_stays_at_its_site(peer_of, layout):
    make = peer_of(tiny(2, epochs=1))

    def train(id):
        model = nn.Linear(1, 1)
        nn.init.constant_(model.weight, id)
        model.register_buffer("graph", torch.ones(3, 3).tril(id).to_sparse(layout=layout))
        model.fixed = nn.Parameter(torch.eye(3).to_sparse(layout=layout), requires_grad=False)
        with make(id, model) as peer:
            peer.exchange()
            peer.exchange()
            peer.state_dict()
        return model.weight.item(), model.graph.to_dense().sum().item()

    assert together(train, (1, 2)) == [(1.5, 8), (1.5, 9)]


def test_peers_on_two_threads_both_get_a_strategy_that_is_slow_to_import(peer_of, tmp_path):
    (tmp_path / "heavy.py").write_text("import time, difffl\ntime.sleep(0.3)\nclass Own(difffl.Strategy):\n    pass\n")
    make = peer_of(tiny(2, algorithm={"strategy": "heavy.py:Own"}))
    assert [each.id for each in together(make, (1, 2), [nn.Linear(1, 1)] * 2)] == ["1", "2"]
