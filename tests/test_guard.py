import runpy
import shutil
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from support import REPOSITORY, tiny

from difffl.node.algorithm.guard import Guard
from difffl.node.algorithm.weights import Contribution, angles

GUARD = Guard(factor=3, trainable=1)
EVERYONE = [list(pair) for pair in combinations(range(1, 6), 2)]


def at(*places):
    """The first is our own. A place is a parameter, or a parameter and a buffer."""
    return [
        Contribution(str(node), 100, 0.1, torch.tensor(place, dtype=torch.float32).view(-1), torch.tensor([1.0, 0]))
        for node, place in enumerate(places)
    ]


def passed(heard):
    return "".join(each.node for each in GUARD.screen(heard[0], heard))


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([0, 1, -1.5, 4.5], "0123"),
        ([0, 1, -1.5, 4.6], "012"),
        ([0, 1, 3.1], "01"),
        ([0, 1e9], "01"),
        ([0, 1, 1, 9, 9], "01234"),
        ([0, 1, 1, 1, 1e18, -1e18], "0123"),
        ([1000, 1000, 1000, 1000.0001], "0123"),
        ([(0, 0), (1, 500), (1, 400), (9, 450)], "012"),
        ([(0, 0), (1, 1), (1, 1), (1, 9)], "012"),
        ([(0, 0), (1, 9), (9, 1)], "01"),
    ],
)
def test_who_is_left_out(places, expected):
    assert passed(at(*places)) == expected


def test_a_claimed_sample_count_buys_no_more_than_the_median():
    own, honest, small, liar = at(0, 1, 1, 1)
    heard = [own := replace(own, samples=5000), honest, replace(small, samples=7), replace(liar, samples=10**9)]
    assert [each.samples for each in GUARD.screen(own, heard)] == [5000, 100, 7, 100]


@pytest.mark.parametrize(("step_size", "length"), [(1e-300, 1), (0.1, 1e12)])
def test_a_tiny_step_size_or_a_huge_update_does_not_take_over_the_gradient(step_size, length):
    *honest, liar = at(0, 1, 1, 1, 1)
    heard = [*honest, replace(liar, step_size=step_size, delta=torch.tensor([-float(length), 0]))]
    assert angles(heard)[0] > 3
    assert angles(GUARD.screen(heard[0], heard))[0] < 0.01


@pytest.mark.parametrize("lie", ["backwards", "noise", "constant", "inflated"])
def test_the_shipped_lies_take_a_model_with_buffers(lie):
    true = Contribution("1", 100, 0.1, psi=torch.arange(5.0), delta=torch.ones(3))
    told = runpy.run_path(REPOSITORY / "experiments/beyond/lies.py")[lie](true)
    assert (told.psi.shape, told.delta.shape) == ((5,), (3,))
    assert not told.psi.equal(true.psi)


def lying(site, lie, **algorithm):
    shutil.copy(REPOSITORY / "experiments/beyond/lies.py", site.folder)
    algorithm |= {"liars": [5], "lie": f"lies.py:{lie}"}
    site.write(tiny(5, EVERYONE, algorithm=algorithm, epochs=4, rounds_per_epoch=10))


def test_one_liar_ruins_the_network_unless_the_guard_is_on(site):
    lying(site, "backwards", weights="constant")
    site.launch(out="open")
    assert site.result("open")["accuracy"] < 0.5
    launch = site.launch("--set", "algorithm.guard=True", env={"DIFFFL_NO_REPORT": ""})
    faults = (site / "run/report/faults.csv").read_text(encoding="utf-8-sig")
    assert '"5","liar"' in faults
    assert faults.count('"5","left out"') == faults.count("left out") == 4
    assert site.result()["accuracy"] > 0.85
    assert "the guard leaves out 5" in launch.stderr
    for id in "1234":
        last = site.metrics(id)[-1]
        assert list(last["left_out"]) == ["5"]
        assert last["left_out"]["5"] > 30
    assert site.result()["status"] == "finished"


@pytest.mark.parametrize(("strategy", "codec"), [("consensus", "none"), ("corrected", "int4")])
def test_the_guard_works_with_the_other_methods(site, strategy, codec):
    lying(site, "constant", strategy=strategy, guard=True)
    site.launch("--set", f"link.codec={codec}")
    assert site.result()["accuracy"] > 0.85
    assert site.metrics(1)[-1]["left_out"] == {"5": 40}
    assert "5" not in site.metrics(1)[-1]["weights"]


def test_a_lie_that_returns_nonsense_is_named(site):
    lying(site, "nonsense")
    (site / "lies.py").write_text("def nonsense(true):\n    return true.psi\n")
    assert "algorithm.lie: must return a Contribution" in site.launch(status=2).stderr
