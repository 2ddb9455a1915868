"""What a node knows of its neighbours, and what that means for a round."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from difffl.node.config.sections import Link
from difffl.node.errors import Mistake, listing, printable
from difffl.node.link.protocol.messages import Hello, Snapshot, Status

TOO_SLOW = "the link is too slow for link.timeout, or keeps breaking"


_TRIES = 3


@dataclass
class Delivery:
    """Finds out a link that passes statuses but no whole snapshot. Each new connection makes such a link look alive."""

    timeout: float
    has_given_up: bool = False
    _unconfirmed: int | None = None
    """The round of the first snapshot that was sent and has not been confirmed."""
    _first_sent_at: float = math.inf
    _is_trying: bool = False
    _failures: int = 0
    _retry_at: float = math.inf

    def sent(self, round: int, now: float) -> None:
        if self._unconfirmed is None:
            self._unconfirmed, self._first_sent_at = round, now
        self._is_trying, self._retry_at = True, math.inf

    def confirmed(self, round: int) -> None:
        if self._unconfirmed is not None and round >= self._unconfirmed:
            self._unconfirmed, self._failures, self._retry_at = None, 0, math.inf
            self._is_trying = self.has_given_up = False

    def reconnected(self, now: float) -> None:
        if not self._is_trying:
            return
        self._is_trying, self._failures = False, self._failures + 1
        failing_for = now - self._first_sent_at
        if self._failures >= _TRIES and failing_for >= self.timeout:
            # Each pause is as long as the fault has lasted, so retries thin out, and a link that heals is still found.
            self.has_given_up, self._retry_at = True, now + failing_for

    def is_retry_due(self, now: float) -> bool:
        return now >= self._retry_at


class Standing(Enum):
    """What a neighbour means for one round."""

    HEARD = auto()
    """Its snapshot is here."""
    AWAITED = auto()
    """Its snapshot will come."""
    PASSED = auto()
    """It is in step with us, but has nothing to give in this one round."""
    AHEAD = auto()
    """It went on without us, and no longer holds this round."""
    OUT = auto()
    """It is silent, too slow, or has ended its run."""


@dataclass
class Neighbour:
    """One neighbour, as the messages in both directions show it."""

    limits: Link
    delivery: Delivery = field(init=False)
    without_it: tuple[int, int] = (0, 0)
    """The first and last of the latest rounds in a row that we did without its model."""

    # What it told us.
    hello: Hello | None = None
    status: Status = Status(1, 1, False, None, False, False, False)  # noqa: RUF009
    received: dict[int, Snapshot | str] = field(default_factory=dict)
    """By round: a snapshot, or why it was rejected."""
    last_received: int = 0
    heard_until: float = -math.inf
    present_until: float = -math.inf
    furthest: int = 0
    advanced_at: float = -math.inf
    is_stuck: bool = False
    trouble: str = "no answer yet"
    refusal: str = ""

    # What we told it, on its current subscription.
    is_subscribed: bool = False
    is_owed_hello: bool = False
    is_owed_status: bool = False
    told_at: float = -math.inf
    sent: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.delivery = Delivery(self.limits.timeout)

    def is_heard(self, now: float) -> bool:
        return now < self.heard_until

    def is_present(self, now: float) -> bool:
        """Whether messages have lately passed in both directions."""
        return now < self.present_until

    def note(self, status: Status, now: float) -> None:
        self.is_owed_status |= not self.is_heard(now)
        self.status, self.heard_until = status, now + self.limits.timeout
        self.delivery.confirmed(status.received)
        if status.hears_you:
            self.present_until, self.trouble = self.heard_until, f"silent for {self.limits.timeout:g} s"
        else:
            self.trouble = "we hear it, but it does not hear us"
        if status.round > self.furthest:
            self.furthest, self.advanced_at, self.is_stuck = status.round, now, False

    def keep(self, round: int, what: Snapshot | str) -> None:
        # It holds two rounds in a row at most, so it would not send any further one again either.
        self.received = {kept: each for kept, each in self.received.items() if abs(kept - round) <= 1}
        self.received.setdefault(round, what)

    def leave_out(self, round: int) -> None:
        first, last = self.without_it
        self.without_it = (first if last and last >= round - 1 else round, round)

    def has_left_us_out(self, round: int) -> bool:
        first, last = self.status.without_you
        return first <= round <= last

    def forget_before(self, round: int) -> None:
        self.received = {kept: each for kept, each in self.received.items() if kept >= round}

    @property
    def offer(self) -> int:
        """The round that it is in, or its last once it has none left."""
        return min(self.status.round, self.hello.rounds if self.hello else 1)

    def why_out(self, now: float) -> str | None:
        if why := self.why_gone(now):
            return why
        if self.status.has_given_up:
            return f"its snapshots do not reach us: {TOO_SLOW}"
        if self.delivery.has_given_up and self.status.is_alone:
            return f"our snapshots do not reach it: {TOO_SLOW}"
        return None

    def why_gone(self, now: float) -> str | None:
        """Why it is out, other than for a link that carries no snapshot."""
        if not self.is_present(now):
            has_ended = self.status.leaving and self.hello
            return f"its run ended with round {self.offer}" if has_ended else self.refusal or self.trouble
        if (self.status.working or 0) > self.limits.deadline:
            return f"its round has taken over {self.limits.deadline:g} s (link.deadline)"
        if self.is_stuck:
            return "it has been waiting for others too long"
        return None

    def standing(self, round: int, now: float) -> tuple[Standing, str]:
        received = self.received.get(round)
        if isinstance(received, Snapshot):
            return Standing.HEARD, ""
        if why := self.why_out(now):
            return Standing.OUT, why
        if received:
            return Standing.PASSED, received
        if self.hello and self.hello.rounds < round:
            return Standing.OUT, f"its run ends at round {self.hello.rounds}"
        if self.status.round > round + 1:
            return Standing.AHEAD, "it is ahead, and waits for us"
        if self.status.round > round and not self.status.has_previous:
            return Standing.PASSED, "it was catching up"
        if self.status.round < round - 1:
            return Standing.AWAITED, "it is catching up"
        return Standing.AWAITED, "it is waiting for others" if self.status.working is None else "it is working"


_LEAST_SECONDS, _MOST_SECONDS = 1.0, 10.0
"""How long a node stays to tell its neighbours. The least is for its last messages to arrive."""


@dataclass
class Mismatch:
    """A refused handshake at the start of a run, which each node passes on before it stops."""

    neighbours: Mapping[str, Neighbour]
    found: tuple[str, str] | None = None
    """The node that refused, empty for this one, and what it said."""
    _since: float = math.inf

    def look(self, now: float, is_joining: bool, is_early: bool) -> None:
        found = (self._refused(now) if is_joining else None) or (self._passed_on() if is_early else None)
        if bool(found) != bool(self.found):
            self._since = now
            for each in self.neighbours.values():
                each.is_owed_status = True
        self.found = found

    def own(self) -> str:
        if not (refused := [node for node, each in self.neighbours.items() if each.refusal]):
            return ""
        others = f"; nor with {listing(refused[1:])}" if refused[1:] else ""
        return f"cannot train with {refused[0]}: {self.neighbours[refused[0]].refusal}{others}"

    def raise_once_told(self, now: float) -> None:
        if not self.found:
            return
        is_told = all(
            each.is_subscribed and (each.refusal or each.status.mismatch) for each in self.neighbours.values()
        )
        if now - self._since >= (_LEAST_SECONDS if is_told else _MOST_SECONDS):
            node, text = self.found
            raise Mistake(printable(f"the run stops, since {node} {text}") if node else text)

    def _refused(self, now: float) -> tuple[str, str] | None:
        """A run that is under way only leaves a newcomer out."""
        is_under_way = any(each.is_present(now) and each.status.settled for each in self.neighbours.values())
        return ("", text) if not is_under_way and (text := self.own()) else None

    def _passed_on(self) -> tuple[str, str] | None:
        """Only from a neighbour that we have not already done without."""
        for node, each in self.neighbours.items():
            if each.status.mismatch and not any(each.without_it):
                return each.status.mismatch[0] or node, each.status.mismatch[1]
        return None
