"""Nodes started one by one over TCP, with no launcher."""

import json
import signal
import socket
import stat

import pytest
from support import free_port, tiny, wait_for

from difffl.node.link.zmq.keys import Key


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def with_node(document, index, **changes):
    return document | {"nodes": [node | changes if at == index else node for at, node in enumerate(document["nodes"])]}


@pytest.mark.parametrize("order", ["1234", "3142"])
def test_any_order_gives_the_bytes_of_a_launch(site, order):
    site.wire(tiny(4, [[1, 2], [2, 3], [3, 4], [2, 4]]))
    nodes = []
    for id in order:
        nodes.append(site.node(id))
        wait_for((site / f"run/nodes/{id}/pid").exists if id != order[-1] else nodes[-1].wait, f"node {id}")
    for id, node in zip(order, nodes, strict=True):
        assert f"node {id} finished: accuracy" in node.wait().stdout
    site.launch(out="launched")
    assert site.models() == site.models("launched")
    assert [each.name for each in (site / "run").iterdir()] == ["nodes"]
    assert site.node("1").wait().stdout == nodes[order.index("1")].stdout
    (site / "run/nodes/3").rename(site / "3")
    assert "has finished nodes, but no folder of 3" in site.launch(status=2).stderr
    (site / "3").rename(site / "run/nodes/3")
    site.launch()
    assert site.result()["accuracy"] == site.result("launched")["accuracy"]


def test_mnist_by_hand_gives_the_bytes_of_a_launch(site):
    """Snapshots of this size come in chunks and without a copy."""
    site.wire({"nodes": [1, 2, 3], "edges": [[1, 2], [2, 3]], "training": {"epochs": 1, "threads": 1}})
    for node in [site.start("difffl-node", "net.json", "--id", id) for id in "123"]:
        node.wait()
    site.launch()
    assert site.models() == site.models("runs/net")


@pytest.mark.parametrize(
    "host", ["localhost", pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback"))]
)
def test_host_names_and_ipv6(site, host):
    site.wire(tiny(2), host)
    for node in [site.node(1), site.node(2)]:
        node.wait()
    assert site.models()["1"] == site.models()["2"]


def test_bind_listens_elsewhere_than_the_public_address(site):
    document, port = site.wire(tiny(2)), free_port()
    site.write(with_node(document, 0, address=f"127.0.0.2:{port}"), "theirs.json")
    for node in [site.node(1, "--bind", f"127.0.0.2:{port}"), site.node(2, file="theirs.json")]:
        node.wait()


def test_a_port_in_use_is_named(site):
    port = int(site.wire(tiny(2))["nodes"][0]["address"].split(":")[1])
    with socket.create_server(("127.0.0.1", port)):
        assert f"port {port} is in use" in site.node(1).wait(1).stderr


def test_a_waiting_node_says_for_whom_and_why(site):
    document = site.wire(tiny(6, [[1, other] for other in range(2, 7)]))
    site.write(with_node(document, 0, public_key=Key.new().public), "stranger.json")
    site.node(3, file="stranger.json")
    site.node(5)
    mistyped = with_node(document, 4, public_key=Key.new().public)
    site.write(with_node(mistyped, 5, address="nowhere.invalid:7000"), "ours.json")
    node = site.node(1, file="ours.json", prepare=_know_no_names)
    node.says("waiting for 2 (connection refused")
    node.says("3 (key not accepted")
    node.says("5 (it broke off the handshake; its public_key in our file may be wrong)")
    node.says("6 (no such host (nowhere.invalid:7000))")


def _know_no_names():
    """So that no query leaves the machine."""
    real = socket.getaddrinfo
    socket.getaddrinfo = lambda *address, **options: real(*address, **options, flags=socket.AI_NUMERICHOST)


@pytest.mark.slow
def test_after_the_join_timeout_it_starts_with_those_that_are_there_or_exits(site):
    site.wire(tiny(3, link={"join_timeout": 1}))
    alone = site.node(3).wait(1)
    assert "no neighbour to do round 1 with" in alone.stderr
    assert site.record(3)["status"] == "failed"
    first = site.node(1, "--set", "link.join_timeout=600").says("waiting for 2")
    second = site.node(2, "--set", "link.join_timeout=4")
    assert "node 1 finished" in first.wait().stdout
    assert "node 2 degraded (without 3)" in second.wait().stdout


def test_models_that_differ_refuse_each_other_and_name_the_tensor(site):
    (site / "others.py").write_text(
        "import tiny, torch\n"
        "def wider():\n    model = tiny.model()\n    model[3] = torch.nn.Linear(16, 4)\n"
        "    model[1] = torch.nn.ReLU()\n    return model\n"
        "def frozen():\n    model = tiny.model()\n    model[0].requires_grad_(False)\n    return model\n"
        "def retouched():\n    model = frozen()\n    model[0].bias[5] += 1e-3\n    return model\n"
    )
    site.wire(tiny(2))
    first, second = site.node(1), site.node(2, "--set", "model=others.py:wider")
    assert "cannot train with 2: settings differ: tensor 3.weight is float32[3, 16] here" in first.wait(2).stderr
    assert "cannot train with 1: settings differ: tensor 3.weight is float32[4, 16] here" in second.wait(2).stderr
    assert "layer 1 is Tanh here and ReLU there" in first.stderr
    names = {1: "frozen", 2: "retouched"}
    for node in [site.node(id, "--set", f"model=others.py:{name}", out="frozen") for id, name in names.items()]:
        assert "settings differ: tensor 0.bias is frozen float32[16] #" in node.wait(2).stderr
    assert not any(site.rounds_begun(id) for id in "12")


@pytest.mark.slow
def test_a_run_under_way_goes_on_when_a_node_comes_with_other_settings(site):
    site.wire(tiny(3, link={"join_timeout": 60, "timeout": 2}))
    site.hold(1, 3)
    running = [site.node(1).says("waiting for 2"), site.node(2, "--set", "link.join_timeout=2")]
    site.reaches(2, 3)
    late = site.node(3, "--set", "training.step_size=0.5").wait(2)
    assert "cannot train with 2: settings differ: training.step_size is 0.5 here and 0.1 there" in late.stderr
    site.release(1, 3)
    assert "node 2 degraded (without 3)" in running[1].wait().stdout
    assert site.record(2)["missing"]["3"].startswith("settings differ")


def test_keys_are_private_kept_and_never_leak(site):
    site.write(tiny([1, {"id": "R&D", "step_size": 0.2}]) | {"watchers": ["laptop"]})
    own = site.run("difffl", "keys", "net.json", "--id", "R&D", "--out", "device")
    assert [each.name for each in (site / "device").iterdir()] == ["R&D.key"]
    public = Key.read(site / "device/R&D.key").public
    assert own.stdout == f"R&D {public}\n"
    document = json.loads((site / "net.json").read_text())
    assert document["nodes"] == [1, {"id": "R&D", "step_size": 0.2, "public_key": public}]

    document = site.wire(document)
    files = [*(site / "keys").iterdir(), site / "device/R&D.key"]
    assert sorted(each.name for each in files) == ["1.key", "R&D.key", "laptop.key"]
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}
    before = [each.read_bytes() for each in files]
    site.run("difffl", "keys", "net.json", "--id", 1)
    assert [each.read_bytes() for each in files] == before
    assert json.loads((site / "net.json").read_text()) == document

    for node in [site.node(1), site.node("R&D", "--key", "device/R&D.key")]:
        node.wait()
    written = [each.read_bytes() for each in (site / "run").rglob("*") if each.is_file()]
    written += [(each.stdout + each.stderr).encode() for each in site.commands]
    assert not [file for file in files for text in written if Key.read(file).private.encode() in text]


def test_what_is_missing_for_a_link_is_named_with_its_remedy(site):
    site.write(tiny(2))
    assert '1 has no address; write it as {"id": "1", "address": "HOST:PORT"}' in site.node(1).wait(2).stderr
    document = site.wire(tiny(2))
    assert "is not the key of 1" in site.node(1, "--key", "keys/2.key").wait(2).stderr
    private = Key.read(site / "keys/2.key").private
    (site / "keys/2.key").write_text(f'{{"private_key": "{private}" oops')
    damaged = site.node(2).wait(2).stderr
    assert damaged == "keys/2.key: not a key file that `difffl keys` wrote\n"
    site.write(with_node(document, 1, public_key=None), "partial.json")
    assert "`difffl keys partial.json --id 2`" in site.node(1, file="partial.json").wait(2).stderr
    (site / "keys/1.key").unlink()
    assert "make one with `difffl keys net.json --id 1`" in site.node(1).wait(2).stderr
    assert not (site / "run").exists()


@pytest.mark.slow
def test_check_is_a_trial_of_one_node_and_only_the_real_one_stops_the_run(site):
    site.wire(tiny(4, [[1, 2], [1, 3], [1, 4]]))
    running = [site.node(2), site.node(3, "--set", "seed=7")]
    for node in running:
        node.says("waiting for 1")
    trial = site.run("difffl", "check", "net.json", "--id", 1, status=1)
    lines = [" ".join(line.split()) for line in trial.stdout.splitlines()]
    assert {"data 113 samples to train on, 200 to test on", "one step ok", "link 2 ok"} <= set(lines)
    assert "link 3 settings differ: seed is 0 here and 7 there" in lines
    assert lines[-1].startswith("link 4 connection refused")
    assert site.rounds_begun(2) == []
    assert [node.status for node in running] == [None, None]
    last, hub = site.node(4).says("waiting for 1"), site.node(1)
    assert "node 1: cannot train with 3: settings differ: seed is 0 here and 7 there" in hub.wait(2).stderr
    assert "node 3: cannot train with 1" in running[1].wait(2).stderr
    for node in (running[0], last):
        assert "the run stops, since 1 cannot train with 3: settings differ" in node.wait(2).stderr


@pytest.mark.slow
def test_watch_shows_every_reachable_node_and_training_does_not_need_it(site):
    document = site.wire(tiny(4, link={"timeout": 4, "join_timeout": 6}) | {"watchers": ["laptop"]})
    site.hold(1, 5)
    with socket.create_server(("127.0.0.1", int(document["nodes"][1]["address"].split(":")[1]) + 1000)):
        nodes = [site.node(id) for id in (1, 2, 3)]
        nodes[1].says("training goes on unwatched: cannot listen")
    site.reaches(1, 5)
    site.reaches(3, 6)
    rows = [
        " ".join(line.split()) for line in site.run("difffl", "watch", "net.json", "--once").stdout.splitlines()[2:]
    ]
    assert rows[0] == f"1 5/10 {site.metrics(1)[-1]['accuracy']:.2%} 1 of 1 up"
    assert rows[2].startswith("3 6/10")
    assert "1 of 2 up; 4: connection refused" in rows[2]
    assert rows[3].startswith("4 - - unreachable: connection refused")
    watch = site.start("difffl", "watch", "net.json")
    wait_for(lambda: "5/10" in watch.stdout, "a table")
    watch.signal(signal.SIGSTOP)
    site.release(1, 5)
    for node in nodes:
        node.wait()
