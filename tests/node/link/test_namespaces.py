"""Nodes on hosts of their own, on a network that is cut and loses packets."""

import os
import shutil
import subprocess
from functools import partial

import pytest
from support import enter_namespace, needs, tiny


class Network:
    """Hosts on a bridge that is itself in a namespace, so no packet can leave."""

    def __init__(self, site):
        self._site, self.made = site, []

    def build(self, document):
        switch = self._add("switch")
        self._ip(switch, "link add bridge0 up type bridge")
        for id in document["nodes"]:
            host = self._add(id)
            self._ip(switch, f"link add port{id} up master bridge0 type veth peer name eth0 netns {host}")
            self._ip(host, f"address add {self.address(id)}/24 dev eth0")
            # Whole segments would make one lost packet stand for forty.
            self._ip(host, "link set eth0 up gso_max_segs 1")
        self._site.wire(
            document | {"nodes": [{"id": id, "address": f"{self.address(id)}:7000"} for id in document["nodes"]]}
        )

    def address(self, id):
        return f"192.0.2.{id}"

    def start(self, id):
        return self._site.node(id, prepare=partial(enter_namespace, self._name(id)))

    def filter(self, id, rule=""):
        chain = f"chain arriving {{ type filter hook input priority 0; {rule}\n}}"
        self._nft(id, f"flush ruleset\ntable inet test {{ {chain}\n}}")

    def throttle(self, sender, receiver, rate):
        """One direction of one link."""
        for command in [
            "qdisc add dev eth0 root handle 1: htb",
            f"class add dev eth0 parent 1: classid 1:1 htb rate {rate} quantum 1514",
            "qdisc add dev eth0 parent 1:1 bfifo limit 6000",
            f"filter add dev eth0 parent 1: u32 match ip dst {self.address(receiver)} flowid 1:1",
        ]:
            done = subprocess.run(["tc", "-n", self._name(sender), *command.split()], capture_output=True, text=True)
            needs("namespaces", done.returncode and f"cannot limit a link's rate: {done.stderr}")

    def dropped(self, id):
        words = self._nft(id, "list ruleset").split()
        return int(words[words.index("packets") + 1])

    def _nft(self, id, script):
        command = ["ip", "netns", "exec", self._name(id), "nft", "-f", "-"]
        return subprocess.run(command, input=script, text=True, check=True, stdout=subprocess.PIPE).stdout

    def _name(self, id):
        return f"difffl-test-{os.getpid()}-{id}"

    def _add(self, id):
        made = subprocess.run(["ip", "netns", "add", self._name(id)], capture_output=True, text=True)
        needs("namespaces", made.returncode and f"cannot make a network namespace: {made.stderr}")
        self.made.append(self._name(id))
        return self._name(id)

    def _ip(self, namespace, command):
        subprocess.run(["ip", "-n", namespace, *command.split()], check=True)


@pytest.fixture
def network(site):
    is_possible = os.name == "posix" and os.geteuid() == 0 and shutil.which("ip") and shutil.which("nft")
    needs("namespaces", not is_possible and "network namespaces need root, iproute2 and nftables")
    network = Network(site)
    yield network
    for name in network.made:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@pytest.mark.slow
def test_a_partition_heals_with_no_model_thrown_away_and_no_round_skipped(site, network):
    network.build(tiny(5, [[1, 2], [2, 3], [1, 3], [3, 4], [4, 5]], epochs=30, link={"timeout": 4}))
    for id, round in [(3, 4), (1, 10), (5, 40)]:
        site.hold(id, round)
    nodes = {id: network.start(id) for id in range(1, 6)}
    site.reaches(3, 4)
    site.reaches(4, 4)
    for id, other in [(3, 4), (4, 3)]:
        network.filter(id, f"ip saddr {network.address(other)} drop")
    site.release(3, 4)
    site.reaches(1, 10)
    site.reaches(5, 40)
    for id in (3, 4):
        network.filter(id)
    nodes[4].says("3 (it is catching up)")
    site.release(5, 40)
    site.release(1, 10)
    for id, node in nodes.items():
        assert "finished" in node.wait().stdout
        assert site.rounds_begun(id) == list(range(1, 61))
    assert "4 is back in round 39" in nodes[3].stderr  # Those ahead still hold the round before their own.
    assert "3 is back in round 40" in nodes[4].stderr
    assert [site.record(id)["missed_rounds"] for id in (1, 2, 4, 5)] == [0, 0, 36, 0]


def test_a_node_cut_off_alone_waits_and_is_taken_back(site, network):
    network.build(tiny(3, epochs=15, link={"timeout": 4}))
    site.hold(3, 4)
    site.hold(2, 20)
    nodes = [network.start(id) for id in (1, 2, 3)]
    site.reaches(3, 4)
    for id, other in [(3, 2), (2, 3)]:
        network.filter(id, f"ip saddr {network.address(other)} drop")
    site.release(3, 4)
    site.reaches(2, 20)
    nodes[2].says("waiting for 2 (")
    assert site.rounds_begun(3)[-1] <= 5
    for id in (2, 3):
        network.filter(id)
    nodes[2].says("waiting for 2 (it is working)")
    site.release(2, 20)
    for node in nodes:
        assert "finished" in node.wait().stdout
    assert "to 20 with the model of 2" in nodes[2].stderr


@pytest.mark.slow
def test_ten_percent_packet_loss_changes_no_byte(site, network):
    network.build(tiny(3, epochs=3, step_size=0.01) | {"model": "tiny.py:wide"})
    for id in (1, 2, 3):
        network.filter(id, "numgen random mod 100 < 10 counter drop")
    for node in [network.start(id) for id in (1, 2, 3)]:
        node.wait(seconds=250)
    assert network.dropped(2) > 50
    site.launch(out="clean")
    assert site.models() == site.models("clean")


@pytest.mark.slow
def test_one_direction_of_a_link_that_is_too_slow_is_named_and_left_out(site, network):
    triangle = tiny(3, [[1, 2], [2, 3], [1, 3]], step_size=0.01, link={"timeout": 4})
    network.build(triangle | {"model": "tiny.py:wide"})
    network.throttle(1, 2, "100kbit")  # A chunk takes ten seconds.
    first, second, third = (network.start(id) for id in (1, 2, 3))
    assert "node 2 degraded (without 1)" in second.wait().stdout
    assert "goes on without 1: its snapshots do not reach us: the link is too slow" in second.stderr
    assert "our snapshots do not reach 2: the link is too slow" in first.wait().stderr
    assert "node 3 finished" in third.wait().stdout
    assert site.record(3)["missed_rounds"] == 0
