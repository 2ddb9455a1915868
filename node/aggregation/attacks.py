"""Nodes that lie on purpose, for trying the guard or a weight rule against them."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from difffl.node.algorithm.weights import Contribution
from difffl.node.config.code import load_code
from difffl.node.config.topology import Topology
from difffl.node.link.protocol.messages import Snapshot

Lie = Callable[[Contribution, int], Snapshot]


def lie_of(topology: Topology, id: str) -> Lie | None:
    """From the node's true contribution and the round, to what it publishes. None for an honest node."""
    if id not in (topology.algorithm.liars or ()):
        return None
    invent = load_code(topology, "algorithm.lie")

    def lie(true: Contribution, round: int) -> Snapshot:
        told = invent(replace(true, psi=true.psi.clone(), delta=true.delta.clone()))
        if not isinstance(told, Contribution) or (told.psi.shape, told.delta.shape) != (
            true.psi.shape,
            true.delta.shape,
        ):
            raise topology.mistake("algorithm.lie", "must return a Contribution with tensors of the shapes that it got")
        if not (1 <= told.samples <= 2**53 and 0 <= told.step_size < math.inf):
            raise topology.mistake(
                "algorithm.lie", "no message can carry the samples or the step size that it returned"
            )
        numbers = torch.cat([told.psi, told.delta]).to(true.psi.dtype)
        return Snapshot(round, int(told.samples), float(told.step_size), numbers.numpy())

    return lie
