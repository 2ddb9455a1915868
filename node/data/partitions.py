"""Partitioning one data set among the nodes. A shard depends on the file and the seed alone."""

from collections.abc import Iterator

import numpy as np

from difffl.node.common.seeds import generator
from difffl.node.config.topology import Node, Topology
from difffl.node.data.pool import Indices
from difffl.node.errors import listing

MOST_SKEWED_CLASSES = 5

Order = list[tuple[list[int], int]]
"""What a node asks for: so many samples from these classes pooled, once or several times."""


def partition(topology: Topology, labels: Indices) -> dict[str, Indices]:
    """Each node's indices into `labels`. Shards are disjoint while the data lasts."""
    classes: list[int] = np.unique(labels).tolist()
    if topology.data.split == "classes" and topology.data.classes_per_node > len(classes):
        raise topology.mistake("data.classes_per_node", f"the data has only {len(classes)} classes")
    hands = _hands(classes, topology.data.classes_per_node, generator("decks", topology.seed))
    orders = {node.id: _order(topology, node, classes, hands) for node in topology.nodes}
    members = {label: np.flatnonzero(labels == label) for label in classes}
    uses, ties = np.zeros(len(labels)), generator("shards", topology.seed)
    shards = {}
    # The choosiest go first, before those who take any class have used theirs up.
    for id in sorted(orders, key=lambda id: len(orders[id][0][0])):
        drawn = []
        for wanted, count in orders[id]:
            drawn.append(_least_used(np.concatenate([members[label] for label in wanted]), count, uses, ties))
        shards[id] = np.sort(np.concatenate(drawn))
    return {id: shards[id] for id in orders}


def _order(topology: Topology, node: Node, classes: list[int], hands: Iterator[list[int]]) -> Order:
    data, count = topology.data, node.samples or topology.data.samples
    rng = generator("classes", topology.seed, node.id)
    if node.classes:
        if unknown := sorted(set(node.classes) - set(classes)):
            key = f"nodes[{topology.nodes.index(node)}].classes"
            raise topology.mistake(key, f"the data has no class {listing(unknown)}; it has {listing(classes)}")
        return [(sorted(set(node.classes)), count)]
    if data.split == "classes":
        return [(next(hands), count)]
    if data.split == "dirichlet":
        counts = rng.multinomial(count, _dirichlet(data.alpha, len(classes), rng))
        return [([label], int(share)) for label, share in zip(classes, counts, strict=True) if share]
    coin = rng.random() < 0.5
    if data.split == "mixed" and (coin if data.skewed is None else node.id in data.skewed):
        how_many = rng.randint(1, min(MOST_SKEWED_CLASSES, len(classes)) + 1)
        return [(sorted(rng.choice(classes, how_many, replace=False).tolist()), count)]
    return [(classes, count)]


def _dirichlet(alpha: float, size: int, rng: np.random.RandomState) -> list[float]:
    # In logarithms, since for a small α every gamma variate underflows to zero.
    logs = np.log(rng.standard_gamma(alpha + 1, size)) + np.log(rng.random(size)) / max(alpha, 1e-100)
    shares = np.exp(logs - logs.max())
    return list(shares / shares.sum())


def _hands(classes: list[int], size: int, rng: np.random.RandomState) -> Iterator[list[int]]:
    """Hands of distinct classes, from decks of all classes. A card that a hand already has goes to the next."""
    deck: list[int] = []
    while True:
        if len(set(deck)) < size:
            deck += rng.permutation(classes).tolist()
        hand = list(dict.fromkeys(deck))[:size]
        for card in hand:
            deck.remove(card)
        yield sorted(hand)


def _least_used(candidates: Indices, count: int, uses: np.ndarray, ties: np.random.RandomState) -> Indices:
    laps, rest = divmod(count, len(candidates))
    nearest = np.argpartition(uses[candidates] + ties.random(len(candidates)), rest)[:rest]
    uses[candidates] += laps
    uses[candidates[nearest]] += 1
    return np.concatenate([np.tile(candidates, laps), candidates[nearest]])
