import json
import os
import pty
import signal
import tempfile
import time
from functools import partial

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import REPOSITORY, is_gone, tiny, wait_for
from tasks import tiny as task

FIG1 = REPOSITORY / "topologies/fig1.json"
LINE4 = REPOSITORY / "topologies/line4.json"
MLP_NUMBERS = 199_210


@pytest.mark.slow
def test_the_main_job_reaches_its_accuracy(site):
    site.start("difffl-launch", FIG1, "--out", "run", fresh=True).wait(seconds=280)
    result = site.result()
    assert result["accuracy"] >= 0.915
    assert [(each["epoch"], each["nodes"]) for each in result["epochs"]] == [(epoch, 20) for epoch in range(1, 31)]


@pytest.mark.slow
def test_adaptive_weights_lead_after_the_first_epoch_of_the_main_job(site):
    for weights in ("adaptive", "constant"):
        site.run(
            "difffl-launch",
            FIG1,
            "--out",
            weights,
            "--set",
            "training.epochs=1",
            "--set",
            f"algorithm.weights={weights}",
        )
    adaptive, constant = site.result("adaptive")["accuracy"], site.result("constant")["accuracy"]
    assert 0.66 <= adaptive <= 0.76
    assert adaptive > constant + 0.02


def test_the_run_folder_and_the_output(site):
    site.write(tiny(["Zürich", "R&D", "[bold]3"]))
    launch = site.launch()
    result = site.result()
    assert (result["format"], result["status"]) == (1, "finished")
    assert [(each["epoch"], each["round"]) for each in result["epochs"]] == [(n, 2 * n) for n in range(1, 6)]
    assert result["accuracy"] == pytest.approx(sum(each["accuracy"] for each in result["nodes"].values()) / 3)
    assert result["accuracy"] > 0.7
    for id, node in result["nodes"].items():
        assert (node["status"], node["rounds"], node["missed_rounds"]) == ("finished", 10, 0)
        assert f"\n{id} " in launch.stdout
        assert not (site / f"run/nodes/{id}/pid").exists()
        task.model().load_state_dict(load_file(site / f"run/nodes/{id}/model.safetensors"))
    assert list(site.metrics("Zürich")[-1]["weights"]) == ["Zürich", "R&D"]
    assert f"mean accuracy {result['accuracy']:.2%}" in launch.stdout
    assert [line.split()[1] for line in launch.stderr.splitlines()] == [f"{n}/5" for n in range(1, 6)]
    assert json.loads((site / "run/topology.json").read_text())["training"]["batch_size"] == 10


def test_a_terminal_gets_a_live_bar(site):
    site.write(tiny(2))
    ours, theirs = pty.openpty()
    site.launch(prepare=partial(_stderr_to, os.ttyname(theirs)), env={"TERM": "xterm"})
    shown = os.read(ours, 2**16).decode(errors="replace")
    assert "━" in shown
    assert "epoch 5/5  mean accuracy" in shown
    os.close(ours)
    os.close(theirs)


def _stderr_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 2)


@pytest.mark.slow
def test_the_same_bytes_on_every_run_forked_spawned_or_without_ipc(site):
    site.write(tiny(3))
    site.launch(out="first")
    site.launch(out="again")
    site.launch(out="tcp", prepare=_without_ipc)
    site.launch("--seed", 1, out="other")
    site.hold(1, 1)
    spawning = site.start_launch(out="spawned", env={"DIFFFL_SPAWN": "1"}, fresh=True)
    wait_for((site / "spawned/nodes/1/pid").exists, "node 1")
    assert "spawn_main" in " ".join(psutil.Process(site.pid(1, "spawned")).cmdline())
    site.release(1, 1)
    spawning.wait()
    assert site.models("first") == site.models("again") == site.models("spawned") == site.models("tcp")
    assert not set(site.models("first").values()) & set(site.models("other").values())


def _without_ipc():
    import zmq

    zmq.has = lambda capability: False


@pytest.mark.parametrize(("weights", "vectors"), [("constant", 1), ("adaptive", 2)])
def test_each_link_carries_m_or_2m_numbers_a_round(site, weights, vectors):
    site.run(
        "difffl-launch", LINE4, "--out", "run", "--set", "training.epochs=1", "--set", f"algorithm.weights={weights}"
    )
    payload = 6 * vectors * MLP_NUMBERS * 4
    for id, neighbours in {"1": "2", "2": "13", "3": "24", "4": "3"}.items():
        sent = site.metrics(id)[-1]["bytes_sent_to"]
        assert set(sent) == set(neighbours)
        assert all(payload < each < 1.01 * payload for each in sent.values())
        assert 1 < site.result()["nodes"][id]["bytes_sent"] / (payload * len(neighbours)) < 1.01


@pytest.mark.parametrize("strategy", ["diffusion", "consensus"])
def test_one_node_alone_keeps_its_own_model(site, strategy):
    site.write(tiny(1, algorithm={"strategy": strategy}))
    site.launch()
    site.write(tiny(2, algorithm={"strategy": "individual"}))
    site.launch(out="individual")
    assert site.models()["1"] == site.models("individual")["1"] != site.models("individual")["2"]
    assert site.result()["nodes"]["1"]["bytes_sent"] == site.result("individual")["nodes"]["1"]["bytes_sent"] == 0


def test_two_nodes_end_with_one_model(site):
    site.write(tiny(2, init="independent"))
    site.launch()
    assert site.models()["1"] == site.models()["2"]


def test_zero_gradients_leave_the_weights_constant_and_the_model_as_it_was(site):
    (site / "flat.py").write_text("def loss(output, target):\n    return output.sum() * 0\n")
    site.write(tiny(3, loss="flat.py:loss"))
    site.launch()
    sizes = {id: site.record(id)["samples"] for id in "123"}
    assert site.metrics(2)[-1]["weights"] == pytest.approx(
        {id: size / sum(sizes.values()) for id, size in sizes.items()}
    )
    site.launch("--set", "algorithm.strategy=individual", out="untouched")
    torch.testing.assert_close(*(load_file(site / f"{out}/nodes/2/model.safetensors") for out in ("run", "untouched")))


def test_centralized_is_one_node_with_everyones_samples(site):
    site.run(
        "difffl-launch", LINE4, "--out", "run", "--set", "training.epochs=1", "--set", "algorithm.strategy=Centralized"
    )
    assert list(site.result()["nodes"]) == ["centralized"]
    assert site.record("centralized")["samples"] == 2400
    assert site.result()["accuracy"] > 0.7


def test_a_node_that_raises_ends_the_run_with_its_traceback_once(site):
    (site / "broken.py").write_text(
        "import tiny\n"
        "def script(round, rounds):\n"
        "    tiny.script(round, rounds)\n"
        "    if round == 3 and tiny.node in '23':\n"
        "        raise KeyError('the' + 'cause')\n"
        "    return 1\n"
    )
    site.write(tiny(4, schedule="broken.py:script"))
    site.hold(4, 3)  # A node that is deep in its own work must not hold up the end.
    launch = site.start_launch()
    site.reaches(2, 3)
    raised_at = time.monotonic()
    launch.wait(1)
    assert time.monotonic() - raised_at < 20  # Far below link.timeout.
    assert launch.stderr.count("Traceback") == launch.stderr.count("KeyError: 'thecause'") == 1
    assert "node 2: Traceback" in launch.stderr or "node 3: Traceback" in launch.stderr
    assert 'broken.py", line 5' in launch.stderr
    assert site.result()["status"] == "failed"


def test_a_diverging_node_suggests_a_smaller_step(site):
    site.write(tiny(2, step_size=1e30))
    launch = site.launch(status=1)
    assert "try a smaller step size" in launch.stderr
    assert "Traceback" not in launch.stderr


@pytest.mark.parametrize("how", ["ctrl-c", "kill -9"])
@pytest.mark.parametrize(
    "env", [{}, pytest.param({"DIFFFL_SPAWN": "1"}, marks=pytest.mark.slow)], ids=["forked", "spawned"]
)
def test_nothing_is_left_behind(site, how, env):
    site.write(tiny(2, epochs=10**6))
    if how == "kill -9":
        site.hold(1, 3)
    with tempfile.TemporaryDirectory() as scratch:
        launch = site.start_launch(env=env | {"TMPDIR": scratch}, fresh=bool(env), prepare=_forget_temp_folder)
        site.reaches(1, 3)
        children = psutil.Process(launch.pid).children(recursive=True)
        assert {site.pid(1), site.pid(2)} <= {each.pid for each in children}
        assert not [connection for each in children for connection in each.net_connections("inet")]
        assert [each for each in os.listdir(scratch) if each.startswith("difffl-")]  # noqa: PTH208
        launch.press_ctrl_c() if how == "ctrl-c" else launch.signal(signal.SIGKILL)
        launch.wait(130 if how == "ctrl-c" else -signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, children)), "the nodes to end", seconds=20)
        assert not [each for each in os.listdir(scratch) if each.startswith("difffl-")]  # noqa: PTH208
    assert "Traceback" not in launch.stderr


def test_nodes_that_obey_ctrl_c_before_the_launcher_does_have_not_failed(site):
    site.write(tiny(2, epochs=10**6))
    launch = site.start_launch("--restarts", 0)
    site.reaches(1, 3)
    nodes = [psutil.Process(site.pid(id)) for id in (1, 2)]
    wait_for(lambda: psutil.Process(launch.pid).status() == psutil.STATUS_SLEEPING, "the launcher to wait")
    launch.signal(signal.SIGSTOP)
    launch.press_ctrl_c()
    wait_for(lambda: all(map(is_gone, nodes)), "the nodes to end")
    launch.signal(signal.SIGCONT)
    assert "stopped by a signal" not in launch.wait(130).stderr
    assert site.result()["status"] == "interrupted"


@pytest.mark.slow
def test_ctrl_c_while_spawned_nodes_import_torch_is_no_error(site):
    def importing():
        children = psutil.Process(launch.pid).children()
        spawned = [each for each in children if "--multiprocessing-fork" in each.cmdline()]
        loading = [each for each in spawned if any("libtorch" in part.path for part in each.memory_maps())]
        return len(loading) == 2 and loading

    site.write(tiny(2, epochs=10**6))
    launch = site.start_launch(env={"DIFFFL_SPAWN": "1"}, fresh=True)
    nodes = wait_for(importing, "both nodes")
    launch.signal(signal.SIGSTOP)  # Or its SIGTERM might end them first.
    launch.press_ctrl_c()
    wait_for(lambda: any(map(is_gone, nodes)) or site.rounds_begun(1), "the nodes to end or to start")
    launch.signal(signal.SIGCONT)
    assert "Traceback" not in launch.wait(130).stderr
    assert site.result()["status"] == "interrupted"


def _forget_temp_folder():
    tempfile.tempdir = None


def test_each_launch_gets_a_new_folder_under_runs(site):
    site.write(tiny(1, epochs=1))
    site.run("difffl-launch", "net.json")
    site.run("difffl-launch", "net.json")
    assert len(list((site / "runs").glob("net-*/result.json"))) == 2


def test_a_finished_run_is_only_printed_and_any_other_is_refused(site):
    site.write(tiny(2))
    first, models = site.launch(), site.models()
    again = site.launch("--set", "link.timeout=5", "--set", "training.threads=2")
    assert (again.stdout, again.stderr) == (first.stdout, "the run in run is already over; nothing was trained\n")
    assert "seed is 1 here and 0 there" in site.launch("--seed", 1, status=2).stderr
    assert "training.epochs is 4 here and 5 there" in site.launch("--set", "training.epochs=4", status=2).stderr
    with (site / "tiny.py").open("a") as file:
        file.write("# edited\n")
    assert f"its code has changed: {site / 'tiny.py'}" in site.launch(status=2).stderr
    assert site.models() == models
    (site / "notes").mkdir()
    (site / "notes/thesis.tex").touch()
    assert "is not empty and holds no run: it has thesis.tex" in site.launch(out="notes", status=2).stderr
    assert [each.name for each in (site / "notes").iterdir()] == ["thesis.tex"]


def test_a_running_folder_is_locked(site):
    site.write(tiny(2))
    site.hold(1, 1)
    first = site.start_launch()
    site.reaches(1, 1)
    assert "in use by a run that is still going" in site.launch(status=2).stderr
    site.release(1, 1)
    first.wait()
    assert site.result()["status"] == "finished"
