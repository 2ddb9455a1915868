"""Simulated Byzantine attacks, for trying the guard or a weight rule against them."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch

from difffl.node.aggregation.aggregator import Adapted, Aggregator, Method
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.aggregation.snapshots import as_sent, contribution
from difffl.node.algorithm.weights import Contribution
from difffl.node.errors import Mistake
from difffl.node.link.protocol.messages import Snapshot


class ByzantineAggregator(Aggregator):
    """Trains and combines as usual, but publishes what `lie` makes of its true contribution."""

    def __init__(self, id: str, samples: int, state: SharedState, method: Method, lie: Callable[..., object]) -> None:
        super().__init__(id, samples, state, method)
        self._lie = lie

    def adapted(self, round: int, step_size: float, previous: Snapshot | None) -> Adapted:
        return super().adapted(round, step_size, None)  # What it last published is no base for the truth.

    def to_publish(self, adapted: Adapted, previous: Snapshot | None) -> Snapshot:
        true = contribution(self.id, adapted.exact, self.layout)
        told, true_parts = self._lie(deepcopy(true)), _parts(true, true)
        if not isinstance(told, Contribution) or not all(map(torch.is_same_size, _parts(told, true), true_parts)):
            raise Mistake("algorithm.lie: must return a Contribution with tensors of the shapes that it got")
        if not (1 <= told.samples <= 2**53 and 0 <= told.step_size < math.inf):
            raise Mistake("algorithm.lie: no message can carry the samples or the step size that it returned")
        numbers = torch.cat(_parts(told, true)).to(true.psi.dtype).numpy()
        lie = replace(adapted.exact, samples=int(told.samples), step_size=float(told.step_size), numbers=numbers)
        return as_sent(lie, previous, self.layout, self.method.seed)

    def _needs_delta(self) -> bool:
        return True


def _parts(told: Contribution, true: Contribution) -> list[torch.Tensor]:
    return [told.psi, *(told.vectors.get(name, each) for name, each in true.vectors.items()), told.delta]
