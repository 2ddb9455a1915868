"""Scores against scikit-learn and plain PyTorch, on data that is sorted, padded and imbalanced."""

from dataclasses import dataclass

import pytest
import torch
from sklearn import metrics as sklearn
from tasks_in_process import Alone
from torch import nn
from torch.nn import functional
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score
from torchmetrics.regression import R2Score

from difffl.node.errors import Mistake
from difffl.node.learning import evaluator, metrics


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[(1, 10**6), (7, 10**6), (7, 20), (500, 10**6)], ids=str)
def batches(request, monkeypatch):
    """Batch sizes, one of them with the test set in several parts."""
    monkeypatch.setattr(evaluator, "PART_SAMPLES", request.param[1])
    return {"test_batch_size": request.param[0]}


class Wrapped(nn.Module):
    def __init__(self, model, wrap):
        super().__init__()
        self.model, self.wrap = model, wrap

    def forward(self, inputs):
        return self.wrap(self.model(inputs))


def sorted_rows(classes=2, count=99):
    inputs = torch.randn(count, 4)
    labels = (inputs[:, :classes] + torch.randn(count, classes) + torch.arange(classes)).argmax(1)
    return inputs[labels.argsort()], labels.sort().values


def padded(pad, length=6):
    tokens = torch.randint(1, 5, (60, length))
    labels = torch.where(torch.rand(60, length) < 0.5, tokens, 1)
    labels[:30, 2:], labels[:21] = pad, pad
    return tokens, labels


def test_a_function_gets_the_whole_test_set_once(batches):
    calls = []

    def auc(output, target):
        calls.append(len(target))
        if len(target.unique()) < 2:
            raise ValueError("only one class")
        return sklearn.roc_auc_score(target, output[:, 1] - output[:, 0])

    inputs, labels = sorted_rows()
    node = Alone(nn.Linear(4, 2), (inputs, labels), metrics=[auc], **batches).train(6)
    calls.clear()
    found = node.scores().metrics["metric_0"]
    assert calls == [99]
    assert found == pytest.approx(sklearn.roc_auc_score(labels, node.outputs(inputs).softmax(1)[:, 1]))


def test_a_function_is_refused_past_the_limit_and_torchmetrics_streams(monkeypatch, batches):
    monkeypatch.setattr(metrics, "MAX_KEPT_BYTES", 1000)
    inputs, labels = sorted_rows(3)
    with pytest.raises(Mistake, match=r"training\.metrics\[0\]: .* over the limit .* torchmetrics"):
        Alone(nn.Linear(4, 3), (inputs, labels), metrics=[lambda output, target: 0])
    node = Alone(nn.Linear(4, 3), (inputs, labels), metrics=[MulticlassF1Score(3)], **batches)
    for _ in range(2):
        found = node.train(6).scores().metrics["metric_0"]
        assert found == pytest.approx(sklearn.f1_score(labels, node.outputs(inputs).argmax(1), average="macro"))


@pytest.mark.parametrize(
    ("metric", "message"),
    [(MulticlassF1Score(3, average=None), "must give one number"), (BinaryAUROC, "cannot take the test set")],
)
def test_a_metric_that_cannot_work_is_refused_before_training(metric, message):
    with pytest.raises(Mistake, match=message):
        Alone(nn.Linear(4, 3), sorted_rows(3), metrics=[metric])


def test_regression(batches):
    inputs = torch.randn(99, 4)
    targets = inputs.sum(1).exp().sort().values
    node = Alone("mlp", (inputs, targets), loss="mse", metrics=["mae", R2Score], **batches)
    scores, predicted = node.scores(), node.outputs(inputs)
    assert scores.accuracy is None
    assert scores.named() == pytest.approx(
        {
            "mae": sklearn.mean_absolute_error(targets, predicted),
            "metric_1": sklearn.r2_score(targets, predicted),
            "rmse": sklearn.root_mean_squared_error(targets, predicted),
            "loss": sklearn.mean_squared_error(targets, predicted),
        },
        rel=1e-4,
    )


def masked_by_hand(output, target):
    is_real = target != 0
    return (functional.cross_entropy(output.mT, target, reduction="none") * is_real).sum() / is_real.sum()


def selected(output, target):
    return functional.cross_entropy(output[target != 0], target[target != 0])


def flattened(output, target):
    return functional.nll_loss(output.log_softmax(-1).flatten(0, 1), target.flatten(), ignore_index=0)


def void(output, target):
    return functional.cross_entropy(output.mT, target, ignore_index=255)


@pytest.mark.parametrize("length", [6, 5], ids=["", "as many positions as classes"])
@pytest.mark.parametrize(
    ("loss", "pad"), [("cross_entropy", -100), (void, 255), (flattened, 0), (selected, 0), (masked_by_hand, 0)]
)
def test_only_the_targets_that_the_loss_counts_are_scored(batches, loss, pad, length):
    tokens, labels = padded(pad, length)
    node = Alone(nn.Embedding(5, 5), (tokens, labels), loss=loss, **batches)
    scores, logits, real = node.scores(), node.outputs(tokens)[labels != pad], labels[labels != pad]
    assert scores.loss == pytest.approx(sklearn.log_loss(real, logits.double().softmax(1), labels=range(5)), rel=1e-5)
    assert scores.accuracy == pytest.approx(sklearn.accuracy_score(real, logits.argmax(1)))


def test_a_loss_that_shifts_its_targets(batches):
    def next_token(output, target):
        return functional.cross_entropy(output[:, :-1].flatten(0, 1), target[:, 1:].flatten())

    tokens = (torch.randint(5, (40, 1)) + torch.arange(7)) % 5
    assert (
        Alone(nn.Embedding(5, 5), (tokens, tokens), loss=next_token, step_size=5, **batches).train(30).scores().accuracy
        == 1
    )


def test_class_weights(batches):
    inputs, labels = sorted_rows(3)
    loss = nn.CrossEntropyLoss(torch.tensor([9.0, 2.0, 0.5]))
    node = Alone(nn.Linear(4, 3), (inputs, labels), loss=loss, **batches)
    assert node.scores().loss == pytest.approx(loss(node.outputs(inputs), labels).item())


def hardest(output, target):
    return functional.cross_entropy(output, target, reduction="none").topk(max(1, len(target) // 4)).values.mean()


def focal(output, target):
    terms = functional.cross_entropy(output, target, reduction="none")
    return ((1 - (-terms).exp()) ** 2 * terms).mean()


def one_by_one(output, target):
    return sum(functional.cross_entropy(*pair) for pair in zip(output, target, strict=True)) / len(target)


def by_hand(output, target):
    return -output.log_softmax(1).gather(1, target[:, None]).mean()


@pytest.mark.parametrize("loss", [hardest, focal, one_by_one, by_hand, nn.MultiMarginLoss()])
def test_any_loss_is_that_of_the_whole_test_set(loss):
    inputs, labels = sorted_rows(3)
    node = Alone(nn.Linear(4, 3), (inputs * 50, labels), loss=loss, test_batch_size=7)
    scores, logits = node.scores(), node.outputs(inputs * 50)
    assert scores.loss == pytest.approx(loss(logits, labels).item(), rel=1e-5)
    assert scores.accuracy == pytest.approx(sklearn.accuracy_score(labels, logits.argmax(1)))


@pytest.mark.parametrize("loss", ["cross_entropy", "torch.nn:CrossEntropyLoss"])
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d])
def test_classes_on_axis_1_where_there_are_as_many_positions(layer, loss):
    inputs = torch.randn(30, 4, 4) if layer is nn.Conv1d else torch.randn(30, 4, 4, 4)
    labels = inputs.argmax(1)
    node = Alone(layer(4, 4, 1), (inputs, labels), loss=loss, step_size=1).train(40)
    scores, logits = node.scores(), node.outputs(inputs)
    assert 0.8 < scores.accuracy == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert scores.loss == pytest.approx(functional.cross_entropy(logits, labels).item())


def test_an_axis_that_cannot_be_found_out_is_not_guessed():
    model = nn.Sequential(nn.Linear(3, 16), nn.Unflatten(1, (4, 4)))
    with pytest.raises(Mistake, match="leave open which axis holds the classes"):
        Alone(model, (torch.randn(9, 3), torch.randint(4, (9, 4))))


def own_bce(output, target):
    return functional.binary_cross_entropy(output.sigmoid(), target.view_as(output))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64])
@pytest.mark.parametrize("shape", [(), (3,)], ids=["binary", "multi-label"])
@pytest.mark.parametrize("loss", ["torch.nn:BCEWithLogitsLoss", own_bce])
def test_binary_and_multi_label_models(loss, shape, dtype):
    inputs = torch.randn(99, 4)
    labels = (inputs[:, : sum(shape) or 1] > 0.5).view(99, *shape).to(dtype)
    if loss is own_bce and dtype is torch.float64:
        labels = labels.float()
    node = Alone("mlp", (inputs, labels), loss=loss, metrics=[BinaryAUROC], test_batch_size=7, step_size=0.1).train(48)
    scores, chances, truth = node.scores(), node.outputs(inputs).sigmoid().flatten(), labels.flatten().long()
    assert 0.8 < scores.accuracy == pytest.approx(sklearn.accuracy_score(truth, chances > 0.5))
    assert scores.loss == pytest.approx(sklearn.log_loss(truth, chances), rel=1e-4)
    assert scores.metrics["metric_0"] == pytest.approx(sklearn.roc_auc_score(truth, chances))


def test_an_autoencoder_has_no_accuracy():
    pixels = torch.rand(20, 4)
    assert Alone(nn.Linear(4, 4), (pixels, pixels), loss=nn.BCEWithLogitsLoss).scores().accuracy is None


@dataclass
class Output:
    logits: torch.Tensor
    cache: object


WRAPPINGS = {
    "tuple": lambda logits: (logits, logits.T, logits.square().mean()),
    "loss first": lambda logits: (logits.mean(), logits),
    "logits": lambda logits: {"hidden": logits[:, :1], "logits": logits, "attentions": None},
    "out": lambda logits: {"aux": -logits, "out": logits},
    "dataclass": lambda logits: Output(logits, object()),
    "something unknown too": lambda logits: (logits, object()),
    "squeezed": torch.squeeze,
}


@pytest.mark.parametrize("loss", ["cross_entropy", "torch.nn:CrossEntropyLoss"])
@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_logits_are_found_in_what_the_model_returns(wrap, loss):
    inputs, labels = sorted_rows(3)
    scores = (
        Alone(Wrapped(layer := nn.Linear(4, 3), wrap), (inputs, labels), loss=loss, test_batch_size=7).train().scores()
    )
    assert scores.accuracy == pytest.approx(sklearn.accuracy_score(labels, layer(inputs).argmax(1)))
    assert scores.loss == pytest.approx(functional.cross_entropy(layer(inputs), labels).item())


@pytest.mark.parametrize("name", ["tuple", "logits", "squeezed"])
def test_a_function_gets_what_the_model_would_return_for_the_whole_test_set(name):
    seen = []
    inputs, labels = sorted_rows(3, count=10)
    model = Wrapped(nn.Linear(4, 3), WRAPPINGS[name])
    node = Alone(model, (inputs, labels), metrics=[lambda *pair: seen.append(pair) or 0], test_batch_size=3)
    node.scores()
    torch.testing.assert_close(seen[-1], (node.outputs(inputs), labels))


@pytest.mark.parametrize(
    "loss", ["mse", nn.BCEWithLogitsLoss, lambda *pair: functional.binary_cross_entropy_with_logits(*pair)]
)
def test_a_model_that_ends_in_squeeze_takes_a_batch_of_one(loss):
    inputs, labels = sorted_rows(count=8)
    model = Wrapped(nn.Linear(4, 1), torch.squeeze)
    node = Alone(model, (inputs, labels.float()), loss=loss, batch_size=1, test_batch_size=7).train()
    right = functional.mse_loss if loss == "mse" else functional.binary_cross_entropy_with_logits
    assert node.scores().loss == pytest.approx(right(node.outputs(inputs), labels.float()).item())
