"""A real node, with a neighbour that the test plays itself."""

import json
import signal
import socket
import time

import numpy as np
import pytest
import zmq
from safetensors.numpy import load_file
from support import PATIENCE, tiny
from tasks import tiny as task
from zmq.utils.monitor import recv_monitor_message

from difffl.node.aggregation.building import build_aggregator
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.config.topology_file import read_topology
from difffl.node.link.protocol.frames import MAX_FRAME_BYTES, VERSION, Chunk, Header, decode, encode, new_topic
from difffl.node.link.protocol.messages import Hello, Status
from difffl.node.link.zmq.keys import Key
from difffl.node.peer import handshake

COUNT = 2 * SharedState(task.model()).count


@pytest.fixture
def context():
    context = zmq.Context()
    context.rcvtimeo = PATIENCE * 1000
    yield context
    context.destroy(linger=0)


def subscriber(context, node, key, id="2", port_offset=0):
    host, port = node["address"].split(":")
    socket = context.socket(zmq.SUB)
    if key:
        socket.curve_serverkey = node["public_key"].encode()
        socket.curve_publickey, socket.curve_secretkey = key.public.encode(), key.private.encode()
    socket.subscribe(b"")
    socket.subscribe(new_topic(id))
    monitor = socket.get_monitor_socket()
    socket.connect(f"tcp://{host}:{int(port) + port_offset}")
    return socket, monitor


def is_admitted(context, node, key, **options):
    socket, monitor = subscriber(context, node, key, **options)
    with socket, monitor:
        while (event := recv_monitor_message(monitor)["event"]) in (zmq.EVENT_CONNECT_DELAYED, zmq.EVENT_CONNECTED):
            pass
        socket.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def test_a_node_admits_its_neighbours_and_watchers_to_their_own_ports_and_nobody_else(site, context):
    node = site.wire(tiny(3) | {"watchers": ["laptop"]})["nodes"][0]
    site.node(1).says("waiting for 2")
    keys = {id: Key.read(site / f"keys/{id}.key") for id in ("2", "3", "laptop")} | {
        "stranger": Key.new(),
        "plain": None,
    }
    assert [who for who, key in keys.items() if is_admitted(context, node, key)] == ["2"]
    assert [who for who, key in keys.items() if is_admitted(context, node, key, port_offset=1000)] == ["laptop"]


def test_a_watcher_that_subscribes_to_everything_gets_only_metrics(site, context):
    node = site.wire(tiny(2) | {"watchers": ["laptop"]})["nodes"][0]
    site.hold(1, 9)
    site.node(1).says("waiting for 2")
    socket, _monitor = subscriber(context, node, Key.read(site / "keys/laptop.key"), port_offset=1000)
    socket.recv()
    site.node(2)
    while (status := json.loads(socket.recv()[16:]))["round"] < 9:
        assert set(status) == {"round", "rounds", "accuracy", "links"}


def test_without_watchers_their_port_is_closed(site):
    host, port = site.wire(tiny(2))["nodes"][0]["address"].split(":")
    site.node(1).says("waiting for 2")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port) + 1000))


def numbers(value, count=COUNT):
    return np.full(count, value, np.float32).tobytes()


def chunk(data, **changes):
    return lambda topic, status: [
        encode(topic, Header(status, chunk=Chunk(status.round, 10, 0.1, 0, len(data))._replace(**changes))),
        data,
    ]


BAD_MESSAGES = {
    "a malformed header": lambda topic, status: [topic + bytes([VERSION]) + b"\xc1garbage"],
    "protocol version 9": lambda topic, status: [topic + b"\x09"],
    "numbers that are not finite": chunk(numbers(np.nan)),
    "numbers that are not finite (too large)": chunk(numbers(3e38)),
    "400 bytes where the model has": chunk(numbers(1e6, 100)),
    "4,000,000 bytes where the model has": chunk(numbers(1e6, 10**6)),
    "a malformed header (no samples)": chunk(numbers(1e6), samples=0),
    "a malformed header (step size)": chunk(numbers(1e6), step_size=np.nan),
    "a message of 3 frames": lambda topic, status: [*chunk(numbers(1e6))(topic, status), b""],
}
ENDING_THE_CONNECTION = {
    "a frame that is broken or over 16 MiB": chunk(bytes(MAX_FRAME_BYTES + 1)),
    "a change to its snapshot of round 1, which we do not hold": chunk(numbers(1e6), base=1),
}


@pytest.mark.parametrize("last", ENDING_THE_CONNECTION)
def test_each_bad_message_counts_at_once_as_a_missed_round_and_never_reaches_the_model(site, context, last):
    messages = BAD_MESSAGES | {last: ENDING_THE_CONNECTION[last]}
    rounds = len(messages)
    # With this timeout, a node that waited for a bad round would outlast the test.
    ours, theirs = site.wire(tiny(2, epochs=rounds, rounds_per_epoch=1, link={"timeout": 10**4}))["nodes"][::-1]
    key = Key.read(site / "keys/2.key")
    publisher = context.socket(zmq.XPUB)
    publisher.curve_server, publisher.curve_secretkey = True, key.private.encode()
    publisher.bind(f"tcp://{ours['address']}")
    node = site.node(1)
    topic = publisher.recv()[1:]
    topology = read_topology(site / "net.json")
    hello = Hello(handshake(topology, build_aggregator(topology, "2", task.model(), 1)), rounds, 1.0)
    publisher.send(encode(topic, Header(Status(1, 1, False, 0.0, False, False, True), hello)))
    listener, _monitor = subscriber(context, theirs, key)
    deadline = time.monotonic() + PATIENCE
    for round, frames in enumerate(messages.values(), 1):
        status = Status(round, round, True, None, True, False, True)
        publisher.send(encode(topic, Header(status)))
        while not ((header := decode(listener.recv_multipart())).chunk and header.chunk.round == round):
            assert time.monotonic() < deadline
        publisher.send_multipart(frames(topic, status))
    while (event := publisher.recv())[:1] != b"\x01":  # It calls again after the last of them.
        pass
    publisher.send(encode(event[1:], Header(status._replace(leaving=True), hello)))
    assert "node 1 degraded (without 2)" in node.wait().stdout

    for line, expected in zip(site.metrics(1), messages, strict=True):
        assert line["missing"]["2"].startswith(f"it sent {expected.partition(' (')[0]}")
        assert line["weights"] == {"1": 1}
        assert f"rejected a message from 2: it sent {expected.partition(' (')[0]}" in node.stderr
    site.launch("--set", "algorithm.strategy=individual", out="alone")
    trained, alone = (load_file(site / f"{out}/nodes/1/model.safetensors") for out in ("run", "alone"))
    assert all(np.array_equal(trained[name], alone[name]) for name in alone)


@pytest.mark.slow
def test_a_revoked_key_is_shut_out_and_the_run_continues_without_it_or_with_a_new_one(site, context):
    """The steps of docs/how-to/revoke-a-key.md."""
    site.wire(tiny(3, [[1, 2], [1, 3]], epochs=1))
    for node in [site.node(id) for id in (1, 2, 3)]:
        node.wait()
    leaked = Key.read(site / "keys/3.key")
    site.run("difffl", "keys", "net.json", "--id", 3, "--out", "new-keys")
    first = site.node(1, "--set", "training.epochs=2", "--set", "link.timeout=2").says("waiting for")
    hub = json.loads((site / "net.json").read_text())["nodes"][0]
    assert not is_admitted(context, hub, leaked)
    first.signal(signal.SIGTERM)
    first.wait(1)

    def continue_to(epochs, ids, *words):
        keys = {1: "keys/1.key", 2: "keys/2.key", 3: "new-keys/3.key"}
        return {id: site.node(id, "--key", keys[id], "--set", f"training.epochs={epochs}", *words) for id in ids}

    for id, node in continue_to(2, (1, 2, 3)).items():
        assert f"node {id} finished" in node.wait().stdout
    second = continue_to(3, [2])[2].says("waiting for 1")
    assert "node 1 degraded (without 3)" in continue_to(3, [1], "--set", "link.join_timeout=3")[1].wait().stdout
    second.wait()
