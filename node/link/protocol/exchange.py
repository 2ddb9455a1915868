"""The exchange as a state machine: events and the time go in, messages and outcomes come out.

It assumes that each connection delivers in order until it breaks, that a new connection shows as a new
subscription, and that neighbours do not lie. docs/reference/protocol.md gives the rules and their reasons.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from difffl.node.config.sections import Link
from difffl.node.errors import Mistake, Stranded, listing
from difffl.node.link.protocol.messages import Hello, Snapshot, Status
from difffl.node.link.protocol.neighbour import Mismatch, Neighbour, Standing
from difffl.node.link.protocol.profile import DataProfile
from difffl.node.link.protocol.states import ALONE, JOINING, LEAVING, TRANSITIONS, Event, State

_NODES_A_HEARTBEAT_SECOND = 30


@dataclass(frozen=True)
class Plan:
    """What stays the same for a whole run."""

    neighbours: Sequence[str]
    handshake: dict[str, str]
    rounds: int
    limits: Link
    network_size: int
    profile: DataProfile = field(default_factory=DataProfile)
    is_launched: bool = False
    """Whether one command started all the nodes, so that nobody is going to mend one of them."""

    @property
    def hello(self) -> Hello:
        # Where many nodes share a few cores, a status a second on every link would take a good part of them.
        heartbeat = max(1.0, self.network_size / _NODES_A_HEARTBEAT_SECOND)
        heartbeat = min(heartbeat, self.limits.timeout / 5, self.limits.deadline / 5)
        return Hello(self.handshake, self.rounds, heartbeat, self.profile.summary)

    @property
    def longest_wait(self) -> float:
        """A neighbour that is itself waiting is at the end of a chain, in which each node may use its deadline."""
        return self.limits.join_timeout + self.network_size * (self.limits.deadline + self.limits.timeout)


@dataclass(frozen=True)
class Send:
    """A message for the I/O thread to send."""

    to: str
    status: Status
    attached: Hello | Snapshot | None = None


@dataclass(frozen=True)
class Outcome:
    """A wait is over."""

    next_round: int
    heard: dict[str, Snapshot] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Who was left out, and why."""
    is_catching_up: bool = False
    """Whether `heard` is from a later round than ours, and replaces our model."""
    unlearned: Sequence[int] = ()
    """The rounds in which, as we now know, no neighbour combined our model. Each is given once."""


class Exchange:
    """One node's side of every round: what to send to whom, and when a wait is over."""

    def __init__(self, plan: Plan, round: int, previous: Snapshot | None, now: float) -> None:
        self.plan, self.round, self.state = plan, round, State.JOINING
        self.neighbours = {node: Neighbour(plan.limits) for node in plan.neighbours}
        self._hello = plan.hello
        self._mismatch, self._first_round = Mismatch(self.neighbours), round
        self._snapshots = {previous.round: previous} if previous else {}
        self._wants = round
        self._is_settled = False
        self._takers: list[Neighbour] = []
        """Those who may have combined our model in the round before."""
        self._state_since = self._wait_since = now
        self._join_by = now + (plan.limits.join_timeout if round <= plan.rounds else plan.limits.timeout)

    # Events from the training loop. Each is answered by an Outcome.

    def publish(self, snapshot: Snapshot, now: float) -> None:
        assert snapshot.round == self.round
        self._apply(Event.PUBLISHED, now)
        self._snapshots[self.round] = snapshot
        self._tell_everyone()

    def distrust(self, round: int, nodes: Sequence[str]) -> None:
        """They were heard in that round, but not combined. No Outcome follows."""
        for node in nodes:
            self.neighbours[node].leave_out(round)

    def leave(self, now: float) -> None:
        """Our final model is safe, so the neighbours need not stay for us."""
        self._apply(Event.FINISHED, now)
        self._tell_everyone()

    # Events from the network.

    def subscribed(self, node: str, now: float) -> None:
        neighbour = self.neighbours[node]
        neighbour.is_subscribed = neighbour.is_owed_hello = True
        neighbour.sent.clear()
        neighbour.delivery.reconnected(now)

    def greeted(self, node: str, hello: Hello) -> None:
        neighbour = self.neighbours[node]
        neighbour.refusal = hello.refusal(self.plan.handshake, self.plan.profile)
        neighbour.hello = None if neighbour.refusal else hello
        if neighbour.refusal and self.plan.is_launched:
            raise Mistake(self._mismatch.own())

    def heard(self, node: str, status: Status, snapshot: Snapshot | None, now: float) -> None:
        if (neighbour := self.neighbours[node]).hello:
            neighbour.note(status, now)
            if snapshot:
                neighbour.last_received = snapshot.round
                if snapshot.round >= self.round:
                    neighbour.keep(snapshot.round, snapshot)

    def garbled(self, node: str, round: int | None, what: str) -> None:
        """Counts against `round` or, where the message does not say, the next one that it owes us."""
        neighbour = self.neighbours[node]
        neighbour.trouble = f"it sent {what}"
        if round is None:
            round = self._wants + isinstance(neighbour.received.get(self._wants), Snapshot)
        if neighbour.hello and round >= self.round:
            neighbour.keep(round, neighbour.trouble)

    def unreachable(self, node: str, why: str) -> None:
        self.neighbours[node].trouble = why

    # What follows from them. Call `advance` after each batch of events, and once in every `turn_seconds`.

    def advance(self, now: float) -> tuple[list[Send], Outcome | None]:
        # While a node that refuses sends no snapshot, another gets at most a round further for each link between.
        is_early = self.round - self._first_round < self.plan.network_size and self.round <= self.plan.rounds
        self._mismatch.look(now, is_joining=self.state in JOINING, is_early=is_early)
        self._mismatch.raise_once_told(now)
        # Sends come first, since closing a round discards a snapshot that someone may be owed.
        sends, wanted = list(self._sends(now)), self._wants
        outcome = self._decide(now)
        if outcome or wanted != self._wants:
            sends += self._sends(now)
        return sends, outcome

    @property
    def turn_seconds(self) -> float:
        """How long `advance` may go uncalled."""
        heartbeats = [each.hello.heartbeat for each in self.neighbours.values() if each.hello]
        return min([self._hello.heartbeat, *heartbeats]) / 4

    def waited(self, now: float) -> float:
        return 0 if self.state is State.WORKING else now - self._wait_since

    def awaited(self, now: float) -> dict[str, str]:
        """For whom we are waiting, and why."""
        if self.state is State.WORKING:
            return {}
        if self.state in JOINING and (absent := self._absent(now)):
            return absent
        if self.state in LEAVING:
            return {node: "it has not finished" for node, each in self.neighbours.items() if self._needs_us(each, now)}
        standings = {node: each.standing(self._wants, now) for node, each in self.neighbours.items()}
        is_alone = self.state in ALONE
        return {node: why for node, (standing, why) in standings.items() if is_alone or standing is Standing.AWAITED}

    def _decide(self, now: float) -> Outcome | None:
        if self.state in (State.WORKING, State.DONE) or self._mismatch.found:
            return None
        for each in self.neighbours.values():
            each.is_stuck |= now - max(self._wait_since, each.advanced_at) > self.plan.longest_wait
        if self.state is State.LEAVING:
            if self.awaited(now):
                return None
            self._apply(Event.RELEASED, now)
            return Outcome(self.round)
        if self.state in JOINING and not self._has_gathered(now):
            return None
        leaders = self._leaders(now)
        wants = min((each.offer for each in leaders), default=self.round)
        if wants != self._wants:
            self._wants = wants
            self._tell_everyone()
        if self.state in JOINING and not leaders:
            self._apply(Event.GATHERED, now)
            return Outcome(self.round)
        return self._close_round(leaders or list(self.neighbours.values()), now)

    def _has_gathered(self, now: float) -> bool:
        absent = self._absent(now)
        if any(each.status.settled for node, each in self.neighbours.items() if node not in absent):
            # The run is under way and waits for us, so the missing get no longer than they would in it.
            self._join_by = min(self._join_by, now + self.plan.limits.timeout)
        if absent and now < self._join_by:
            return False
        if len(absent) == len(self.neighbours) and self.round <= self.plan.rounds:
            self._give_up(absent, now)
        return True

    def _leaders(self, now: float) -> list[Neighbour]:
        """Those with whom we catch up, because nobody is left to do our own round with. Otherwise nobody."""
        reachable = [
            each for each in self.neighbours.values() if not each.why_out(now) and each.offer <= self.plan.rounds
        ]
        if not self._is_settled:
            # Two nodes that restart together must not keep each other in the past.
            reachable = [each for each in reachable if each.status.settled] or reachable
        is_left_behind = all(each.status.round > self.round + 1 and each.offer > self.round for each in reachable)
        return reachable if is_left_behind else []

    def _close_round(self, needed: list[Neighbour], now: float) -> Outcome | None:
        round, is_catching_up = self._wants, self._wants != self.round
        standings = {each.standing(round, now)[0] for each in needed}
        if Standing.AWAITED in standings:
            if self.state in ALONE:
                self._apply(Event.AWAITING, now)
            return None
        found = {node: each.received.get(round) for node, each in self.neighbours.items()}
        heard = {node: snapshot for node, snapshot in found.items() if isinstance(snapshot, Snapshot)}
        missing = {node: each.standing(round, now)[1] for node, each in self.neighbours.items() if node not in heard}
        if not heard and (is_catching_up or Standing.PASSED not in standings):
            self._is_settled = False
            if self.state not in ALONE:
                self._apply(Event.DESERTED, now)
            elif now - self._state_since >= self.plan.limits.join_timeout:
                self._give_up(missing, now)
            return None
        for node in missing:
            self.neighbours[node].leave_out(round)
        unlearned = self._newly_unlearned(heard, now)
        self.round = self._wants = round + 1
        self._snapshots = {} if is_catching_up else {round: self._snapshots[round]}
        self._is_settled |= bool(heard)
        for each in self.neighbours.values():
            each.forget_before(self.round)
            each.sent.intersection_update(self._snapshots)
        self._apply(Event.CAUGHT_UP if is_catching_up else Event.CLOSED, now)
        if is_catching_up:
            self._tell_everyone()
        return Outcome(self.round, heard, missing, is_catching_up, unlearned)

    def _newly_unlearned(self, heard: dict[str, Snapshot], now: float) -> list[int]:
        """A neighbour may close this round after us. What it did with our model then shows by our next one."""
        before = self.round - 1
        late = [before] if self._takers and all(each.has_left_us_out(before) for each in self._takers) else []
        self._takers = [
            each
            for node, each in self.neighbours.items()
            if self._wants == self.round
            and (node in heard or each.is_present(now))
            and not (each.delivery.has_given_up or each.has_left_us_out(self.round))
        ]
        # A node that has lost its checkpoint skips rounds that it once took part in.
        leaders = [self.neighbours[node] for node in heard]
        skipped = [r for r in range(self.round, self._wants) if all(each.has_left_us_out(r) for each in leaders)]
        return late if self._takers else [*late, *skipped, self._wants]

    def _sends(self, now: float) -> Iterator[Send]:
        for node, each in self.neighbours.items():
            if not each.is_subscribed:
                continue
            due: list[Hello | Snapshot | None] = [self._hello] if each.is_owed_hello else []
            # The silent get nothing but the hello, so nothing piles up for them.
            if each.hello and each.is_heard(now):
                if self.state not in JOINING:
                    due += self._take_snapshots_due(each, now)
                if not due and (each.is_owed_status or now - each.told_at >= each.hello.heartbeat):
                    due.append(None)
            for attached in due:
                each.told_at, each.is_owed_hello, each.is_owed_status = now, False, False
                yield Send(node, self._status(each, now), attached)

    def _take_snapshots_due(self, to: Neighbour, now: float) -> list[Snapshot]:
        if to.delivery.has_given_up:
            rounds = sorted(self._snapshots)[-1:] if to.delivery.is_retry_due(now) else []
        else:
            rounds = [r for r in self._snapshots if 0 <= r - to.status.wants <= 1 and r not in to.sent]
            to.sent.update(rounds)
        for round in rounds:
            if round > to.status.received:
                to.delivery.sent(round, now)
        return [self._snapshots[round] for round in rounds]

    def _status(self, to: Neighbour, now: float) -> Status:
        return Status(
            round=self.round,
            wants=self._wants,
            has_previous=self.round - 1 in self._snapshots,
            working=now - self._state_since if self.state is State.WORKING else None,
            settled=self._is_settled,
            leaving=self.state in LEAVING,
            hears_you=to.is_heard(now),
            received=to.last_received,
            has_given_up=to.delivery.has_given_up,
            without_you=to.without_it,
            is_alone=self.state in ALONE,
            mismatch=self._mismatch.found,
        )

    def _needs_us(self, neighbour: Neighbour, now: float) -> bool:
        if neighbour.why_gone(now) or neighbour.delivery.has_given_up or neighbour.status.leaving:
            return False
        return neighbour.offer <= self.plan.rounds

    def _absent(self, now: float) -> dict[str, str]:
        return {
            node: each.refusal or each.trouble for node, each in self.neighbours.items() if not each.is_present(now)
        }

    def _apply(self, event: Event, now: float) -> None:
        if self.state is State.WORKING:
            self._wait_since = now
        self.state, self._state_since = TRANSITIONS[self.state][event], now

    def _tell_everyone(self) -> None:
        for each in self.neighbours.values():
            each.is_owed_status = True

    def _give_up(self, reasons: dict[str, str], now: float) -> NoReturn:
        self._apply(Event.TIMED_OUT, now)
        named = listing(f"{node} ({why})" for node, why in reasons.items())
        waited = f"{self.plan.limits.join_timeout:g} s (link.join_timeout)"
        raise Stranded(f"no neighbour to do round {self.round} with, after waiting {waited} for {named}")
