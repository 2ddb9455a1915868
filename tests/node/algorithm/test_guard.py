import runpy
import shutil
from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise

import one_process
import pytest
import torch
from one_process import accuracy
from support import REPOSITORY, tiny
from torch import nn

from difffl.node.aggregation.building import build_aggregator
from difffl.node.algorithm.guard import Guard
from difffl.node.algorithm.weights import Contribution, angles
from difffl.node.config.topology_file import parse_topology

LIES = ["backwards", "noise", "constant", "inflated"]


def complete(ids):
    return [list(pair) for pair in combinations(ids, 2)]


def ring(ids):
    return [list(pair) for pair in pairwise(ids + ids[0])]


def groups(one, other):
    return [{"id": id, "classes": list(range(5) if id in one else range(5, 10))} for id in one + other]


def sizes(large, small):
    return [{"id": id, "samples": large if id == "a" else small} for id in "abcde"]


def network(nodes, edges, strategy, **training):
    data = {"split": "iid", "samples": 200}
    return {"nodes": nodes, "edges": edges, "algorithm": {"strategy": strategy}, "data": data, "training": training}


def guarded(document, **keys):
    return document | {"algorithm": document["algorithm"] | {"guard": True} | keys}


EVERYONE = complete(range(1, 6))
BRIDGED = [*complete("abc"), *complete("def"), ["c", "d"]]
TWO_GROUPS = network(groups("ab", "cd"), ring("abcd"), "corrected", epochs=12, step_size=0.05)
HALVES = network(groups("abc", "def"), BRIDGED, "corrected", epochs=16, step_size=0.05)
HONEST = {
    "two groups": (TWO_GROUPS, {}),
    "a minority": (network(groups("ab", "cde"), complete("abcde"), "corrected", epochs=8, step_size=0.05), {}),
    "a large site": (network(sizes(6000, 60), complete("abcde"), "diffusion", epochs=4), {}),
    "a large site on a ring": (network(sizes(6000, 60), ring("abcde"), "corrected", epochs=6), {}),
    "a large site behind a small one": (
        network(sizes(12000, 20), [["a", "b"], *complete("bcde")], "diffusion", epochs=3),
        {},
    ),
    "halves that were cut apart": (HALVES, {"cut": "abc", "healed_in": 36}),
    "two groups that continue from release 1": (HALVES, {"upgraded_in": 6}),
    "halves that continue from release 1 as they meet": (HALVES, {"cut": "abc", "healed_in": 36, "upgraded_in": 36}),
}
BATCHES = {
    "small": network(list("abcde"), complete("abcde"), "corrected", epochs=8, step_size=0.1),
    "full": network(list("abcde"), complete("abcde"), "diffusion", epochs=12, step_size=0.3, batch_size=200),
}


@pytest.mark.parametrize(("document", "events"), HONEST.values(), ids=HONEST)
def test_an_honest_network_ends_within_two_points_of_one_without_the_guard(document, events):
    without = accuracy(document, **events)
    assert without > 0.7  # Either group alone stays below 0.52.
    assert accuracy(guarded(document), **events) > without - 0.02


@cache
def clean(batches):
    return accuracy(BATCHES[batches])


@pytest.mark.parametrize("batches", BATCHES)
@pytest.mark.parametrize("lie", LIES)
def test_a_liar_costs_at_most_one_point(lie, batches):
    assert clean(batches) > 0.75
    assert accuracy(guarded(BATCHES[batches], liars=["e"], lie=f"lies.py:{lie}")) > clean(batches) - 0.01


@pytest.mark.parametrize(
    "told", ["psi=torch.zeros_like(true.psi)", "psi=true.psi + torch.randn_like(true.psi) / 4, samples=20_000"]
)
def test_a_model_that_stands_still_or_noise_that_claims_to_be_work_costs_at_most_one_point(told, tmp_path):
    code = f"import torch\nfrom dataclasses import replace\ndef lie(true):\n    return replace(true, {told})\n"
    (file := tmp_path / f"lie{len(told)}.py").write_text(code)
    assert accuracy(guarded(BATCHES["small"], liars=["e"], lie=f"{file}:lie")) > clean("small") - 0.01


@pytest.mark.parametrize("factor", [-1, 0.5, 1000])
def test_a_node_that_starts_to_rescale_its_model_in_round_11_costs_at_most_one_point(factor, tmp_path):
    code = "from dataclasses import replace\nrounds = iter(range(1000))\n"
    code += f"def lie(true):\n    return true if next(rounds) < 10 else replace(true, psi=true.psi * {factor})\n"
    (file := tmp_path / "rescaling.py").write_text(code)
    assert accuracy(guarded(BATCHES["small"], liars=["e"], lie=f"{file}:lie")) > clean("small") - 0.01


@pytest.mark.parametrize("first_weights", [1, 0.1])
def test_a_large_site_with_classes_of_its_own_is_not_left_out(first_weights, monkeypatch):
    monkeypatch.setattr(one_process, "FIRST_WEIGHTS", first_weights * one_process.FIRST_WEIGHTS)
    nodes = [size | classes for size, classes in zip(sizes(6000, 60), groups("a", "bcde"), strict=True)]
    document = network(nodes, ring("abcde"), "diffusion", epochs=5)
    assert accuracy(guarded(document)) > accuracy(document) - 0.02


def at(*places):
    """The first is our own. A place is a parameter, or a parameter and a buffer. All have come from 0."""
    return [
        Contribution(str(node), 100, 0.1, torch.tensor(place, dtype=torch.float32).view(-1), torch.tensor([1.0, 0]))
        for node, place in enumerate(places)
    ]


def screened(heard):
    guard = Guard(factor=3, trainable=1, neighbours=[each.node for each in heard[1:]])
    return guard.screen(torch.zeros_like(heard[0].psi), heard[0], heard)


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([1, 1, -1, 2.9], "0123"),
        ([1, 1, -1, -3.1], "012"),
        ([1, 1, -9], "01"),
        ([1, 1, 1, 0], "012"),
        ([9, 1, 1, -9], "0123"),
        ([1, 1, 1, 1, 1e18, -1e18], "0123"),
        pytest.param([1, 1, 1, 3e38], "012", marks=pytest.mark.filterwarnings("ignore:overflow")),
        ([(1, 500), (1, 500), (1, 400), (-9, 450)], "012"),
    ],
)
def test_who_is_left_out_in_the_first_round(places, expected):
    assert "".join(each.node for each in screened(at(*places))) == expected


def test_wild_buffers_are_replaced_by_the_nodes_own():
    assert screened(at((1, 1), (1, 1), (1, 1), (2, 1e6)))[-1].psi.tolist() == [2, 1]


def test_a_neighbour_that_is_far_after_a_cut_is_followed_by_degrees():
    guard, heard = Guard(factor=3, trainable=2, neighbours="123"), at(*[(101, 0)] * 3, (101, 20))
    guard.load_state_dict(None)
    assert guard.screen(torch.tensor([100.0, 0]), heard[0], heard)[-1].psi.tolist() == pytest.approx([101, 3 * 1])


def test_a_claimed_sample_count_buys_no_more_than_the_movement_bears_out():
    claims = [100, 100, 7, 100, 5000, 10**9]
    heard = [replace(each, samples=claim) for each, claim in zip(at(*[1] * 6), claims, strict=True)]
    assert [each.samples for each in screened(heard)] == [100, 100, 7, 100, 3 * 100]


@pytest.mark.parametrize(("step_size", "length"), [(1e-300, 1), (0.1, 1e12)])
def test_a_tiny_step_size_or_a_huge_update_does_not_take_over_the_gradient(step_size, length):
    *honest, liar = at(1, 1, 1, 1, 1)
    heard = [*honest, replace(liar, step_size=step_size, delta=torch.tensor([-float(length), 0]))]
    assert angles(heard)[0] > 3
    assert len(kept := screened(heard)) == 5
    assert angles(kept)[0] < 0.01


def test_a_node_that_catches_up_takes_no_far_model():
    kept = Guard(factor=3, trainable=1, neighbours="0123").screen_for_catching_up(torch.zeros(1), at(5, 6, 18, 19))
    assert [each.node for each in kept] == ["0", "1", "2"]


def test_a_liar_stays_out_when_a_layer_is_unfrozen():
    """At first only BatchNorm trains, so there are as many buffers as parameters, and their vectors look alike."""
    topology = parse_topology(tiny(5, EVERYONE, algorithm={"guard": True}), REPOSITORY / "tests/tasks/net.json")
    torch.manual_seed(0)
    models = {id: nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.BatchNorm1d(4)) for id in "12345"}
    for model in models.values():
        model.load_state_dict(models["1"].state_dict())
    nodes = {id: build_aggregator(topology, id, model, 10) for id, model in models.items()}
    for round in range(1, 7):
        adapted = {}
        for id, model in models.items():
            nodes[id].begin()
            model[0].requires_grad_(round >= 4)
            for each in filter(lambda each: each.requires_grad, model.parameters()):
                each.data += torch.randn_like(each) * (0.2 if id == "5" else 0.01)
            nodes[id].share(nodes[id].state.present_roles())
            adapted[id] = nodes[id].adapted(round, 0.1, None)
        for id, node in nodes.items():
            left_out = node.combine(adapted[id], {other: adapted[other].sent for other in nodes if other != id})
            assert left_out == ([] if id == "5" else ["5"])
    assert nodes["1"].state.trainable_count == 8 + 16


@pytest.mark.parametrize("lie", LIES)
def test_the_shipped_lies_take_a_model_with_buffers(lie):
    true = Contribution("1", 100, 0.1, psi=torch.arange(5.0), delta=torch.ones(3))
    told = runpy.run_path(REPOSITORY / "experiments/beyond/lies.py")[lie](true)
    assert (told.psi.shape, told.delta.shape) == ((5,), (3,))
    assert not told.psi.equal(true.psi)


def lying(site, lie, **algorithm):
    shutil.copy(REPOSITORY / "experiments/beyond/lies.py", site.folder)
    algorithm |= {"liars": [5], "lie": f"lies.py:{lie}"}
    site.write(tiny(5, EVERYONE, algorithm=algorithm, epochs=4, rounds_per_epoch=10))


@pytest.mark.slow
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
    assert [each["status"] for each in site.result()["nodes"].values()] == [*["finished"] * 4, "degraded"]


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "codec"), [("consensus", "none"), ("corrected", "int4")])
def test_the_guard_works_with_the_other_methods(site, strategy, codec):
    lying(site, "constant", strategy=strategy, guard=True)
    site.launch("--set", f"link.codec={codec}")
    assert site.result()["accuracy"] > 0.85
    assert site.metrics(1)[-1]["left_out"] == {"5": 40}
    assert "5" not in site.metrics(1)[-1]["weights"]


@pytest.mark.slow
def test_a_guarded_run_that_is_stopped_ends_with_the_bytes_of_one_never_stopped(site):
    lying(site, "backwards", guard=True)
    site.launch_and_interrupt(15)
    site.launch()
    site.launch(out="straight")
    assert site.models() == site.models("straight")
    assert site.metrics(1)[-1]["left_out"] == site.metrics(1, "straight")[-1]["left_out"] != {}


def test_a_lie_that_returns_nonsense_is_named(site):
    lying(site, "nonsense")
    (site / "lies.py").write_text("def nonsense(true):\n    return true.psi\n")
    assert "algorithm.lie: must return a Contribution" in site.launch(status=2).stderr
