"""The one interface of all strategies, as users meet it."""

import pytest
from support import TRACKING, tiny

from difffl import Mistake
from difffl.node.aggregation.building import build_method
from difffl.node.config.sections import STRATEGIES
from difffl.node.config.topology_file import read_topology

EVERYONE = [[one, other] for one in range(1, 6) for other in range(1, one)]
FEDPROX = {"strategy": "fedprox", "strategy_arguments": {"mu": 0.5}}
OWN = """
import torch
from difffl import Strategy

class Median(Strategy):
    def combine(self, own, heard, weigh):
        return torch.stack([each.psi for each in heard]).median(0).values

class Short(Strategy):
    def combine(self, own, heard, weigh):
        return own.psi[1:]

class Infinite(Strategy):
    def combine(self, own, heard, weigh):
        return own.psi / 0

class Silent(Strategy):
    vectors = ("y",)

class Unnamed(Strategy):
    vectors = "y"

class InPlace(Strategy):
    def combine(self, own, heard, weigh):
        return own.psi.add_(heard[-1].psi).div_(2)

class Forgetful(Strategy):
    def end_round(self, update, combined):
        self.velocity = combined - update.w

class Counting(Strategy):
    def __init__(self):
        self.total = torch.zeros(1)

    def end_round(self, update, combined):
        self.total += 1

class NotANumber(Strategy):
    vectors = ("y",)

    def publish(self, update):
        return {"y": update.psi / 0}

class Misspelt(Strategy):
    def before_steps(self):
        pass

class Stranger:
    pass
"""


@pytest.mark.parametrize(
    ("name", "keys"),
    [("consensus", {"epsilon": 0.3}), ("corrected", {"beta": 0.5, "rho": 0.8, "gamma": 0.4}), ("individual", {})],
)
def test_a_built_in_strategy_gives_the_same_bytes_when_it_is_named_as_code(site, name, keys):
    site.write(tiny(3, algorithm={"strategy": name, "weights": "metropolis"} | keys))
    site.launch(out="built in")
    code = f"difffl.node.algorithm.strategies.{STRATEGIES[name]}"
    site.write(tiny(3, algorithm={"strategy": code, "weights": "metropolis", "strategy_arguments": keys}))
    site.launch()
    assert site.models() == site.models("built in")


@pytest.mark.parametrize("algorithm", [FEDPROX, TRACKING], ids=["fedprox", "tracking"])
def test_with_a_codec_the_guard_and_a_liar_a_stop_changes_no_byte(site, algorithm):
    (site / "lies.py").write_text(
        "from dataclasses import replace\ndef huge(true):\n    return replace(true, psi=true.psi * 1e3)\n"
    )
    algorithm = algorithm | {"guard": True, "liars": [5], "lie": "lies.py:huge"}
    site.write(
        tiny(5, EVERYONE, algorithm=algorithm, link={"codec": "int4"}, epochs=4, rounds_per_epoch=10, local_steps=3)
    )
    site.launch_and_interrupt(15)
    site.launch()
    site.launch(out="straight")
    assert site.models() == site.models("straight")
    assert site.result()["nodes"]["1"]["accuracy"] > 0.85
    assert site.metrics(1)[-1]["left_out"] == {"5": 40}


@pytest.mark.slow
def test_the_guard_bounds_a_lie_that_is_told_in_the_strategys_vector_alone(site):
    (site / "lies.py").write_text(
        "from dataclasses import replace\nimport torch\n"
        "def tracker(true):\n    return replace(true, vectors={'y': 1e3 * torch.randn_like(true.vectors['y'])})\n"
    )
    algorithm = TRACKING | {"liars": [5], "lie": "lies.py:tracker"}
    site.write(tiny(5, EVERYONE, algorithm=algorithm, epochs=4, rounds_per_epoch=10, local_steps=3))
    site.launch(out="open")
    site.launch("--set", "algorithm.guard=true")
    assert site.result("open")["accuracy"] < 0.6 < 0.8 < site.result()["accuracy"]


def test_a_strategy_that_uses_no_weights_trains_and_is_reported(site):
    (site / "own.py").write_text(OWN)
    site.write(tiny(5, EVERYONE, algorithm={"strategy": "own.py:Median"}, epochs=4, rounds_per_epoch=10))
    site.launch(env={"DIFFFL_NO_REPORT": ""})
    assert len(set(site.models().values())) == 1
    assert site.result()["accuracy"] > 0.85
    assert "own.py:Median" in (site / "run/report.html").read_text()
    (site / "own.py").write_text(OWN.replace(".median(0).values", ".mean(0)"))
    assert f"its code has changed: {site / 'own.py'}" in site.launch(status=2).stderr


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("Short", 2, "combine must give a flat tensor of 195 numbers, not one of shape [194]"),
        ("Silent", 2, "publish must return a dict with the keys of `vectors`, ['y']"),
        ("InPlace", 2, "wrote to a tensor that it was given"),
        ("Forgetful", 2, 'changed self.velocity, which a checkpoint would lose; use self.state["velocity"]'),
        ("Counting", 2, "changed self.total"),
        ("NotANumber", 1, 'the strategy\'s vector "y" is no longer finite'),
        ("Infinite", 1, "the model is no longer finite"),
    ],
)
def test_a_strategy_that_returns_nonsense_is_named(site, name, status, message):
    (site / "own.py").write_text(OWN)
    site.write(tiny(2, algorithm={"strategy": f"own.py:{name}"}, epochs=1, rounds_per_epoch=1))
    assert message in site.launch(status=status).stderr
    assert not list((site / "run").glob("nodes/*/model.safetensors"))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"strategy": "fedprocs"}, 'did you mean "fedprox"'),
        ({"strategy": "own.py:Stranger"}, "must be a subclass of difffl.Strategy"),
        ({"strategy": "own.py:Misspelt"}, '"before_steps" is never used; did you mean "before_step"'),
        ({"strategy": "own.py:Unnamed"}, "`vectors` must be a tuple of names"),
        ({"strategy": TRACKING["strategy"]}, 'algorithm.weights: .* needs "metropolis", not "adaptive"'),
        ({"strategy_arguments": {"mu": 1}}, "strategy_arguments: diffusion: .* argument 'mu'"),
        (
            FEDPROX | {"strategy_arguments": {"mu": -1}},
            "strategy_arguments: fedprox: mu must be a number of at least 0",
        ),
        ({"strategy": "corrected", "strategy_arguments": {"beta": 2}}, "give it as algorithm.beta"),
    ],
)
def test_a_wrong_setting_is_named_before_any_node_starts(site, algorithm, message):
    (site / "own.py").write_text(OWN)
    with pytest.raises(Mistake, match=message):
        build_method(read_topology(site.write(tiny(2, algorithm=algorithm))), "1")


@pytest.mark.parametrize("training", [{"optimizer_arguments": {"momentum": 0.9}}, {"optimizer": "adam"}], ids=str)
def test_gradient_tracking_learns_with_other_optimizers_than_plain_sgd(site, training):
    site.write(tiny(4, algorithm=TRACKING, epochs=2, rounds_per_epoch=75, step_size=0.01, **training))
    site.launch()
    assert site.result()["accuracy"] > 0.85
