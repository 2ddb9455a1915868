"""A node's model through a round: what is published of it, and how it is combined with what was heard."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difffl.node.aggregation import unfreezing
from difffl.node.aggregation.local_steps import LocalSteps
from difffl.node.aggregation.shared_state import SharedState
from difffl.node.aggregation.snapshots import as_sent, contribution, layout_of, require_sound
from difffl.node.algorithm.guard import Guard
from difffl.node.algorithm.strategies.base import Strategy, Update, overrides, watched
from difffl.node.algorithm.vectors import empty, weighted_sum
from difffl.node.algorithm.weights import Contribution, RuleState, WeightRule, apply_rule, by_samples
from difffl.node.errors import Diverged, Mistake
from difffl.node.link.protocol.codecs import Codec
from difffl.node.link.protocol.layout import Layout
from difffl.node.link.protocol.messages import Snapshot, is_sound


@dataclass(frozen=True)
class Method:
    """How one node aggregates, as the topology chose it."""

    neighbourhood: Sequence[str]
    """The node and its neighbours, in the order of the file's nodes."""
    strategy: Strategy
    rule: WeightRule
    guard_factor: float | None
    codec: Codec | None
    seed: int

    def layout(self, state: SharedState) -> Layout:
        needs_delta = (self.strategy.needs_delta or self.rule.needs_delta) and len(self.neighbourhood) > 1
        return layout_of(state, self.codec, needs_delta, self.strategy.vectors)


class Adapted(NamedTuple):
    """The model after a round's local steps."""

    exact: Snapshot
    """With all of δ, if any of it is needed."""
    sent: Snapshot
    """As the neighbours get it. With a codec, it holds ψ̂."""


class Aggregator:
    """Takes a model through rounds with any strategy. It knows what was heard, but not how."""

    def __init__(self, id: str, samples: int, state: SharedState, method: Method) -> None:
        self.id, self._samples, self.method, self._strategy = id, samples, method, method.strategy
        self.steps = LocalSteps(self._strategy, self._start_round)
        self.weights = {id: 1.0}
        self._rule_state: RuleState = {}
        self._w = torch.empty(0, dtype=state.dtype)
        """The model as the round began, as much of it as is needed."""
        self._strategy_needs_w = overrides(self._strategy, "start_round", "publish", "end_round")
        self._fit(state)
        self._forget()

    def begin(self) -> None:
        if len(self._w) < self._w_count:
            w = self.state.read()
            w[: len(self._w)] = self._w  # A checkpoint of format 1 holds less than the guard needs.
            self._w = w[: self._w_count]

    def adapted(self, round: int, step_size: float, previous: Snapshot | None) -> Adapted:
        """`previous` is what was published in the round before."""
        if not 0 <= step_size < math.inf:
            raise Mistake(f"the step size must be finite and not negative, not {step_size}")
        self.steps.require_complete()
        numbers = empty(self.layout.delta_start + self._delta_count, self.state.dtype)
        exact = Snapshot(round, self._samples, step_size, numbers.numpy(), roles=unfreezing.label(self.state))
        own = contribution(self.id, exact, self.layout)
        self.state.read(into=own.psi)
        if self._delta_count:
            torch.sub(own.psi[: self._delta_count], self._w[: self._delta_count], out=own.delta)
        if own.vectors:
            with watched(self._strategy, own.psi, self._w):
                published = self._strategy.publish(self._update(own))
            _fill(own.vectors, published, is_model_sound=is_sound(own.psi.numpy()))
        require_sound(exact)
        return Adapted(exact, as_sent(exact, previous, self.layout, self.method.seed))

    def to_publish(self, adapted: Adapted, previous: Snapshot | None) -> Snapshot:
        return adapted.sent

    def combine(self, adapted: Adapted, heard: Mapping[str, Snapshot]) -> list[str]:
        """Writes the next model. Returns those whom the guard left out."""
        exact, own = (contribution(self.id, each, self.layout) for each in adapted)
        w, self.weights, trusted = exact.psi, {self.id: 1.0}, self._in_order(heard, own)
        if self._guard:
            trusted = self._guard.screen(self._w, own, trusted)
        if not self._strategy_needs_w:
            self._w = w.new_empty(0)  # Its memory serves for the next one.
        with watched(self._strategy, exact.psi, self._w, *(each.psi for each in trusted)):
            if len(trusted) > 1:
                self.weights = {}
                w = _checked(self._strategy.combine(own, trusted, self._weigh), "combine", like=w)
                if self.layout.codec:
                    w = torch.sub(exact.psi, own.psi).add_(w)  # What rounding kept back is not lost.
                if overrides(self._strategy, "combine"):
                    require_sound(replace(adapted.exact, numbers=w.numpy()))
            self._strategy.end_round(self._update(exact), w[: self.state.trainable_count])
        self._become(w, is_new=bool(heard))
        return _left_out(heard, trusted)

    def catch_up(self, heard: Mapping[str, Snapshot]) -> list[str]:
        """Replaces a stale model with the neighbours' mean. Returns those whom the guard left out."""
        trusted = self._in_order(heard)
        if self._guard:
            trusted = self._guard.screen_for_catching_up(self.state.read(), trusted)
        self.weights = dict(zip((each.node for each in trusted), by_samples(trusted), strict=True))
        self._become(weighted_sum(list(self.weights.values()), [each.psi for each in trusted]), is_new=True)
        self._forget()
        return _left_out(heard, trusted)

    def share(self, roles: str) -> list[str]:
        """From now on the parameters that `roles` marks as unfrozen are averaged too. Returns them, if that is new."""
        if roles == self.state.roles:
            return []
        wider = self.state.with_roles(roles)
        saved = unfreezing.widened(self.state_dict(), self.state, wider)
        self.load_state_dict(saved | {"shared": wider.state_dict()})
        return wider.unfrozen(roles)

    def state_dict(self) -> dict[str, Any]:
        return {
            "shared": self.state.state_dict(),
            "w": self._w,
            "rule": self._rule_state,
            "weights": self.weights,
            "strategy": self._strategy.state,
            "steps": self.steps.state_dict(),
            "guard": self._guard and self._guard.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state if "strategy" in state else _from_format_1(state)
        self._fit(self.state.restored(state["shared"]) if "shared" in state else self.state)
        self._w, self._rule_state, self.weights = state["w"], state["rule"], state["weights"]
        self._strategy.state = state["strategy"]
        self.steps.reset(**state["steps"])
        if self._guard:
            self._guard.load_state_dict(state.get("guard"))

    def _fit(self, state: SharedState) -> None:
        self.state, self.layout, trainable = state, self.method.layout(state), state.trainable_count
        factor, neighbours = self.method.guard_factor, [each for each in self.method.neighbourhood if each != self.id]
        self._guard = Guard(factor, trainable, neighbours) if factor and len(neighbours) > 1 else None
        self._delta_count = trainable if self._needs_delta() else 0
        self._w_count = state.count if self._guard else trainable if self._strategy_needs_w else self._delta_count

    def _needs_delta(self) -> bool:
        return bool(self.layout.delta)

    def _forget(self) -> None:
        self._rule_state, self._strategy.state = {}, {}
        if overrides(self._strategy, "initial_state"):
            self._strategy.state = self._strategy.initial_state(self.state.read()[: self.state.trainable_count])

    def _start_round(self) -> None:
        self.begin()
        self._strategy.start_round(self._w[: self.state.trainable_count], self.state.split)

    def _update(self, own: Contribution) -> Update:
        trainable = self.state.trainable_count
        return Update(self._w[:trainable], own.psi[:trainable], self.steps.count, own.step_size)

    def _weigh(self, heard: Sequence[Contribution]) -> list[float]:
        weights, self._rule_state = apply_rule(self.method.rule, heard, self._rule_state)
        self.weights = {each.node: weight for each, weight in zip(heard, weights, strict=True)}
        return weights

    def _in_order(self, heard: Mapping[str, Snapshot], *own: Contribution) -> list[Contribution]:
        """That of the file's nodes, never that of arrival."""
        by_node = {node: contribution(node, each, self.layout) for node, each in heard.items()}
        by_node |= {each.node: each for each in own}
        return [by_node[node] for node in self.method.neighbourhood if node in by_node]

    def _become(self, w: Tensor, is_new: bool) -> None:
        if is_new:
            self.state.write(w)
            w = w if self.state.is_exact else self.state.read()
        self._w = w[: self._w_count] if self._w_count else w.new_empty(0)
        self.steps.reset()


def _fill(places: Mapping[str, Tensor], published: Mapping[str, Tensor], is_model_sound: bool) -> None:
    if not isinstance(published, Mapping) or published.keys() != places.keys():
        raise Mistake(f"algorithm.strategy: publish must return a dict with the keys of `vectors`, {list(places)}")
    for name, place in places.items():
        if not is_sound(place.copy_(_checked(published[name], "publish", like=place)).numpy()) and is_model_sound:
            raise Diverged(f'the strategy\'s vector "{name}" is no longer finite, though the model is')


def _checked(vector: object, method: str, like: Tensor) -> Tensor:
    if not isinstance(vector, Tensor) or vector.shape != like.shape:
        given = f"one of shape {list(vector.shape)}" if isinstance(vector, Tensor) else f"a {type(vector).__name__}"
        raise Mistake(f"algorithm.strategy: {method} must give a flat tensor of {len(like):,} numbers, not {given}")
    return vector.detach().to(like).contiguous()


def _left_out(heard: Mapping[str, Snapshot], trusted: list[Contribution]) -> list[str]:
    passed = {each.node for each in trusted}
    return [node for node in heard if node not in passed]


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Only `corrected` had a state then, under another name."""
    drift = dict(state["steering"] or {})
    return state | {"steps": {"share": drift.pop("applied", 0.0)}, "strategy": drift}
