"""Real processes against the equations, written out again in float64 with nothing from difffl."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support import TRACKING
from tasks.softmax import SAMPLES, arrays, first_weights

EDGES = ["ab", "ac", "bc", "cd", "de", "df", "bf", "ce"]
STEP_SIZES = {"a": 0.1, "b": 0.05, "c": 0.2, "d": 0.02, "e": 0.0, "f": 0.15}
ROUNDS, STEPS, ALPHA, EPSILON = 12, 3, 5, 0.3
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def every_device(site, request):
    site.method = {"training": {"device": request.param}}


def adapt(node, w, push=0, mu=0, correction=0, gradients=None):
    (x, y), start = arrays(node), w
    for _ in range(STEPS):
        odds = np.exp(x @ w.T)
        gradient = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]).T @ x / len(x)
        w = w - STEP_SIZES[node] * (gradient + mu * (w - start) + correction) + push / STEPS
        if gradients is not None:
            gradients += (gradient + correction) / STEPS
    return w


def reference(strategy, rule, mu=0):
    w = dict.fromkeys(SAMPLES, first_weights().astype(np.float64))
    mean_angles, weights = {}, {}
    for t in range(1, ROUNDS + 1):
        psi = {k: adapt(k, w[k], mu=mu) for k in w}
        delta = {k: (psi[k] - w[k]).ravel() for k in w}
        for k in w:
            around = [j for j in w if j + k in EDGES or k + j in EDGES or (j == k and strategy == "diffusion")]
            a = np.array([SAMPLES[j] for j in around]) / sum(SAMPLES[j] for j in around)
            if rule == "adaptive":
                g = -sum(c * delta[j] / STEP_SIZES[j] for c, j in zip(a, around, strict=True) if STEP_SIZES[j])
                norms = [np.linalg.norm(delta[j]) * np.linalg.norm(g) for j in around]
                cosines = [-delta[j] @ g / norm if norm else 0 for j, norm in zip(around, norms, strict=True)]
                mean_angles[k] = ((t - 1) * mean_angles.get(k, 0) + np.arccos(np.clip(cosines, -1, 1))) / t
                a = a * np.exp(ALPHA * (1 - np.exp(-np.exp(-ALPHA * (mean_angles[k] - 1)))))
            weights[k] = dict(zip(around, a / a.sum(), strict=True))
            mixed = sum(share * psi[j] for j, share in weights[k].items())
            w[k] = mixed if strategy == "diffusion" else (1 - EPSILON) * psi[k] + EPSILON * mixed
    return w, weights


IDS = list(SAMPLES)
JOINED = np.array([[j + k in EDGES or k + j in EDGES for j in IDS] for k in IDS])
MIXING = JOINED / (1 + np.maximum.outer(JOINED.sum(1), JOINED.sum(1)))
MIXING += np.diag(1 - MIXING.sum(1))
METROPOLIS = {k: {j: a for j, a in zip(IDS, row, strict=True) if a} for k, row in zip(IDS, MIXING, strict=True)}


def as_heard(true, copies, codec):
    if codec == "none" or copies is None:
        return true
    scales = np.abs(true - copies).max((1, 2), keepdims=True) / 7
    return copies + np.rint((true - copies) / np.where(scales, scales, 1)) * scales


def corrected_reference(codec):
    w = np.stack([first_weights().astype(np.float64)] * len(IDS))
    c, m, copies = np.zeros_like(w), np.zeros_like(w), None
    for _ in range(ROUNDS):
        psi = np.stack([adapt(k, *each) for k, *each in zip(IDS, w, c + 0.85 * m, strict=True)])
        copies = as_heard(psi, copies, codec)
        combined = psi + np.tensordot(MIXING, copies, 1) - copies
        c, m, w = 0.9 * c + 0.5 * (combined - psi), 0.85 * m + 0.15 * (combined - w), combined
    return dict(zip(IDS, w, strict=True))


def tracking_reference(codec):
    w = np.stack([first_weights().astype(np.float64)] * len(IDS))
    c, copies, trackers = np.zeros_like(w), None, None
    for _ in range(ROUNDS):
        y = np.zeros_like(w)
        psi = np.stack([adapt(k, w[at], correction=c[at], gradients=y[at]) for at, k in enumerate(IDS)])
        copies, trackers = as_heard(psi, copies, codec), as_heard(y, trackers, codec)
        c = 0.95 * c + np.tensordot(MIXING, trackers, 1) - trackers
        w = psi + np.tensordot(MIXING, copies, 1) - copies
    return dict(zip(IDS, w, strict=True))


@pytest.mark.usefixtures("every_device")
@pytest.mark.parametrize("codec", ["none", "int4"])
def test_the_correction_agrees_with_the_reference(site, codec):
    check(site, {"strategy": "corrected"}, corrected_reference(codec), METROPOLIS, codec)


@pytest.mark.usefixtures("every_device")
@pytest.mark.parametrize("codec", ["none", "int4"])
def test_gradient_tracking_agrees_with_the_reference(site, codec):
    check(site, TRACKING | {"strategy_arguments": {"rho": 0.95}}, tracking_reference(codec), METROPOLIS, codec)


@pytest.mark.usefixtures("every_device")
def test_fedprox_agrees_with_the_reference(site):
    models, weights = reference("diffusion", "adaptive", mu=1.5)
    assert np.abs(models["a"] - reference("diffusion", "adaptive")[0]["a"]).max() > 0.01
    check(site, {"strategy": "FedProx", "strategy_arguments": {"mu": 1.5}}, models, weights)


@pytest.mark.parametrize("rule", ["adaptive", "constant"])
@pytest.mark.parametrize("strategy", ["diffusion", "consensus"])
def test_real_processes_agree_with_the_reference(site, strategy, rule):
    check(
        site,
        {"strategy": strategy, "weights": rule} | ({"epsilon": EPSILON} if strategy == "consensus" else {}),
        *reference(strategy, rule),
    )


def check(site, algorithm, models, weights, codec="none"):
    site.write(
        {
            "nodes": [{"id": id, "step_size": step_size} for id, step_size in STEP_SIZES.items()],
            "edges": [list(edge) for edge in EDGES],
            "algorithm": algorithm,
            "link": {"codec": codec},
            "training": {"epochs": 3, "rounds_per_epoch": ROUNDS // 3, "batch_size": 64, "local_steps": STEPS},
            "model": "softmax.py:model",
            "data": {"source": "softmax.py:data"},
        }
    )
    site.launch()
    for id, expected in models.items():
        np.testing.assert_allclose(load_file(site / f"run/nodes/{id}/model.safetensors")["weight"], expected, 0, 1e-5)
        assert site.metrics(id)[-1]["weights"] == pytest.approx(weights[id], abs=1e-5)
        x, y = arrays(id)
        logits = x @ expected.T
        loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(y)), y])
        assert site.metrics(id)[-1]["loss"] == pytest.approx(loss, abs=1e-5)
        assert site.metrics(id)[-1]["accuracy"] == np.mean(logits.argmax(1) == y)
