"""What only a GPU can show."""

import numpy as np
import pytest
import torch
from support import tiny
from torch import nn

import difffl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_a_node_on_cuda_trains_beside_one_on_the_cpu(site):
    site.write({"nodes": [{"id": 1, "device": "cuda"}, 2], "edges": [[1, 2]], "data": {"split": "iid"}})
    site.launch("--set", "training.epochs=1", fresh=True)
    site.launch("--set", "training.epochs=3", fresh=True)
    assert site.result()["accuracy"] > 0.8
    assert site.models()["1"] == site.models()["2"]


@pytest.mark.parametrize("model", ["cnn", "torchvision:resnet18"])
def test_a_run_that_is_continued_ends_with_the_same_bytes_and_scores_as_on_the_cpu(site, model):
    """At 40 pixels, `cnn` pools unevenly."""
    rng = np.random.default_rng(0)
    for id in "12":
        labels = rng.integers(3, size=300)
        images = rng.normal(size=(300, 3, 40, 40)) + np.eye(3)[labels][:, :, None, None] / 4
        np.savez(site / f"{id}.npz", x=images[:200], y=labels[:200], x_test=images[200:], y_test=labels[200:])
    training = {"device": "cuda", "epochs": 4, "rounds_per_epoch": 2, "optimizer": "adam", "step_size": 0.001}
    document = {"nodes": [1, 2], "edges": [[1, 2]], "model": model, "data": {"source": "{id}.npz"}}
    site.write(document | {"training": training})
    site.launch("--set", "training.epochs=2", fresh=True)
    site.launch(fresh=True)
    site.launch(out="straight", fresh=True)
    assert site.models() == site.models("straight")
    with torch.no_grad():
        logits = difffl.load_model(site / "run", 2)(torch.from_numpy(images[200:]).float())
    scores, target = site.result()["nodes"]["2"], torch.from_numpy(labels[200:])
    assert scores["accuracy"] == pytest.approx((logits.argmax(1) == target).float().mean().item(), abs=0.011)
    assert scores["loss"] == pytest.approx(nn.functional.cross_entropy(logits, target).item(), rel=0.02, abs=1e-4)
    assert scores["accuracy"] > 0.8


@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "0"}], ids=["hidden", "asked for"])
def test_a_cpu_run_with_adam_whose_code_asks_for_a_gpu_finishes(site, env):
    (site / "asking.py").write_text("import torch\nfrom tiny import model\nHAS_GPU = torch.cuda.is_available()\n")
    site.write(tiny(2, optimizer="Adam") | {"model": "asking.py:model"})
    site.launch(env=env, fresh=True)
    assert site.result()["status"] == "finished"


def test_fedprox_with_a_scaler_and_a_fused_optimizer_is_the_proximal_term_in_the_loss(site):
    file = site.write(tiny(1, algorithm={"strategy": "fedprox", "strategy_arguments": {"mu": 2}}, epochs=1))
    model, plain = (nn.Linear(4, 1).cuda() for _ in range(2))
    plain.load_state_dict(model.state_dict())
    inputs, scaler = torch.randn(8, 4, device="cuda"), torch.amp.GradScaler("cuda")
    fused, unfused = torch.optim.Adam(model.parameters(), 0.1, fused=True), torch.optim.Adam(plain.parameters(), 0.1)
    with difffl.Peer(file, 1, model, samples=8) as peer:
        peer.attach(fused)
        while peer.round <= peer.rounds:
            start = nn.utils.parameters_to_vector(plain.parameters()).detach()
            for _ in range(4):
                model.zero_grad()
                scaler.scale((model(inputs) - 1).square().mean()).backward()
                scaler.step(fused)
                scaler.update()
                plain.zero_grad()
                distance = (nn.utils.parameters_to_vector(plain.parameters()) - start).square().sum()
                ((plain(inputs) - 1).square().mean() + distance).backward()
                unfused.step()
            peer.exchange()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
