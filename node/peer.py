"""Publish, weigh, combine: one call a round, on any model, from any training loop."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from difffl.node.algorithm.guard import Guard
from difffl.node.algorithm.strategies import strategy
from difffl.node.algorithm.vectors import empty, weighted_sum
from difffl.node.algorithm.weights import Contribution, RuleState, by_samples
from difffl.node.attendance import Attendance
from difffl.node.errors import Mistake, listing
from difffl.node.learning.models import is_sized_from_data
from difffl.node.learning.shared_state import SharedState
from difffl.node.link.exchange import Exchange, Outcome, Plan
from difffl.node.link.messages import Snapshot
from difffl.node.link.shell import Shell
from difffl.node.link.wiring import TcpWiring, Wiring
from difffl.node.lying import lie_of
from difffl.node.rules import correction, weight_rule
from difffl.node.snapshots import as_sent, contribution, layout_of, require_sound
from difffl.node.steering import Steering
from difffl.node.topology.identity import Identity, shared_identity
from difffl.node.topology.reading import read_topology
from difffl.node.topology.settings import Topology

log = logging.getLogger(__name__)


def terms(topology: Topology, state: SharedState) -> Identity:
    """What neighbours must have in common."""
    agreed = shared_identity(topology)
    if is_sized_from_data(topology) and not (topology.data.is_dealt or topology.data.labels):
        # A site that lacks the highest class makes a smaller model, and the tensor's name would not say why.
        agreed["the model's size (if the classes differ, set data.labels)"] = str(state.count)
    return agreed | state.layout()


class Peer:
    """One node's part in the network.

    with Peer("site.json", "pi-3", model, samples=len(data), key="pi-3.key") as peer:
        while peer.round <= peer.rounds:
            train_a_little(model)
            peer.exchange()
    """

    def __init__(
        self,
        topology: Topology | str | PathLike[str],
        id: str | int,
        model: nn.Module,
        *,
        samples: int,
        key: str | PathLike[str] | None = None,
        bind: str | None = None,
        wiring: Wiring | None = None,
    ) -> None:
        self.topology = topology = topology if isinstance(topology, Topology) else read_topology(Path(topology))
        self.id = str(id) if str(id) in topology.running else topology.find(id)
        if samples < 1:
            raise Mistake(f"node {self.id} has no samples to train on")
        self.round = 1
        """The round to train for now."""
        self.rounds = topology.training.rounds
        self.has_jumped = False
        """Whether the model was just replaced by the neighbours', so that an optimizer's state is stale."""
        self.weights = {self.id: 1.0}
        self.attendance = Attendance()
        self.pause: Callable[[], None] = lambda: None
        """Called every so often during a wait, which it may end by raising."""

        self._samples = int(samples)
        self._neighbours = topology.neighbours(self.id)
        self._order = [node for node in topology.running if node == self.id or node in self._neighbours]
        if self._neighbours and not wiring:
            wiring = TcpWiring.for_node(topology, self.id, Path(key) if key else None, bind)
        self._wiring = wiring
        self._shell: Shell | None = None
        self._combine, self._rule = strategy(topology.algorithm), weight_rule(topology, self.id)
        self._rule_state: RuleState = {}
        self._state = state = SharedState(model)
        self._layout = layout_of(topology, state, self._rule.needs_delta and bool(self._neighbours))
        self._guard = Guard(topology.algorithm.guard, state.trainable_count) if topology.algorithm.guard else None
        self._steering = Steering(corrected, state) if (corrected := correction(topology)) else None
        self._lie = lie_of(topology, self.id)
        self._delta_count = state.trainable_count if self._layout.delta or self._lie else 0
        self._w = torch.empty(0, dtype=state.dtype)
        self._previous: Snapshot | None = None
        self.bytes_before: Counter[str] = Counter()

    def __enter__(self) -> Self:
        """Waits for the neighbours, and catches up with them if they are ahead."""
        if not len(self._w) and (self._delta_count or self._steering):
            self._remember(self._state.read())
        if self._neighbours:
            assert self._wiring
            topology = self.topology
            plan = Plan(self._neighbours, terms(topology, self._state), self.rounds, topology.link, len(topology.nodes))
            self._exchange = Exchange(plan, self.round, self._previous, now=0)
            self._shell = Shell(self.topology, self.id, self._wiring, self._exchange, self._layout)
            try:
                self._adopt_if_behind(self._shell.wait(self.pause))
            except BaseException:
                self._shell.close()
                raise
        return self

    def after_step(self, steps: int) -> None:
        """Call after each of a round's `steps` local steps. Only the strategy `corrected` needs it."""
        if self._steering:
            self._steering.after_step(steps)

    def exchange(self, step_size: float | None = None) -> int:
        """Combines the model with the neighbours', in place. Returns the next round, which may jump after a fault.

        `step_size` is the one used in this round, where it is not the file's.
        """
        if self.round > self.rounds:
            raise Mistake(f"the run has {self.rounds} rounds, and all of them are over")
        if (self._neighbours and not self._shell) or (self._steering and not len(self._w)):
            raise Mistake("open the peer first: `with Peer(...) as peer:`")
        if self._steering:
            self._steering.require_applied()
        exact = self._snapshot(self.topology.step_size(self.id) if step_size is None else float(step_size))
        sent, outcome = None, Outcome(self.round + 1)
        if self._shell:
            told = self._lie(contribution(self.id, exact, self._layout), self.round) if self._lie else exact
            sent = self._as_sent(told)
            self._shell.tell(partial(self._exchange.publish, sent))
            outcome = self._shell.wait(self.pause)
        if self._adopt_if_behind(outcome):
            return self.round
        w = psi = contribution(self.id, exact, self._layout).psi
        self.weights = {self.id: 1.0}
        if sent and outcome.heard:
            # A liar does not believe itself.
            own = contribution(self.id, self._as_sent(exact) if self._lie else sent, self._layout)
            self._previous = None  # Nobody needs it any more, and the sum needs its memory.
            combined = self._combine(self.id, self._trusted(outcome, own), self._rule, self._rule_state)
            w, self.weights, self._rule_state = combined.w, combined.weights, combined.state
            if self._layout.codec:
                w.add_(psi - own.psi)  # w = ψ + Σ a_l (ψ̂_l − ψ̂_k): what rounding kept back is not lost.
        if self._steering:
            self._steering.after_round(self._w, psi, w)
        self._remember(w) if w is psi else self._become(w)
        self.attendance.note(self.round, outcome.missing)
        self._previous, self.round = sent, outcome.next_round
        return self.round

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After the last round, stays until no neighbour needs this node's snapshot any more."""
        if error_type is None and self.round <= self.rounds:
            log.warning("node %s leaves the run with only %d of %d rounds done", self.id, self.round - 1, self.rounds)
        if not (shell := self._shell):
            return
        try:
            if error_type is None and self.round > self.rounds:
                shell.tell(self._exchange.leave)
                shell.wait(self.pause)
        finally:
            shell.close()
            self.bytes_before, self._shell = Counter(self.bytes_sent), None

    @property
    def bytes_sent(self) -> dict[str, int]:
        """The running total on each link."""
        return dict(self.bytes_before + Counter(self._shell.bytes_sent if self._shell else {}))

    def show(self, accuracy: float | None) -> None:
        """Sets the accuracy that `difffl watch` shows."""
        if self._shell:
            self._shell.accuracy = accuracy

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the model, to continue exactly where this peer is."""
        previous = self._previous
        return {
            "round": self.round,
            "w": self._w,
            "previous": previous and vars(previous) | {"numbers": torch.from_numpy(previous.numbers), "change": None},
            "steering": self._steering and self._steering.state_dict(),
            "rule": self._rule_state,
            "weights": self.weights,
            "attendance": self.attendance.state_dict(),
            "bytes_sent": self.bytes_sent,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it before opening the peer."""
        self.round, self._w, self._rule_state = state["round"], state["w"], state["rule"]
        previous = state["previous"]
        self._previous = previous and Snapshot(**previous | {"numbers": previous["numbers"].numpy()})
        self.weights, self.bytes_before = state["weights"], Counter(state["bytes_sent"])
        self.attendance = Attendance(**state["attendance"])
        if self._steering:
            self._steering.load_state_dict(state["steering"])

    def _snapshot(self, step_size: float) -> Snapshot:
        if not 0 <= step_size < float("inf"):
            raise Mistake(f"the step size must be finite and not negative, not {step_size}")
        numbers = empty(self._state.count + self._delta_count, self._state.dtype)
        psi = self._state.read(into=numbers[: self._state.count])
        if self._delta_count:
            torch.sub(psi[: self._delta_count], self._w, out=numbers[self._state.count :])
        require_sound(numbers.numpy(), self.round, step_size)
        return Snapshot(self.round, self._samples, step_size, numbers.numpy())

    def _as_sent(self, snapshot: Snapshot) -> Snapshot:
        return as_sent(snapshot, self._previous, self._layout, self.topology.seed)

    def _trusted(self, outcome: Outcome, own: Contribution) -> list[Contribution]:
        """`own` and what was heard, in the order of the file's nodes, as far as the guard lets it pass."""
        by_node = {node: contribution(node, each, self._layout) for node, each in outcome.heard.items()}
        heard = [by_node.get(node, own) for node in self._order if node in by_node or node == self.id]
        if self._guard:
            heard = self._guard.screen(own, heard)
            passed = {each.node for each in heard}
            self.attendance.note_left_out(outcome.next_round - 1, (node for node in by_node if node not in passed))
        return heard

    def _adopt_if_behind(self, outcome: Outcome) -> bool:
        self.has_jumped = outcome.is_adoption
        if outcome.is_adoption:
            stale = Contribution(self.id, self._samples, 0.0, self._state.read(), torch.empty(0))
            heard = [each for each in self._trusted(outcome, stale) if each is not stale]
            self.weights = dict(zip((each.node for each in heard), by_samples(heard), strict=True))
            self._become(weighted_sum(list(self.weights.values()), [each.psi for each in heard]))
            adopted = outcome.next_round - 1
            log.warning(
                "caught up from round %d to %d with the model of %s", self.round, adopted, listing(self.weights)
            )
            self.attendance.note(adopted, outcome.missing, skipped=outcome.next_round - self.round)
            self._rule_state, self._previous, self.round = {}, None, outcome.next_round
            if self._steering:
                self._steering.forget()
        return outcome.is_adoption

    def _become(self, w: Tensor) -> None:
        self._state.write(w)
        self._remember(w if self._state.is_exact else self._state.read())

    def _remember(self, w: Tensor) -> None:
        """Keeps what the next round's change is measured from."""
        self._w = w[: self._state.trainable_count] if self._delta_count or self._steering else w.new_empty(0)
