import json
import shutil

import pytest
from safetensors.torch import load_file
from support import REPOSITORY, free_port


def bring(site, example, to=""):
    ignored = shutil.ignore_patterns("data", "runs", "keys")
    shutil.copytree(REPOSITORY / "examples" / example, site / to, dirs_exist_ok=True, ignore=ignored)


def python(site, *words):
    return site.start("python", *words, fresh=True)


@pytest.mark.slow
def test_a_cnn_with_batchnorm_on_image_folders(site):
    bring(site, "image_folders")
    python(site, "make_data.py").wait()
    site.run("difffl-launch", "sites.json", "--out", "run")
    assert not (site / "data/south/triangle").exists()
    assert site.result()["nodes"]["south"]["accuracy"] > 0.85


@pytest.mark.slow
def test_a_regression_on_a_table_for_each_site(site):
    bring(site, "regression")
    python(site, "make_data.py").wait()
    launch = site.run("difffl-launch", "farms.json", "--out", "run")
    assert "mean rmse 0.0" in launch.stdout
    assert 0.045 < site.result()["metrics"]["rmse"] < 0.08  # The noise alone gives 0.05.


@pytest.mark.slow
def test_a_users_own_training_loop(site):
    bring(site, "own_loop")
    document = json.loads((site / "pair.json").read_text())
    site.write(
        document | {"nodes": [each | {"address": f"127.0.0.1:{free_port()}"} for each in document["nodes"]]},
        "pair.json",
    )
    site.run("difffl", "keys", "pair.json")
    for node in [python(site, "train.py", id) for id in ("left", "right")]:
        assert float(node.wait().stdout.split()[-1]) > 0.9


@pytest.mark.slow
def test_a_weight_rule_of_ones_own(site):
    bring(site, "weight_rule")
    site.run("difffl-launch", "line.json", "--out", "run")
    assert site.result()["accuracy"] > 0.8
    weights = site.metrics(3)[-1]["weights"]
    assert max(weights.values()) - min(weights.values()) > 0.05
    site.run(
        "difffl-launch",
        "line.json",
        "--out",
        "flat",
        "--set=algorithm.weights_arguments.power=0",
        "--set=training.epochs=1",
    )
    assert site.metrics(3, "flat")[-1]["weights"] == pytest.approx(dict.fromkeys("234", 1 / 3))


@pytest.mark.slow
def test_a_strategy_of_ones_own_beats_diffusion_on_skewed_data(site):
    bring(site, "gradient_tracking")
    site.run("difffl-launch", "ring.json", "--out", "run")
    plain = ["--set=algorithm.strategy=diffusion", "--set=algorithm.strategy_arguments=null"]
    site.run("difffl-launch", "ring.json", "--out", "plain", *plain)
    assert site.result()["accuracy"] > max(0.85, site.result("plain")["accuracy"] + 0.05)


@pytest.mark.slow
def test_fine_tuning_a_pretrained_head_sends_only_the_head(site):
    """Downloads timm/resnet18.a1_in1k from Hugging Face."""
    for example in ("image_folders", "pretrained_head"):
        bring(site, example, example)
    python(site, "image_folders/make_data.py").wait()
    print(python(site, "pretrained_head/finetune.py").wait(seconds=280).stdout)
    [run] = (site / "runs").iterdir()
    result = site.result(run)
    assert result["accuracy"] > 0.9
    # Each connection opens with a list of all the tensors, so the second epoch shows what a round costs.
    first, second = (line["bytes_sent"] for line in site.metrics("north", run))
    assert 1 < (second - first) / 6 / (4 * 1539) < 1.05
    assert sum(each.numel() for each in load_file(run / "nodes/north/model.safetensors").values()) > 11e6
