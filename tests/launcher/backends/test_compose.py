"""`docker compose up` on a real engine, with the repository's own Dockerfile."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import stand_in
from compose_support import BUILD_SECONDS, HOST_USER, Project, docker, why_no_engine
from support import REPOSITORY, needs, tiny

import difffl

# The first test also makes the base image.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

RING = [[1, 2], [2, 3], [3, 4], [4, 1]]


@pytest.fixture(scope="module")
def base():
    needs("docker", why_no_engine() or stand_in.why_unavailable())
    return stand_in.make()


@pytest.fixture
def project(site, base):
    project = Project(site, base)
    yield project
    project.remove()


def test_all_finish_though_one_is_killed_and_another_cut_off_for_a_while(site, project):
    project.write_scripted(tiny(4, RING, epochs=20, link={"timeout": 15}))
    for id, round in [(1, 3), (3, 12), (1, 20)]:
        site.hold(id, round)
    project.up()
    site.reaches(1, 3)
    os.kill(project.inspect("node-1")["State"]["Pid"], signal.SIGKILL)
    site.release(1, 3)
    project.says("node 1: its process died; restart 1 of 3")

    site.reaches(3, 12)
    network = f"{project.name}_default"
    docker("network", "disconnect", network, project.container("node-3"))
    site.release(3, 12)
    site.reaches(1, 20)
    project.says("goes on without 3")
    docker("network", "connect", "--alias", "node-3", network, project.container("node-3"))
    project.says("node 3: caught up")
    site.release(1, 20)
    project.ends()

    result = site.result(project.out)
    assert {(node["status"], node["rounds"]) for node in result["nodes"].values()} == {("finished", 40)}, project.output
    assert result["nodes"]["1"]["restarts"] == project.inspect("node-1")["RestartCount"] == 1
    assert result["nodes"]["3"]["missed_rounds"] > 0
    assert result["nodes"]["3"]["restarts"] == 0
    assert result["accuracy"] > 0.8
    assert f"epoch 20/20  mean accuracy {result['accuracy']:.2%}" in project.output
    assert project.inspect("report")["State"]["ExitCode"] == 0
    assert "Died and was restarted" in (site / project.out / "report.html").read_text()


def test_stop_and_up_continue_the_run_to_the_bytes_of_a_local_launch(site, project):
    project.write_scripted(tiny(3, epochs=100))
    site.hold(2, 5)
    project.up()
    site.reaches(2, 5)
    site.reaches(1, 5)
    site.reaches(3, 5)
    project.compose("stop", "node-1", "node-3")
    site.release(2, 5)
    project.compose("stop")
    project.ends()
    assert site.result(project.out)["status"] == "interrupted"
    assert "`docker compose up` continues the run" in project.output

    site.forget_rounds()
    project.up().ends()
    assert site.rounds_begun(2)[0] >= 5
    result = site.result(project.out)
    assert (result["status"], {node["restarts"] for node in result["nodes"].values()}) == ("finished", {0})

    site.forget_rounds()
    project.up().ends()
    assert f"finished: {project.out}" in project.output
    assert not site.rounds_begun(2)
    assert site.models(project.out) == project.launch_locally()
    assert difffl.load_model(site / project.out)[0].in_features == 8

    site.write(tiny(3, epochs=100, step_size=0.2))
    project.up().ends(status=1)
    assert "training.step_size is 0.2 here and 0.1 there. Delete it, or name another: DIFFFL_RUN" in project.output
    site.write(tiny(3, epochs=1, step_size=0.2))
    site.forget_rounds()
    project.environment["DIFFFL_RUN"] = "second"
    project.up().ends()
    assert site.result("runs/second")["status"] == "finished"


SPY = """
import json, os, pathlib, sys
import torch
from parts.layers import layers

def model():
    places = [pathlib.Path(each) for each in ("/site", "/keys", "/out", "/control", "/tmp", "/usr/src")]
    found = [file for place in places for file in place.rglob("*") if file.is_file() and os.access(file, os.R_OK)]
    seen = {
        "uid": os.getuid(),
        "threads": torch.get_num_threads(),
        "cuda": torch.version.cuda,
        "keys": [file.read_text() for file in found if file.suffix == ".key"],
        "data": sorted({file.name for file in found if file.suffix == ".npz"}),
        "folders": os.listdir("/out/nodes"),
        "can_write_shared": os.access("/control", os.W_OK),
        "note": (pathlib.Path(__file__).parent / "note.txt").read_text(),
    }
    print("seen:", json.dumps(seen))
    return layers()
"""


def test_a_node_sees_only_its_own_data_key_and_folder_whatever_its_id(site, project):
    ids = ["Zürich", "R&D", "$HOME"]
    files = {"Zürich": "data/Zürich.npz", "R&D": "data/R&D.npz", "$HOME": "../elsewhere/own.npz"}
    for seed, file in enumerate([*files.values(), "test.npz"]):
        inputs = np.random.default_rng(seed).normal(size=(60, 8)).astype(np.float32)
        (site / file).parent.mkdir(exist_ok=True)
        np.savez(site / file, x=inputs, y=inputs[:, :3].argmax(1))
    (site / "parts").mkdir()
    (site / "parts/layers.py").write_text("import torch\ndef layers():\n    return torch.nn.Linear(8, 3)\n")
    (site / "spy.py").write_text(SPY)
    (site / "note.txt").write_text("hello")
    (site / "stray.key").write_text("the user's own")
    document = tiny([*ids[:2], {"id": ids[2], "data": files[ids[2]]}], schedule="constant", threads=None)
    document |= {"model": "spy.py:model", "data": {"source": "data/{id}.npz", "test": "test.npz"}}
    project.write(document, "--data", "note.txt")
    project.up().ends()

    assert site.result(project.out)["status"] == "finished", project.output
    reports = [json.loads(line.partition("seen:")[2]) for line in project.output.splitlines() if "seen:" in line]
    seen = {id: each for each in reports for id in each.pop("folders")}
    assert sorted(seen) == sorted(ids)
    keys = [key for each in seen.values() for key in each["keys"]]
    assert len(set(keys)) == len(keys) == 3
    for id, each in seen.items():
        assert (each["uid"], each["threads"], each["cuda"], each["note"]) == (1000, 1, None, "hello")
        assert each["data"] == sorted([files[id].rpartition("/")[2], "test.npz"])
        assert not each["can_write_shared"]
    for service in project.compose("config", "--services").split():
        assert not project.inspect(service)["HostConfig"]["PortBindings"]
    left = [site / "runs", site / project.out, *(site / project.out).rglob("*")]
    assert {file.stat().st_uid for file in left} == {HOST_USER}
    secrets = [json.loads(key)["private_key"].encode() for key in keys]
    assert not any(secret in file.read_bytes() for file in left if file.is_file() for secret in secrets)


def test_a_node_that_raises_ends_the_run(site, project):
    (site / "bad.py").write_text(
        "import tiny\ndef data(id):\n    assert id != '2', 'no sensor'\n    return tiny.data(id)\n"
    )
    project.write(tiny(3) | {"data": {"source": "bad.py:data"}})
    project.up().ends()
    assert project.output.count("AssertionError: no sensor") == 1
    assert "node 2: Traceback" in project.output
    assert site.result(project.out)["nodes"]["2"]["status"] == "failed"
    assert project.inspect("report")["State"]["ExitCode"] == 1
    assert project.inspect("node-2")["RestartCount"] == 0


def test_data_that_is_not_mounted_gets_its_remedy(site, project):
    (site / "table.csv").touch()
    (site / "bad.py").write_text("def data(id):\n    open('table.csv')\n")
    project.write(tiny(1) | {"data": {"source": "bad.py:data"}})
    project.up().ends()
    assert "FileNotFoundError" in project.output
    assert "naming with --data what your own code reads" in project.output


def test_a_node_that_keeps_dying_is_given_up(site, project):
    (site / "bad.py").write_text(
        "import os, tiny\ndef data(id):\n    if id == '3':\n        os._exit(9)\n    return tiny.data(id)\n"
    )
    project.write(tiny(3, link={"join_timeout": 20, "timeout": 3}) | {"data": {"source": "bad.py:data"}})
    project.up().ends()
    assert "node 3: its process died; the run goes on without it" in project.output
    assert project.inspect("node-3")["RestartCount"] == 3
    assert site.result(project.out)["nodes"]["3"]["status"] == "failed"


def test_the_image_takes_no_key_and_a_change_to_the_code_installs_only_the_code(site, project, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        REPOSITORY, source, symlinks=True, ignore=shutil.ignore_patterns(".venv", ".git", "runs", ".*cache")
    )
    project.write(tiny(2), "--source", source)

    def build():
        project.compose("build", seconds=BUILD_SECONDS)
        [image] = json.loads(docker("inspect", project.image))
        return image["Id"], image["RootFS"]["Layers"]

    first, before = build()
    with (source / "node/agent.py").open("a") as file:
        file.write("# A change.\n")
    for name in ("keys/1.key", "node/1.key"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("private")
    _, after = build()
    docker("image", "rm", "--force", first)
    assert len(before) == len(after)
    # Copying the code, and installing it.
    assert sum(old != new for old, new in zip(before, after, strict=True)) == 2
    assert docker("run", "--rm", "--network", "none", project.image, "find", "/usr/src", "-name", "*.key") == ""
