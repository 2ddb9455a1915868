"""Nodes that die, stall and come back, scripted by node and round."""

import os
import random
import shutil
import signal
import time

import psutil
import pytest
from support import REPOSITORY, tiny, wait_for

from difffl.node.storage.checkpoints import load_checkpoint
from difffl.node.storage.folder import NodeFolder

TIMEOUT = 4
QUICK = {"timeout": TIMEOUT}
TRIANGLE = [[1, 2], [2, 3], [1, 3]]


def missing_by_epoch(site, id):
    return ["".join(line["missing"]) for line in site.metrics(id)]


@pytest.mark.usefixtures("every_method")
def test_a_dead_neighbour_is_waited_for_once_and_no_one_else_is_dropped(site):
    site.write(tiny(5, epochs=20, link=QUICK))
    site.hold(5, 3)
    launch = site.start_launch("--restarts", 0)
    site.reaches(5, 3)
    site.reaches(1, 6)
    os.kill(site.pid(5), signal.SIGKILL)
    launch.wait(1)
    result = site.result()
    assert [each["status"] for each in result["nodes"].values()] == [*["finished"] * 3, "degraded", "failed"]
    assert [each["missed_rounds"] for each in result["nodes"].values()] == [0, 0, 0, 38, 0]
    assert result["nodes"]["4"]["missing"] == ["5"]
    assert "node 4: round 3 goes on without 5" in launch.stderr
    assert missing_by_epoch(site, 4) == ["", *["5"] * 19]
    assert list(site.metrics(4)[-1]["weights"]) == ["3", "4"]
    assert sum(site.metrics(4)[-1]["weights"].values()) == pytest.approx(1)
    waited = [line["seconds"]["exchanging"] for line in site.metrics(4)]
    assert waited[1] > TIMEOUT / 2
    assert waited[-1] - waited[1] < 3 * TIMEOUT  # Waiting again in each round would make it 36 times.


@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_slow_is_not_dead(site):
    site.write(tiny(3, link=QUICK))
    site.launch(out="undisturbed")
    site.hold(3, 4)
    launch = site.start_launch()
    launch.says("waiting for 3 (it is working)")
    launch.says("waiting for 2 (it is waiting for others)")
    time.sleep(2 * TIMEOUT)  # The slowness itself: three timeouts in all.
    site.release(3, 4)
    launch.wait()
    assert site.models() == site.models("undisturbed")


@pytest.mark.usefixtures("every_method")
def test_a_straggler_is_left_behind_at_the_deadline_and_taken_back(site):
    site.write(tiny(4, [*TRIANGLE, [1, 4]], epochs=10, link={"deadline": 4}))
    site.hold(3, 2)
    site.hold(1, 12)
    launch = site.start_launch()
    site.reaches(1, 12)
    site.release(3, 2)
    launch.says("goes on without 3: its round has taken over 4 s (link.deadline)")
    wait_for(lambda: site.rounds_begun(2)[-1] == 12, "node 2")
    site.release(1, 12)
    launch.wait()
    assert site.result()["status"] == "finished"
    assert site.record(4)["missed_rounds"] == 0
    assert "node 3: caught up from round 2" in launch.stderr


@pytest.mark.usefixtures("every_method")
def test_the_launcher_restarts_a_killed_node_from_its_checkpoint(site):
    site.write(tiny(3, checkpoint_seconds=0))
    site.launch(out="undisturbed")
    site.forget_rounds()
    site.hold(2, 6)
    launch = site.start_launch()
    site.reaches(2, 6)
    os.kill(site.pid(2), signal.SIGKILL)
    site.release(2, 6)
    launch.wait()
    assert "node 2: killed by SIGKILL; restart 1 of 3" in launch.stderr
    assert [each["restarts"] for each in site.result()["nodes"].values()] == [0, 1, 0]
    assert site.rounds_begun(2).count(1) == 1
    assert site.models() == site.models("undisturbed")


def test_a_killed_nodes_data_workers_do_not_block_its_restart(site):
    (site / "listed.py").write_text("import tiny\ndef data(id):\n    return tuple(map(list, tiny.data(id)))\n")
    site.write(tiny(2, epochs=2) | {"data": {"source": "listed.py:data", "workers": 1}})
    site.hold(2, 2)
    launch = site.start_launch()
    site.reaches(2, 2)
    assert psutil.Process(site.pid(2)).children()
    os.kill(site.pid(2), signal.SIGKILL)
    site.release(2, 2)
    launch.wait()
    assert site.result()["nodes"]["2"]["restarts"] == 1


@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_the_launcher_gives_up_on_a_node_that_keeps_dying(site):
    (site / "doomed.py").write_text(
        "import os, tiny\n"
        "def script(round, rounds):\n"
        "    if tiny.node == '3' and round >= 3:\n"
        "        os.kill(os.getpid(), 9)\n"
        "    return 1\n"
    )
    site.write(tiny(3, TRIANGLE, epochs=10, schedule="doomed.py:script", link=QUICK))
    site.launch(status=1)
    doomed = site.result()["nodes"]["3"]
    assert (doomed["status"], doomed["restarts"], doomed["error"]) == (
        "failed",
        3,
        "killed by SIGKILL, after 3 restarts",
    )
    assert site.result()["nodes"]["1"]["status"] == "degraded"


@pytest.mark.parametrize("loses", ["its latest rounds", "its disk", "its connections"])
@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_a_node_that_is_far_behind_takes_the_mean_and_is_taken_back(site, loses):
    site.wire(tiny(3, TRIANGLE, epochs=15, checkpoint_seconds=0, optimizer="Adam", step_size=0.02, link=QUICK))
    site.hold(3, 3)
    site.hold(1, 20)
    nodes = [site.node(id) for id in (1, 2, 3)]
    site.reaches(3, 3)
    nodes[2].signal(signal.SIGSTOP if loses == "its connections" else signal.SIGKILL)
    site.release(3, 3)
    site.reaches(1, 20)
    site.reaches(2, 20)
    if loses == "its disk":
        shutil.rmtree(site / "run/nodes/3")
    if loses == "its connections":
        nodes[2].signal(signal.SIGCONT)
    else:
        nodes[2] = site.node(3)
    nodes[0].says("goes on without 3")
    wait_for(lambda: "waiting for 1 (it is working)" in nodes[2].stderr, lambda: nodes[2].stderr)
    site.release(1, 20)
    for node in nodes:
        assert "finished" in node.wait().stdout

    sizes = {id: site.record(id)["samples"] for id in "12"}
    caught_up = next(line for line in site.metrics(3) if line["round"] == 20)
    assert caught_up["weights"] == pytest.approx({id: size / sum(sizes.values()) for id, size in sizes.items()})
    assert [round for round in site.rounds_begun(3) if round > 4] == list(range(21, 31))
    assert missing_by_epoch(site, 1) == ["", *["3"] * 9, *[""] * 5]
    assert "3 is back in round 21" in nodes[0].stderr
    assert optimizer_steps(site, 3) == 10 * 3  # Ten rounds since it started afresh, of ⌈57 / 20⌉ steps.


def optimizer_steps(site, id):
    return load_checkpoint(NodeFolder(site / "run", str(id)))["learner"]["optimizer"]["state"][0]["step"]


@pytest.mark.usefixtures("every_method")
@pytest.mark.slow
def test_a_node_that_loses_every_neighbour_waits_then_fails_and_can_continue(site):
    site.wire(tiny(2, link=QUICK))
    site.hold(1, 8)
    first = site.node(1).says("waiting for 2")
    second = site.node(2, "--set", "link.join_timeout=4")
    site.reaches(1, 8)
    first.signal(signal.SIGKILL)
    site.release(1, 8)
    assert "no neighbour to do round 8 with" in second.wait(1).stderr
    assert (site.record(2)["status"], site.record(2)["rounds"]) == ("failed", 7)
    assert not (site / "run/nodes/2/model.safetensors").exists()

    for node in [site.node(1), site.node(2)]:
        node.wait()
    assert "continuing after round 7" in site.commands[-1].stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_one_frozen", [False, True])
def test_memory_is_flat_over_5000_rounds(site, is_one_frozen):
    document = tiny(3, TRIANGLE, epochs=53, rounds_per_epoch=100, step_size=0.001, checkpoint_seconds=0.2, link=QUICK)
    site.wire(document | {"model": "tiny.py:wide"})
    for round in (100, 250, 5250):
        site.hold(1, round)
    nodes = [site.node(id) for id in (1, 2, 3)]
    site.reaches(1, 100)
    if is_one_frozen:
        nodes[2].signal(signal.SIGSTOP)
    site.release(1, 100)
    memory = []
    for round in (250, 5250):
        site.reaches(1, round)
        held = psutil.Process(nodes[0].pid).memory_info()
        memory.append(held.rss - held.shared)  # Without the pages of libraries, which load as they are first used.
        site.release(1, round)
    nodes[0].wait()
    print(f"node 1 holds {memory[0] / 1e6:.1f} MB in round 250 and {memory[1] / 1e6:.1f} MB in round 5,250")
    assert memory[1] - memory[0] < 4e6  # One snapshot is 0.2 MB, and 2 GB of them have been sent.


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("method", [[], ["--set=algorithm.strategy=corrected", "--set=link.codec=int4"]], ids=str)
def test_the_main_job_keeps_its_accuracy_when_nodes_die(site, method):
    def start(out, *words):
        return site.start("difffl-launch", REPOSITORY / "topologies/fig1.json", "--out", out, *method, *words)

    def kill_after(epoch, id, out):
        def is_there():
            return any(line["epoch"] >= epoch for line in site.metrics(id, out)) and psutil.pid_exists(
                site.pid(id, out)
            )

        wait_for(is_there, f"node {id} in epoch {epoch}", seconds=300)
        os.kill(site.pid(id, out), signal.SIGKILL)

    start("undisturbed").wait(seconds=360)
    undisturbed = site.result("undisturbed")["accuracy"]

    launch = start("dead", "--restarts", 0, "--set", "link.timeout=10")
    for epoch, id in [(3, 2), (5, 7), (8, 11), (10, 16)]:
        kill_after(epoch, id, "dead")
    launch.wait(1, seconds=360)
    survivors = [each["accuracy"] for each in site.result("dead")["nodes"].values() if each["rounds"] == 180]
    assert len(survivors) == 16

    launch, rng = start("restarted"), random.Random(0)
    victims = rng.sample(range(1, 21), 10)
    for epoch, id in zip(sorted(rng.choices(range(1, 27), k=10)), victims, strict=True):
        kill_after(epoch, id, "restarted")
    launch.wait(seconds=360)
    restarted = site.result("restarted")
    assert {int(id) for id, each in restarted["nodes"].items() if each["restarts"]} == set(victims)
    assert restarted["epochs"][-1]["nodes"] == 20

    print(f"undisturbed {undisturbed:.2%}, four dead {sum(survivors) / 16:.2%}, restarted {restarted['accuracy']:.2%}")
    assert sum(survivors) / 16 == pytest.approx(undisturbed, abs=0.015)
    assert restarted["accuracy"] == pytest.approx(undisturbed, abs=0.015)


def test_a_node_that_the_others_drop_in_every_round_is_degraded(site):
    (site / "lies.py").write_text(
        "from dataclasses import replace\ndef huge(true):\n    return replace(true, psi=true.psi * 1e4)\n"
    )
    algorithm = {"guard": True, "liars": [4], "lie": "lies.py:huge"}
    site.write(tiny(4, [*TRIANGLE, [1, 4], [2, 4], [3, 4]], algorithm=algorithm))
    launch = site.launch()
    assert [each["status"] for each in site.result()["nodes"].values()] == [*["finished"] * 3, "degraded"]
    assert "degraded (its data was not learned: no neighbour combined its model in" in launch.stdout
