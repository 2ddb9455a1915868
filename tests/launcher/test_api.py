import gzip
import json
import shutil
import signal
from functools import partial
from pathlib import Path

import networkx as nx
import psutil
import pytest
import torch
from safetensors.torch import load_file
from support import REPOSITORY, is_gone, tiny, wait_for
from tasks import tiny as task
from torch import nn

import difffl
from difffl.launcher.api.given_code import fingerprint
from difffl.node.storage.checkpoints import load_checkpoint
from difffl.node.storage.folder import NodeFolder

SCRIPT = """
import difffl, networkx, tiny, torch
torch.set_num_threads(2)
torch.randn(500, 500) @ torch.randn(500, 500)  # Starts threads, after which a fork could hang.
width = 16

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(width, 3))

settings = {"training.epochs": EPOCHS, "training.rounds_per_epoch": 2, "training.step_size": 0.1,
            "training.threads": 1, "training.schedule": tiny.script}
result = difffl.launch(networkx.path_graph([1, 2, 3]), Net, lambda id: tiny.data(id), settings=settings, out="run")
print(result.status, result.accuracy, type(difffl.load_model(result.folder, model=Net)).__name__)
"""


def test_a_script_without_a_main_guard_or_a_file_gives_the_bytes_of_the_command(site):
    """`python -c` has functions with no source and no module to import, as a notebook has."""
    script = site.run("python", "-c", SCRIPT.replace("EPOCHS", "5"), fresh=True)
    site.write(tiny(3))
    site.launch(out="command")
    assert site.models() == site.models("command")
    assert script.stdout == f"finished {site.result('command')['accuracy']} Net\n"
    assert "epoch 5/5" in script.stderr
    assert "nothing was trained" in site.run("python", "-c", SCRIPT.replace("EPOCHS", "5"), fresh=True).stderr
    with pytest.raises(difffl.Mistake, match=r"load_model\(\.\.\., model=function\)"):
        difffl.load_model(site / "run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_script_leaves_no_process_and_a_run_to_continue(site, number):
    (site / "script.py").write_text(SCRIPT.replace("EPOCHS", "10**6"))
    script = site.start("python", "script.py", fresh=True)
    site.reaches(1, 5)
    children = psutil.Process(script.pid).children(recursive=True)
    script.signal(number)
    script.wait(-number)
    wait_for(lambda: all(map(is_gone, children)), "the nodes to end", seconds=20)
    assert site.record(1)["rounds"] >= 4


def test_errors_come_back_as_exceptions(tmp_path):
    def data(id):
        raise ZeroDivisionError(f"at {id}")

    with pytest.raises(difffl.Mistake, match=r'^settings training\.epoch: unknown key; did you mean "epochs"'):
        difffl.launch(nx.path_graph(2), settings={"training.epoch": 1})
    with pytest.raises(difffl.Failure, match=r"(?s)node 0: Traceback.*ZeroDivisionError: at 0"):
        difffl.launch(nx.path_graph(1), partial(nn.Linear, 8, 3), data, out=tmp_path / "run", progress=False)
    with pytest.raises(difffl.Mistake, match="is a model; pass a function"):
        difffl.launch(nx.path_graph(1), nn.Linear(8, 3))


def test_load_model_gives_the_built_in_model_ready_to_use(site):
    site.write({"nodes": [1, 2, 3], "edges": [[1, 2], [2, 3]], "training": {"epochs": 1}})
    site.launch()
    before = torch.get_rng_state()
    model = difffl.load_model(site / "run")
    assert torch.equal(before, torch.get_rng_state())
    assert not model.training
    torch.testing.assert_close(
        dict(model.state_dict()), load_file(site / "run/nodes/2/model.safetensors"), rtol=0, atol=0
    )
    images, labels = (
        torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())[start:]), dtype=torch.uint8)
        for file, start in zip(sorted((REPOSITORY / "node/data/mnist").glob("t10k*")), (16, 8), strict=True)
    )
    logits, printed = model((images.view(-1, 1, 28, 28) / 255 - 0.1307) / 0.3081), site.result()["nodes"]["2"]
    assert (logits.argmax(1) == labels).double().mean().item() == pytest.approx(printed["accuracy"], abs=2e-4)
    assert nn.functional.cross_entropy(logits, labels.long()).item() == pytest.approx(printed["loss"], rel=1e-5)
    with pytest.raises(difffl.Mistake, match="it has those of 1, 2, 3"):
        difffl.load_model(site / "run", 4)


def test_a_folder_from_a_device_loads_with_the_code_that_is_here(site, monkeypatch):
    site.write(tiny(1))
    site.launch()
    (site / "run/nodes/1/status.json").write_text(json.dumps(site.record(1) | {"code_folder": "/no/such/folder"}))
    monkeypatch.chdir(site.folder)
    for model in (None, "tiny.py:model", task.model, task.model()):
        loaded = difffl.load_model("run/nodes/1", model=model).state_dict()
        torch.testing.assert_close(dict(loaded), load_file("run/nodes/1/model.safetensors"), rtol=0, atol=0)


def test_a_runs_identity_follows_what_a_notebooks_function_does():
    def of(cell):
        names = {"__name__": "__main__", "nn": nn}
        exec(cell, names)
        return fingerprint(names["given"])

    cell = "width = 3\nclass Net(nn.Module):\n    def forward(self, x): return x * width\ndef given(): return Net()"
    assert of(cell) == of(f"# A remark.\nunused = 1\n{cell}")
    assert len({of(cell), of(cell.replace("= 3", "= 4")), of(cell.replace("x * ", "x + "))}) == 3
    losses = [fingerprint(nn.CrossEntropyLoss(label_smoothing=each)) for each in (0.0, 0.5, 0.5)]
    assert losses[0] != losses[1] == losses[2]


def test_settings_take_an_optimizers_class_and_tuples(tmp_path):
    settings = {"training": {"epochs": 1, "optimizer": torch.optim.Adam, "optimizer_arguments": {"betas": (0.8, 0.9)}}}
    assert difffl.launch(nx.path_graph(1), settings=settings, out=tmp_path, progress=False).status == "finished"
    optimizer = load_checkpoint(NodeFolder(tmp_path, "0"))["learner"]["optimizer"]
    assert (optimizer["param_groups"][0]["betas"], "exp_avg_sq" in optimizer["state"][0]) == ((0.8, 0.9), True)


def test_a_file_in_the_place_of_a_launchs_temporary_code_is_never_run(tmp_path):
    difffl.launch(nx.path_graph(1), task.model, task.data, settings={"training.epochs": 1}, out=tmp_path)
    file = Path(json.loads((tmp_path / "topology.json").read_text())["model"].rpartition(":")[0])
    file.parent.mkdir()
    try:
        file.write_text("raise SystemExit")
        with pytest.raises(difffl.Mistake, match=r"given to difffl\.launch"):
            difffl.load_model(tmp_path)
    finally:
        shutil.rmtree(file.parent)


def test_code_inside_a_run_folder_is_never_run(site):
    site.write(tiny(1))
    site.launch()
    (site / "run/tiny.py").write_text("raise SystemExit")
    (site / "run/nodes/1/status.json").write_text(json.dumps(site.record(1) | {"code_folder": str(site / "run")}))
    with pytest.raises(difffl.Mistake, match="never run"):
        difffl.load_model(site / "run")


OWN_LOOP = """
import sys, difffl, tiny, torch
torch.manual_seed(int(sys.argv[1]))
model = tiny.model()
tiny.node = sys.argv[1]
with difffl.Peer("net.json", int(sys.argv[1]), model, samples=10) as peer:
    print(peer.round, peer.has_jumped)
    while peer.round <= peer.rounds:
        tiny.script(peer.round, peer.rounds)
        assert peer.exchange(step_size=0.5) == peer.round
print(model[0].bias.tolist())
"""


@pytest.mark.slow
def test_a_users_own_loop_jumps_to_the_current_round_after_a_crash(site):
    site.wire(tiny(2))
    (site / "loop.py").write_text(OWN_LOOP)
    site.hold(2, 6)
    steady, crashing = (site.start("python", "loop.py", id, fresh=True) for id in (1, 2))
    site.reaches(2, 6)
    site.reaches(1, 6)
    crashing.kill_all()
    again = site.run("python", "loop.py", 2, fresh=True).stdout.splitlines()
    assert again[0] == "7 True"
    assert steady.wait().stdout.splitlines() == ["1 False", again[1]]


def test_a_peer_says_when_it_is_misused(site):
    site.wire(tiny(2))
    with pytest.raises(difffl.Mistake, match="open the peer first"):
        difffl.Peer(site / "net.json", 1, task.model(), samples=5, key=site / "keys/1.key").exchange()
    with pytest.raises(difffl.Mistake, match='no id "3"; it has 1, 2'):
        difffl.Peer(site / "net.json", 3, task.model(), samples=5)


SIGNALLED_IN_A_WAIT = """
import signal, sys, time, difffl, tiny
# The handler returns only after the wait's own time is up.
signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.3))
pauses = [lambda: signal.setitimer(signal.ITIMER_REAL, 0.01), sys.exit]
peer = difffl.Peer("net.json", 1, tiny.model(), samples=10)
peer.pause = lambda: pauses.pop(0)()
with peer:
    pass
"""


def test_a_waiting_node_still_looks_up_after_a_signal_that_came_at_a_bad_moment(site):
    site.wire(tiny(2, link={"join_timeout": 10}))
    site.run("python", "-c", SIGNALLED_IN_A_WAIT, fresh=True)
