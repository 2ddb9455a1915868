"""Publish, weigh, combine: one call a round, on any model, from any training loop."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch
from torch import nn

from difffl.node.aggregation import unfreezing
from difffl.node.aggregation.aggregator import Aggregator
from difffl.node.aggregation.attendance import Attendance
from difffl.node.aggregation.building import build_aggregator
from difffl.node.aggregation.local_steps import OptimizerHooks
from difffl.node.common.arrays import release_spare
from difffl.node.config.identity import Identity, shared_identity
from difffl.node.config.topology import Topology
from difffl.node.config.topology_file import read_topology
from difffl.node.errors import Failure, Mistake, listing
from difffl.node.learning.models import is_sized_from_data
from difffl.node.link.protocol.exchange import Exchange, Outcome, Plan
from difffl.node.link.protocol.frames import Assembler
from difffl.node.link.protocol.messages import Snapshot
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.zmq.io_thread import Ends, IOThread
from difffl.node.link.zmq.transport import TcpTransport, Transport

log = logging.getLogger(__name__)


def handshake(topology: Topology, aggregator: Aggregator) -> Identity:
    """What neighbours must have in common."""
    agreed, state = shared_identity(topology), aggregator.state
    if is_sized_from_data(topology) and not (topology.data.is_partitioned or topology.data.labels):
        # A site that lacks the highest class makes a smaller model, and the tensor's name would not say why.
        agreed["the model's size (if the classes differ, set data.labels)"] = str(unfreezing.state_of(state, "").count)
    agreed["what is published"] = listing(["ψ", *aggregator.layout.vectors, *"δ" * bool(aggregator.layout.delta)])
    return agreed | state.layout()


class Peer:
    """One node's part in the network, for a training loop of your own.

    `topology` is the file, `id` this node in it, and `samples` the size of its training data. `key` is its private
    key's file, by default `keys/<id>.key`, and `bind` is where to listen, if not at its address. Entering the `with`
    block waits for the neighbours. Leaving it after the last round waits until they have all that they need.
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
        transport: Transport | None = None,
        profile: DataProfile | None = None,
    ) -> None:
        self.topology = topology = topology if isinstance(topology, Topology) else read_topology(Path(topology))
        self.id = str(id) if str(id) in topology.running else topology.find(id)
        if samples < 1:
            raise Mistake(f"node {self.id} has no samples to train on")
        self.round = 1
        """The round to train for now."""
        self.rounds = topology.training.rounds
        """How many the run has: `epochs` × `rounds_per_epoch`."""
        self.has_jumped = False
        """Whether the model was just replaced by the neighbours', so that an optimizer's state is stale."""
        self.attendance = Attendance()
        """Its `missing` maps the neighbours that the last round did without to the reason."""
        self.pause: Callable[[], None] = lambda: None
        """Called every so often during a wait, which it may end by raising."""

        self._neighbours = topology.neighbours(self.id)
        if self._neighbours and not transport:
            transport = TcpTransport.for_node(topology, self.id, Path(key) if key else None, bind)
        self._transport, self._profile = transport, profile or DataProfile()
        self._io: IOThread | None = None
        self._is_open = False
        self._broken_by: str | None = None
        """What ended an exchange halfway, after which the link and the model may be in different rounds."""
        self._aggregator = build_aggregator(topology, self.id, model, int(samples))
        steps = topology.training.steps_for(int(samples))
        self._hooks = OptimizerHooks(self._aggregator.steps, steps, lambda: self._is_open and self.round <= self.rounds)
        self._previous: Snapshot | None = None
        self.bytes_before: Counter[str] = Counter()

    def __enter__(self) -> Self:
        """Waits for the neighbours, and catches up with them if they are ahead."""
        self._aggregator.begin()
        if self._neighbours:
            assert self._transport
            topology, agreed = self.topology, handshake(self.topology, self._aggregator)
            size, is_launched = len(topology.nodes), self._transport.is_launched
            plan = Plan(self._neighbours, agreed, self.rounds, topology.link, size, self._profile, is_launched)
            self._exchange = Exchange(plan, self.round, self._previous, now=0)
            ends = Ends(topology.node(self.id), [*map(topology.node, self._neighbours)], topology.watchers)
            self._io = IOThread(ends, self._transport, self._exchange, self._new_assembler)
            try:
                self._catch_up_if_behind(self._io.wait(self.pause))
            except BaseException:
                self._io.close()
                raise
        self._is_open, self._broken_by = True, None
        return self

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """Has the optimizer call `before_step` and `after_step`, and clears its state whenever the node catches up.

        Call it once, before the first step. Attaching another optimizer replaces this one.
        """
        self._hooks.attach(optimizer)

    def before_step(self) -> None:
        """Lets the strategy change the gradients. Call it just before each step, or attach the optimizer."""
        if not self._hooks.optimizer:
            self._aggregator.steps.before_step()

    def after_step(self, steps: int) -> None:
        """Lets the strategy move the model. Call it after each of a round's `steps` steps, or attach the optimizer."""
        if not self._hooks.optimizer:
            self._aggregator.steps.after_step(1 / max(steps, 1))

    def exchange(self, step_size: float | None = None) -> int:
        """Combines the model with the neighbours', in place. Returns the next round, which may jump after a fault.

        `step_size` is the one used in this round, where it is not the file's.
        """
        if self.round > self.rounds:
            raise Mistake(f"the run has {self.rounds} rounds, and all of them are over")
        if not self._is_open:
            raise Mistake("open the peer first: `with Peer(...) as peer:`")
        if self._broken_by:
            raise Failure(f"an earlier exchange failed ({self._broken_by}); leave the `with` block, and enter it again")
        step_size = self.topology.step_size(self.id) if step_size is None else float(step_size)
        aggregator, outcome = self._aggregator, Outcome(self.round + 1)
        self._hooks.finish_round()
        if self._io:
            self._share(aggregator.state.present_roles())
        adapted = aggregator.adapted(self.round, step_size, self._previous)
        published = aggregator.to_publish(adapted, self._previous)
        try:
            if self._io:
                self._io.tell(partial(self._exchange.publish, published))
                outcome = self._io.wait(self.pause)
                if not outcome.is_catching_up:
                    unfreezing.require_same_unfrozen(aggregator.state, outcome.heard)
                self._previous = published
            if not self._catch_up_if_behind(outcome):
                self._close_round(outcome, left_out=aggregator.combine(adapted, outcome.heard))
        except BaseException as error:
            self._broken_by = str(error) or type(error).__name__
            raise
        return self.round

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After the last round, stays until no neighbour needs this node's snapshot any more."""
        self._is_open = False
        if error_type is None and self.round <= self.rounds:
            log.warning("node %s leaves the run with only %d of %d rounds done", self.id, self.round - 1, self.rounds)
        if error_type is None and self.attendance.is_unlearned:
            text = "its data was not learned: no neighbour combined its model in %d of %d rounds"
            log.warning(text, self.attendance.unlearned_rounds, self.round - 1)
        if not (io := self._io):
            return
        try:
            if error_type is None and self.round > self.rounds:
                io.tell(self._exchange.leave)
                io.wait(self.pause)
        finally:
            io.close(lingers=error_type is Mistake)  # Our last snapshot shows the neighbours the same mistake.
            self.bytes_before, self._io = Counter(self.bytes_sent), None
            release_spare()

    @property
    def weights(self) -> dict[str, float]:
        """The weight a_l that each node got in the last round."""
        return self._aggregator.weights

    @property
    def bytes_sent(self) -> dict[str, int]:
        """The bytes sent so far to each neighbour."""
        return dict(self.bytes_before + Counter(self._io.bytes_sent if self._io else {}))

    @property
    def last_rounds(self) -> dict[str, int]:
        """The round with which each neighbour's own file ends the run, once it has said so."""
        neighbours = self._exchange.neighbours if self._io else {}
        return {id: hello.rounds for id, each in neighbours.items() if (hello := each.hello)}

    def show(self, accuracy: SupportsFloat | None) -> None:
        """Sets the accuracy that `difffl watch` shows. It shows none for a number that is not finite."""
        try:
            number = accuracy.detach() if isinstance(accuracy, torch.Tensor) else accuracy
            shown = float(number) if number is not None and math.isfinite(number) else None
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise Mistake(f"peer.show takes one number or None, not {accuracy!r:.80}") from None
        if self._io:
            self._io.accuracy = shown

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the model, to continue exactly where this peer is."""
        previous = self._previous
        return self._aggregator.state_dict() | {
            "round": self.round,
            "expected_steps": self._hooks.expected,
            "previous": previous and vars(previous) | {"numbers": torch.from_numpy(previous.numbers), "change": None},
            "attendance": asdict(self.attendance),
            "bytes_sent": self.bytes_sent,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. Call it before entering the `with` block."""
        self._hooks.expected = state.get("expected_steps", self._hooks.expected)
        self._aggregator.load_state_dict(state)
        self.round, previous = state["round"], state["previous"]
        self._previous = previous and Snapshot(**previous | {"numbers": previous["numbers"].numpy()})
        self.attendance, self.bytes_before = Attendance(**state["attendance"]), Counter(state["bytes_sent"])

    def _new_assembler(self) -> Assembler:
        aggregator, state = self._aggregator, self._aggregator.state
        return Assembler(aggregator.layout, lambda roles: aggregator.method.layout(unfreezing.state_of(state, roles)))

    def _share(self, roles: str) -> None:
        if unfrozen := self._aggregator.share(roles):
            log.info("from round %d on, %s are averaged too", self.round, listing(unfrozen, 4))

    def _catch_up_if_behind(self, outcome: Outcome) -> bool:
        self.has_jumped = outcome.is_catching_up
        if outcome.is_catching_up:
            # It may have missed the round in which the others unfroze a layer. "u" sorts after "f".
            labels = [self._aggregator.state.roles, *(each.roles for each in outcome.heard.values() if each.roles)]
            self._share("".join(map(max, zip(*labels, strict=True))))
            unfreezing.require_same_unfrozen(self._aggregator.state, outcome.heard)
            reached, left_out = outcome.next_round - 1, self._aggregator.catch_up(outcome.heard)
            log.warning(
                "caught up from round %d to %d with the model of %s", self.round, reached, listing(self.weights)
            )
            self._close_round(outcome, left_out, skipped=outcome.next_round - self.round)
            self._previous = None
            if self._hooks.optimizer:
                self._hooks.optimizer.state.clear()
        return outcome.is_catching_up

    def _close_round(self, outcome: Outcome, left_out: list[str], skipped: int = 0) -> None:
        closed, self.round = outcome.next_round - 1, outcome.next_round
        self.attendance.note(closed, outcome.missing, left_out, skipped)
        self.attendance.note_unlearned(outcome.unlearned)
        if left_out and self._io:
            self._io.tell(lambda now: self._exchange.distrust(closed, left_out))
