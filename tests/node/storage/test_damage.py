"""A damaged run folder loses nothing that its checkpoints hold."""

import shutil

import pytest
from support import tiny

import difffl


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 3])


def flip_a_bit(file):
    contents = file.read_bytes()
    file.write_bytes(contents[:-9] + bytes([contents[-9] ^ 1]) + contents[-8:])


def scores(site, out="run"):
    lines = {id: [(each["epoch"], each["loss"]) for each in site.metrics(id, out)] for id in "123"}
    return site.result(out) | {"nodes": lines}


def test_every_file_that_is_cut_changed_or_lost_is_written_again_without_training(site):
    site.write(tiny(3))
    site.launch()
    models, before = site.models(), scores(site)
    site.forget_rounds()
    nodes = site / "run/nodes"
    for file in ("1/metrics.jsonl", "1/model.safetensors", "2/status.json", "2/topology.json", "../topology.json"):
        cut(nodes / file)
    flip_a_bit(nodes / "3/model.safetensors")
    with pytest.raises(difffl.Mistake, match=r"model\.safetensors is damaged; the command that made the run"):
        difffl.load_model(site / "run", 3)
    litter = [nodes / "1/.checkpoint.safetensors.draft", nodes / "1/.tmpAb3xYz", site / "run/.result.json.draft"]
    for file in litter:
        file.touch()
    site.launch()
    assert (site.models(), scores(site)) == (models, before)
    assert not any(file.exists() for file in litter)

    for file in ("1/status.json", "1/metrics.jsonl", "2/model.safetensors", "../result.json"):
        (nodes / file).unlink()
    (nodes / "2/status.json").write_text("")
    (nodes / "3/status.json").write_text("[]")
    assert "seed is 1 here and 0 there" in site.launch("--seed", 1, status=2).stderr
    site.launch()
    assert (site.models(), scores(site)) == (models, before)
    assert site.rounds_begun(1) == []

    cut(nodes / "3/topology.json")
    site.launch()
    assert not difffl.load_model(site / "run", 3).training


def test_without_checkpoints_the_damage_is_named_and_the_result_is_kept(site):
    site.write(tiny(1))
    site.launch()
    result, metrics = (site / "run/result.json").read_bytes(), site / "run/nodes/1/metrics.jsonl"
    shutil.move(site / "run/nodes/1/checkpoint.safetensors", site / "checkpoint")
    metrics.write_bytes(metrics.read_bytes().replace(b"\n", b"\r\n"))
    assert "nothing was trained" in site.launch().stderr
    cut(metrics)
    assert "metrics.jsonl is damaged, and there is no checkpoint" in site.launch(status=2).stderr
    (site / "run/nodes/1/checkpoint.safetensors").write_bytes((site / "checkpoint").read_bytes()[:-1])
    failed = site.launch(status=1)
    assert "checkpoint.safetensors is damaged" in failed.stderr
    assert failed.stdout.endswith("interrupted: run\n")
    assert (site / "run/result.json").read_bytes() == result


def test_a_node_with_too_many_epochs_ends_with_the_right_model_once_it_has_the_right_file(site):
    site.wire(tiny(2))
    wrong, right = site.node(1, "--set", "training.epochs=50"), site.node(2)
    right.wait()
    wrong.says("the run of 2 ends here; to end with it, stop this node and set training.epochs to 5")
    site.reaches(1, 11)
    wrong.press_ctrl_c()
    wrong.wait(130)
    assert site.record(1)["is_within_round"]
    assert "it is past that" in site.node(1, "--set", "training.epochs=4").wait(2).stderr
    assert "node 1 finished" in site.node(1, "--set", "link.timeout=0.3").wait().stdout
    assert site.models()["1"] == site.models()["2"]
    assert not list((site / "run").rglob("checkpoint.round-*"))


def test_a_finished_node_that_was_started_again_with_too_many_epochs_takes_the_right_file(site):
    site.wire(tiny(2, link={"timeout": 0.3, "join_timeout": 0.3}))
    site.launch("--set", "link.timeout=30", "--set", "link.join_timeout=60")
    models = site.models()
    assert "no neighbour to do round 11 with" in site.node(1, "--set", "training.epochs=50").wait(1).stderr
    assert "node 1 finished" in site.node(1).wait().stdout
    assert site.models() == models


def test_a_diverged_node_exits_with_the_status_that_keeps_a_service_down(site):
    site.write(tiny(1, step_size=1e30))
    assert "step_size" in site.node(1).wait(2).stderr
    assert site.record(1)["has_diverged"]
