"""A node's model through a round: what is published of it, and how it is combined with what was heard."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from difffl.node.aggregation.attacks import lie_of
from difffl.node.aggregation.choices import correction, weight_rule
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.aggregation.snapshots import as_sent, contribution, layout_of, require_sound
from difffl.node.aggregation.steering import Steering
from difffl.node.algorithm.guard import Guard
from difffl.node.algorithm.strategies import strategy
from difffl.node.algorithm.vectors import empty, weighted_sum
from difffl.node.algorithm.weights import Contribution, RuleState, by_samples
from difffl.node.config.topology import Topology
from difffl.node.errors import Mistake
from difffl.node.link.protocol.messages import Snapshot


class Adapted(NamedTuple):
    """The model after a round's local steps."""

    psi: Tensor
    own: Contribution
    """With a codec, it holds ψ̂."""
    published: Snapshot


class Aggregator:
    def __init__(
        self, topology: Topology, id: str, model: nn.Module, samples: int, state: SharedState | None = None
    ) -> None:
        self._id, self._samples, self._seed = id, samples, topology.seed
        around = {id, *topology.neighbours(id)}
        self._order = [node for node in topology.running if node in around]
        self._strategy, self._rule = strategy(topology.algorithm), weight_rule(topology, id)
        self._rule_state: RuleState = {}
        self.state = state = state or SharedState(model)
        self.layout = layout_of(topology, state, self._rule.needs_delta and len(around) > 1)
        factor, neighbours = topology.algorithm.guard, topology.neighbours(id)
        self._guard = Guard(factor, state.trainable_count, neighbours) if factor and len(neighbours) > 1 else None
        self.steering = Steering(corrected, state) if (corrected := correction(topology)) else None
        self._lie = lie_of(topology, id)
        self._delta_count = state.trainable_count if self.layout.delta or self._lie else 0
        self._w_count = state.count if self._guard else state.trainable_count if self.steering else self._delta_count
        self._w = torch.empty(0, dtype=state.dtype)
        """The model as the round began, as much of it as is needed."""
        self.weights = {id: 1.0}

    def begin(self) -> None:
        if len(self._w) < self._w_count:
            w = self.state.read()
            w[: len(self._w)] = self._w  # A checkpoint of release 1 holds less than the guard needs.
            self._remember(w)

    def adapted(self, round: int, step_size: float, previous: Snapshot | None) -> Adapted:
        """`previous` is what was published in the round before."""
        if not 0 <= step_size < float("inf"):
            raise Mistake(f"the step size must be finite and not negative, not {step_size}")
        if self.steering:
            self.steering.require_applied()
        numbers = empty(self.state.count + self._delta_count, self.state.dtype)
        psi = self.state.read(into=numbers[: self.state.count])
        if self._delta_count:
            torch.sub(psi[: self._delta_count], self._w[: self._delta_count], out=numbers[self.state.count :])
        exact = Snapshot(round, self._samples, step_size, numbers.numpy())
        require_sound(exact)
        published = true = as_sent(exact, previous, self.layout, self._seed)
        if self._lie:
            lie = self._lie(contribution(self._id, exact, self.layout), round)
            published = as_sent(lie, previous, self.layout, self._seed)
        return Adapted(psi, contribution(self._id, true, self.layout), published)

    def combine(self, adapted: Adapted, heard: Mapping[str, Snapshot]) -> list[str]:
        """Makes the model w = Σ a_l ψ_l. Returns those whom the guard left out."""
        w, self.weights, trusted = adapted.psi, {self._id: 1.0}, self._ordered(heard, adapted.own)
        if self._guard:
            trusted = self._guard.screen(self._w, adapted.own, trusted)
        if not self.steering:
            self._w = w.new_empty(0)  # Its memory serves for the next one.
        if len(trusted) > 1:
            combined = self._strategy(self._id, trusted, self._rule, self._rule_state)
            w, self.weights, self._rule_state = combined.w, combined.weights, combined.state
            if self.layout.codec:
                w.add_(adapted.psi - adapted.own.psi)  # What rounding kept back is not lost.
        if self.steering:
            self.steering.after_round(self._w[: self.state.trainable_count], adapted.psi, w)
        self._become(w) if heard else self._remember(w)
        return _left_out(heard, trusted)

    def catch_up(self, heard: Mapping[str, Snapshot]) -> list[str]:
        """Replaces a stale model with the neighbours' mean. Returns those whom the guard left out."""
        trusted = self._ordered(heard)
        if self._guard:
            trusted = self._guard.screen_for_catching_up(self.state.read(), trusted)
        self.weights = dict(zip((each.node for each in trusted), by_samples(trusted), strict=True))
        self._become(weighted_sum(list(self.weights.values()), [each.psi for each in trusted]))
        self._rule_state = {}
        if self.steering:
            self.steering.forget()
        return _left_out(heard, trusted)

    def state_dict(self) -> dict[str, Any]:
        steering = self.steering and self.steering.state_dict()
        state = {"w": self._w, "rule": self._rule_state, "weights": self.weights, "steering": steering}
        return state | ({"guard": self._guard.state_dict()} if self._guard else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._w, self._rule_state, self.weights = state["w"], state["rule"], state["weights"]
        if self.steering:
            self.steering.load_state_dict(state["steering"])
        if self._guard:
            self._guard.load_state_dict(state.get("guard"))

    def _ordered(self, heard: Mapping[str, Snapshot], *own: Contribution) -> list[Contribution]:
        """In the order of the file's nodes, never that of arrival."""
        by_node = {node: contribution(node, each, self.layout) for node, each in heard.items()}
        by_node |= {each.node: each for each in own}
        return [by_node[node] for node in self._order if node in by_node]

    def _become(self, w: Tensor) -> None:
        self.state.write(w)
        self._remember(w if self.state.is_exact else self.state.read())

    def _remember(self, w: Tensor) -> None:
        self._w = w[: self._w_count] if self._w_count else w.new_empty(0)


def _left_out(heard: Mapping[str, Snapshot], trusted: list[Contribution]) -> list[str]:
    passed = {each.node for each in trusted}
    return [node for node in heard if node not in passed]
