"""`difffl-launch --ray` on a real cluster."""

import json
import signal
from collections import Counter

import numpy as np
import psutil
import pytest
from ray_support import ADDRESS, Cluster, why_no_cluster
from support import free_port, is_gone, needs, tiny, wait_for

import difffl
from difffl.node.config.topology_file import read_topology
from difffl.node.errors import Failure

WORKERS = ("127.0.0.2", "127.0.0.3")
RING = [[1, 2], [2, 3], [3, 4], [4, 1]]


def _started():
    needs("ray", why_no_cluster())
    cluster = Cluster()
    try:
        cluster.start(*WORKERS)
        yield cluster
    finally:
        cluster.remove()


@pytest.fixture(scope="module")
def cluster():
    yield from _started()


@pytest.fixture
def own_cluster():
    yield from _started()


def start(site, cluster, document=None):
    if document:
        site.write(document)
    site.pin_script()
    return site.start_launch("--ray", ADDRESS, **cluster.inside)


def pid_of(site, id):
    wait_for((site / f"run/nodes/{id}/pid").exists, f"the pid of {id}")
    return site.pid(id)


@pytest.mark.slow
def test_two_workers_give_the_bytes_of_a_local_launch(site, cluster):
    site.hold(1, 3)
    launch = start(site, cluster, tiny(4, RING, threads=None))
    site.reaches(1, 3)
    pids = {id: pid_of(site, id) for id in range(1, 5)}
    assert Counter(map(cluster.host_of, pids.values())) == dict.fromkeys(WORKERS, 2)
    site.release(1, 3)
    launch.wait()
    assert [line.split()[1] for line in launch.stderr.splitlines()] == [f"{n}/5" for n in range(1, 6)]
    assert json.loads((site / "run/topology.json").read_text())["training"]["threads"] == 1

    site.launch("--set", "training.threads=1", out="local")
    assert site.models() == site.models("local")
    assert site.result()["epochs"] == site.result("local")["epochs"]
    for id in pids:
        assert site.result()["nodes"][str(id)]["bytes_sent"] > 10 * 2 * 195 * 4
        gathered, local = ({each.name for each in (site / f"{out}/nodes/{id}").iterdir()} for out in ("run", "local"))
        assert gathered == local - {".lock"}
    assert difffl.load_model(site / "run")[0].in_features == 8
    assert not cluster.scratch_folders()


@pytest.mark.slow
def test_the_run_finishes_although_a_worker_is_lost(site, own_cluster):
    site.hold(1, 5)
    site.hold(1, 12)
    launch = start(site, own_cluster, tiny(4, [[1, 2], [2, 3], [2, 4]], epochs=15, link={"timeout": 3}))
    site.reaches(1, 5)
    hosts = {id: own_cluster.host_of(pid_of(site, id)) for id in range(1, 5)}
    assert hosts[1] == hosts[2] != hosts[3] == hosts[4]
    # From here on, the code can only come from what was shipped.
    (site / "tiny.py").unlink()
    own_cluster.lose(hosts[3])
    site.release(1, 5)
    site.reaches(1, 12)
    launch.says("node 3: caught up").says("node 4: caught up")
    assert {own_cluster.host_of(site.pid(id)) for id in hosts} == {hosts[1]}
    site.release(1, 12)
    launch.wait()
    assert f"node 3: its process or its worker, {hosts[3]}, was lost; restart 1 of 3" in launch.stderr
    result = site.result()
    assert {(node["status"], node["rounds"]) for node in result["nodes"].values()} == {("finished", 30)}
    assert [node["restarts"] for node in result["nodes"].values()] == [0, 0, 1, 1]
    assert result["accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_a_stopped_run_continues_to_the_same_bytes(site, cluster, number, status):
    site.hold(2, 4)
    launch = start(site, cluster, tiny(["1", "Zürich", "2"]))
    site.reaches(2, 4)
    site.reaches("Zürich", 4)
    pid_of(site, "Zürich")
    launch.signal(number)
    launch.says("stopping")
    wait_for(lambda: not (site / "run/nodes/Zürich/pid").exists(), "a node to stop")
    site.release(2, 4)
    launch.wait(status)
    assert site.result()["status"] == "interrupted"
    site.forget_rounds()
    start(site, cluster).wait()
    assert min(site.rounds_begun(2)) >= 4
    site.launch(out="local")
    assert site.models() == site.models("local")


@pytest.mark.slow
def test_data_is_read_where_it_lies_and_a_node_without_any_ends_the_run(site, cluster):
    inputs = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)
    np.savez(site / "../1.npz", x=inputs, y=inputs[:, :3].argmax(1))
    launch = start(site, cluster, tiny(2) | {"data": {"source": "../{id}.npz"}}).wait(2)
    assert f"node 2: no data at {site.folder}/../2.npz" in launch.stderr
    assert "Traceback" not in launch.stderr
    np.savez(site / "../2.npz", x=inputs, y=inputs[:, :3].argmax(1))
    start(site, cluster).wait()
    assert site.result()["status"] == "finished"


@pytest.mark.slow
def test_no_node_outlives_a_launcher_that_is_killed(site, cluster):
    site.hold(1, 2)
    launch = start(site, cluster, tiny(2))
    site.reaches(1, 2)
    nodes = [psutil.Process(pid_of(site, id)) for id in (1, 2)]
    launch.signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, nodes)), "the nodes to end")


def test_a_wrong_address_is_named_before_anything_is_written(site):
    site.write(tiny(2))
    assert "is not HOST:PORT" in site.launch("--ray", "local", status=2).stderr
    address = f"127.0.0.1:{free_port()}"
    assert f"no Ray cluster answers at {address}" in site.launch("--ray", address, status=1).stderr
    assert not (site / "run").exists()


def test_nodes_are_shared_out_by_cpus_and_a_gpu_node_gets_a_gpu(site):
    from difffl.launcher.backends.ray import workers

    small, large = workers.Worker("a", "a", 2, has_gpu=True), workers.Worker("b", "b", 6, has_gpu=False)
    topology = read_topology(site.write(tiny([*range(1, 8), {"id": 8, "device": "cuda"}])))
    placed = workers.place(topology, topology.running, [small, large], Counter())
    assert "".join(placed[id].host for id in topology.running) == "abbbbbba"
    with pytest.raises(Failure, match="no worker with a GPU for node 8"):
        workers.place(topology, topology.running, [large], Counter())
