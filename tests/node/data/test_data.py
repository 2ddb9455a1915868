from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from difffl.node.config.topology_file import parse_topology
from difffl.node.data.batches import Batches
from difffl.node.data.partitions import partition
from difffl.node.data.sources import Source
from difffl.node.learning.models import build_model
from difffl.node.learning.summaries import Sizing

LABELS = np.repeat(np.arange(10), 6000)


def network(nodes=20, seed=0, **data):
    nodes = list(range(nodes)) if isinstance(nodes, int) else nodes
    edges = [[0, other] for other in range(1, len(nodes))]
    return parse_topology({"nodes": nodes, "edges": edges, "data": data, "seed": seed}, Path("net.json"))


def classes_held(topology):
    return [set(LABELS[shard].tolist()) for shard in partition(topology, LABELS).values()]


@pytest.mark.parametrize("split", ["iid", "mixed", "classes", "dirichlet"])
def test_shards_are_full_disjoint_and_depend_on_the_seed_alone(split):
    shards = list(partition(network(split=split), LABELS).values())
    assert {len(shard) for shard in shards} == {600}
    assert len(np.unique(shards)) == 20 * 600
    assert np.array_equal(shards, list(partition(network(split=split), LABELS).values()))
    assert not np.array_equal(shards, list(partition(network(split=split, seed=1), LABELS).values()))


def test_mixed_skews_half_the_nodes_to_one_to_five_classes():
    sizes = Counter(map(len, classes_held(network(400, samples=140))))
    assert set(sizes) == {1, 2, 3, 4, 5, 10}
    assert 170 < sizes[10] < 230


def test_skewed_replaces_the_coin_and_own_classes_replace_both():
    held = classes_held(network([0, 1, 2, {"id": 3, "classes": [7, 2]}], skewed=[1, 3]))
    assert [len(each) == 10 for each in held] == [True, False, True, False]
    assert held[3] == {2, 7}


def test_classes_are_dealt_from_whole_decks():
    held = classes_held(network(split="classes", classes_per_node=3))
    assert {len(each) for each in held} == {3}
    assert set(Counter(label for each in held for label in each).values()) == {6}


@pytest.mark.parametrize(("alpha", "lowest", "highest"), [(1e-9, 1, 1), (0.5, 0.3, 0.45), (1000, 0.1, 0.13)])
def test_dirichlet_is_as_skewed_as_alpha_says(alpha, lowest, highest):
    shards = partition(network(80, split="dirichlet", alpha=alpha), LABELS).values()
    assert lowest <= np.mean([np.bincount(LABELS[shard]).max() / 600 for shard in shards]) <= highest


def test_samples_are_used_again_only_once_the_data_has_run_out():
    shards = partition(network(15, split="iid", samples=6000), LABELS)
    assert set(np.bincount(np.concatenate(list(shards.values())), minlength=60_000)) == {1, 2}
    assert {len(set(shard)) for shard in shards.values()} == {6000}
    [greedy] = partition(network([{"id": 0, "classes": [3], "samples": 7000}]), LABELS).values()
    assert (len(greedy), len(set(greedy))) == (7000, 6000)


def test_mnist_and_the_mlp_are_the_papers():
    topology = network(2)
    train, test, classes = Source(topology).load("1")
    assert (len(train), len(test), classes) == (600, 10_000, 10)
    image, label = test[0]
    assert (image.shape, image.dtype, label) == ((1, 28, 28), torch.float32, 7)
    assert (image.min(), image.max()) == pytest.approx((-0.1307 / 0.3081, 0.8693 / 0.3081))
    model = build_model(topology, "1", Sizing(input=(1, 28, 28), outputs=10))
    assert sum(each.numel() for each in model.parameters()) == 199_210
    assert model[1].weight.abs().max().item() == pytest.approx((6 / (784 + 200)) ** 0.5, rel=1e-3)
    assert not any(model[at].bias.any() for at in (1, 3, 5))


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.tensor(at), at) for at in range(25))


FORMS = {
    "tensors": Batches(TensorDataset(torch.arange(25), torch.arange(25))),
    "list": Batches([(torch.tensor(at), at) for at in range(25)]),
    "workers": Batches([(torch.tensor(at), at) for at in range(25)], workers=1),
    "stream": Batches(Stream()),
}


def targets(batches, count):
    return [target.tolist() for _, target in islice(batches, count)]


@pytest.mark.parametrize("form", FORMS)
def test_batches_are_full_and_come_from_one_endless_stream(form):
    batches = FORMS[form]
    taken = targets(batches.endless(10, 0, "seed"), 10)
    assert {len(each) for each in taken} == {10}
    laps = np.reshape(taken, (4, 25)).tolist()
    assert all(sorted(lap) == list(range(25)) for lap in laps)
    if form != "stream":
        assert len({tuple(lap) for lap in laps}) == 4
        assert taken == targets(FORMS["tensors"].endless(10, 0, "seed"), 10)
    assert targets(batches.endless(10, 7, "seed"), 3) == taken[7:]
    assert [sorted(each) for each in targets(batches.endless(64, 0, "seed"), 2)] == [list(range(25))] * 2
    assert [(count, target.tolist()[-1]) for count, (_, target) in batches.once(10)] == [(10, 9), (10, 19), (5, 24)]
