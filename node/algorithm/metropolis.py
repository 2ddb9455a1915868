"""Metropolis weights. Both ends give a link the same weight, so that averaging keeps the network's mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from difffl.node.algorithm.weights import Contribution, RuleState, normalised

Adjacency = Mapping[str, Sequence[str]]

_ITERATIONS = 200


@dataclass(frozen=True)
class Metropolis:
    """a_l = 1 / (1 + the larger degree of k and l). The node keeps the rest, and the share of any that is missing."""

    adjacency: Adjacency
    own: str
    scale: float = 1.0
    needs_delta: ClassVar[bool] = False

    def __call__(self, heard: Sequence[Contribution], state: RuleState) -> tuple[list[float], RuleState]:
        others = [each.node for each in heard if each.node != self.own]
        shares = {node: self.scale * _share(self.adjacency, self.own, node) for node in others}
        if len(others) == len(heard):  # Consensus weighs the neighbours alone.
            return normalised(list(shares.values())), state
        rest = 1 - math.fsum(shares.values())
        return [shares.get(each.node, rest) for each in heard], state


def scale_for(adjacency: Adjacency, lowest_eigenvalue: float) -> float:
    """The largest factor on the links' weights, up to 1, that leaves the matrix no eigenvalue below the one given.

    A link that fails can only raise the eigenvalues, so the factor holds through any fault.
    """
    place = {node: at for at, node in enumerate(adjacency)}
    links = [(one, other) for one, around in adjacency.items() for other in around]
    if not links:
        return 1.0
    starts, ends = np.array([(place[one], place[other]) for one, other in links]).T.copy()
    shares = np.array([_share(adjacency, *link) for link in links])
    # Power iteration on I − W, whose largest eigenvalue is 1 less the lowest of W.
    vector, spread = np.random.RandomState(0).standard_normal(len(place)), 1.0
    for _ in range(_ITERATIONS):
        vector = np.bincount(starts, shares * (vector[starts] - vector[ends]), len(place)) / spread
        spread = math.sqrt(np.square(vector).sum())
    return min(1.0, math.floor(100 * (1 - lowest_eigenvalue) / spread) / 100)  # Rounded, so that all nodes agree.


def _share(adjacency: Adjacency, one: str, other: str) -> float:
    return 1 / (1 + max(len(adjacency[one]), len(adjacency[other])))
