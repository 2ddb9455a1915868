"""A user's own data is read rightly, or refused with the cause before the first round."""

import itertools

import pytest
import torch
from PIL import Image
from support import tiny
from tasks_in_process import Alone
from torch import nn
from torch.utils.data import IterableDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from difffl.node.data import batches
from difffl.node.errors import Mistake
from difffl.node.learning import survey


def blobs():
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    return 3 * torch.eye(3)[labels] + torch.randn(90, 3) / 3, labels


@pytest.mark.parametrize("loss", ["cross_entropy", "torch.nn:CrossEntropyLoss", lambda *pair: nn.NLLLoss()(*pair)])
@pytest.mark.parametrize("form", [torch.Tensor.double, torch.Tensor.int, lambda labels: labels[:, None].float()])
def test_labels_of_any_type_are_classes(form, loss):
    inputs, labels = blobs()
    found, expected = (Alone("mlp", (inputs, each), loss=loss).train(3) for each in (form(labels), labels))
    assert found.task.sizing.outputs == 3
    assert found.scores() == expected.scores()


def test_whole_numbers_are_no_classes_for_a_loss_of_quantities():
    inputs, labels = blobs()
    node = Alone("mlp", (inputs, labels * 7), loss="torch.nn:L1Loss").train()
    assert node.scores().loss == pytest.approx((node.outputs(inputs)[:, 0] - labels * 7).abs().mean().item())


def void(output, target):
    return nn.functional.cross_entropy(output, target, ignore_index=255)


@pytest.mark.parametrize(
    ("outputs", "targets", "loss", "message"),
    [
        (1, lambda labels: labels % 2, "cross_entropy", "cross-entropy is always 0"),
        (1, lambda labels: labels[:, None] % 2.0, "torch.nn:CrossEntropyLoss", "cross-entropy is always 0"),
        (3, lambda labels: labels / 2, "torch.nn:CrossEntropyLoss", "fractions, which are no classes"),
        (3, lambda labels: torch.ones(90, 3), "cross_entropy", "for several labels a sample"),
        (3, lambda labels: torch.tensor([0, 255, 3])[labels], void, "has the label 3, but the model's 3 classes"),
    ],
)
def test_targets_that_do_not_fit_the_loss(outputs, targets, loss, message):
    inputs, labels = blobs()
    with pytest.raises(Mistake, match=message):
        Alone(nn.Linear(3, outputs), (inputs, targets(labels)), loss=loss)


def test_a_built_in_model_refuses_tensors_with_their_channels_last():
    with pytest.raises(Mistake, match=r"\(channels, height, width\), not \(24, 24, 3\)"):
        Alone("cnn", (torch.rand(9, 24, 24, 3), torch.arange(9) % 2))


@pytest.mark.parametrize("form", [tuple, lambda pair: list(zip(*pair, strict=True))], ids=["tensors", "list"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["input", "target"])
@pytest.mark.parametrize("part", ["training", "test"])
def test_values_that_are_not_finite_are_named(part, spoilt, value, form):
    clean, bad = ((blobs()[0], blobs()[1].float()) for _ in range(2))
    bad[spoilt][77] = value
    train, test = (bad, clean) if part == "training" else (clean, bad)
    with pytest.raises(Mistake, match=f"the {part} data holds NaN or infinity, first in sample 77"):
        Alone("mlp", form(train), form(test), loss="mse")


def test_nan_in_data_too_slow_to_look_through_is_named_when_it_is_met(monkeypatch):
    monkeypatch.setattr(survey, "_SECONDS", -1)
    inputs, labels = blobs()
    inputs[77] = torch.nan
    node = Alone(nn.Linear(3, 3), list(zip(inputs, labels, strict=True)))
    with pytest.raises(Mistake, match="the test data holds NaN"):
        node.scores()
    with pytest.raises(Mistake, match="the training data holds NaN"):
        node.train(6)


def test_nan_that_the_model_takes_for_a_missing_value_is_no_mistake():
    class Filling(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs.nan_to_num())

    inputs, labels = blobs()
    inputs[::7, 0] = torch.nan
    assert Alone(Filling(3, 3), (inputs, labels), step_size=0.5).train(12).scores().accuracy > 0.9


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(*blobs(), strict=True))


class EndlessWithALength(Endless):
    def __len__(self):
        return 90


@pytest.mark.parametrize("limit", [("MAX_COUNTED", 1000), ("MAX_COUNTING_SECONDS", 0)])
def test_an_endless_data_set_needs_a_length(monkeypatch, limit):
    monkeypatch.setattr(batches, *limit)
    with pytest.raises(Mistake, match=r"Endless has no end after .* give it a __len__"):
        Alone("mlp", Endless())
    found, expected = (Alone("mlp", each).scores() for each in (EndlessWithALength(), blobs()))
    assert found == expected


def image_folder(folder, names):
    for name in names:
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (2, 2), len(name)).save(folder / name / "0.png")
    return ImageFolder(folder, ToTensor())


def test_a_test_set_whose_labels_are_shifted_is_refused(tmp_path):
    train = image_folder(tmp_path / "train", ["cat", "dog", "fox"])
    with pytest.raises(Mistake, match=r"different classes, \[cat, dog, fox\] and \[cat, fox\]"):
        Alone("mlp", Subset(train, [0, 1, 2]), test := image_folder(tmp_path / "test", ["cat", "fox"]))
    test.target_transform = [0, 2].__getitem__
    assert Alone("mlp", train, test).task.classes == ("cat", "dog", "fox")


def test_sites_whose_labels_are_shifted_are_stopped_before_round_1(site):
    image_folder(site / "north", ["cat", "dog", "fox"])
    image_folder(site / "south", ["cat", "fox"])
    (site / "folders.py").write_text(
        "from torchvision import datasets, transforms\n"
        "def data(id):\n    return [datasets.ImageFolder(id, transforms.ToTensor())] * 2\n"
    )
    site.write(tiny(["north", "south"]) | {"model": "mlp", "data": {"source": "folders.py:data", "labels": 3}})
    refusal = site.launch(status=2).stderr
    assert all(word in refusal for word in ("the classes differ", "north", "south", '"dog"'))
    assert not site.rounds_begun(None)


def test_a_site_on_another_scale_is_stopped_unless_that_is_meant(site):
    (site / "scaled.py").write_text(
        "import tiny\ndef data(id):\n    train, test = tiny.data(id)\n"
        "    train.tensors[0].mul_({'1': 1, '2': 12, '3': 12 * 255}[id])\n    return train, test\n"
    )
    site.write(tiny(3, epochs=1) | {"data": {"source": "scaled.py:data"}})
    refusal = site.launch(status=2).stderr
    assert "scales differ" in refusal
    assert site.rounds_begun(2) == site.rounds_begun(3) == []
    site.launch("--set", "data.check_scales=false")
