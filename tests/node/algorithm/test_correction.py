import math

import networkx as nx
import numpy as np
import pytest
import torch
from support import REPOSITORY, tiny
from torch import nn

import difffl
from difffl.node.algorithm.strategies.corrected import Corrected
from difffl.node.algorithm.weights import Contribution, Metropolis, scale_for
from difffl.node.config.topology_file import parse_topology, read_topology

RECIPE = Corrected(beta=0.85, rho=0.9, gamma=0.5)
CORRECTED = {"strategy": "corrected"}
FIG1 = read_topology(REPOSITORY / "topologies/fig1.json").adjacency
NEARLY_BIPARTITE = [nx.hypercube_graph(4), nx.grid_2d_graph(6, 6, periodic=True), nx.complete_bipartite_graph(25, 25)]


def adjacency_of(graph):
    return {str(node): [str(other) for other in graph[node]] for node in graph}


def heard(nodes):
    return [Contribution(node, 1, 0.1, torch.empty(0), torch.empty(0)) for node in nodes]


def matrix(adjacency, scale=1.0):
    ids = list(adjacency)
    mixing = np.zeros((len(ids), len(ids)))
    for at, own in enumerate(ids):
        around = [own, *adjacency[own]]
        mixing[at, [ids.index(each) for each in around]] = Metropolis(adjacency, own, scale)(heard(around), {})[0]
    return mixing


def disagreement_after(rounds, mixing):
    w = torch.from_numpy(np.random.RandomState(0).randn(len(mixing)))
    RECIPE.state = RECIPE.initial_state(w)
    for _ in range(rounds):
        psi = w.clone()
        RECIPE.start_round(w, lambda flat, psi=psi: [(psi, flat)])
        RECIPE.after_step(1)
        RECIPE.end_round(difffl.Update(w, psi, 1, 0.1), w := torch.from_numpy(mixing) @ psi)
    return float(w.std())


def test_metropolis_weights_are_symmetric_and_a_missing_share_stays_at_home():
    star = adjacency_of(nx.star_graph(3))
    assert matrix(star).tolist() == [[0.25] * 4, [0.25, 0.75, 0, 0], [0.25, 0, 0.75, 0], [0.25, 0, 0, 0.75]]
    assert Metropolis(star, "0")(heard("103"), {})[0] == [0.25, 0.5, 0.25]
    assert Metropolis(star, "0")(heard("13"), {})[0] == [0.5, 0.5]


@pytest.mark.parametrize("graph", NEARLY_BIPARTITE, ids=["hypercube", "torus", "bipartite"])
def test_the_weights_are_scaled_down_where_the_correction_would_overshoot(graph):
    adjacency = adjacency_of(graph)
    assert disagreement_after(200, matrix(adjacency)) > 1e3
    assert disagreement_after(200, matrix(adjacency, scale_for(adjacency, RECIPE.lowest_eigenvalue))) < 1e-3


@pytest.mark.parametrize(
    "graph", [FIG1, nx.cycle_graph(20), nx.star_graph(19), nx.path_graph(4), nx.complete_graph(30)]
)
def test_elsewhere_they_are_left_as_they_are(graph):
    assert scale_for(adjacency_of(graph), RECIPE.lowest_eigenvalue) == 1


def test_the_scale_is_that_of_the_true_eigenvalue():
    for seed in range(20):
        adjacency = adjacency_of(nx.random_regular_graph(3 + seed % 3, 60, seed))
        exact = (1 - RECIPE.lowest_eigenvalue) / (1 - np.linalg.eigvalsh(matrix(adjacency))[0])
        assert scale_for(adjacency, RECIPE.lowest_eigenvalue) == pytest.approx(min(1, exact), abs=0.02)


def test_a_launch_on_a_bipartite_graph_learns(site):
    edges = [[one, other] for one in range(1, 5) for other in range(5, 9)]
    site.write(tiny(8, edges, algorithm=CORRECTED, epochs=5, rounds_per_epoch=30, step_size=0.02))
    site.launch()
    assert site.result()["accuracy"] > 0.9
    assert site.metrics(1)[-1]["weights"]["5"] < 1 / 5


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (CORRECTED | {"weights": "adaptive"}, 'algorithm.weights: the strategy "corrected" needs "metropolis"'),
        ({"beta": 0.5}, 'algorithm.beta: only the strategy "corrected" uses it'),
        (CORRECTED | {"beta": 1}, "algorithm.beta: must be less than 1"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(tmp_path, algorithm, message):
    with pytest.raises(difffl.Mistake, match=message):
        parse_topology(tiny(2, algorithm=algorithm), tmp_path / "net.json")


@pytest.mark.parametrize(("calls", "message"), [(0, "it was not called"), (2, "added up to 0.6667 rounds")])
def test_an_own_loop_is_told_when_it_leaves_out_the_call(site, calls, message):
    with difffl.Peer(site.write(tiny(1, algorithm=CORRECTED)), 1, nn.Linear(1, 1), samples=1) as peer:
        for _ in range(calls):
            peer.after_step(3)
        with pytest.raises(difffl.Mistake, match=message):
            peer.exchange()


def test_only_trainable_parameters_are_pushed(site):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1).requires_grad_(False))
    frozen = model[1].weight.item()
    with difffl.Peer(site.write(tiny(1, algorithm=CORRECTED)), 1, model, samples=1) as peer:
        model[0].bias.data += 1
        model[0].running_mean += 1
        peer.after_step(1)
        peer.exchange()
        peer.after_step(2)
        peer.after_step(2)
    assert math.isclose(model[0].bias.item(), 1 + 0.85 * 0.15, rel_tol=1e-6)
    assert (model[0].running_mean.item(), model[1].weight.item()) == (1, frozen)
