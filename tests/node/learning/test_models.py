"""The user's own models, losses, optimizers and rules."""

import copy
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from torch import nn

import difffl
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.config.topology_file import parse_topology
from difffl.node.learning.optimizers import PlainSGD, build_optimizer, schedule
from difffl.node.storage.tensors import read_tree, write_tree

PAIR = {"nodes": [1, 2], "edges": [[1, 2]]}


def test_an_awkward_model_trains_and_shares_just_what_it_should(site):
    site.write(PAIR | {"model": "odd.py:Odd", "data": {"source": "odd.py:as_tuples"}})
    words = ["--set", "training.step_size=0.05", "--set", "training.rounds_per_epoch=1", "--set", "training.epochs=50"]
    site.launch(*words)
    assert site.result()["accuracy"] > 0.95
    first, second = (load_file(site / f"run/nodes/{id}/model.safetensors") for id in "12")
    assert [name for name in first if not torch.equal(first[name], second[name])] == ["norm.num_batches_tracked"]
    assert first["seen"] > 10
    assert first["wide"].dtype == torch.float64
    assert not torch.equal(first["wide"], first["wide"].float().double())
    assert first["mask"].tolist() == [0, 0, 0, -torch.inf]
    model = difffl.load_model(site / "run")
    assert model.tied.weight is model.words.weight
    assert model(torch.arange(12), torch.zeros(12, 3)).argmax(1).tolist() == [0, 1, 2] * 4

    as_dicts = [*words, "--set", "data.source=odd.py:as_dicts"]
    site.launch(*as_dicts, "--set", "training.epochs=3", out="dicts")
    site.launch(*as_dicts, out="dicts")
    site.launch(*as_dicts, "--set", "model=odd.py:TakesItWhole", out="whole")
    assert site.models() == site.models("dicts") == site.models("whole")


def test_batchnorm_statistics_are_in_psi_but_not_in_delta_and_frozen_parameters_in_neither():
    model = nn.Sequential(nn.Linear(100, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    state = SharedState(model)
    assert (state.trainable_count, state.count) == (8 + 10, 8 + 10 + 8)
    tensors = [(each, each.data_ptr()) for each in model.parameters()]
    state.write(torch.arange(26.0))
    assert model[1].running_var.tolist() == [22, 23, 24, 25]
    assert all(
        each is now and at == now.data_ptr() for (each, at), now in zip(tensors, model.parameters(), strict=True)
    )


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_what_is_frozen_neither_changes_nor_travels(site, mode):
    (site / "tuned.py").write_text(
        "import difffl, torch\nfrom torch import nn\ndef model():\n"
        "    body = nn.Sequential(nn.Linear(8, 2000), nn.BatchNorm1d(2000), nn.Linear(2000, 100))\n"
        f"    model = nn.Sequential(body, nn.BatchNorm1d(100), nn.Linear(100, 3)).{mode}()\n"
        "    difffl.freeze(body)\n    return model\n"
    )
    site.write(tiny(2, algorithm={"weights": "constant"}) | {"model": "tuned.py:model"})
    site.launch()
    trained = load_file(site / "run/nodes/1/model.safetensors")
    assert not trained["0.1.running_mean"].any()
    assert trained["1.running_mean"].all()
    assert site.result()["nodes"]["1"]["bytes_sent"] / 10 == pytest.approx(4 * (400 + 303), abs=400)


def test_a_model_past_the_size_limit_is_refused_at_once(site):
    (site / "huge.py").write_text(
        "import torch\ndef model():\n    return torch.nn.Linear(8, 3 * 10**8, device='meta')\n"
    )
    site.write(tiny(2) | {"model": "huge.py:model"})
    assert "2,700,000,000 trainable numbers, over the limit of 2,000,000,000" in site.launch(status=2).stderr


def test_plain_sgd_is_torchs_to_the_bit():
    ours = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    theirs, inputs = copy.deepcopy(ours), torch.randn(9, 5)
    for model, optimizer in [(ours, PlainSGD(list(ours.parameters()))), (theirs, torch.optim.SGD(theirs.parameters()))]:
        optimizer.param_groups[0]["lr"] = 0.037
        for _ in range(5):
            model.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


OPTIMIZERS = sorted(name for name, each in vars(torch.optim).items() if isinstance(each, type) and name != "Optimizer")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_of_torch_steps_and_survives_a_checkpoint(name, tmp_path):
    topology = parse_topology(PAIR | {"training": {"optimizer": name}}, Path("net.json"))

    def step(layer, optimizer):
        def closure():
            layer.zero_grad()
            (loss := (layer(torch.arange(4)) - 1).pow(4).sum()).backward()
            return loss

        optimizer.param_groups[0]["lr"] = 0.01
        if name == "LBFGS":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()

    layer = nn.Embedding(4, 4, sparse=name == "SparseAdam")
    step(layer, optimizer := build_optimizer(topology.training, [layer.weight]))
    write_tree(tmp_path / "state", optimizer.state_dict(), 1, {})
    before, resumed = layer.weight.clone(), copy.deepcopy(layer)
    (again := build_optimizer(topology.training, [resumed.weight])).load_state_dict(read_tree(tmp_path / "state", 1))
    step(layer, optimizer)
    step(resumed, again)
    assert torch.equal(layer.weight, resumed.weight)
    assert not torch.equal(layer.weight, before)


@pytest.mark.parametrize(
    ("name", "factors"), [("cosine", [1, 0.853553, 0.5, 0.146447]), ("linear", [1, 0.75, 0.5, 0.25])]
)
def test_schedules(name, factors):
    factor = schedule(parse_topology(PAIR | {"training": {"schedule": name}}, Path("net.json")))
    assert [factor(round, 4) for round in (1, 2, 3, 4)] == pytest.approx(factors, abs=1e-6)


def test_own_loss_metrics_schedule_and_optimizer_arguments(site):
    (site / "mine.py").write_text(
        "import torch\n"
        "smoothed = torch.nn.CrossEntropyLoss(label_smoothing=0.3)\n"
        "def wrong(output, target):\n    return (output.argmax(1) != target).float().mean()\n"
        "def halt(round, rounds):\n    return round <= 6\n"
    )
    training = {"optimizer": "AdamW", "optimizer_arguments": {"betas": [0.8, 0.9]}, "schedule": "mine.py:halt"}
    site.write(
        tiny(1, loss="mine.py:smoothed", metrics=["mine.py:wrong"], test_every=2, test_batch_size=64, **training)
    )
    site.launch()
    early, late, last = site.metrics(1)
    assert [line["epoch"] for line in (early, late, last)] == [2, 4, 5]
    assert early["loss"] != late["loss"] == last["loss"] > 0.63  # The entropy of the smoothed labels.
    assert last["metrics"]["wrong"] == pytest.approx(1 - last["accuracy"])


NOTES_ITS_BATCHES = """
import torch
from torch import nn
class Noting(nn.Sequential):
    def forward(self, inputs):
        if not self.training:
            print("batch", len(inputs))
        return super().forward(inputs)
def widening():
    return Noting(nn.Unflatten(1, (1, 8)), nn.Upsample(20_000), nn.AdaptiveAvgPool1d(3), nn.Flatten(), nn.Linear(3, 3))
def folding():
    wide = [nn.Unflatten(1, (8, 1)), nn.Flatten(0, 1), nn.Linear(1, 2500), nn.Linear(2500, 1)]
    return Noting(*wide, nn.Unflatten(0, (-1, 8)), nn.Flatten())
def normalised():
    return Noting(nn.Linear(8, 300), nn.utils.parametrizations.weight_norm(nn.Linear(300, 300)))
"""


@pytest.mark.parametrize(("model", "largest"), [("widening", 40), ("folding", 40), ("normalised", 200)])
def test_a_test_batch_is_sized_by_what_a_sample_becomes_inside_the_model(site, model, largest):
    (site / "noting.py").write_text(NOTES_ITS_BATCHES)
    site.write(tiny(1, epochs=1) | {"model": f"noting.py:{model}"})
    assert max(map(int, re.findall(r"batch (\d+)", site.launch().stderr))) == largest


def test_code_from_a_package_and_a_file_open_at_import_are_each_nodes_own(site):
    (site / "lab").mkdir()
    (site / "lab/__init__.py").touch()
    (site / "lab/task.py").write_text(
        "import tiny\nsource = open(__file__, 'rb', buffering=0)\n"
        "def data(id):\n    print('loading')\n    assert source.read(6) == b'import'\n    return tiny.data(id)\n"
    )
    site.write(tiny(3) | {"data": {"source": "lab.task:data"}})
    assert "loading" not in site.launch().stdout


@pytest.mark.parametrize("setting", ["loss=mine.py:{}", 'metrics=["mine.py:{}"]'])
def test_a_function_that_broadcasts_a_column_against_a_row_is_refused(site, setting):
    (site / "mine.py").write_text(
        "import torch\n"
        "def by_hand(output, target):\n    return (output - target).square().mean()\n"
        "def by_torch(output, target):\n    return torch.nn.functional.l1_loss(output, target)\n"
        "def right(output, target):\n    return (output - target.view_as(output)).square().mean()\n"
        "def data(id):\n    return [[(torch.randn(3), torch.randn(())) for _ in range(9)]] * 2\n"
    )
    site.write(PAIR | {"data": {"source": "mine.py:data"}, "training": {"epochs": 1, "loss": "mse"}})
    for name in ("by_hand", "by_torch"):
        refused = site.launch("--set", f"training.{setting.format(name)}", out=name, status=2)
        assert "pairs every output with every target" in refused.stderr
    site.launch("--set", f"training.{setting.format('right')}")


def test_a_rule_may_keep_numpy_arrays(site):
    (site / "rules.py").write_text(
        "import numpy\nclass Rule:\n    needs_delta = False\n    def __call__(self, heard, state):\n"
        "        seen = state.get('seen', numpy.ones(2)) + [0, 1]\n        return seen / seen.sum(), {'seen': seen}\n"
    )
    site.write(tiny(2, algorithm={"weights": "rules.py:Rule"}))
    site.launch("--set", "training.epochs=2")
    site.launch()
    assert site.metrics(1)[-1]["weights"] == pytest.approx({"1": 1 / 12, "2": 11 / 12})


@pytest.mark.slow
def test_an_unavailable_device_is_named_with_no_report_of_leaks_from_torchs_optimizers(site):
    site.write(tiny([{"id": 1, "device": "cuda:99"}], optimizer="AdamW"))
    [line] = site.launch(status=2, fresh=True).stderr.splitlines()
    assert line.startswith('node 1: the device "cuda:99" is not available')


BAD_DATA = {
    "the training data is empty": "return [], test",
    "the training data has the label 3, but the model's 3 classes are 0 to 2": "train.tensors[1][-1] = 3",
    "the test data has the label -1": "test.tensors[1][-1] = -1",
    "the model cannot take the training data, of which a batch is float32[2, 7]: ": (
        "train = [(x[:7], y) for x, y in train]"
    ),
    "cannot take the test data, of which a batch is float64[2, 8]": "test = [(x.double(), y) for x, y in test]",
    "the samples cannot be stacked into a batch": "return [*train, (torch.ones(2), train[0][1])], test",
    "each sample must be a pair": "return train.tensors",
    "must return two data sets, (train, test), not TensorDataset": "return train",
    'for regression, set training.loss to "mse"': "return [(x, y + 0.5) for x, y in train], test",
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_reported_before_the_first_round_with_the_node_and_the_cause(site, message):
    (site / "bad.py").write_text(
        "import tiny, torch\ndef data(id):\n    train, test = tiny.data(id)\n"
        f"    if id == '2':\n        {BAD_DATA[message]}\n    return train, test\n"
    )
    site.write(tiny(2) | {"data": {"source": "bad.py:data"}})
    [line] = site.launch(status=2).stderr.splitlines()
    assert line.startswith("node 2: ")
    assert message in line
    assert site.rounds_begun(1) == site.rounds_begun(2) == []


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"weights": "tiny.py:model"}, "a rule is a class that has `needs_delta`"),
        ({"weights": "tiny.py:model", "weights_arguments": {"power": 2}}, "unexpected keyword argument 'power'"),
    ],
)
def test_a_wrong_rule_is_refused_before_any_node_starts(site, algorithm, message):
    site.write(tiny(2, algorithm=algorithm))
    assert message in site.launch(status=2).stderr
    assert not (site / "run").exists()


@pytest.mark.parametrize("model", ["cnn", pytest.param("torchvision:resnet18", marks=pytest.mark.slow)])
def test_the_built_in_models_train_on_four_nodes(site, model):
    site.write(
        {
            "nodes": [1, 2, 3, 4],
            "edges": [[1, 2], [2, 3], [3, 4]],
            "model": model,
            "data": {"split": "iid"},
            "training": {"epochs": 2, "test_every": 2, "step_size": 0.05 if model == "cnn" else 0.01},
        }
    )
    site.start_launch().wait(seconds=280)
    print(model, site.result()["accuracy"])
    assert site.result()["accuracy"] > 0.8
    assert difffl.load_model(site / "run", 3)(torch.zeros(1, 1, 28, 28)).shape == (1, 10)


@pytest.mark.slow
def test_a_600_mb_model_completes_rounds_over_tcp(site):
    (site / "large.py").write_text(
        "from torch import nn\ndef model():\n"
        "    return nn.Sequential(nn.Linear(8, 12250), nn.Tanh(), nn.Linear(12250, 12250), nn.Linear(12250, 3))\n"
    )
    site.wire(tiny(2, epochs=1, rounds_per_epoch=3, local_steps=1, step_size=1e-4) | {"model": "large.py:model"})
    for node in [site.node(1), site.node(2)]:
        node.wait(seconds=280)
    assert (site / "run/nodes/1/model.safetensors").stat().st_size > 600e6
    assert site.models()["1"] == site.models()["2"]
    assert [site.record(id)["missed_rounds"] for id in "12"] == [0, 0]
    assert site.record(1)["bytes_sent"] == pytest.approx(3 * 2 * 600.9e6, rel=0.01)
    print(site.metrics(1)[-1]["seconds"])
    shutil.rmtree(site / "run")
