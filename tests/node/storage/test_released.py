"""What a release stored opens whole. tests/released/README.md says how it was made."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import REPOSITORY, free_port

import difffl
from difffl.node.config.identity import differences, run_identity
from difffl.node.config.sections import Data
from difffl.node.config.topology_file import read_topology
from difffl.node.link.zmq.keys import Key
from difffl.node.storage.folder import NodeFolder

RELEASED = REPOSITORY / "tests/released"


@pytest.fixture
def site(site):
    shutil.copytree(RELEASED, site.folder, dirs_exist_ok=True)
    return site


def assert_close(site, one, other):
    """Not to the bit, since another CPU and another torch trained the first rounds."""
    for id in "ab":
        models = (load_file(site / f"{out}/nodes/{id}/model.safetensors") for out in (one, other))
        torch.testing.assert_close(*models, rtol=1e-3, atol=1e-4)
    assert [each["epoch"] for each in site.result(one)["epochs"]] == [1, 2, 3, 4]


def test_the_files_name_no_machine():
    texts = [each.read_bytes() for each in RELEASED.rglob("*") if each.is_file() and each.suffix != ".pyc"]
    assert not [text for text in texts if b"/tmp" in text or bytes(RELEASED.parents[1]) in text]


def test_the_keys_are_those_of_the_topology():
    for node in read_topology(RELEASED / "net.json").nodes:
        assert Key.read(RELEASED / f"keys/{node.id}.key").public == node.public_key


@pytest.mark.parametrize(
    ("file", "out"), [("net.json", "finished"), ("stopped.json", "stopped"), ("mnist.json", "mnist")]
)
def test_the_identity_is_still_that_of_the_file_and_of_the_stored_settings(file, out):
    stored = read_topology(RELEASED / out / "topology.json").located_at(RELEASED / file)
    record = NodeFolder(RELEASED / out, stored.running[0]).read_record()
    assert run_identity(read_topology(RELEASED / file)) == run_identity(stored) == record.identity


def test_a_later_setting_changes_no_identity_while_it_is_at_its_default():
    topology = read_topology(RELEASED / "net.json")

    class Later(Data):
        check_scales: bool = True
        shuffle: bool = True

    class LaterTopology(type(topology)):
        data: Later

    def difference(**data):
        document = topology.document()
        later = LaterTopology.model_validate(document | {"data": document["data"] | data})
        record = NodeFolder(RELEASED / "finished", "a").read_record()
        return differences(run_identity(later.located_at(topology.file)), record.identity)

    assert difference() == difference(shuffle=True) == difference(check_scales=False) == ""
    assert difference(shuffle=False) == "data.shuffle is false here and unset there"


def test_a_finished_run_is_printed_loaded_and_continued(site, monkeypatch):
    before = site.result("finished")
    assert "nothing was trained" in site.launch(out="finished").stderr
    after = site.result("finished")
    assert after | {"nodes": None} == before | {"nodes": None}
    assert all(node.items() <= after["nodes"][id].items() for id, node in before["nodes"].items())
    monkeypatch.chdir(site.folder)
    loaded = dict(difffl.load_model("finished", "a").state_dict())
    torch.testing.assert_close(loaded, load_file("finished/nodes/a/model.safetensors"), rtol=0, atol=0)
    # By hand, so that the keys serve too.
    document = json.loads((site / "net.json").read_text())
    site.write(document | {"nodes": [node | {"address": f"127.0.0.1:{free_port()}"} for node in document["nodes"]]})
    for node in [site.node(id, "--set", "training.epochs=4", out="finished") for id in "ab"]:
        assert "continuing after round 6" in node.wait().stderr
    for out in ("finished", "anew"):
        site.launch("--set", "training.epochs=4", out=out)
    assert_close(site, "finished", "anew")
    assert site.result("finished")["epochs"][:3] == before["epochs"]
    assert site.record("a", "finished")["format"] == 2


def test_a_stopped_run_goes_on_from_its_checkpoints(site):
    kept = site.metrics("b", "stopped")
    for out in ("stopped", "anew"):
        site.run("difffl-launch", "stopped.json", "--out", out)
    assert_close(site, "stopped", "anew")
    assert site.metrics("b", "stopped")[:2] == kept
    assert site.result("stopped")["status"] == "finished"


def test_a_damaged_run_gets_back_its_model_its_status_and_its_result(site):
    before, models = site.result("finished"), site.models("finished")
    (site / "finished/nodes/a/model.safetensors").write_bytes(models["a"][:500])
    (site / "finished/nodes/a/metrics.jsonl").write_text("")
    (site / "finished/nodes/b/status.json").write_text("")
    site.launch(out="finished")
    assert site.models("finished") == models
    for one, other in zip(site.result("finished")["epochs"], before["epochs"], strict=True):
        assert (one["loss"], one["nodes"]) == (pytest.approx(other["loss"]), 2)


def test_the_experiment_is_over_and_the_runs_are_reported(site):
    report = site.start("difffl", "report", "finished", "stopped", "--out", "both")
    ended = site.run("difffl", "experiment", "study.json", "--out", "experiment")
    assert "2 of 2 runs are done" in ended.stderr
    for name in ("adaptive", "alone"):
        assert f"{site.result(f'experiment/variants/{name}/seed-0')['accuracy']:.2%}" in ended.stdout
    report.wait()
    page = (site / "both/report.html").read_text()
    assert f"{site.result('finished')['accuracy']:.2%}" in page
    assert "Could not be read" not in page


def test_a_later_format_is_refused(site):
    (site / "finished/nodes/a/status.json").write_text(json.dumps(site.record("a", "finished") | {"format": 3}))
    with pytest.raises(difffl.Mistake, match="format 3, but this difffl reads 2; upgrade"):
        difffl.load_model(site / "finished")


def test_a_folder_with_a_key_that_had_no_effect_still_opens(site, monkeypatch):
    for file in (site / "finished").rglob("*.json"):
        file.write_text(file.read_text().replace('epsilon": 0.5', 'epsilon": 0.25').replace('n": "0.5"', 'n": "0.25"'))
    assert site.record("a", "finished")["identity"]["algorithm.epsilon"] == "0.25"
    assert json.loads((site / "finished/topology.json").read_text())["algorithm"]["epsilon"] == 0.25
    monkeypatch.chdir(site.folder)
    assert difffl.load_model("finished").state_dict()
    site.run("difffl", "report", "finished")
    site.launch("--set", "training.epochs=4", out="finished")
    assert site.result("finished")["nodes"]["a"]["rounds"] == 8
