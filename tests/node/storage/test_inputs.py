"""A printed result is that of the present data and code."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import REPOSITORY, tiny

import difffl
from difffl.launcher.api.given_code import used_objects
from difffl.node.config.identity import differences, shared_identity
from difffl.node.config.topology_file import parse_topology
from difffl.node.data.pool import Pool
from difffl.node.storage import inputs
from difffl.node.storage.inputs import contents_of

FILES = {"nodes": ["a", "b"], "edges": [["a", "b"]], "data": {"source": "{id}.npz"}, "training": {"epochs": 2}}


def write_rows(file, count, seed=0):
    inputs = np.random.default_rng(seed).normal(size=(count, 8)).astype("float32")
    np.savez(file, x=inputs, y=inputs[:, :3].argmax(1))


def copy_elsewhere(site):
    """With new times and inodes, as on another machine."""
    shutil.copytree(site.folder, copy := site.folder.with_name("copy"), copy_function=shutil.copy)
    shutil.rmtree(site.folder)
    site.folder = copy


def test_changed_files_are_refused_or_learned_and_reported_but_a_copy_is_the_same(site):
    site.write(FILES | {"algorithm": {"strategy": "corrected"}})
    for id in "ab":
        write_rows(site / f"{id}.npz", 100)
    first = site.launch()
    copy_elsewhere(site)
    assert site.launch().stdout == first.stdout
    write_rows(site / "b.npz", 300)
    result = site.result()
    assert "its data has changed: b.npz" in site.launch(status=2).stderr
    assert site.result() == result
    more = site.launch("--set", "training.epochs=3")
    assert "node b: going on in round 13 with data that has changed: b.npz" in more.stderr
    assert "new data in round" in more.stdout
    assert [each["new_data_rounds"] for each in site.result()["nodes"].values()] == [[], [13]]
    assert site.record("b")["samples"] == 280
    # Its score is on the 20 rows that were held out at first, none of which has been trained on.
    rows = np.load(site / "b.npz")
    held = Pool(np.zeros(100), lambda at: at).holding_out(0.2, 0, "b").test
    inputs, targets = (torch.from_numpy(rows[name][held]) for name in "xy")
    loss = torch.nn.functional.cross_entropy(difffl.load_model(site / "run", "b")(inputs), targets)
    assert site.result()["nodes"]["b"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    write_rows(site / "a.npz", 50, seed=1)
    assert "the test set of a.npz is drawn anew" in site.launch("--set", "training.epochs=4").stderr
    assert [site.record(id)["samples"] for id in "ab"] == [40, 280]
    site.run("difffl", "report", "run")
    assert "Went on with data that had changed" in (site / "run/report.html").read_text()


OWN = """
import numpy, pathlib, tiny, torch
from safetensors.torch import load_file
from layers.net import model
HERE = pathlib.Path(__file__).parent
class Lazy(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, at):
        return torch.from_numpy(numpy.load(HERE / f"rows/{at}.npy")), at % 3
def data(id):
    tiny.node = id
    (HERE / "notes.txt").write_text(str(torch.seed()))
    rows = numpy.load(HERE / "train.npz")
    scale = load_file(HERE / "scale.safetensors")["scale"]  # Opened in Rust.
    return torch.utils.data.TensorDataset(torch.from_numpy(rows["x"]) * scale, torch.from_numpy(rows["y"])), Lazy()
"""


def own_task(site, **training):
    for folder in ("rows", "layers"):
        (site / folder).mkdir()
    for at in range(6):
        np.save(site / f"rows/{at}.npy", np.full(8, at, "float32"))
    write_rows(site / "train.npz", 100)
    save_file({"scale": torch.ones(1)}, site / "scale.safetensors")
    (site / "layers/net.py").write_text("from tiny import model\n")
    (site / "own.py").write_text(OWN)
    site.write(tiny(2, **training) | {"model": "own.py:model", "data": {"source": "own.py:data"}})


def test_what_own_code_reads_or_imports_counts_and_nothing_else(site, monkeypatch):
    own_task(site)
    site.launch()
    copy_elsewhere(site)
    monkeypatch.chdir(site.folder)
    for name in ("notes.txt", "unused.py", "unused.npz", "rows/.DS_Store"):
        (site / name).write_text("changed")
    assert "nothing was trained" in site.launch().stderr
    for name, cause in [
        ("train.npz", "data has changed: train.npz"),
        ("scale.safetensors", "data has changed: scale.safetensors"),
        ("rows/5.npy", "data has changed: rows/*.npy"),
        ("layers/net.py", f"code has changed: {site / 'layers/net.py'}"),
    ]:
        before = (site / name).read_bytes()
        (site / name).write_bytes(before[:-1] + b" ")
        assert cause in site.launch(status=2).stderr
        if name.endswith(".py"):
            assert cause in site.launch("--set", "training.epochs=6", status=2).stderr
            with pytest.raises(difffl.Mistake, match=r"net\.py is not as it was in the run"):
                difffl.load_model(site / "run")
        (site / name).write_bytes(before)


def test_a_round_that_was_begun_ends_rightly_with_more_rows(site):
    own_task(site, algorithm={"strategy": "corrected"})
    site.hold(1, 3)
    launch = site.start_launch()
    site.reaches(1, 3)
    launch.press_ctrl_c()
    site.release(1, 3)
    launch.wait(130)
    assert site.record(1)["is_within_round"]
    write_rows(site / "train.npz", 400)
    site.launch()
    assert site.result()["status"] == "finished"
    assert site.result()["nodes"]["1"]["new_data_rounds"] == [3]


def test_untouched_data_is_not_read_again_and_any_change_shows(tmp_path, monkeypatch):
    (file := tmp_path / "cats/1.bin").parent.mkdir()
    file.write_bytes(bytes(3 * 2**20))
    known, times = contents_of(tmp_path), (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    with monkeypatch.context() as patched:
        patched.setattr(inputs, "_read", None)
        assert contents_of(tmp_path, known) == known
    os.utime(file, (1, 1))
    assert contents_of(tmp_path, known).digest == known.digest
    file.write_bytes(bytes(2**21) + b"!" + bytes(2**20 - 1))
    os.utime(file, ns=times)
    changed = contents_of(tmp_path, known)
    file.parent.rename(tmp_path / "dogs")
    assert len({known.digest, changed.digest, contents_of(tmp_path, changed).digest}) == 3


SCRIPT = """
import sys, difffl, networkx, tiny, torch
def launch(count, width, epochs, shift=0):
    global rows, hidden
    torch.manual_seed(0)
    rows, hidden = tiny.samples(count), width
    rows.tensors[0][5, 5] += shift
    model = lambda: torch.nn.Sequential(torch.nn.Linear(8, hidden), torch.nn.Linear(hidden, 3))
    try:
        settings = {"training.epochs": epochs}
        result = difffl.launch(networkx.path_graph(1), model, lambda id: (rows, rows), settings=settings, out="run")
        print(result.nodes["0"].new_data_rounds)
    except difffl.Mistake as mistake:
        print(mistake)
for arguments in [(60, 4, 1), (60, 4, 1), (60, 4, 1, 1), (60, 5, 2), (90, 4, 2)]:
    launch(*arguments)
"""


@pytest.mark.slow
def test_an_object_that_a_given_function_uses_is_named_when_it_changes(site):
    first, same, shifted, wider, longer = site.run("python", "-c", SCRIPT, fresh=True).stdout.splitlines()
    assert (first, same, longer) == ("[]", "[]", "[7]")
    assert "its data has changed: rows, which data.source uses" in shifted
    assert "its code has changed: hidden, which model uses" in wider


@pytest.mark.parametrize(
    ("cell", "old", "new"),
    [
        ("x = torch.arange(5000.0); x[4000] = 1", "= 1", "= 2"),
        ("x = numpy.array(['a', None, 1], dtype=object)", "1]", "2]"),
        ("x = list(range(5000)); x[4000] = 1", "= 1", "= 2"),
        ("x = {'a', 'b', 'c'}", "'c'", "'d'"),
        ("x = types.SimpleNamespace(rate=1); x.itself = x", "=1", "=2"),
        ("x = torch.utils.data.Subset(torch.utils.data.TensorDataset(torch.ones(4)), [1])", "[1]", "[2]"),
        ("x = torch.eye(3).to_sparse() * 1", "* 1", "* 2"),
        ("torch.manual_seed(1); x = torch.nn.Linear(2, 2)", "(1)", "(2)"),
        ("class Config:\n    rate = 1\nx = Config()", "= 1", "= 2"),
        ("def scale(by=1): return by\nx = [scale]", "=1", "=2"),
    ],
)
def test_the_digest_of_an_object_follows_all_its_contents(cell, old, new):
    def of(cell):
        names = {"__name__": "__main__"}
        exec(f"import numpy, torch, types\n{cell}\ndef data(id): return x", names)
        return used_objects(names["data"], is_data=True)

    assert of(cell) == of(f"unused = 1\n{cell}") != of(cell.replace(old, new))


def test_modules_of_one_name_stay_apart_in_an_experiment_and_in_load_model(site):
    for name, activation in (("relu", "ReLU"), ("tanh", "Tanh")):
        (site / name).mkdir()
        (site / f"{name}/task.py").write_text("from net import model\n")
        layers = f"nn.Linear(8, 4), nn.{activation}(), nn.Linear(4, 3)"
        (site / f"{name}/net.py").write_text(f"from torch import nn\ndef model(): return nn.Sequential({layers})\n")
    site.write(tiny(1))
    variants = {name: {"model": f"{name}/task.py:model"} for name in ("relu", "tanh")}
    site.write({"base": "net.json", "variants": variants}, "study.json")
    site.run("difffl", "experiment", "study.json")
    site.launch("--set", "model=tanh/task.py:model")
    assert site.models() == site.models("runs/study/variants/tanh/seed-0")
    assert site.models() != site.models("runs/study/variants/relu/seed-0")
    for name in ("relu", "tanh", "relu"):
        model = difffl.load_model(site / f"runs/study/variants/{name}/seed-0")
        assert type(model[1]).__name__.lower() == name
    assert Path(sys.modules["net"].__file__).parent.name == "relu"


RING = {"nodes": list("abcdefgh"), "edges": [list(each) for each in ("ab", "bc", "cd", "de", "ef", "fg", "gh", "ha")]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"edges": RING["edges"][1:]}, "the edge a to b is only there"),
        ({"edges": [*RING["edges"], ["c", "a"], ["b", "f"]]}, "the edges a to c, b to f are only here"),
        (
            {"nodes": [*RING["nodes"], "z"], "edges": [*RING["edges"], ["z", "a"]]},
            "the node z is only here, the edge a to z is only here",
        ),
        ({"nodes": list("bacdefgh")}, "nodes is in another order: b stands here where a stands there"),
        ({"edges": [each[::-1] for each in reversed(RING["edges"])]}, ""),
    ],
)
def test_a_neighbours_other_graph_is_put_in_words(changes, words):
    here, there = (shared_identity(parse_topology(each, Path("net.json"), {})) for each in (RING | changes, RING))
    assert differences(here, there) == words
    assert ("the two topology files list" in differences(here, there | {"graph": '{"a": 1}'})) == bool(words)


def test_a_folders_other_graph_is_put_in_words(site):
    shutil.copytree(REPOSITORY / "tests/released", site.folder, dirs_exist_ok=True)
    words = ("--set", 'nodes=["a", "b", "c"]', "--set", 'edges=[["a", "c"], ["b", "c"]]')
    refused = site.launch(*words, out="finished", status=2).stderr
    assert "the node c is only here, the edges a to c, b to c are only here, the edge a to b is only there" in refused


def test_a_run_that_failed_before_its_first_step_does_not_hold_its_folder(site):
    site.write(tiny(2, metrics=["score.py:score"]))
    (site / "score.py").write_text("def score(output, target):\n    return 1 / 0\n")
    site.launch(status=1)
    (site / "score.py").write_text("def score(output, target):\n    return len(target)\n")
    site.launch()
    assert site.result()["metrics"] == {"score": 200}
    assert "nothing was trained" in site.launch().stderr
