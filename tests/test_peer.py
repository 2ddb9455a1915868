"""Peers in threads of one process, over real sockets."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import zmq
from support import PATIENCE, free_port, tiny
from torch import nn

from difffl import Failure, Peer
from difffl.launcher.keying import make_keys
from difffl.node.link.frames import TOPIC_BYTES, new_topic
from difffl.node.link.keys import Key

TRIANGLE = [[1, 2], [2, 3], [1, 3]]


@pytest.fixture
def peer_of(tmp_path):
    """Writes the topology, and returns what makes its peers."""

    def wire(document):
        nodes = [{"id": id, "address": f"127.0.0.1:{free_port()}"} for id in document["nodes"]]
        (file := tmp_path / "net.json").write_text(json.dumps(document | {"nodes": nodes}))
        make_keys(file, None, tmp_path)
        return lambda id, model: Peer(file, id, model, samples=10, key=tmp_path / f"{id}.key")

    return wire


def together(function, *arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, *arguments, timeout=PATIENCE))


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
        luck = torch.Generator().manual_seed(id)
        nn.init.zeros_(model.weight)
        with make(id, model) as peer:
            while peer.round <= peer.rounds:
                model.weight.data += torch.randn(4, 4, generator=luck) * (1e4 if id == 4 else 0.01)
                peer.exchange()
        return peer.attendance

    attendances = together(loop, (1, 2, 3, 4), models)
    assert [each.is_degraded for each in attendances] == [False, False, False, True]
    assert "its data was not learned: no neighbour combined its model in 9 of 10 rounds" in caplog.text
